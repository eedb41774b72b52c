//! The stored form of a topic's progress.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::protocol::entry::EntryId;

const FORMAT: u32 = 1;

/// The broker's `ack_set`, with a bit for each unfinished message. It is empty if none has finished.
pub(crate) type AckSet = Vec<i64>;
/// That of an entry with no unfinished message.
pub(crate) const FINISHED: &[i64] = &[0];

/// The entries that the broker may still have, up to a finished one. It has none of the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProgressNote {
    format: u32,
    /// Of two notes on one topic, the higher stands.
    pub(crate) version: u64,
    last: (u64, u64),
    /// In the topic's order.
    pub(super) runs: VecDeque<Run>,
}

/// A ledger, its entries from one up to another, and the `ack_set` of each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Run(u64, u64, u64, pub(super) AckSet);

impl Run {
    pub(super) fn of(id: EntryId, ack_set: &[i64]) -> Self {
        Self(id.ledger, id.entry, id.entry, ack_set.to_vec())
    }

    pub(super) fn first(&self) -> EntryId {
        let (ledger, entry) = (self.0, self.1);
        EntryId { ledger, entry }
    }

    pub(super) fn last(&self) -> EntryId {
        let (ledger, entry) = (self.0, self.2);
        EntryId { ledger, entry }
    }

    pub(super) fn start_after(&mut self, id: EntryId) {
        self.1 = id.entry + 1;
    }

    fn weight(&self) -> usize {
        40 + 20 * self.3.len()
    }
}

impl ProgressNote {
    /// It must fit one entry, with room to spare under the broker's default limit.
    const MAX_WEIGHT: usize = 2 << 20;

    /// Lists `runs` up to `last`, or as far as there is room.
    pub(super) fn new(version: u64, mut last: EntryId, mut runs: Vec<Run>) -> Self {
        runs.sort_unstable_by_key(Run::first);
        let (mut joined, mut weight) = (VecDeque::<Run>::new(), 0);
        for run in runs {
            match joined.back_mut() {
                _ if run.first() > last => break,
                Some(it) if (it.0, it.2 + 1, &it.3) == (run.0, run.1, &run.3) => it.2 = run.2,
                Some(it) if weight > Self::MAX_WEIGHT => {
                    last = it.last();
                    break;
                }
                _ => {
                    weight += run.weight();
                    joined.push_back(run);
                }
            }
        }
        Self {
            format: FORMAT,
            version,
            last: (last.ledger, last.entry),
            runs: joined,
        }
    }

    pub(super) fn last(&self) -> EntryId {
        let (ledger, entry) = self.last;
        EntryId { ledger, entry }
    }

    /// About its size in bytes.
    pub(crate) fn weight(&self) -> usize {
        self.runs.iter().map(Run::weight).sum()
    }

    pub(crate) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("numbers always have a JSON form")
    }

    pub(crate) fn from_json(json: &[u8]) -> Option<Self> {
        let note = serde_json::from_slice::<Self>(json).ok();
        note.filter(|it| it.format == FORMAT)
    }
}
