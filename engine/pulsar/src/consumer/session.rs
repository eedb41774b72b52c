//! One consumer's account with its broker, for one topic or partition. It does no I/O.
//!
//! The broker knows entries, and a handler knows the messages in them. An entry is acknowledged
//! only when all of its messages are finished, and a message that is to run again waits here.

mod pause;
mod reset;

use std::{
    collections::{BTreeMap, hash_map},
    mem,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use callboard_core::{
    Outcome, TimerQueue, after,
    broker::{Delivery, Settlement, Verdict},
    spares,
};
use foldhash::HashMap;
use pulsar::proto::{BaseCommand, CommandRedeliverUnacknowledgedMessages, MessageIdData};
use slab::Slab;
use tokio::time::Instant;

use crate::protocol::{
    chunks::Chunks,
    entry::{Entry, EntryId, MEMBER_BITS, Origin},
    frame,
    frame::{Arrival, command},
};

/// A receipt is a session's number, a slot in that session, and an index in that slot's entry.
const SLOT_BITS: u32 = 30;
pub(crate) const MAX_SESSIONS: usize = 1 << (64 - SLOT_BITS - MEMBER_BITS);
/// How many entries are remembered after they went back to the broker, maybe for another replica.
const MAX_MEMOS: usize = 4096;
/// Metadata up to this size is not worth a copy of the payload.
const SMALL_HEAD: usize = 256;
const IDS_PER_COMMAND: usize = 4096;
/// How long a batch's finished messages wait for the rest, to be acknowledged with it. A process that
/// dies meanwhile has them run again.
pub(crate) const PROGRESS_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub(crate) max_message_bytes: usize,
    /// Whether a message that timed out goes back to the broker, rather than running again here.
    pub(crate) broker_redelivers: bool,
    /// Whether the order of a key rests on the broker's routing.
    pub(crate) routes_by_key: bool,
}

pub(crate) struct Session {
    number: usize,
    origin: Origin,
    rules: Rules,
    open: Slab<Open>,
    slots: HashMap<EntryId, usize>,
    memos: BTreeMap<EntryId, Memo>,
    chunks: Chunks,
    waiting: TimerQueue<Waiting>,
    /// Not finished, and not with the engine, which is paused or stopping.
    handed_back: Vec<Delivery>,
    /// Slots of batches with progress that the broker has not heard of.
    advanced: Vec<usize>,
    /// When it is to hear of that.
    pub(crate) progress_due: Option<Instant>,
    /// The broker's own count, which a batch can take below zero.
    permits: i64,
    /// Whether the broker has used up its permits since the backlog was last read.
    used_permits: bool,
    /// How many entries have come, and how many messages in them.
    received: (u64, u64),
    to_grant: u32,
    to_ack: Vec<MessageIdData>,
    to_redeliver: Vec<MessageIdData>,
    /// The memory of entries that have deliveries out.
    pub(crate) out_bytes: usize,
    /// The memory of messages that wait to run again.
    pub(crate) waiting_bytes: usize,
    /// Messages that came in the batch of another key, and that health has not heard of.
    pub(crate) misrouted: usize,
}

/// An entry with unfinished messages.
struct Open {
    id: EntryId,
    other_ids: Vec<EntryId>,
    redeliveries: u32,
    /// A bit for each unfinished message of a batch, which is the broker's `ack_set`.
    unfinished_bits: Vec<i64>,
    /// A bit for each finished one that a reset may have brought back.
    doubted_bits: Vec<i64>,
    batch_size: Option<i32>,
    /// Whether a payload of it keeps much more alive than itself.
    shares_memory: bool,
    has_advanced: bool,
    unfinished: u32,
    /// Of the unfinished: those with the engine, and those that wait for their `ack_timeout`.
    out: u32,
    expiring: u32,
    /// Past their `ack_timeout`, and waiting for the others.
    expired: Vec<Delivery>,
    /// The broker has given it to another consumer, so none of its messages is retried here.
    is_taken: bool,
    weight: usize,
}

