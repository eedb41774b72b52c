//! A delivery's way from queued through running to finished.

use std::{mem, sync::Arc, task::Waker};

use callboard_core::{HandlerOutcome, Message, Outcome, transport::Delivery};
use tokio::time::Instant;

use super::{
    Mailbox, Step,
    blocked::Blocking,
    gate::Opening,
    outcomes::{Ending, Finished, Outcomes, release},
    runs::{self, Call, Share},
    timings::Sample,
};
use crate::since::Since;

/// One running call.
#[derive(Default)]
pub(super) struct Slot {
    /// Zero while the slot is free.
    pub(super) serial: u64,
    pub(super) seat: usize,
    pub(super) share: Arc<Share>,
    /// Whether the share is a run of calls, and not the messages of one.
    pub(super) is_run: bool,
    /// Mostly set by the supervisor's watch, which spares each call a look at the clock.
    pub(super) since: Option<Instant>,
    pub(super) sample: Option<Sample>,
    pub(super) blocking: Blocking,
}

impl Slot {
    #[inline]
    pub(super) fn ticket(&self, index: usize) -> Ticket {
        Ticket {
            slot: index,
            serial: self.serial,
            seat: self.seat,
        }
    }
}

/// A worker's claim on a running call. It is void once the supervisor has taken that back.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub(super) slot: usize,
    pub(crate) serial: u64,
    seat: usize,
}

impl Mailbox {
    /// A seat that is not active neither sorts nor takes from the queue.
    pub(super) fn inactive_step(&mut self, seat: usize, consumer: &Waker) -> Step {
        self.seats.wait(seat, consumer, None);
        let wait = Step::Wait {
            is_dry: true,
            alarm: None,
            has_overdue: false,
        };
        self.start_assigned(seat).map_or(wait, Step::Call)
    }

    #[inline]
    pub(crate) fn is_valid(&self, ticket: Ticket) -> bool {
        let slot = &self.slots[ticket.slot];
        slot.serial == ticket.serial && slot.seat == ticket.seat
    }

    /// Moves the next delivery, batch or run to running, if it may start on this seat.
    #[inline]
    pub(crate) fn start(&mut self, seat: usize) -> Option<Call> {
        let workers = self.gate.workers();
        if self.running() >= workers
            || !self.seats.has_room(seat, workers)
            || self.opening() != Opening::Now
        {
            return None;
        }
        if self.gate.breaker_is_open() {
            self.choose_probe();
        }
        let (startable, seats) = (self.startable(), self.seats.active());
        let calls = match self.gate.allows_runs() && !self.is_observed {
            true => self.runs.length(startable, workers, seats),
            false => 1,
        };
        let count = self.claim(calls);
        self.started += 1;
        self.seats.took(seat);
        let index = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        let arrived = self.ready[0].arrived;
        let slot = &mut self.slots[index];
        Share::edit(&mut slot.share).extend(self.ready.drain(..count));
        (slot.serial, slot.seat, slot.is_run) = (self.started, seat, calls > 1);
        self.runs.open += usize::from(slot.is_run);
        let messages = if slot.is_run { 1 } else { count };
        slot.since = self.gate.started(self.started, messages);
        slot.sample = self.timings.started(arrived, slot.is_run);
        slot.blocking = Blocking::default();
        Some(Call::new(slot.ticket(index), slot.share.clone(), messages))
    }

