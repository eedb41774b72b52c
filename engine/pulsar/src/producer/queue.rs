//! One partition's messages until their receipts, and how they are batched. It does no I/O.

use std::{collections::VecDeque, mem, time::Duration};

use callboard_core::BrokerError;
use tokio::time::Instant;

use super::{
    pending::{Kind, Pending},
    settings::Batching,
};

const BATCH_MESSAGES: usize = 1000;
const BATCH_BYTES: usize = 128 << 10;
/// What may await receipts. A broker stops reading a connection at about as many entries.
const WINDOW_ENTRIES: usize = 1000;
const WINDOW_BYTES: usize = 8 << 20;
/// While this many entries await receipts, a batch that is not full waits for up to [`LINGER`].
const BUSY: usize = 4;
const LINGER: Duration = Duration::from_millis(1);

pub(super) struct Queue {
    batching: Batching,
    batch_bytes: usize,
    /// Numbered, and so sent again as they are. The first `sent` are with the present producer.
    entries: VecDeque<Entry>,
    sent: usize,
    sent_bytes: usize,
    waiting: VecDeque<Pending>,
    waiting_bytes: usize,
    next_sequence_id: u64,
}

pub(super) struct Entry {
    pub(super) sequence_id: u64,
    /// Never empty.
    pub(super) messages: Vec<Pending>,
    bytes: usize,
    /// One for each chunk.
    receipts_left: usize,
}

