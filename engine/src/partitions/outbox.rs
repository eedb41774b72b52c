//! Entities' outputs, from their commit until their broker has confirmed them, without I/O.

use std::{collections::VecDeque, num::NonZeroU64};

use callboard_core::{BrokerError, MESSAGE_ID_HEADER, Message, publish::Outgoing};
use foldhash::HashSet;

use super::{
    entries::{self, Broker, OUTPUTS, Output},
    log::Table,
    senders::{SENDER_HEADER, stamp},
};

/// How far sending may run ahead of the first unconfirmed output. Receivers remember that many.
const WINDOW: usize = 4096;
/// A round ends once it has passed over this many, whose keys have one in it already.
const PASSED_OVER: usize = 512;

pub(crate) struct Unsent {
    /// The hash of its entity's key.
    pub(crate) key: NonZeroU64,
    /// See [`Output::broker`].
    pub(crate) broker: Option<Broker>,
    pub(crate) needs_stream: bool,
    pub(crate) message: Message,
}

#[derive(Default)]
pub(super) struct Outbox {
    /// The number of the first in `queue`.
    first: u64,
    /// `None` for one that is confirmed.
    queue: VecDeque<Option<Unsent>>,
    /// Those before this number are committed.
    committed: u64,
    /// The first number and the count of each entry in the table.
    entries: VecDeque<(u64, u64)>,
    bytes: usize,
}

impl Outbox {
    pub(super) fn restore(table: &Table, numbered: u64) -> Result<Self, BrokerError> {
        let mut stored = Vec::from_iter(table.of_kind(OUTPUTS));
        stored.sort();
        let mut this = Self {
            committed: numbered,
            ..Self::default()
        };
        for (key, value) in stored {
            let outputs: Vec<Output> = entries::decode(value)?;
            let first = u64::from_be_bytes(entries::number(key)?);
            let unsent = outputs.into_iter().map(|it| Unsent {
                key: it.key,
                broker: it.broker,
                needs_stream: it.needs_stream,
                message: it.message.into(),
            });
            this.push(first, unsent.collect());
        }
        this.first = numbered.saturating_sub(this.queue.len() as u64);
        Ok(this)
    }

    fn push(&mut self, first: u64, outputs: Vec<Unsent>) {
        self.entries.push_back((first, outputs.len() as u64));
        self.bytes += outputs.iter().map(|it| it.message.weight()).sum::<usize>();
        self.queue.extend(outputs.into_iter().map(Some));
    }

    fn numbered(&self) -> u64 {
        self.first + self.queue.len() as u64
    }

    /// Writes new outputs into the table, removes the confirmed, and returns how many it has numbered.
    pub(super) fn commit(&mut self, outputs: Vec<Unsent>, table: &mut Table) -> u64 {
        let key = |first: u64| entries::key(OUTPUTS, first.to_be_bytes());
        while let Some((first, _)) = self.entries.pop_front_if(|it| it.0 + it.1 <= self.first) {
            table.remove(&key(first));
        }
        if !outputs.is_empty() {
            let stored = outputs.iter().map(|it| Output {
                key: it.key,
                broker: it.broker.clone(),
                needs_stream: it.needs_stream,
                message: (&it.message).into(),
            });
            table.put(
                &key(self.numbered()),
                &entries::encode(&Vec::from_iter(stored)),
            );
            self.push(self.numbered(), outputs);
        }
        self.numbered()
    }

    /// The last commit is durable.
    pub(super) fn committed(&mut self) {
        self.committed = self.numbered();
    }

    /// Whether the table has outputs that need not be sent again.
    pub(super) fn has_changed(&self) -> bool {
        self.entries
            .front()
            .is_some_and(|it| it.0 + it.1 <= self.first)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn can_send(&self) -> bool {
        self.first < self.committed
    }

    /// Whether no more input should be taken for now.
    pub(super) fn is_full(&self) -> bool {
        self.queue.len() > 4 * WINDOW || self.bytes > 32 << 20
    }

    /// What to send next, with the numbers. It has one output of a key at most, so that one which
    /// fails is not overtaken.
    pub(super) fn round(
        &self,
        log: u64,
        place_of: impl Fn(Option<&Broker>) -> usize,
    ) -> (Vec<u64>, Vec<Outgoing>) {
        let (mut keys, mut passed_over) = (HashSet::default(), 0);
        let (mut numbers, mut round) = (Vec::new(), Vec::new());
        for (number, unsent) in (self.first..self.committed).zip(&self.queue).take(WINDOW) {
            let Some(unsent) = unsent else { continue };
            if !keys.insert(unsent.key) {
                passed_over += 1;
                match passed_over < PASSED_OVER {
                    true => continue,
                    false => break,
                }
            }
            let mut message = unsent.message.clone();
            if message.id().is_none() {
                (message.headers).append(MESSAGE_ID_HEADER, format!("{log:016x}-{number}"));
            }
            (message.headers).insert(SENDER_HEADER, stamp(log, number, self.first));
            numbers.push(number);
            round.push(Outgoing {
                message,
                broker: place_of(unsent.broker.as_ref()),
                needs_stream: unsent.needs_stream,
                is_awaited: true,
                is_reply: true,
                delay: None,
            });
        }
        (numbers, round)
    }

    pub(super) fn confirm(&mut self, number: u64) {
        let place = number.checked_sub(self.first).map(|it| it as usize);
        if let Some(unsent) = place.and_then(|it| self.queue.get_mut(it)?.take()) {
            self.bytes -= unsent.message.weight();
        }
        while self.queue.pop_front_if(|it| it.is_none()).is_some() {
            self.first += 1;
        }
    }
}