struct Waiting {
    delivery: Delivery,
    /// Whether it waits for its `ack_timeout`, rather than for a retry.
    is_expiring: bool,
}

/// What is needed if an entry comes back.
struct Memo {
    redeliveries: u32,
    /// Each unfinished message's index, and the attempts that the broker did not count.
    reruns: HashMap<usize, u32>,
    retries: HashMap<usize, pause::Retry>,
    /// Whether the others are known to be finished. After a pause, only the broker can tell.
    is_complete: bool,
}

impl Session {
    pub(crate) fn new(number: usize, origin: Origin, rules: Rules) -> Self {
        Self {
            number,
            origin,
            rules,
            open: Slab::new(),
            slots: HashMap::default(),
            memos: BTreeMap::new(),
            chunks: Chunks::default(),
            waiting: TimerQueue::default(),
            handed_back: Vec::new(),
            advanced: Vec::new(),
            progress_due: None,
            permits: 0,
            used_permits: false,
            received: (0, 0),
            to_grant: 0,
            to_ack: Vec::new(),
            to_redeliver: Vec::new(),
            out_bytes: 0,
            waiting_bytes: 0,
            misrouted: 0,
        }
    }

    /// The number of the session that made a delivery.
    #[inline]
    pub(crate) fn number_of(delivery: &Delivery) -> usize {
        (delivery.receipt >> (SLOT_BITS + MEMBER_BITS)) as usize
    }

    /// Takes an entry, and adds its deliveries to `out`.
    pub(crate) fn receive(&mut self, arrival: Arrival, out: &mut Vec<Delivery>) {
        let Arrival {
            command,
            entry,
            schema,
        } = arrival;
        let id = EntryId::from(&command.message_id);
        let entry = Entry::parse(id, command.redelivery_count(), entry).with_schema(schema);
        let ack_set = &command.ack_set;
        self.permits -= match ack_set.is_empty() {
            true => entry.metadata.num_messages_in_batch().max(0).into(),
            false => ack_set
                .iter()
                .map(|it| i64::from(it.count_ones()))
                .sum::<i64>(),
        };
        self.used_permits |= self.permits <= 0;
        if let Some(&slot) = self.slots.get(&id) {
            // A new connection, or a new turn on Failover, brings again what is unacknowledged.
            self.open[slot].is_taken = false;
            return self.rerun_doubted(slot, &entry, ack_set, out);
        }
        if Chunks::is_chunk(&entry) {
            for entry in self.chunks.add(entry, self.rules.max_message_bytes) {
                self.admit(entry, &[], out);
            }
        } else {
            self.admit(entry, ack_set, out);
        }
    }

