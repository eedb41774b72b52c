//! Every delivery of one subscription that is queued, running, or finished and not yet settled.

mod arrivals;
mod blocked;
mod calls;
mod gate;
mod keys;
mod outcomes;
mod probes;
mod runs;
mod sample;
mod seats;
#[cfg(test)]
mod tests;
mod timings;

use std::{collections::VecDeque, mem, num::NonZeroU64, sync::Arc, task::Waker, time::Duration};

use callboard_core::{
    Message,
    transport::{Delivery, Lot},
};
use tokio::time::Instant;

use self::{
    arrivals::Arrivals, calls::Slot, gate::Opening, keys::Keys, runs::Runs, seats::Seats,
    timings::Timings,
};
pub(crate) use self::{
    calls::Ticket,
    gate::Gate,
    outcomes::{Ending, Finished, Outcomes, reached},
    probes::is_untried,
    seats::Kind as SeatKind,
};
pub use self::{runs::Call, timings::Histogram};

const SORT_AT_ONCE: usize = 256;

/// Kept under one lock, which a worker takes once per call or run and the feed once per batch.
pub(crate) struct Mailbox {
    arrivals: Arrivals,
    /// What may start, in order.
    ready: VecDeque<Delivery>,
    /// What may not start yet, if the subscription keeps keys in order.
    keys: Option<Box<Keys>>,
    queued_bytes: usize,
    pub(crate) gate: Gate,
    pub(crate) seats: Seats,
    pub(crate) timings: Timings,
    slots: Vec<Slot>,
    free_slots: Vec<usize>,
    started: u64,
    outcomes: Outcomes,
    runs: Runs,
    /// Whether every outcome goes the long way, for a test to see.
    is_observed: bool,
}

/// What a consumer is to do next.
pub(crate) enum Step {
    Call(Call),
    /// Work out these messages' keys, and pass them to [`Mailbox::sorted`].
    Sort(Vec<Arc<Message>>),
    /// It is woken when that changes, except that it must itself wake at `alarm`.
    Wait {
        /// Whether that is for lack of messages that may start, and not for lack of workers.
        is_dry: bool,
        alarm: Option<Instant>,
        has_overdue: bool,
    },
}

impl Mailbox {
    /// With `key_grace`, keys are kept in order, and wait that long for a retry that is overdue.
    pub(crate) fn new(
        gate: Gate,
        seats: usize,
        key_grace: Option<Duration>,
        is_observed: bool,
    ) -> Self {
        Self {
            ready: VecDeque::new(),
            keys: key_grace.map(|grace| Box::new(Keys::new(grace))),
            queued_bytes: 0,
            gate,
            seats: Seats::new(seats),
            timings: Timings::new(),
            slots: Vec::new(),
            free_slots: Vec::new(),
            started: 0,
            outcomes: Outcomes::default(),
            runs: Runs::new(),
            is_observed,
            arrivals: Arrivals::default(),
        }
    }

    /// `weight` is the sum of the deliveries' weights.
    pub(crate) fn push(&mut self, lot: Lot, weight: usize) {
        self.queued_bytes += weight;
        self.arrivals.push(lot, self.timings.now());
    }

    pub(crate) fn next_step(&mut self, seat: usize, consumer: &Waker) -> Step {
        if !self.seats.is_active(seat) {
            return self.inactive_step(seat, consumer);
        }
        self.seats.busy(seat);
        // What is sorted runs first, while it is in the cache.
        if self.ready.len() >= self.gate.batch
            && let Some(call) = self.start(seat)
        {
            return Step::Call(call);
        }
        let mut has_overdue = false;
        if let Some(keys) = &mut self.keys {
            self.arrivals.unpack(
                SORT_AT_ONCE.saturating_sub(keys.unsorted.len()),
                &mut keys.unsorted,
            );
            if !self.seats.is_sorting()
                && let Some(unsorted) = keys.to_sort()
            {
                self.seats.begin_sorting(seat);
                return Step::Sort(unsorted);
            }
            has_overdue =
                keys.check_awaited(&mut self.ready, self.gate.is_paused || self.gate.is_stalled);
        }
        if let Some(call) = self.start(seat) {
            return Step::Call(call);
        }
        let opening = self.opening();
        let alarm = self.alarm(opening);
        self.seats.wait(seat, consumer, alarm);
        Step::Wait {
            is_dry: opening != Opening::Now && !self.seats.is_sorting(),
            alarm,
            has_overdue,
        }
    }

    /// Whether the head of the queue may start, workers aside.
    #[inline]
    fn opening(&mut self) -> Opening {
        match self.startable() {
            0 => Opening::Never,
            count => self
                .gate
                .opening(count, self.ready.front().is_some_and(|head| head.is_alone)),
        }
    }

    /// How many wait for nothing but a worker.
    #[inline]
    fn startable(&self) -> usize {
        self.ready.len()
            + if self.keys.is_none() {
                self.arrivals.len
            } else {
                0
            }
    }

