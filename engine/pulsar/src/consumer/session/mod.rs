//! One consumer's account with its broker, for one topic or partition. It does no I/O.
//!
//! The broker knows entries, and a handler knows the messages in them. An entry is acknowledged
//! only when each of its messages is finished, or has a copy in the retry topic.

mod commands;
mod hand_back;
mod open;
mod reset;
mod waiting;

use std::{
    collections::{BTreeMap, hash_map},
    mem,
    time::Duration,
};

use callboard_core::{
    Outcome, TimerQueue, after,
    broker::{Delivery, Settlement, Verdict},
    spares,
};
use foldhash::HashMap;
use pulsar::proto::MessageIdData;
use slab::Slab;
use tokio::time::Instant;

pub(crate) use self::{
    commands::send_acks,
    open::{MAX_SESSIONS, session_in, session_of},
};
use self::{
    hand_back::Memo,
    open::{Open, place, receipt},
    waiting::{Wait, Waiting},
};
use super::progress::{FINISHED, Progress, Rewind};
use crate::protocol::{
    chunks::Chunks,
    entry::{Entry, EntryId, Origin},
    frame::Arrival,
};

/// Metadata up to this size is not worth a copy of the payload.
const SMALL_HEAD: usize = 256;
/// How long a batch's finished messages wait for the rest, to be acknowledged with it. A process that
/// dies meanwhile has them run again.
pub(crate) const PROGRESS_DELAY: Duration = Duration::from_millis(100);
/// A wait up to this is cheaper and more punctual in the process than in the retry topic.
pub(crate) const SHORT_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub(crate) max_message_bytes: usize,
    /// Whether a message that timed out goes back to the broker, rather than running again here.
    pub(crate) broker_redelivers: bool,
    /// Whether the order of a key rests on the broker's routing.
    pub(crate) routes_by_key: bool,
    /// Whether one replica works on a topic at a time, in key order.
    pub(crate) has_owner: bool,
    /// A message that is to wait longer moves to the retry topic. `None` if none ever does.
    pub(crate) longest_wait: Option<Duration>,
}

impl Rules {
    pub(crate) fn is_keyed(&self) -> bool {
        self.longest_wait.is_none()
    }

    pub(crate) fn moves(&self, wait: Duration) -> bool {
        self.longest_wait.is_some_and(|it| wait > it)
    }
}

pub(crate) struct Session {
    number: usize,
    origin: Origin,
    rules: Rules,
    /// In a retry topic, the subscription whose copies it takes.
    pub(crate) copies_of: Option<String>,
    open: Slab<Open>,
    slots: HashMap<EntryId, usize>,
    memos: BTreeMap<EntryId, Memo>,
    pub(crate) chunks: Chunks,
    /// The chunks that a new consumer may be sent again, and whether their message has finished since.
    /// One alone would be taken for a part of another message.
    resent_chunks: HashMap<EntryId, bool>,
    /// The bytes that have come on a last permit since it last had room, or its only unfinished message got a chunk.
    pub(crate) beyond_room: usize,
    waiting: TimerQueue<Waiting>,
    /// Those that wait here only until the retry topic takes them.
    leaving: TimerQueue<Waiting>,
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
    /// Where it has an owner, from the first entry until that has left or lost its consumer.
    pub(crate) progress: Option<Progress>,
    /// Messages that came in the batch of another key, and that health has not heard of.
    pub(crate) misrouted: usize,
}

impl Session {
    pub(crate) fn new(number: usize, origin: Origin, rules: Rules) -> Self {
        Self {
            number,
            origin,
            rules,
            copies_of: None,
            open: Slab::new(),
            slots: HashMap::default(),
            memos: BTreeMap::new(),
            chunks: Chunks::default(),
            resent_chunks: HashMap::default(),
            beyond_room: 0,
            waiting: TimerQueue::default(),
            leaving: TimerQueue::default(),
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
            progress: None,
            misrouted: 0,
        }
    }

