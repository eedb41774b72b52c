//! What becomes of the calls on a blocked thread.

use std::{mem, sync::Arc, time::Duration};

use callboard_core::{Message, Outcome, broker::Delivery};
use tokio::time::Instant;

use super::{
    Mailbox,
    activity::UserCode,
    calls::{CallId, Slot},
    consumers::ConsumerKind,
    outcomes::{CallResult, Finished},
    runs::{Assignment, Call},
};

/// The most threads that one consumer's calls are spread over, to find the one whose task blocks.
const MAX_DEDICATED: usize = 16;

/// What the supervisor has seen of a call while its thread was blocked.
#[derive(Default)]
pub(super) struct Blocking {
    is_culprit: bool,
    /// For how long something else blocked it, which does not count toward its timeout.
    held_up: Duration,
    /// How much of that its worker knows of.
    granted: Duration,
}

impl Mailbox {
    fn calls_on(&self, consumer: usize) -> Vec<usize> {
        self.calls(|slot| slot.consumer == consumer)
    }

    /// The call of a dedicated consumer that has only one, and so has spawned whatever runs there.
    pub(crate) fn dedicated_call(&self, consumer: usize) -> Option<UserCode> {
        match (self.consumers.kind(consumer), &self.calls_on(consumer)[..]) {
            (ConsumerKind::Dedicated, [only]) => Some(UserCode::Call(self.slots[*only].serial)),
            _ => None,
        }
    }

    /// Names what is handled by `code`, if that is still here.
    pub(crate) fn label(&self, code: UserCode) -> Option<String> {
        let UserCode::Call(serial) = code else {
            return Some(self.unkeyed_at(code)?.1.label());
        };
        let slot = self.slots.iter().find(|slot| slot.serial == serial)?;
        let first = slot.assignment.deliveries.first()?.message.label();
        Some(match slot.assignment.deliveries.len() {
            1 => first,
            size => format!("a batch of {size} that begins with {first}"),
        })
    }

    fn unkeyed_at(&self, code: UserCode) -> Option<(usize, &Arc<Message>)> {
        let messages = self.keys.as_ref()?.unkeyed.iter().map(|it| &it.message);
        (messages.enumerate()).find(|(_, message)| UserCode::key_of(message) == code)
    }

    /// Notes that the consumer's thread was blocked for `time` more. Returns how many of its calls
    /// that held up.
    pub(crate) fn note_block(
        &mut self,
        consumer: usize,
        culprit: Option<UserCode>,
        time: Duration,
    ) -> usize {
        let mut held_up = 0;
        for index in self.calls_on(consumer) {
            let slot = &mut self.slots[index];
            if culprit == Some(UserCode::Call(slot.serial)) {
                slot.blocking.is_culprit = true;
            } else {
                slot.blocking.held_up += time;
                held_up += 1;
            }
        }
        held_up
    }

    /// Whether a queued message waits for nothing but a thread.
    pub(crate) fn could_start(&self, now: Instant) -> bool {
        let is_open = !self.gate.is_paused && !self.gate.is_holding_back(now);
        is_open && self.queued() > 0 && self.running() < self.gate.workers()
    }

    /// How much longer than it knows a call may run, since others held it up.
    pub(crate) fn grant_time(&mut self, id: CallId) -> Duration {
        if !self.is_valid(id) {
            return Duration::ZERO;
        }
        let blocking = &mut self.slots[id.slot].blocking;
        blocking.held_up - mem::replace(&mut blocking.granted, blocking.held_up)
    }

    /// Whether a call may be made again in place. If so, it has its whole time limit once more.
    pub(crate) fn repeat(&mut self, id: CallId, now: Instant) -> bool {
        let may = self.is_valid(id) && !self.gate.is_halted() && !self.slots[id.slot].is_revoked;
        if may {
            let slot = &mut self.slots[id.slot];
            let age = slot.since.map_or(Duration::ZERO, |it| now - it);
            slot.blocking = Blocking {
                is_culprit: false,
                held_up: age,
                granted: age,
            };
        }
        may
    }