    fn admit(&mut self, entry: Entry, ack_set: &[i64], out: &mut Vec<Delivery>) {
        let memo = self.memos.remove(&entry.id);
        // The broker forgets its count when the topic moves.
        let redeliveries = memo.as_ref().map_or(0, |memo| memo.redeliveries);
        let redeliveries = redeliveries.max(entry.redeliveries);
        let attempt = redeliveries.saturating_add(1);
        let (slot, start) = (self.open.vacant_key(), out.len());
        let receipt = ((self.number as u64) << SLOT_BITS | slot as u64) << MEMBER_BITS;

        let mut batch_size = entry.metadata.num_messages_in_batch.filter(|it| *it > 1);
        let (mut unfinished_bits, mut weight) = (Vec::new(), 0);
        let max_bytes = self.rules.max_message_bytes;
        let unpacked = entry.unpack(&self.origin, max_bytes, |index, message| {
            weight += message.weight();
            let (word, bit) = (index / 64, 1 << (index % 64));
            let is_acked = !ack_set.is_empty() && ack_set.get(word).is_none_or(|it| it & bit == 0);
            let reruns = memo.as_ref().map_or(Some(&0), |it| {
                it.reruns.get(&index).or((!it.is_complete).then_some(&0))
            });
            let Some(reruns) = reruns.filter(|_| !is_acked) else {
                return;
            };
            if batch_size.is_some() {
                unfinished_bits.resize(word + 1, 0);
                unfinished_bits[word] |= bit;
            }
            if self.rules.routes_by_key && message.key().is_some_and(|it| Some(it) != entry.key()) {
                self.misrouted += 1;
            }
            let attempt = attempt.saturating_add(*reruns);
            out.push(Delivery::new(message, receipt | index as u64, attempt));
        });
        let shared = *unpacked.as_ref().unwrap_or(&entry.head_bytes);
        if let Err(reason) = unpacked {
            let message = entry.raw(&self.origin);
            (batch_size, weight) = (None, message.weight());
            let reason = format!("the entry cannot be read: {reason}");
            let mut delivery = Delivery::new(message, receipt, attempt);
            delivery.defect = Some(Box::new(Outcome::Undecodable(reason)));
            out.truncate(start);
            out.push(delivery);
        }

        let count = (out.len() - start) as u32;
        weight += shared;
        self.out_bytes += weight;
        let open = self.open.vacant_entry().insert(Open {
            id: entry.id,
            other_ids: entry.other_ids,
            redeliveries,
            unfinished_bits,
            doubted_bits: Vec::new(),
            batch_size,
            shares_memory: batch_size.is_some() || shared > SMALL_HEAD,
            has_advanced: false,
            unfinished: count,
            out: count,
            expiring: 0,
            expired: Vec::new(),
            is_taken: false,
            weight,
        });
        self.slots.extend(open.ids().map(|id| (id, slot)));
        self.received = (self.received.0 + 1, self.received.1 + u64::from(count));
        if let Some(memo) = memo {
            self.restore(slot, memo.retries, out, start);
        }
        if out.len() == start {
            self.rest(slot, Instant::now());
        }
    }

    #[inline]
    pub(crate) fn settle(&mut self, Settlement { delivery, verdict }: Settlement, now: Instant) {
        let (slot, index) = place(&delivery);
        let open = &mut self.open[slot];
        open.out -= 1;
        match verdict {
            Verdict::Ack | Verdict::Terminate => {
                open.unfinished -= 1;
                if open.batch_size.is_some() {
                    open.unfinished_bits[index / 64] &= !(1 << (index % 64));
                    if !mem::replace(&mut open.has_advanced, true) {
                        self.advanced.push(slot);
                        self.progress_due.get_or_insert(now + PROGRESS_DELAY);
                    }
                }
                spares::keep(delivery.message);
            }
            _ if open.is_taken => self.forget(slot),
            Verdict::Retry(delay) => self.hold(delivery, false, after(now, delay)),
            Verdict::Redeliver(delay) => {
                self.hold(delivery, self.rules.broker_redelivers, after(now, delay));
            }
            // Asking for it would count as an attempt. Closing the consumer does not.
            Verdict::HandBack => self.handed_back.push(delivery),
        }
        if self.open[slot].out == 0 {
            self.rest(slot, now);
        }
    }

    fn hold(&mut self, mut delivery: Delivery, is_expiring: bool, due: Instant) {
        let open = &mut self.open[place(&delivery).0];
        open.expiring += u32::from(is_expiring);
        if open.shares_memory {
            let message = Arc::make_mut(&mut delivery.message);
            message.payload = Bytes::copy_from_slice(&message.payload);
        }
        self.waiting_bytes += waiting_weight(&delivery);
        let waiting = Waiting {
            delivery,
            is_expiring,
        };
        self.waiting.push(due, waiting);
    }