    /// Takes an entry, and adds its deliveries to `out`.
    pub(crate) fn receive(
        &mut self,
        arrival: Arrival,
        out: &mut Vec<Delivery>,
    ) -> Result<(), Rewind> {
        let Arrival {
            command,
            entry,
            schema,
        } = arrival;
        let id = EntryId::from(&command.message_id);
        let entry = Entry::parse(id, command.redelivery_count(), entry).with_schema(schema);
        let mut ack_set = command.ack_set;
        self.permits -= match ack_set.is_empty() {
            true => entry.metadata.num_messages_in_batch().max(0).into(),
            false => ack_set
                .iter()
                .map(|it| i64::from(it.count_ones()))
                .sum::<i64>(),
        };
        self.used_permits |= self.permits <= 0;
        if self.permits <= 0 {
            self.beyond_room += entry.payload.len().max(commands::LEAST_ENTRY);
        }
        if let Some(progress) = &mut self.progress {
            ack_set = progress.receive(id, &ack_set)?;
            if ack_set == FINISHED {
                self.to_ack.push(id.into());
                return Ok(());
            }
            if !ack_set.is_empty() {
                self.to_ack.push(MessageIdData {
                    ack_set: ack_set.clone(),
                    batch_size: entry.metadata.num_messages_in_batch,
                    ..id.into()
                });
            }
        }
        if !self.resent_chunks.is_empty() && self.resent_chunks.remove(&id) == Some(true) {
            self.to_ack.push(id.into());
        } else if let Some(&slot) = self.slots.get(&id) {
            // A new connection, or becoming active on Failover, brings again what is unacknowledged.
            self.open[slot].is_taken = false;
            self.rerun_doubted(slot, &entry, &ack_set, out);
        } else if Chunks::is_chunk(&entry) {
            let before = self.chunks.count();
            for entry in self.chunks.add(entry, self.rules.max_message_bytes) {
                self.admit(entry, &[], out);
            }
            if before.max(self.chunks.count()) <= 1 {
                self.beyond_room = 0;
            }
        } else {
            self.admit(entry, &ack_set, out);
        }
        Ok(())
    }

