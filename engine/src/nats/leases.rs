//! The JetStream messages that one feed holds, and must keep the server from giving to others.

use std::{collections::hash_map::Entry, time::Duration};

use async_nats::Subject;
use bytes::Bytes;
use callboard_core::{MAX_DELAY, Position, transport::Verdict};
use foldhash::HashMap;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

/// What a message's acknowledgement subject says of it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    pub(super) deliveries: u32,
    pub(super) position: Position,
}

impl Stamp {
    /// Reads `$JS.ACK.[domain.account.]stream.consumer.deliveries.sequence.consumer sequence.time.pending`.
    pub(super) fn parse(subject: &str) -> Option<Self> {
        let mut tokens = [""; 9];
        let count = tokens
            .iter_mut()
            .zip(subject.strip_prefix("$JS.ACK.")?.split(['.']))
            .map(|(slot, token)| *slot = token)
            .count();
        let first = match count {
            7 => 2,
            9 => 4,
            _ => return None,
        };
        let number = |index: usize| tokens[first + index].parse::<u64>().ok();
        Some(Self {
            deliveries: number(0)?.try_into().unwrap_or(u32::MAX),
            position: Position::Stream {
                sequence: number(1)?,
                stored_at: number(3)?,
                consumer_sequence: number(2)?,
                pending: number(4)?,
            },
        })
    }
}

struct Lease {
    ack_subject: Subject,
    position: Position,
    /// Whether a renewal round has passed it by already.
    is_aged: bool,
}

#[derive(Default)]
pub(super) struct Leases {
    held: SlotMap<DefaultKey, Lease>,
    by_position: HashMap<Position, DefaultKey>,
}

impl Leases {
    /// Returns a receipt, or `None` for a message that is held already. The server sends one again
    /// when renewals could not reach it, and that must not run the handler twice.
    pub(super) fn take(&mut self, position: Position, ack_subject: Subject) -> Option<u64> {
        let lease = Lease {
            ack_subject,
            position,
            is_aged: false,
        };
        match self.by_position.entry(position) {
            Entry::Occupied(known) => {
                self.held[*known.get()] = lease;
                None
            }
            Entry::Vacant(unknown) => Some(unknown.insert(self.held.insert(lease)).data().as_ffi()),
        }
    }

    /// Ends a lease, and returns what to send. No renewal can follow it, which matters because one
    /// would replace a retry's delay.
    pub(super) fn settle(&mut self, receipt: u64, verdict: Verdict) -> Option<(Subject, Bytes)> {
        let lease = self.held.remove(KeyData::from_ffi(receipt).into())?;
        self.by_position.remove(&lease.position);
        let body = match verdict {
            // The same as `+ACK`, and cheaper at both ends.
            Verdict::Ack => Bytes::new(),
            // With no reason: servers before 2.10.4 ignore one that has.
            Verdict::Terminate => Bytes::from_static(b"+TERM"),
            Verdict::HandBack | Verdict::Retry(Duration::ZERO) => Bytes::from_static(b"-NAK"),
            Verdict::Retry(delay) | Verdict::Redeliver(delay) => {
                format!("-NAK {{\"delay\":{}}}", delay.min(MAX_DELAY).as_nanos()).into()
            }
        };
        Some((lease.ack_subject, body))
    }

    /// The renewals of one round. A lease is left out of its first, which most never outlive.
    pub(super) fn renewals(&mut self) -> Vec<(Subject, Bytes)> {
        let aged = self
            .held
            .values_mut()
            .filter_map(|lease| std::mem::replace(&mut lease.is_aged, true).then_some(lease));
        aged.map(|lease| (lease.ack_subject.clone(), Bytes::from_static(b"+WPI")))
            .collect()
    }

    pub(super) fn receipts(&self) -> Vec<u64> {
        self.held.keys().map(|key| key.data().as_ffi()).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.held.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_ack_subject_are_read() {
        let stamp = Some(Stamp {
            deliveries: 2,
            position: Position::Stream {
                sequence: 7,
                stored_at: 99,
                consumer_sequence: 8,
                pending: 0,
            },
        });
        assert_eq!(Stamp::parse("$JS.ACK.S.c.2.7.8.99.0"), stamp);
        assert_eq!(Stamp::parse("$JS.ACK._.hash.S.c.2.7.8.99.0"), stamp);
        assert_eq!(Stamp::parse("$JS.ACK.hub.hash.S.c.2.7.8.99.0.extra"), stamp);
        assert_eq!(Stamp::parse("_INBOX.abc"), None);
    }
}