    /// Decides what becomes of an entry that has no delivery out.
    fn rest(&mut self, slot: usize, now: Instant) {
        let open = &mut self.open[slot];
        self.out_bytes -= mem::take(&mut open.weight);
        if open.unfinished == 0 && open.doubted_bits.is_empty() {
            let open = self.close(slot);
            self.to_ack.extend(open.ids().map(MessageIdData::from));
        } else if open.unfinished == 0 || open.is_taken {
            let progress = self.close(slot).progress();
            self.to_ack.extend(progress);
        } else if open.expired.is_empty() || open.expiring > 0 {
            // Its messages wait.
        } else if open.expired.len() == open.unfinished as usize {
            self.give_back(slot);
        } else {
            // The broker would bring the entry's other messages back before their time.
            for delivery in mem::take(&mut open.expired) {
                self.hold(delivery, false, now);
            }
        }
    }

    fn give_back(&mut self, slot: usize) {
        let mut open = self.close(slot);
        self.to_ack.extend(open.progress());
        self.to_redeliver
            .extend(open.ids().map(MessageIdData::from));
        let redeliveries = open.redeliveries.saturating_add(1);
        let reruns = open.expired.iter();
        let reruns = reruns.map(|it| (place(it).1, it.attempt.saturating_sub(redeliveries)));
        if self.memos.len() >= MAX_MEMOS {
            self.memos.pop_first();
        }
        let memo = Memo {
            redeliveries,
            reruns: reruns.collect(),
            retries: HashMap::default(),
            is_complete: true,
        };
        self.memos.insert(open.id, memo);
    }

    fn close(&mut self, slot: usize) -> Open {
        self.forget(slot);
        self.open.remove(slot)
    }

    /// Lets the entry count as new if it comes again. By then, another slot may have it.
    fn forget(&mut self, slot: usize) {
        for id in self.open[slot].ids() {
            if let hash_map::Entry::Occupied(known) = self.slots.entry(id)
                && *known.get() == slot
            {
                known.remove();
            }
        }
    }