    fn alarm(&self, opening: Opening) -> Option<Instant> {
        let keys = self.keys.as_ref().and_then(|keys| keys.next_check());
        match opening {
            Opening::At(time) => Some(keys.map_or(time, |other| other.min(time))),
            Opening::Now | Opening::Never => keys,
        }
    }

    /// The consumers that have something new to do. Wake them after unlocking.
    pub(crate) fn consumers_to_wake(&mut self) -> Vec<Waker> {
        if !self.seats.any_waits() {
            return Vec::new();
        }
        let opening = self.opening();
        let has_unsorted = self.queued() > self.startable();
        let may_start = opening == Opening::Now && self.running() < self.gate.workers();
        self.seats.wake(
            may_start,
            self.gate.workers(),
            has_unsorted,
            self.alarm(opening),
        )
    }

    /// Takes the keys for [`Step::Sort`]. Says whether the feed must hear of it: because that
    /// parked a message, or a pause can now hand some back.
    pub(crate) fn sorted(
        &mut self,
        messages: &[Arc<Message>],
        found: Vec<Option<NonZeroU64>>,
    ) -> bool {
        let parked = self.parked();
        if let Some(keys) = &mut self.keys {
            keys.sort(messages, found, &mut self.ready);
        }
        self.parked() > parked || self.gate.hands_back
    }

    /// Lets the key of a finished message go on: at once, or after the retry that is due then.
    /// While shutting down nothing waits for a retry, and what would is returned.
    pub(crate) fn end_key(
        &mut self,
        key: NonZeroU64,
        retry: Option<(&Delivery, Instant)>,
    ) -> Vec<Delivery> {
        let Some(keys) = &mut self.keys else {
            return Vec::new();
        };
        match retry {
            Some((delivery, due)) => keys.await_retry(key, delivery, due),
            None => keys.release(key, &mut self.ready),
        }
        if self.gate.is_closing {
            self.take_behind_retries()
        } else {
            Vec::new()
        }
    }

    /// The messages that cannot run before a retry has.
    pub(crate) fn take_behind_retries(&mut self) -> Vec<Delivery> {
        let taken = self
            .keys
            .as_mut()
            .map(|keys| keys.take_behind_retries())
            .unwrap_or_default();
        self.queued_bytes -= taken.iter().map(|it| it.weight).sum::<usize>();
        taken
    }

    pub(crate) fn take_queued(&mut self, wanted: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        self.cut_runs();
        let mut all = mem::take(&mut self.ready);
        if let Some(keys) = &mut self.keys {
            keys.drain_into(&mut all);
        }
        self.arrivals.unpack(usize::MAX, &mut all);
        let (taken, kept): (VecDeque<_>, _) = all.into_iter().partition(wanted);
        self.queued_bytes = kept.iter().map(|it| it.weight).sum();
        match &mut self.keys {
            Some(keys) => keys.unsorted = kept,
            None => self.ready = kept,
        }
        taken.into()
    }

    /// The queued messages that may come back in any order, since no other one here has their key.
    pub(crate) fn take_unordered(&mut self, wanted: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        self.cut_runs();
        let Some(keys) = &mut self.keys else {
            return self.take_queued(wanted);
        };
        if self.arrivals.len + keys.unsorted.len() > 0 {
            // Their keys are not known yet.
            return Vec::new();
        }
        let taken = keys.take_lone(&mut self.ready, wanted);
        self.queued_bytes -= taken.iter().map(|it| it.weight).sum::<usize>();
        taken
    }

    /// Tells keys that a retry which does not come may only be held up by an outage.
    pub(crate) fn set_cut_off(&mut self, is_cut_off: bool) {
        if let Some(keys) = &mut self.keys {
            keys.is_cut_off = is_cut_off;
        }
    }

    pub(crate) fn take_overdue(&mut self) -> usize {
        self.keys
            .as_mut()
            .map_or(0, |keys| mem::take(&mut keys.overdue))
    }

    /// Retries that their keys wait for.
    pub(crate) fn awaited(&self) -> usize {
        self.keys.as_ref().map_or(0, |keys| keys.awaited)
    }

    /// Notes that a key went on before one of its messages turned out to need a retry.
    pub(crate) fn break_order(&mut self, messages: usize) {
        if let Some(keys) = &mut self.keys {
            keys.breaks += messages as u64;
        }
    }

    pub(crate) fn order_breaks(&self) -> u64 {
        self.keys.as_ref().map_or(0, |keys| keys.breaks)
    }

    /// Messages that wait for a worker.
    pub(crate) fn queued(&self) -> usize {
        self.arrivals.len
            + self.ready.len()
            + self.keys.as_ref().map_or(0, |keys| keys.unsorted.len())
    }

    /// Messages that wait for an earlier one of their key.
    pub(crate) fn parked(&self) -> usize {
        self.keys.as_ref().map_or(0, |keys| keys.parked)
    }

    /// Of the queued and the parked together.
    pub(crate) fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }
}
