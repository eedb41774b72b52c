//! A delivery's way from queued through running to finished.

use std::{mem, num::NonZeroU64, sync::Arc, time::Duration};

use callboard_core::{
    HandlerOutcome, Message, Outcome, Received,
    publish::Outgoing,
    transport::{Delivery, Settlement, Verdict},
};
use tokio::time::Instant;

use super::{Acks, Mailbox, Queued, gate::Opening, timings::Sample};

/// One running call.
#[derive(Default)]
pub(super) struct Slot {
    /// Zero while the slot is free.
    serial: u64,
    seat: usize,
    deliveries: Vec<Queued>,
    /// Mostly set by the supervisor's watch, which spares each call a look at the clock.
    since: Option<Instant>,
    sample: Option<Sample>,
}

/// A worker's claim on a running call. It is void once the supervisor has taken that back.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ticket {
    slot: usize,
    serial: u64,
}

/// What a worker needs to make a call.
#[derive(Default)]
pub struct Call {
    pub(crate) ticket: Ticket,
    pub(crate) received: Vec<Received>,
}

/// How a call ended.
pub(crate) struct Ending {
    /// By place in the call, the messages that never reached the handler.
    pub(crate) early: Vec<(usize, Outcome)>,
    /// Of the other messages.
    pub(crate) outcome: HandlerOutcome,
    pub(crate) reply: Option<Box<Outgoing>>,
    /// When it first had to wait, if it did.
    pub(crate) since: Option<Instant>,
}

impl Ending {
    pub(crate) fn new(outcome: HandlerOutcome, since: Option<Instant>) -> Self {
        Self {
            early: Vec::new(),
            outcome,
            reply: None,
            since,
        }
    }
}

/// What is finished and not yet settled.
#[derive(Default)]
pub(crate) struct Outcomes {
    /// The usual case, already in the form that the feed takes.
    pub(crate) acked: Vec<Settlement>,
    /// The same, where the feed needs only their number.
    pub(crate) forgotten: usize,
    pub(crate) others: Vec<Finished>,
}

pub(crate) struct Finished {
    pub(crate) delivery: Delivery,
    pub(crate) outcome: Outcome,
    pub(crate) reply: Option<Box<Outgoing>>,
    pub(crate) since: Option<Instant>,
    /// The key that it still holds up.
    pub(crate) key: Option<NonZeroU64>,
}

impl Finished {
    pub(crate) fn new(delivery: Delivery, outcome: Outcome) -> Self {
        Self {
            delivery,
            outcome,
            reply: None,
            since: None,
            key: None,
        }
    }
}

impl Outcomes {
    pub(crate) fn is_empty(&self) -> bool {
        self.acked.is_empty() && self.forgotten == 0 && self.others.is_empty()
    }
}

impl From<Vec<Finished>> for Outcomes {
    fn from(others: Vec<Finished>) -> Self {
        Self {
            others,
            ..Self::default()
        }
    }
}

impl Mailbox {
    /// Moves the next delivery, or batch, to running if it may start on this seat.
    #[inline]
    pub(crate) fn start(&mut self, seat: usize, call: &mut Call) -> bool {
        let workers = self.gate.workers();
        if self.running() >= workers
            || !self.seats.has_room(seat, workers)
            || self.opening() != Opening::Now
        {
            return false;
        }
        self.started += 1;
        if self.ready.len() < self.gate.batch && self.keys.is_none() {
            self.arrivals
                .unpack(self.gate.batch.max(32), &mut self.ready);
        }
        self.seats.took(seat);
        let index = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        let slot = &mut self.slots[index];
        while let Some(mut queued) = self.ready.pop_front() {
            self.queued_bytes -= queued.weight;
            let (delivery, is_alone) = (&mut queued.delivery, queued.is_alone);
            call.received.push(Received::new(
                delivery
                    .loan
                    .take()
                    .unwrap_or_else(|| delivery.message.clone()),
                delivery.attempt,
                queued.key,
            ));
            slot.deliveries.push(queued);
            if slot.deliveries.len() >= self.gate.batch
                || is_alone
                || self.ready.front().is_some_and(|it| it.is_alone)
            {
                break;
            }
        }
        (slot.serial, slot.seat) = (self.started, seat);
        slot.since = self.gate.started(self.started, slot.deliveries.len());
        slot.sample = self.timings.started(slot.deliveries[0].arrived);
        call.ticket = Ticket {
            slot: index,
            serial: self.started,
        };
        true
    }

    /// Takes a call's references back, if they are to be dropped on the feed's thread.
    #[inline]
    pub(crate) fn return_loans(&mut self, call: &mut Call) {
        let slot = &mut self.slots[call.ticket.slot];
        if self.acks == Acks::Sent
            && slot.serial == call.ticket.serial
            && slot.deliveries.len() == call.received.len()
        {
            for (queued, received) in slot.deliveries.iter_mut().zip(call.received.drain(..)) {
                queued.delivery.loan = Some(received.message);
            }
        }
    }