    /// How many at the head of `ready` make up the next calls. Their bytes no longer count as queued.
    #[inline]
    fn claim(&mut self, calls: usize) -> usize {
        let wanted = calls * self.gate.batch;
        if self.ready.len() < wanted && self.keys.is_none() {
            // What is left over may go to another seat, and is then in the wrong core's cache.
            let least = if self.seats.active() == 1 { 32 } else { 1 };
            (self.arrivals).unpack((wanted - self.ready.len()).max(least), &mut self.ready);
        }
        let wanted = self.gate.fitting(wanted, &self.ready);
        let (mut count, mut weight) = (0, 0);
        for delivery in self.ready.iter().take(wanted) {
            if count > 0 && (delivery.is_alone || (calls > 1 && weight > runs::MAX_BYTES)) {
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

    /// Moves a running call to finished. The ending of a void ticket is ignored.
    #[inline]
    pub(crate) fn finish(&mut self, ticket: Ticket, ending: &mut Ending) {
        if !self.is_valid(ticket) {
            return;
        }
        self.cut(ticket.slot);
        self.runs.calls_wait = ending.since.is_some();
        let handled = self.slots[ticket.slot].share.deliveries.len() - ending.early.len();
        // Nothing says which element is to blame, so each gets a call of its own, at no cost.
        let isolates = handled > 1
            && matches!(
                ending.outcome.outcomes(),
                [Outcome::Panicked(_) | Outcome::Undecodable(_)]
            );
        self.vacate(
            ticket.slot,
            (handled > 0 && !isolates).then_some(&ending.outcome),
        );
        let deliveries = Share::edit(&mut self.slots[ticket.slot].share);
        if ending.is_plain() && !self.is_observed {
            (self.outcomes).acknowledge(deliveries.drain(..), &mut self.keys, &mut self.ready);
        } else {
            self.runs.broke();
            let mut deliveries = mem::take(deliveries);
            self.finish_each(&mut deliveries, ending, isolates);
            *Share::edit(&mut self.slots[ticket.slot].share) = deliveries;
        }
    }

    fn finish_each(&mut self, deliveries: &mut Vec<Delivery>, ending: &mut Ending, isolates: bool) {
        let mut early = ending.early.drain(..).peekable();
        let (mut handled, mut suspects) = (0, Vec::new());
        for (index, mut delivery) in deliveries.drain(..).enumerate() {
            let outcome = match early.next_if(|(place, _)| *place == index) {
                Some((_, outcome)) => outcome,
                None if isolates => {
                    delivery.is_alone = true;
                    suspects.push(delivery);
                    continue;
                }
                None => {
                    handled += 1;
                    ending.outcome.of(handled - 1).clone()
                }
            };
            // A feed may bring this very delivery back for a retry.
            delivery.is_alone = false;
            let mut reply = None;
            if outcome == Outcome::Ack {
                release(&mut delivery, &mut self.keys, &mut self.ready);
                reply = ending.reply.take();
            }
            self.outcomes.others.push(Finished {
                delivery,
                outcome,
                reply,
                since: ending.since.as_ref().map(Since::get),
            });
        }
        self.requeue(suspects.into_iter());
    }

    /// Frees a slot, which voids its ticket. Its deliveries are left to be taken.
    #[inline]
    fn vacate(&mut self, index: usize, outcome: Option<&HandlerOutcome>) {
        let is_full = self.running() >= self.gate.workers() && self.startable() > 0;
        let slot = &mut self.slots[index];
        let (serial, deliveries) = (mem::take(&mut slot.serial), &slot.share.deliveries);
        (self.gate).ended(serial, slot.since, outcome, deliveries, is_full);
        if let Some(sample) = slot.sample {
            self.runs.took(self.timings.ended(sample));
        }
        self.seats.freed(slot.seat);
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
        self.cut_runs();
        let mut deliveries = Vec::new();
        for index in self.calls(is_wanted) {
            self.vacate(index, None);
            deliveries.append(Share::edit(&mut self.slots[index].share));
        }
        deliveries
    }

    pub(crate) fn take_running(&mut self) -> Vec<Delivery> {
        self.abandon(|_| true)
    }

    /// Puts what a dead consumer was running back at the head of the queue.
    pub(crate) fn requeue_running(&mut self, seat: usize) {
        self.seats.end_sorting(seat);
        self.requeue_held_up(seat, None);
    }

    pub(crate) fn take_outcomes(&mut self) -> Outcomes {
        self.timings.end_turn(self.started);
        let acked = Vec::with_capacity(self.outcomes.acked.len());
        let others = Vec::with_capacity(self.outcomes.others.len());
        mem::replace(
            &mut self.outcomes,
            Outcomes {
                finished: 0,
                acked,
                others,
            },
        )
    }

    /// The call that has run longest: since when, as far as the watch has seen, and on what.
    pub(crate) fn oldest_call(&self) -> Option<(Instant, Arc<Message>)> {
        let calls = self.slots.iter().filter(|slot| slot.serial != 0);
        let oldest = calls.min_by_key(|slot| slot.serial)?;
        Some((
            oldest.since?,
            oldest.share.deliveries.first()?.message.clone(),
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