    fn admit(&mut self, entry: Entry, ack_set: &[i64], out: &mut Vec<Delivery>) {
        let memo = self.memos.remove(&entry.id);
        let (slot, start) = (self.open.vacant_key(), out.len());
        let receipt = receipt(self.number, slot);

        let mut batch_size = entry.metadata.num_messages_in_batch.filter(|it| *it > 1);
        let (mut unfinished_bits, mut weight) = (Vec::new(), 0);
        let max_bytes = self.rules.max_message_bytes;
        let unpacked = entry.unpack(&self.origin, max_bytes, |index, message| {
            weight += message.weight();
            let (word, bit) = (index / 64, 1 << (index % 64));
            let is_acked = !ack_set.is_empty() && ack_set.get(word).is_none_or(|it| it & bit == 0);
            if is_acked
                || memo
                    .as_ref()
                    .is_some_and(|it| it.is_complete && !it.unfinished.contains_key(&index))
            {
                return;
            }
            if batch_size.is_some() {
                unfinished_bits.resize(word + 1, 0);
                unfinished_bits[word] |= bit;
            }
            if self.rules.routes_by_key && message.key().is_some_and(|it| Some(it) != entry.key()) {
                self.misrouted += 1;
            }
            out.push(Delivery::new(message, receipt | index as u64, 1));
        });
        let shared = *unpacked.as_ref().unwrap_or(&entry.head_bytes);
        if let Err(reason) = unpacked {
            let message = entry.raw(&self.origin);
            (batch_size, weight) = (None, message.weight());
            let reason = format!("the entry cannot be read: {reason}");
            let mut delivery = Delivery::new(message, receipt, 1);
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
            redeliveries: entry.redeliveries,
            stored_attempt: 1,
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
            is_void: false,
            weight,
        });
        self.slots.extend(open.ids().map(|id| (id, slot)));
        if let Some(progress) = self
            .progress
            .as_mut()
            .filter(|_| !open.other_ids.is_empty())
        {
            progress.join(open.ids());
        }
        self.received = (self.received.0 + 1, self.received.1 + u64::from(count));
        let deliver_at = entry.metadata.deliver_at_time;
        if memo.is_some()
            || entry.redeliveries > 0
            || deliver_at.is_some()
            || self.copies_of.is_some()
        {
            let deliveries = out.split_off(start);
            out.extend(self.schedule(slot, deliveries, memo, deliver_at.unwrap_or(0)));
        }
        if out.len() == start {
            self.rest(slot, Instant::now());
        }
    }

    #[inline]
    pub(crate) fn settle(
        &mut self,
        Settlement {
            mut delivery,
            verdict,
        }: Settlement,
        now: Instant,
    ) {
        let slot = place(&delivery).0;
        let open = &mut self.open[slot];
        open.out -= 1;
        match verdict {
            Verdict::Ack | Verdict::Terminate => self.finish(delivery, now),
            _ if open.is_taken => self.forget(slot),
            Verdict::Retry(delay) | Verdict::Redeliver(delay) => {
                let expires =
                    matches!(verdict, Verdict::Redeliver(_)) && self.rules.broker_redelivers;
                let wait = if expires { Wait::Expiry } else { Wait::Retry };
                delivery.attempt = delivery.attempt.saturating_add(1);
                self.hold(delivery, wait, after(now, delay), now);
            }
            // Asking for it would count as an attempt. Closing the consumer does not.
            Verdict::HandBack => self.handed_back.push(delivery),
        }
        if self.open[slot].out == 0 {
            self.rest(slot, now);
        }
    }

    #[inline]
    fn finish(&mut self, delivery: Delivery, now: Instant) {
        let (slot, index) = place(&delivery);
        let open = &mut self.open[slot];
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

    /// Decides what becomes of an entry that has no delivery out.
    fn rest(&mut self, slot: usize, now: Instant) {
        let open = &mut self.open[slot];
        self.out_bytes -= mem::take(&mut open.weight);
        if open.unfinished == 0 && open.doubted_bits.is_empty() && !open.is_void {
            let open = self.close(slot);
            self.to_ack.extend(open.ids().map(MessageIdData::from));
            for id in open.ids().filter(|_| !open.other_ids.is_empty()) {
                self.resent_chunks.entry(id).and_modify(|it| *it = true);
            }
        } else if open.unfinished == 0 || open.is_taken {
            let progress = self.close(slot).progress();
            self.to_ack.extend(progress);
        } else if open.expired.is_empty() || open.expiring > 0 {
            // Its messages wait.
        } else if open.expired.len() == open.unfinished as usize {
            self.redeliver(slot, now);
        } else {
            // The broker would bring the entry's other messages back before their time.
            for delivery in mem::take(&mut open.expired) {
                self.hold(delivery, Wait::Retry, now, now);
            }
        }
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

    /// Counts a second in which the broker was free to send the chunks that are missing.
    pub(crate) fn age_chunks(&mut self, out: &mut Vec<Delivery>) {
        for entry in self.chunks.age() {
            self.admit(entry, &[], out);
        }
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.rules.is_keyed()
    }

    /// Whether no message of it is unfinished.
    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// The consumer is gone, so the broker has taken back all that was not acknowledged.
    pub(crate) fn detach(&mut self) {
        (self.permits, self.to_grant) = (0, 0);
        self.chunks = Chunks::default();
        let chunked = self.open.iter().filter(|it| !it.1.other_ids.is_empty());
        self.resent_chunks = chunked
            .flat_map(|it| it.1.ids())
            .map(|id| (id, false))
            .collect();
        // An operator may have rewound the subscription, to have finished messages run again.
        self.memos.clear();
    }
}
