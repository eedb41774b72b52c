//! The JetStream messages that one feed holds, and must keep the server from giving to others.

use std::{collections::BTreeMap, mem};

use async_nats::Subject;
use callboard_core::Position;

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
    /// Whether a renewal round has passed it by already.
    is_aged: bool,
}

/// A message's sequence, and the time that tells its stream from a later one of the same name.
pub(super) type Place = (u64, u64);

pub(super) fn place(position: Position) -> Place {
    match position {
        Position::Stream {
            sequence,
            stored_at,
            ..
        } => (sequence, stored_at),
        _ => unreachable!("every JetStream message has a position"),
    }
}

/// In order, since messages come and go in order, which then touches little memory.
#[derive(Default)]
pub(super) struct Leases(BTreeMap<Place, Lease>);

impl Leases {
    /// Says whether the message is new. The server sends one again when renewals could not reach
    /// it, and that must not run the handler twice.
    pub(super) fn take(&mut self, position: Position, ack_subject: Subject) -> bool {
        let lease = Lease {
            ack_subject,
            is_aged: false,
        };
        self.0.insert(place(position), lease).is_none()
    }

    /// Ends a lease, and returns where to settle. No renewal can follow it, which matters because
    /// one would replace a retry's delay.
    pub(super) fn end(&mut self, position: Position) -> Option<Subject> {
        Some(self.0.remove(&place(position))?.ack_subject)
    }

    /// Forgets the messages of an earlier stream. The server goes by the sequence alone, so settling
    /// one would settle a message of the new stream.
    pub(super) fn end_before(&mut self, created: u64) {
        self.0.retain(|(_, stored_at), _| *stored_at >= created);
    }

    pub(super) fn end_all(&mut self) -> impl Iterator<Item = Subject> + use<> {
        mem::take(&mut self.0)
            .into_values()
            .map(|it| it.ack_subject)
    }

    /// The renewals of one round. A lease is left out of its first, which most never outlive.
    pub(super) fn renewals(&mut self) -> impl Iterator<Item = Subject> {
        let all = self.0.values_mut();
        let aged = all.filter_map(|lease| mem::replace(&mut lease.is_aged, true).then_some(lease));
        aged.map(|lease| lease.ack_subject.clone())
    }

    pub(super) fn has(&self, position: Position) -> bool {
        self.0.contains_key(&place(position))
    }

    pub(super) fn has_sequence(&self, sequence: u64) -> bool {
        self.0
            .range((sequence, 0)..=(sequence, u64::MAX))
            .next()
            .is_some()
    }

    /// How often the server has delivered a message that is held.
    pub(super) fn deliveries(&self, position: Position) -> Option<u32> {
        Some(Stamp::parse(&self.0.get(&place(position))?.ack_subject)?.deliveries)
    }

    /// How many of them are not later than `sequence`.
    pub(super) fn count_through(&self, sequence: u64) -> usize {
        self.0.len() - self.0.range((sequence.saturating_add(1), 0)..).count()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}

/// An acknowledgement subject without its five numbers.
pub(super) fn ack_prefix(subject: &str) -> &str {
    let names = if subject.matches('.').count() == 8 {
        4
    } else {
        6
    };
    let end = subject.match_indices('.').nth(names - 1);
    &subject[..end.map_or(0, |(index, _)| index + 1)]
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
        assert_eq!(ack_prefix("$JS.ACK.S.c.2.7.8.99.0"), "$JS.ACK.S.c.");
        assert_eq!(
            ack_prefix("$JS.ACK.d.h.S.c.2.7.8.99.0.x"),
            "$JS.ACK.d.h.S.c."
        );
        assert_eq!(Stamp::parse("_INBOX.abc"), None);
        assert_eq!(Stamp::parse("$JS.ACK.S.c.2.7.8.99"), None);
        assert_eq!(Stamp::parse("$JS.ACK.S.c.2.seven.8.99.0"), None);
        // Positions are equal whatever these two are.
        for subject in ["$JS.ACK.S.c.2.7.8.99.31", "$JS.ACK.d.h.S.c.2.7.8.99.31.x"] {
            let position = Stamp::parse(subject).unwrap().position;
            assert!(matches!(
                position,
                Position::Stream {
                    consumer_sequence: 8,
                    pending: 31,
                    ..
                }
            ));
        }
    }
}
