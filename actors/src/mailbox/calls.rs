//! A delivery's way from queued through running to finished.

use std::{mem, sync::Arc, task::Waker};

use callboard_core::{HandlerOutcome, Message, Outcome, broker::Delivery};
use tokio::time::Instant;

use super::{
    Mailbox, Step,
    blocked::Blocking,
    gate::Opening,
    outcomes::{CallResult, Finished},
    runs::{Assignment, Call, MAX_RUN_BYTES},
    timings::Timing,
};

/// One running call.
#[derive(Default)]
pub(super) struct Slot {
    /// Zero while the slot is free.
    pub(super) serial: u64,
    pub(super) consumer: usize,
    pub(super) assignment: Arc<Assignment>,
    /// Whether the assignment is a run of calls, and not the messages of one.
    pub(super) is_run: bool,
    /// Mostly set by the supervisor's watchdog, which spares each call a look at the clock.
    pub(super) since: Option<Instant>,
    pub(super) timing: Option<Timing>,
    pub(super) blocking: Blocking,
    /// Whether another replica has become the owner of any of its messages.
    pub(super) is_revoked: bool,
}

impl Slot {
    #[inline]
    pub(super) fn id(&self, index: usize) -> CallId {
        CallId {
            slot: index,
            serial: self.serial,
            consumer: self.consumer,
        }
    }
}

/// Names a running call. It is void once the supervisor has taken that call from its worker.
#[derive(Clone, Copy)]
pub(crate) struct CallId {
    pub(super) slot: usize,
    pub(crate) serial: u64,
    pub(super) consumer: usize,
}

impl Mailbox {
    /// A consumer that is not active neither finds keys nor takes from the queue.
    pub(super) fn inactive_step(&mut self, consumer: usize, waker: &Waker) -> Step {
        self.consumers.wait(consumer, waker, None);
        let wait = Step::Wait {
            is_drained: true,
            alarm: None,
            needs_recheck: false,
        };
        self.start_assigned(consumer).map_or(wait, Step::Call)
    }

    #[inline]
    pub(crate) fn is_valid(&self, id: CallId) -> bool {
        let slot = &self.slots[id.slot];
        slot.serial == id.serial && slot.consumer == id.consumer
    }

    /// Moves the next delivery, batch or run to running, if it may start on this consumer.
    #[inline]
    pub(super) fn start(&mut self, consumer: usize) -> Option<Call> {
        let workers = self.gate.workers();
        if self.running() >= workers
            || !self.consumers.has_room(consumer, workers)
            || self.opening() != Opening::Now
        {
            return None;
        }
        if self.gate.breaker_is_open() {
            self.choose_probe();
        }
        let calls = match self.gate.allows_runs() {
            true => self.runs.length(self.startable(), workers),
            false => 1,
        };
        let count = self.claim(calls);
        self.started += 1;
        self.consumers.took(consumer);
        let index = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        let arrived = self.ready[0].arrived;
        let slot = &mut self.slots[index];
        Assignment::edit(&mut slot.assignment).extend(self.ready.drain(..count));
        (slot.serial, slot.consumer, slot.is_run) = (self.started, consumer, calls > 1);
        self.runs.open += usize::from(slot.is_run);
        let messages = if slot.is_run { 1 } else { count };
        slot.since = self.gate.started(self.started, messages);
        slot.timing = self.timings.started(arrived, slot.is_run);
        (slot.blocking, slot.is_revoked) = (Blocking::default(), false);
        Some(Call::new(
            slot.id(index),
            slot.assignment.clone(),
            messages,
            self.gate.lease,
        ))
    }

    /// How many at the head of `ready` make up the next calls. Their bytes no longer count as queued.
    #[inline]
    fn claim(&mut self, calls: usize) -> usize {
        let wanted = calls * self.gate.batch;
        if self.ready.len() < wanted && self.keys.is_none() {
            (self.arrivals).unpack((wanted - self.ready.len()).max(32), &mut self.ready);
        }
        let wanted = self.gate.fitting(wanted, &self.ready);
        let (mut count, mut weight) = (0, 0);
        for delivery in self.ready.iter().take(wanted) {
            if count > 0 && (delivery.is_alone || (calls > 1 && weight > MAX_RUN_BYTES)) {
                break;
            }
            (count, weight) = (count + 1, weight + delivery.weight);
            if delivery.is_alone {
                break;
            }
        }
        self.queued_bytes -= weight;
        count
    }