impl Queue {
    pub(super) fn new(batching: Batching) -> Self {
        Self {
            batching,
            batch_bytes: BATCH_BYTES,
            entries: VecDeque::new(),
            sent: 0,
            sent_bytes: 0,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            next_sequence_id: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.waiting.is_empty()
    }

    /// Since when its first message has waited.
    pub(super) fn since(&self) -> Option<Instant> {
        let first = self.entries.front().map(|it| &it.messages[0]);
        Some(first.or(self.waiting.front())?.caller.since)
    }

    pub(super) fn add(&mut self, messages: Vec<Pending>) {
        self.waiting_bytes += messages.iter().map(|it| it.size).sum::<usize>();
        self.waiting.extend(messages);
    }

    /// When a batch that waits for more messages is to be sent without them.
    pub(super) fn lingers_until(&self) -> Option<Instant> {
        let (first, last) = (self.waiting.front()?, self.waiting.back()?);
        let has_room = self.waiting.len() < BATCH_MESSAGES && self.waiting_bytes < self.batch_bytes;
        (self.sent >= BUSY && has_room && self.may_share(first, last))
            .then(|| first.caller.since + LINGER)
    }

    /// The entry to send now. Answer with [`mark_sent`](Self::mark_sent) or [`refuse`](Self::refuse).
    pub(super) fn next(&mut self, now: Instant) -> Option<&mut Entry> {
        if self.sent >= WINDOW_ENTRIES || self.sent_bytes >= WINDOW_BYTES {
            return None;
        }
        if self.sent == self.entries.len() && self.lingers_until().is_none_or(|it| it <= now) {
            let first = self.waiting.front()?;
            let (mut count, mut bytes) = (1, first.size);
            for pending in self.waiting.iter().take(BATCH_MESSAGES).skip(1) {
                if bytes + pending.size > self.batch_bytes || !self.may_share(first, pending) {
                    break;
                }
                (count, bytes) = (count + 1, bytes + pending.size);
            }
            self.waiting_bytes -= bytes;
            self.entries.push_back(Entry {
                sequence_id: self.next_sequence_id,
                messages: self.waiting.drain(..count).collect(),
                bytes,
                receipts_left: 0,
            });
            self.next_sequence_id += 1;
        }
        self.entries.get_mut(self.sent)
    }

    fn may_share(&self, one: &Pending, other: &Pending) -> bool {
        fn keys(pending: &Pending) -> Option<impl PartialEq> {
            let it = pending.message.details.as_ref()?;
            (it.key.is_some() || it.ordering_key.is_some()).then_some((
                &it.key,
                it.key_is_base64,
                &it.ordering_key,
            ))
        }
        let is_allowed = match self.batching {
            Batching::Off => false,
            Batching::SameKey => keys(one) == keys(other),
            Batching::AcrossKeys => true,
        };
        // A batch has one time of delivery and one schema version.
        is_allowed
            && one.caller.kind != Kind::Internal
            && one.deliver_at.or(other.deliver_at).is_none()
            && one.schema() == other.schema()
    }

    pub(super) fn mark_sent(&mut self, frames: usize) {
        let entry = &mut self.entries[self.sent];
        entry.receipts_left = frames;
        self.sent_bytes += entry.bytes;
        self.sent += 1;
    }

    /// The producer has ended, so all that is unconfirmed is to be sent again.
    pub(super) fn rewind(&mut self) {
        (self.sent, self.sent_bytes) = (0, 0);
    }

    pub(super) fn confirm(&mut self, sequence_id: u64) {
        let Some(at) = self.place_of(sequence_id).filter(|at| *at < self.sent) else {
            return;
        };
        self.entries[at].receipts_left -= 1;
        if self.entries[at].receipts_left == 0 {
            self.remove(at).into_iter().for_each(Pending::finish);
        }
    }

    /// Fails an entry's messages. A batch that `may_be_too_large` is made again in smaller ones,
    /// since a topic can have a limit that the broker does not announce.
    pub(super) fn refuse(&mut self, sequence_id: u64, error: &BrokerError, may_be_too_large: bool) {
        let Some(at) = self.place_of(sequence_id) else {
            return;
        };
        let (bytes, messages) = (self.entries[at].bytes, self.remove(at));
        if !may_be_too_large || messages.len() == 1 {
            return messages.into_iter().for_each(|it| it.fail(error.clone()));
        }
        self.batch_bytes = self.batch_bytes.min(bytes / 2);
        self.waiting_bytes += messages.iter().map(|it| it.size).sum::<usize>();
        // Behind those of earlier batches that came back.
        let age = |it: &Pending| (it.caller.since, it.place);
        let at = self
            .waiting
            .partition_point(|it| age(it) < age(&messages[0]));
        let later = self.waiting.split_off(at);
        self.waiting.extend(messages.into_iter().chain(later));
    }

    /// Fails the messages for which `verdict` has an error. Those that were sent may be stored.
    pub(super) fn fail_where(&mut self, verdict: impl Fn(&Pending) -> Option<BrokerError>) {
        for at in (0..self.entries.len()).rev() {
            let messages = &mut self.entries[at].messages;
            *messages = sift(mem::take(messages), &verdict);
            if messages.is_empty() {
                self.remove(at);
            }
        }
        self.waiting = sift(mem::take(&mut self.waiting).into(), &verdict).into();
        self.waiting_bytes = self.waiting.iter().map(|it| it.size).sum();
    }

    fn place_of(&self, sequence_id: u64) -> Option<usize> {
        (self
            .entries
            .binary_search_by_key(&sequence_id, |it| it.sequence_id))
        .ok()
    }

    fn remove(&mut self, at: usize) -> Vec<Pending> {
        if at < self.sent {
            self.sent -= 1;
            self.sent_bytes -= self.entries[at].bytes;
        }
        self.entries
            .remove(at)
            .map(|it| it.messages)
            .unwrap_or_default()
    }
}

/// Fails the messages for which `verdict` has an error, and returns the others.
pub(super) fn sift(
    messages: Vec<Pending>,
    verdict: impl Fn(&Pending) -> Option<BrokerError>,
) -> Vec<Pending> {
    let keep = |pending| match verdict(&pending) {
        Some(error) => {
            pending.fail(error);
            None
        }
        None => Some(pending),
    };
    messages.into_iter().filter_map(keep).collect()
}
