//! What becomes of the calls on a blocked thread.

use std::{mem, sync::Arc, time::Duration};

use callboard_core::{Message, Outcome};
use tokio::time::Instant;

use super::{
    Call, Ending, Finished, Mailbox,
    calls::{Slot, Ticket},
    runs::Share,
    seats::Kind,
};
use crate::activity::Place;

/// The most threads that one seat's calls are spread over, to find the one whose task blocks.
const MAX_ISOLATED: usize = 16;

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
    fn calls_on(&self, seat: usize) -> Vec<usize> {
        self.calls(|slot| slot.seat == seat)
    }

    /// The call of an isolated seat that has only one, and so has spawned whatever runs there.
    pub(crate) fn isolated_call(&self, seat: usize) -> Option<Place> {
        match (self.seats.kind(seat), &self.calls_on(seat)[..]) {
            (Kind::Isolated, [only]) => Some(Place::Call(self.slots[*only].serial)),
            _ => None,
        }
    }

    /// Names what is handled at `place`, if that is still here.
    pub(crate) fn label(&mut self, place: Place) -> Option<String> {
        let Place::Call(serial) = place else {
            return Some(self.unsorted_at(place)?.1.label());
        };
        self.cut_runs();
        let slot = self.slots.iter().find(|slot| slot.serial == serial)?;
        let first = slot.share.deliveries.first()?.message.label();
        Some(match slot.share.deliveries.len() {
            1 => first,
            size => format!("a batch of {size} that begins with {first}"),
        })
    }

    fn unsorted_at(&self, place: Place) -> Option<(usize, &Arc<Message>)> {
        let messages = self.keys.as_ref()?.unsorted.iter().map(|it| &it.message);
        (messages.enumerate()).find(|(_, message)| Place::key_of(message) == place)
    }

    /// Notes that the seat's thread was blocked for `time` more. Returns how many of its calls
    /// that held up.
    pub(crate) fn note_block(
        &mut self,
        seat: usize,
        culprit: Option<Place>,
        time: Duration,
    ) -> usize {
        let mut held_up = 0;
        for index in self.calls_on(seat) {
            let slot = &mut self.slots[index];
            if culprit == Some(Place::Call(slot.serial)) {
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
    pub(crate) fn grant_time(&mut self, ticket: Ticket) -> Duration {
        if !self.is_valid(ticket) {
            return Duration::ZERO;
        }
        let blocking = &mut self.slots[ticket.slot].blocking;
        blocking.held_up - mem::replace(&mut blocking.granted, blocking.held_up)
    }

    /// Notes the age of each running call, and ends those that have blocked their thread and are
    /// older than `limit` plus `grace`. The others time themselves out. Says whether it ended any.
    pub(crate) fn age_calls(
        &mut self,
        now: Instant,
        limit: Option<Duration>,
        grace: Duration,
    ) -> bool {
        self.cut_runs();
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
            let ticket = slot.ticket(index);
            if slot.share.deliveries.len() == 1 {
                let outcome = Outcome::TimedOut(limit).into();
                self.finish(ticket, &mut Ending::new(outcome, Some(since.into())));
            } else {
                // As after a panic, nothing says which element is to blame.
                let mut batch = self.abandon(|slot| slot.serial == ticket.serial);
                batch.iter_mut().for_each(|it| it.is_alone = true);
                self.requeue(batch.into_iter());
            }
        }
        self.running() < running
    }

    /// Ends the attempt of a message whose key function has blocked for `time`.
    pub(crate) fn time_out_key(&mut self, place: Place, time: Duration) {
        let index = self.unsorted_at(place).map(|(index, _)| index);
        if let Some(delivery) = index.and_then(|it| self.keys.as_mut()?.unsorted.remove(it)) {
            self.queued_bytes -= delivery.weight;
            (self.outcomes.others).push(Finished::new(delivery, Outcome::TimedOut(time)));
        }
    }

    /// Puts the seat's calls back at the head of the queue, but for the one that blocks.
    pub(crate) fn requeue_held_up(&mut self, seat: usize, culprit: Option<Place>) {
        let is_held_up =
            |slot: &Slot| slot.seat == seat && culprit != Some(Place::Call(slot.serial));
        let deliveries = self.abandon(is_held_up);
        self.requeue(deliveries.into_iter());
    }

    /// Moves the seat's calls to new seats, as few to each as may be, and returns those. The calls
    /// keep their workers, and start again there.
    pub(crate) fn isolate(&mut self, seat: usize, now: Instant) -> Vec<usize> {
        self.cut_runs();
        let calls = self.calls_on(seat);
        let seats = (0..calls.len().min(MAX_ISOLATED)).map(|_| self.seats.open(Kind::Isolated));
        let seats: Vec<_> = seats.collect();
        for (index, new_seat) in calls.into_iter().zip(seats.iter().cycle()) {
            let slot = &mut self.slots[index];
            (slot.seat, slot.since, slot.blocking) = (*new_seat, Some(now), Blocking::default());
            self.seats.freed(seat);
            self.seats.assign(*new_seat, slot.ticket(index));
        }
        seats
    }

    /// The next call that [`isolate`](Self::isolate) moved to this seat.
    pub(super) fn start_assigned(&mut self, seat: usize) -> Option<Call> {
        loop {
            let ticket = self.seats.next_assigned(seat)?;
            if self.is_valid(ticket) {
                let share = &mut self.slots[ticket.slot].share;
                let messages = Share::edit(share).len();
                return Some(Call::new(ticket, share.clone(), messages));
            }
        }
    }
}