    /// Moves a running call to finished. The result of a void id is ignored.
    #[inline]
    pub(super) fn finish(&mut self, id: CallId, result: &mut CallResult) {
        if !self.is_valid(id) {
            return self.unblock(id.consumer, Some(id.serial));
        }
        self.cut(id.slot);
        let handled = self.slots[id.slot].assignment.deliveries.len() - result.early.len();
        // Nothing says which element is to blame, so each gets a call of its own, at no cost.
        let splits = handled > 1
            && matches!(
                result.outcome.outcomes(),
                [Outcome::Panicked(_) | Outcome::Undecodable(_)]
            );
        self.free_slot(id.slot, (handled > 0 && !splits).then_some(&result.outcome));
        let deliveries = Assignment::edit(&mut self.slots[id.slot].assignment);
        if !result.is_plain() {
            self.runs.broke();
        } else if let Some(only) = deliveries.pop_if(|_| handled == 1) {
            return self.push_finished(Finished::new(only, Outcome::Ack));
        }
        let mut deliveries = mem::take(deliveries);
        self.finish_each(&mut deliveries, result, splits);
        *Assignment::edit(&mut self.slots[id.slot].assignment) = deliveries;
    }

    fn finish_each(
        &mut self,
        deliveries: &mut Vec<Delivery>,
        result: &mut CallResult,
        splits: bool,
    ) {
        let mut early = result.early.drain(..).peekable();
        let (mut handled, mut alone) = (0, Vec::new());
        for (index, mut delivery) in deliveries.drain(..).enumerate() {
            let outcome = match early.next_if(|(place, _)| *place == index) {
                Some((_, outcome)) => outcome,
                None if splits => {
                    delivery.is_alone = true;
                    alone.push(delivery);
                    continue;
                }
                None => {
                    handled += 1;
                    result.outcome.of(handled - 1).clone()
                }
            };
            let reply = result.reply.take_if(|_| outcome == Outcome::Ack);
            self.push_finished(Finished {
                delivery,
                outcome,
                reply,
                since: result.since,
            });
        }
        self.requeue(alone.into_iter());
    }

    /// Frees a slot, which voids its id. Its deliveries are left to be taken.
    #[inline]
    fn free_slot(&mut self, index: usize, outcome: Option<&HandlerOutcome>) {
        let is_full = self.running() >= self.gate.workers() && self.startable() > 0;
        let slot = &mut self.slots[index];
        let (serial, deliveries) = (mem::take(&mut slot.serial), &slot.assignment.deliveries);
        (self.gate).ended(serial, slot.since, outcome, deliveries, is_full);
        if let Some(timing) = slot.timing {
            self.runs.took(self.timings.ended(timing));
        }
        self.consumers.freed(slot.consumer);
        self.free_slots.push(index);
    }

    pub(super) fn requeue(&mut self, deliveries: impl DoubleEndedIterator<Item = Delivery>) {
        for delivery in deliveries.rev() {
            self.queued_bytes += delivery.weight;
            self.ready.push_front(delivery);
        }
    }

    /// The slots of some of the running calls, in the order that they started.
    pub(super) fn calls(&self, is_wanted: impl Fn(&Slot) -> bool) -> Vec<usize> {
        let slots = self.slots.iter().enumerate();
        let wanted = slots.filter(|(_, slot)| slot.serial != 0 && is_wanted(slot));
        let mut calls: Vec<_> = wanted.map(|(index, _)| index).collect();
        calls.sort_by_key(|index| self.slots[*index].serial);
        calls
    }

    /// The deliveries of some of the running calls, in the order that they started.
    pub(super) fn abandon(&mut self, is_wanted: impl Fn(&Slot) -> bool) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        for index in self.calls(is_wanted) {
            self.free_slot(index, None);
            deliveries.append(Assignment::edit(&mut self.slots[index].assignment));
        }
        deliveries
    }

    /// Takes those that have not started, and keeps the others from being [repeated](Self::repeat).
    pub(crate) fn revoke(&mut self, is_lost: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        for slot in self.slots.iter_mut().filter(|it| it.serial != 0) {
            slot.is_revoked |= slot.assignment.deliveries.iter().any(&is_lost);
        }
        self.take_queued(is_lost)
    }

    pub(crate) fn take_running(&mut self) -> Vec<Delivery> {
        self.abandon(|_| true)
    }

    /// Puts what a dead consumer was running back at the head of the queue.
    pub(crate) fn requeue_running(&mut self, consumer: usize) {
        self.consumers.end_keys(consumer);
        self.unblock(consumer, None);
        self.requeue_held_up(consumer, None);
    }

    pub(crate) fn take_finished(&mut self) -> Vec<Finished> {
        self.timings.end_slice(self.started);
        let next = Vec::with_capacity(self.finished.len());
        mem::replace(&mut self.finished, next)
    }

    /// The call that has run longest: since when, as far as the watchdog has seen, and on what.
    pub(crate) fn oldest_call(&self) -> Option<(Instant, Arc<Message>)> {
        let calls = self.slots.iter().filter(|slot| slot.serial != 0);
        let oldest = calls.min_by_key(|slot| slot.serial)?;
        Some((
            oldest.since?,
            oldest.assignment.deliveries.first()?.message.clone(),
        ))
    }

    /// Calls in progress.
    #[inline]
    pub(crate) fn running(&self) -> usize {
        self.slots.len() - self.free_slots.len()
    }

    /// How many calls have ever started.
    pub(crate) fn started(&self) -> u64 {
        self.started
    }
}