    /// Notes the age of each running call, and ends those that have blocked their thread and are
    /// older than `limit` plus `grace`. The others time themselves out. Says whether it ended any.
    pub(crate) fn age_calls(
        &mut self,
        now: Instant,
        limit: Option<Duration>,
        grace: Duration,
    ) -> bool {
        let running = self.running();
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            if slot.serial == 0 {
                continue;
            }
            let since = *slot.since.get_or_insert(now);
            let age = (now - since).saturating_sub(slot.blocking.held_up);
            let Some(limit) = limit.filter(|it| slot.blocking.is_culprit && age > *it + grace)
            else {
                continue;
            };
            let id = slot.id(index);
            if let Some(keys) = &mut self.keys {
                keys.block(id, &slot.assignment.deliveries);
            }
            if slot.assignment.deliveries.len() == 1 {
                let outcome = Outcome::TimedOut(limit).into();
                self.finish(id, &mut CallResult::new(outcome, Some(since)));
            } else {
                // As after a panic, nothing says which element is to blame.
                let mut batch = self.abandon(|slot| slot.serial == id.serial);
                batch.iter_mut().for_each(|it| it.is_alone = true);
                if let Some(keys) = &mut self.keys {
                    let weight = |it: &[Delivery]| it.iter().map(|it| it.weight).sum::<usize>();
                    self.queued_bytes += weight(&batch);
                    batch = batch.into_iter().filter_map(|it| keys.rerun(it)).collect();
                    self.queued_bytes -= weight(&batch);
                }
                self.requeue(batch.into_iter());
            }
        }
        self.running() < running
    }

    /// Lets the keys go on of calls that blocked past their timeouts, and can no longer be running:
    /// one of the consumer's, or with `None` all.
    pub(crate) fn unblock(&mut self, consumer: usize, serial: Option<u64>) {
        let has_returned =
            |id: CallId| id.consumer == consumer && serial.is_none_or(|it| it == id.serial);
        if let Some(keys) = &mut self.keys {
            keys.unblock(has_returned, &mut self.ready);
        }
    }

    /// Whether a call that has timed out still holds a key.
    pub(crate) fn has_blocked_keys(&self) -> bool {
        self.blocked_receipts().next().is_some()
    }

    /// Those of the deliveries in such calls.
    pub(crate) fn blocked_receipts(&self) -> impl Iterator<Item = u64> {
        self.keys.iter().flat_map(|it| it.blocked_receipts())
    }

    /// Ends the attempt of a message whose key function has blocked for `time`.
    pub(crate) fn time_out_key(&mut self, code: UserCode, time: Duration) {
        let index = self.unkeyed_at(code).map(|(index, _)| index);
        if let Some(delivery) = index.and_then(|it| self.keys.as_mut()?.unkeyed.remove(it)) {
            self.queued_bytes -= delivery.weight;
            self.push_finished(Finished::new(delivery, Outcome::TimedOut(time)));
        }
    }

    /// Puts the consumer's calls back at the head of the queue, but for the one that blocks.
    pub(crate) fn requeue_held_up(&mut self, consumer: usize, culprit: Option<UserCode>) {
        let is_held_up =
            |slot: &Slot| slot.consumer == consumer && culprit != Some(UserCode::Call(slot.serial));
        let deliveries = self.abandon(is_held_up);
        self.requeue(deliveries.into_iter());
    }

    /// Moves the consumer's calls to dedicated ones, as few to each as may be, and returns those.
    /// The calls keep their workers, and start again there.
    pub(crate) fn dedicate(&mut self, consumer: usize, now: Instant) -> Vec<usize> {
        let calls = self.calls_on(consumer);
        let consumers = (0..calls.len().min(MAX_DEDICATED))
            .map(|_| self.consumers.open(ConsumerKind::Dedicated));
        let consumers: Vec<_> = consumers.collect();
        for (index, new_consumer) in calls.into_iter().zip(consumers.iter().cycle()) {
            let slot = &mut self.slots[index];
            (slot.consumer, slot.since, slot.blocking) =
                (*new_consumer, Some(now), Blocking::default());
            self.consumers.freed(consumer);
            self.consumers.assign(*new_consumer, slot.id(index));
        }
        consumers
    }

    /// The next call that [`dedicate`](Self::dedicate) moved to this consumer.
    pub(super) fn start_assigned(&mut self, consumer: usize) -> Option<Call> {
        loop {
            let id = self.consumers.next_assigned(consumer)?;
            if self.is_valid(id) {
                let assignment = &mut self.slots[id.slot].assignment;
                let messages = Assignment::edit(assignment).len();
                return Some(Call::new(id, assignment.clone(), messages, self.gate.lease));
            }
        }
    }
}
