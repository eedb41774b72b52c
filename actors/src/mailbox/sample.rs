//! The mailbox's part of a [`Sample`].

use std::time::Duration;

use tokio::time::Instant;

use super::{Mailbox, admission::MAX_BYTES, calls::Slot};
use crate::health::{Bottleneck, Sample};

const LONG_CALL: Duration = Duration::from_secs(1);

impl Mailbox {
    /// Makes room for other keys than those of long calls. Says whether it has.
    pub(crate) fn put_long_calls_aside(&mut self, now: Instant) -> bool {
        let Some(keys) = &mut self.keys else {
            return false;
        };
        let is_long =
            |it: &&Slot| it.serial != 0 && it.since.is_some_and(|it| now - it >= LONG_CALL);
        let deliveries = self
            .slots
            .iter()
            .filter(is_long)
            .flat_map(|it| &it.assignment.deliveries);
        deliveries
            .filter_map(|it| it.key)
            .filter(|key| keys.put_aside(*key))
            .count()
            > 0
    }

    /// `has_backlog` says that messages wait at the broker.
    pub(crate) fn sample(&mut self, has_backlog: bool, now: Instant) -> Sample {
        let (queued, parked, workers) = (self.queued(), self.parked(), self.gate.workers());
        let is_full = parked > 0
            && queued + self.running() == 0
            && (has_backlog || self.queued_bytes >= self.max_bytes.unwrap_or(MAX_BYTES));
        let mut sample = Sample {
            waiting: match self.gate.is_filling_batch(queued, now) {
                true => self.set_aside() as u64,
                false => (queued + parked) as u64,
            },
            in_mailbox: (queued + parked) as u64,
            workers,
            batch: self.gate.batch,
            held_key: self.keys.as_ref().and_then(|keys| keys.held(is_full, now)),
            is_full,
            limit: match self.gate.rate_reached(now) {
                _ if self.running() >= workers => Bottleneck::Workers(workers),
                Some(rate) => Bottleneck::Rate(rate),
                None if queued > 0 => Bottleneck::Workers(workers),
                None => Bottleneck::Broker,
            },
            is_halted: self.gate.is_paused || self.gate.stands_by || self.gate.breaker_is_open(),
            ..Sample::default()
        };
        for index in self.calls(|_| true) {
            let slot = &mut self.slots[index];
            let age = now.saturating_duration_since(*slot.since.get_or_insert(now));
            let mut keys = slot.assignment.deliveries.iter().filter_map(|it| it.key);
            if keys.any(|key| {
                self.keys
                    .as_ref()
                    .is_some_and(|it| it.parked_behind(key) > 0)
            }) {
                sample.blocking_call.get_or_insert(age);
            }
            sample.in_mailbox += slot.assignment.deliveries.len() as u64;
            sample.calls.push(age);
        }
        sample.oldest_message = self.oldest_call().map(|(_, message)| message.label());
        sample
    }
}