    /// When [`wake`](Self::wake) next has something to do.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.waiting.next_due()
    }

    /// Adds the retries that are due to `out`, and gives back the entries that have expired.
    pub(crate) fn wake(&mut self, now: Instant, out: &mut Vec<Delivery>) {
        while let Some(waiting) = self.waiting.pop_due(now) {
            let mut delivery = waiting.delivery;
            let (slot, weight) = (place(&delivery).0, waiting_weight(&delivery));
            let open = &mut self.open[slot];
            self.waiting_bytes -= weight;
            if waiting.is_expiring {
                open.expiring -= 1;
                open.expired.push(delivery);
                if open.out == 0 {
                    self.rest(slot, now);
                }
            } else {
                open.out += 1;
                open.weight += weight;
                self.out_bytes += weight;
                delivery.attempt = delivery.attempt.saturating_add(1);
                out.push(delivery);
            }
        }
    }

    /// Counts a second in which the broker was free to send the chunks that are missing.
    pub(crate) fn age_chunks(&mut self, out: &mut Vec<Delivery>) {
        for entry in self.chunks.age() {
            self.admit(entry, &[], out);
        }
    }

    /// Acknowledges the finished messages of unfinished batches, so that no replica repeats them.
    /// A broker that does not keep such acknowledgements ignores them.
    pub(crate) fn save_progress(&mut self) {
        self.progress_due = None;
        for slot in self.advanced.drain(..) {
            self.to_ack
                .extend(self.open.get_mut(slot).and_then(Open::progress));
        }
    }

    /// Lets the broker send `wanted` messages, unless it may already send half as many.
    pub(crate) fn grant(&mut self, wanted: usize) {
        let wanted = wanted.min(i32::MAX as usize) as i64;
        if wanted > 0 && self.permits * 2 <= wanted {
            let more = (wanted - self.permits).min(i64::from(i32::MAX as u32 - self.to_grant));
            self.permits += more;
            self.to_grant += more as u32;
        }
    }

    /// What to make of the broker's backlog: how many of its entries are here, and how many
    /// messages each of the others stands for. That is none if the broker has left permits unused,
    /// since the others are then delayed or with other consumers.
    pub(crate) fn backlog_terms(&mut self) -> (u64, f64) {
        let has_more = mem::take(&mut self.used_permits) || !self.has_permits();
        let (entries, messages) = self.received;
        let size = (messages as f64 / entries.max(1) as f64).max(1.0);
        (self.open.len() as u64, if has_more { size } else { 0.0 })
    }

    pub(crate) fn has_permits(&self) -> bool {
        self.permits > 0
    }

    pub(crate) fn has_acks(&self) -> bool {
        !self.to_ack.is_empty()
    }

    /// Whether it wants messages that the broker has not been asked for.
    pub(crate) fn has_requests(&self) -> bool {
        self.to_grant > 0 || !self.to_redeliver.is_empty()
    }

    /// How many messages wait to run again.
    pub(crate) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether no message of it is unfinished.
    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// The consumer is gone, so the broker has taken back all that was not acknowledged.
    pub(crate) fn detach(&mut self) {
        (self.permits, self.to_grant) = (0, 0);
        self.chunks = Chunks::default();
        // An operator may have rewound the subscription, to have finished messages run again.
        self.memos.clear();
    }

    /// Another Failover consumer is active, and gets all that was not acknowledged.
    pub(crate) fn stand_by(&mut self) {
        self.chunks = Chunks::default();
        self.waiting_bytes = 0;
        while let Some((_, waiting)) = self.waiting.pop() {
            self.forget(place(&waiting.delivery).0);
        }
        for delivery in mem::take(&mut self.handed_back) {
            self.forget(place(&delivery).0);
        }
        let mut idle = Vec::new();
        for (slot, open) in &mut self.open {
            open.is_taken = true;
            idle.extend((open.out == 0).then_some(slot));
        }
        for slot in idle {
            self.rest(slot, Instant::now());
        }
    }

    /// Gives `send` what the broker has not been told yet.
    pub(crate) fn speak(&mut self, consumer_id: u64, mut send: impl FnMut(&BaseCommand)) {
        for ids in in_commands(&mut self.to_ack) {
            send(&frame::ack(consumer_id, ids));
        }
        for message_ids in in_commands(&mut self.to_redeliver) {
            send(&command!(
                RedeliverUnacknowledgedMessages,
                redeliver_unacknowledged_messages: CommandRedeliverUnacknowledgedMessages {
                    consumer_id,
                    message_ids,
                    consumer_epoch: None,
                }
            ));
        }
        if self.to_grant > 0 {
            send(&frame::flow(consumer_id, mem::take(&mut self.to_grant)));
        }
    }
}

impl Open {
    fn ids(&self) -> impl Iterator<Item = EntryId> {
        self.other_ids.iter().copied().chain([self.id])
    }

    fn progress(&mut self) -> Option<MessageIdData> {
        mem::take(&mut self.has_advanced).then(|| MessageIdData {
            ack_set: (self.unfinished_bits.iter().enumerate())
                .map(|(word, bits)| bits | self.doubted_bits.get(word).unwrap_or(&0))
                .collect(),
            batch_size: self.batch_size,
            ..self.id.into()
        })
    }
}

fn waiting_weight(delivery: &Delivery) -> usize {
    let history = delivery.history.as_deref();
    delivery.message.weight() + history.map_or(0, |it| size_of_val(it) + it.last_error.capacity())
}

/// A delivery's slot, and its index in that slot's entry.
#[inline]
fn place(delivery: &Delivery) -> (usize, usize) {
    let slot = delivery.receipt >> MEMBER_BITS & ((1 << SLOT_BITS) - 1);
    let index = delivery.receipt & ((1 << MEMBER_BITS) - 1);
    (slot as usize, index as usize)
}

/// Empties `ids` into lists that each fit a frame. None is empty, which would mean "all".
fn in_commands(ids: &mut Vec<MessageIdData>) -> impl Iterator<Item = Vec<MessageIdData>> {
    let mut ids = ids.drain(..);
    std::iter::from_fn(move || {
        (ids.len() > 0).then(|| ids.by_ref().take(IDS_PER_COMMAND).collect())
    })
}