    /// Moves a running call to finished. The ending of a void ticket is ignored.
    #[inline]
    pub(crate) fn finish(&mut self, ticket: Ticket, ending: &mut Ending) {
        if self.slots[ticket.slot].serial != ticket.serial {
            return;
        }
        let handled = self.slots[ticket.slot].deliveries.len() - ending.early.len();
        let is_plain = ending.outcome.is_ack() && ending.early.is_empty() && ending.reply.is_none();
        // Nothing says which element is to blame, so each gets a call of its own, at no cost.
        let isolates = handled > 1
            && matches!(
                ending.outcome.outcomes(),
                [Outcome::Panicked(_) | Outcome::Undecodable(_)]
            );
        let evidence = (handled > 0 && !isolates).then_some(&ending.outcome);
        let mut deliveries = self.vacate(ticket.slot, evidence);
        if is_plain && self.acks != Acks::Observed {
            for Queued { delivery, key, .. } in deliveries.drain(..) {
                if self.acks == Acks::Counted {
                    self.outcomes.forgotten += 1;
                } else {
                    self.outcomes.acked.push(Settlement {
                        delivery,
                        verdict: Verdict::Ack,
                    });
                }
                self.release(key);
            }
        } else {
            self.finish_each(&mut deliveries, ending, isolates);
        }
        self.slots[ticket.slot].deliveries = deliveries;
    }

    fn finish_each(&mut self, deliveries: &mut Vec<Queued>, ending: &mut Ending, isolates: bool) {
        let mut early = ending.early.drain(..).peekable();
        let (mut handled, mut suspects) = (0, Vec::new());
        for (index, queued) in deliveries.drain(..).enumerate() {
            let outcome = match early.next_if(|(place, _)| *place == index) {
                Some((_, outcome)) => outcome,
                None if isolates => {
                    suspects.push(Queued {
                        is_alone: true,
                        ..queued
                    });
                    continue;
                }
                None => {
                    handled += 1;
                    ending.outcome.of(handled - 1).clone()
                }
            };
            let (mut key, mut reply) = (queued.key, None);
            if outcome == Outcome::Ack {
                self.release(key.take());
                reply = ending.reply.take();
            }
            self.outcomes.others.push(Finished {
                delivery: queued.delivery,
                outcome,
                reply,
                since: ending.since,
                key,
            });
        }
        self.requeue(suspects);
    }

    #[inline]
    fn release(&mut self, key: Option<NonZeroU64>) {
        if let (Some(key), Some(keys)) = (key, &mut self.keys) {
            keys.release(key, &mut self.ready);
        }
    }

    /// Frees a slot, which voids its ticket, and returns its deliveries.
    #[inline]
    fn vacate(&mut self, index: usize, outcome: Option<&HandlerOutcome>) -> Vec<Queued> {
        let is_full = self.running() >= self.gate.workers() && self.startable() > 0;
        let slot = &mut self.slots[index];
        self.gate
            .ended(mem::take(&mut slot.serial), slot.since, outcome, is_full);
        if let Some(sample) = slot.sample {
            self.timings.ended(sample);
        }
        self.seats.freed(slot.seat);
        self.free_slots.push(index);
        mem::take(&mut slot.deliveries)
    }

    fn requeue(&mut self, deliveries: Vec<Queued>) {
        for queued in deliveries.into_iter().rev() {
            self.queued_bytes += queued.weight;
            self.ready.push_front(queued);
        }
    }

    /// The deliveries of one seat's calls, or of all, in the order that they started.
    fn abandon(&mut self, seat: Option<usize>) -> Vec<Queued> {
        let is_wanted = |slot: &Slot| slot.serial != 0 && seat.is_none_or(|seat| seat == slot.seat);
        let mut calls: Vec<_> = (0..self.slots.len())
            .filter(|index| is_wanted(&self.slots[*index]))
            .collect();
        calls.sort_by_key(|index| self.slots[*index].serial);
        calls
            .into_iter()
            .flat_map(|index| self.vacate(index, None))
            .collect()
    }

    pub(crate) fn take_running(&mut self) -> Vec<Delivery> {
        self.abandon(None)
            .into_iter()
            .map(|queued| queued.delivery)
            .collect()
    }

    /// Puts what a dead consumer was running back at the head of the queue.
    pub(crate) fn requeue_running(&mut self, seat: usize) {
        let deliveries = self.abandon(Some(seat));
        self.requeue(deliveries);
    }

    pub(crate) fn take_outcomes(&mut self) -> Outcomes {
        self.timings.end_turn(self.started);
        let acked = Vec::with_capacity(self.outcomes.acked.len());
        mem::replace(
            &mut self.outcomes,
            Outcomes {
                acked,
                ..Outcomes::default()
            },
        )
    }

    /// Notes the age of each running call, and ends those older than `limit` plus `grace`.
    pub(crate) fn age_calls(&mut self, now: Instant, limit: Option<Duration>, grace: Duration) {
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            if slot.serial == 0 {
                continue;
            }
            let since = *slot.since.get_or_insert(now);
            let ticket = Ticket {
                slot: index,
                serial: slot.serial,
            };
            if let Some(limit) = limit.filter(|limit| now - since > *limit + grace) {
                self.finish(
                    ticket,
                    &mut Ending::new(Outcome::TimedOut(limit).into(), Some(since)),
                );
            }
        }
    }

    /// The call that has run longest: since when, as far as the watch has seen, and on what.
    pub(crate) fn oldest_call(&self) -> Option<(Instant, Arc<Message>)> {
        let calls = self.slots.iter().filter(|slot| slot.serial != 0);
        let oldest = calls.min_by_key(|slot| slot.serial)?;
        Some((
            oldest.since?,
            oldest.deliveries.first()?.delivery.message.clone(),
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
