//! Finding the outputs of other entities that come a second time, however much later.
//!
//! Each output says which log sent it, its number there, and the first number that was not yet
//! confirmed. All before that were stored earlier, and so have been read here already.

use std::collections::BTreeSet;

use callboard_core::{BrokerError, Message, broker::Offset, key_hash};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{
    entries::{self, REPEAT, SENDER},
    log::Table,
};

pub(super) const SENDER_HEADER: &str = "x-callboard-sender";

pub(super) fn stamp(log: u64, number: u64, first_unconfirmed: u64) -> String {
    format!("{log:016x} {number} {first_unconfirmed}")
}

fn read_stamp(message: &Message) -> Option<(u64, u64, u64)> {
    let mut parts = message.headers.get_str(SENDER_HEADER)?.split(' ');
    let log = u64::from_str_radix(parts.next()?, 16).ok()?;
    // A stream that gathers others keeps the order of each, and not the order among them.
    let origin = message.headers.get_str("Nats-Stream-Source");
    let origin = origin.and_then(|it| it.split(' ').next());
    let sender = log ^ origin.map_or(0, |it| key_hash(it.as_bytes()).get());
    Some((
        sender,
        parts.next()?.parse().ok()?,
        parts.next()?.parse().ok()?,
    ))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Seen {
    /// Every number before this one.
    floor: u64,
    /// Sorted.
    above: Vec<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Senders {
    seen: HashMap<u64, Seen>,
    #[serde(skip)]
    changed: HashSet<u64>,
    /// Through here `seen` has every message, so one that is read again goes by `repeats`.
    pub(super) judged: Offset,
    repeats: BTreeSet<Offset>,
    #[serde(skip)]
    unsaved: Vec<Offset>,
}

impl Senders {
    pub(super) fn restore(table: &Table, judged: Offset) -> Result<Self, BrokerError> {
        let mut this = Self {
            judged,
            ..Self::default()
        };
        for (key, value) in table.of_kind(SENDER) {
            let sender = u64::from_be_bytes(entries::number(key)?);
            this.seen.insert(sender, entries::decode(value)?);
        }
        for (key, _) in table.of_kind(REPEAT) {
            this.repeats
                .insert(Offset::from_be_bytes(entries::number(key)?));
        }
        Ok(this)
    }

    #[inline]
    pub(super) fn is_repeat(&mut self, offset: Offset, message: &Message) -> bool {
        if offset <= self.judged {
            return self.repeats.contains(&offset);
        }
        let Some((sender, number, floor)) = read_stamp(message) else {
            return false;
        };
        self.judged = offset;
        let seen = self.seen.entry(sender).or_default();
        match seen.above.binary_search(&number) {
            Err(place) if number >= seen.floor => seen.above.insert(place, number),
            _ => {
                self.repeats.insert(offset);
                self.unsaved.push(offset);
                return true;
            }
        }
        if floor > seen.floor {
            seen.floor = floor;
            seen.above
                .drain(..seen.above.partition_point(|it| *it < floor));
        }
        self.changed.insert(sender);
        false
    }

    /// Adds what another partition of the same stream has seen. All of that came before the
    /// furthest that either has judged.
    pub(super) fn absorb(&mut self, other: &Self) {
        self.judged = self.judged.max(other.judged);
        self.repeats.extend(&other.repeats);
        self.unsaved.extend(&other.repeats);
        for (sender, theirs) in &other.seen {
            let seen = self.seen.entry(*sender).or_default();
            seen.floor = seen.floor.max(theirs.floor);
            let above = seen.above.iter().chain(&theirs.above).copied();
            let above = BTreeSet::from_iter(above.filter(|it| *it >= seen.floor));
            seen.above = Vec::from_iter(above);
            self.changed.insert(*sender);
        }
    }

    pub(super) fn commit(&mut self, table: &mut Table) {
        for sender in self.changed.drain() {
            let key = entries::key(SENDER, sender.to_be_bytes());
            table.put(&key, &entries::encode(&self.seen[&sender]));
        }
        for offset in self.unsaved.drain(..) {
            table.put(&entries::key(REPEAT, offset.to_be_bytes()), &[]);
        }
    }

    /// Forgets the repeats that are never read again.
    pub(super) fn forget_through(&mut self, floor: Offset, table: &mut Table) {
        for offset in self.repeats.extract_if(..=floor, |_| true) {
            table.remove(&entries::key(REPEAT, offset.to_be_bytes()));
        }
    }
}
