//! Every delivery of one subscription that is queued, running, or finished and not yet settled.

mod activity;
mod admission;
mod arrivals;
mod blocked;
mod calls;
mod consumers;
mod gate;
mod keys;
mod outcomes;
mod probes;
mod runs;
mod sample;
mod shared;
#[cfg(test)]
mod tests;
mod timings;

use std::{collections::VecDeque, mem, num::NonZeroU64, sync::Arc, task::Waker};

use callboard_core::{
    Message,
    broker::{Deliveries, Delivery},
};
use tokio::time::Instant;

pub use self::runs::Call;
pub(crate) use self::{
    activity::{Activity, UserCode},
    calls::CallId,
    consumers::{ConsumerKind, Consumers, Load},
    gate::Gate,
    outcomes::{CallResult, Finished, reached},
    shared::SharedMailbox,
};
use self::{
    arrivals::Arrivals,
    calls::Slot,
    gate::Opening,
    keys::{FoundKey, Keys, Retry},
    runs::Runs,
    timings::Timings,
};
use crate::settings::Settings;

const KEYS_AT_ONCE: usize = 256;

/// The inside of a [`SharedMailbox`].
pub(crate) struct Mailbox {
    arrivals: Arrivals,
    /// What may start, in order.
    ready: VecDeque<Delivery>,
    /// What may not start yet, if the subscription keeps keys in order.
    keys: Option<Box<Keys>>,
    /// Of the queued and the parked together.
    queued_bytes: usize,
    /// The mount's `mailbox_bytes`.
    max_bytes: Option<usize>,
    /// Whether it has refused a delivery since it was last empty.
    is_overflowing: bool,
    pub(crate) gate: Gate,
    pub(crate) consumers: Consumers,
    pub(crate) timings: Timings,
    slots: Vec<Slot>,
    free_slots: Vec<usize>,
    started: u64,
    finished: Vec<Finished>,
    runs: Runs,
}

/// What a consumer is to do next.
pub(crate) enum Step {
    Call(Call),
    /// Work out these messages' keys, and pass them to [`SharedMailbox::set_keys`].
    FindKeys(Vec<Arc<Message>>),
    /// It is woken when that changes, except that it must itself wake at `alarm`.
    Wait {
        /// Whether that is for lack of messages that may start, and not for lack of workers.
        is_drained: bool,
        alarm: Option<Instant>,
        needs_recheck: bool,
    },
}

impl Mailbox {
    fn new(settings: &Settings, consumers: Consumers) -> Self {
        Self {
            ready: VecDeque::new(),
            keys: settings.key.as_ref().map(|_| Box::default()),
            queued_bytes: 0,
            max_bytes: settings.mailbox_bytes,
            is_overflowing: false,
            gate: Gate::new(settings),
            consumers,
            timings: Timings::new(),
            slots: Vec::new(),
            free_slots: Vec::new(),
            started: 0,
            finished: Vec::new(),
            runs: Runs::new(),
            arrivals: Arrivals::default(),
        }
    }

    /// `weight` is the sum of the deliveries' weights.
    fn push(&mut self, deliveries: Deliveries, weight: usize) {
        self.queued_bytes += weight;
        self.arrivals.push(deliveries, self.timings.now());
    }

    fn next_step(&mut self, consumer: usize, waker: &Waker) -> Step {
        if !self.consumers.is_active(consumer) {
            return self.inactive_step(consumer, waker);
        }
        self.consumers.busy(consumer);
        // What has its key runs first, while it is in the cache.
        if self.ready.len() >= self.gate.batch
            && let Some(call) = self.start(consumer)
        {
            return Step::Call(call);
        }
        let mut needs_recheck = false;
        if let Some(keys) = &mut self.keys {
            loop {
                let room = KEYS_AT_ONCE.saturating_sub(keys.unkeyed.len());
                self.arrivals.unpack(room, &mut keys.unkeyed);
                keys.sort_keyed(&mut self.ready);
                let is_enough = self.ready.len() >= self.gate.batch || self.arrivals.len == 0;
                if is_enough || !keys.unkeyed.is_empty() {
                    break;
                }
            }
            if !self.consumers.is_finding_keys()
                && let Some(unkeyed) = keys.without_keys()
            {
                self.consumers.begin_keys(consumer);
                return Step::FindKeys(unkeyed);
            }
            needs_recheck = keys.check_awaited();
        }
        if let Some(call) = self.start(consumer) {
            return Step::Call(call);
        }
        let opening = self.opening();
        let alarm = self.alarm(opening);
        self.consumers.wait(consumer, waker, alarm);
        Step::Wait {
            is_drained: opening != Opening::Now && !self.consumers.is_finding_keys(),
            alarm,
            needs_recheck: needs_recheck
                || self
                    .keys
                    .as_mut()
                    .is_some_and(|it| mem::take(&mut it.has_parked)),
        }
    }

    /// Whether the head of the queue may start, workers aside.
    #[inline]
    fn opening(&mut self) -> Opening {
        match self.startable() {
            0 => Opening::Never,
            count => {
                // Waiting for more would only hold up what is parked behind these.
                let waiting = count + self.parked().saturating_sub(self.set_aside());
                (self.gate).opening(
                    waiting,
                    self.ready.front().is_some_and(|head| head.is_alone),
                )
            }
        }
    }

    /// How many wait for nothing but a worker.
    #[inline]
    fn startable(&self) -> usize {
        self.ready.len() + self.keys.as_ref().map_or(self.arrivals.len, |_| 0)
    }

    fn alarm(&self, opening: Opening) -> Option<Instant> {
        let keys = self.keys.as_ref().and_then(|keys| keys.next_check());
        match opening {
            Opening::At(time) => Some(keys.map_or(time, |other| other.min(time))),
            Opening::Now | Opening::Never => keys,
        }
    }

    /// The consumers that have something new to do. Wake them after unlocking.
    fn consumers_to_wake(&mut self) -> Vec<Waker> {
        if !self.consumers.any_waits() {
            return Vec::new();
        }
        let opening = self.opening();
        let has_unkeyed = self.queued() > self.startable();
        let may_start = opening == Opening::Now && self.running() < self.gate.workers();
        self.consumers.wake(
            may_start,
            self.gate.workers(),
            has_unkeyed,
            self.alarm(opening),
        )
    }

    /// See [`SharedMailbox::set_keys`].
    fn set_keys(&mut self, messages: &[Arc<Message>], found: Vec<FoundKey>) -> bool {
        let parked = self.parked();
        if let Some(keys) = &mut self.keys {
            keys.set_keys(messages, found, &mut self.ready);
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

    /// See [`Intake::take_keys`](callboard_core::broker::Intake::take_keys).
    pub(crate) fn take_keys(&mut self, wanted: &[NonZeroU64], are_retried: bool) -> Vec<Delivery> {
        let Some(keys) = &mut self.keys else {
            return Vec::new();
        };
        self.arrivals.unpack(usize::MAX, &mut keys.unkeyed);
        keys.sort_keyed(&mut self.ready);
        let taken = Vec::from_iter(
            wanted
                .iter()
                .flat_map(|key| keys.take_key(*key, are_retried)),
        );
        self.queued_bytes -= taken.iter().map(|it| it.weight).sum::<usize>();
        taken
    }

    /// The messages that cannot run before a retry has.
    pub(crate) fn take_behind_retries(&mut self) -> Vec<Delivery> {
        let keys = self.keys.as_deref_mut();
        let taken = keys.map_or(Vec::new(), Keys::take_behind_retries);
        self.queued_bytes -= taken.iter().map(|it| it.weight).sum::<usize>();
        taken
    }

    pub(crate) fn take_queued(&mut self, wanted: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        let mut all = mem::take(&mut self.ready);
        if let Some(keys) = &mut self.keys {
            keys.drain_into(&mut all);
        }
        self.arrivals.unpack(usize::MAX, &mut all);
        let (taken, kept): (VecDeque<_>, _) = all.into_iter().partition(wanted);
        self.queued_bytes = kept.iter().map(|it| it.weight).sum();
        match &mut self.keys {
            Some(keys) => keys.unkeyed = kept,
            None => self.ready = kept,
        }
        taken.into()
    }

    /// Whether every message that is queued or parked is `wanted`.
    pub(crate) fn all_queued(&mut self, wanted: impl Fn(&Delivery) -> bool) -> bool {
        let unkeyed = self.keys.as_deref_mut().map(|it| &mut it.unkeyed);
        (self.arrivals).unpack(usize::MAX, unkeyed.unwrap_or(&mut self.ready));
        let mut all = self
            .ready
            .iter()
            .chain(self.keys.iter().flat_map(|it| it.iter()));
        all.all(wanted)
    }

    /// The queued messages that may come back in any order, since no other one here has their key.
    pub(crate) fn take_unordered(&mut self, wanted: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        let Some(keys) = &mut self.keys else {
            return self.take_queued(wanted);
        };
        if self.arrivals.len + keys.unkeyed.len() > 0 {
            // Their keys are not known yet.
            return Vec::new();
        }
        let taken = keys.take_lone(&mut self.ready, wanted);
        self.queued_bytes -= taken.iter().map(|it| it.weight).sum::<usize>();
        taken
    }

    /// Lets the keys of acknowledged messages go on.
    pub(crate) fn release_keys(&mut self, done: &[NonZeroU64]) {
        if let Some(keys) = &mut self.keys {
            done.iter()
                .for_each(|key| keys.release(*key, &mut self.ready));
        }
    }

    /// Lets the keys go on whose retries will not come.
    pub(crate) fn forget_retries(&mut self, is_gone: impl Fn(&Retry) -> bool) {
        if let Some(keys) = &mut self.keys {
            keys.forget_retries(is_gone, &mut self.ready);
        }
    }

    /// Counts messages that could not keep their place in their key's order.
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
            + self.keys.as_ref().map_or(0, |keys| keys.unkeyed.len())
    }

    /// Of the parked, those that do not count toward the mailbox's length.
    pub(crate) fn set_aside(&self) -> usize {
        self.keys.as_ref().map_or(0, |keys| keys.set_aside)
    }

    /// Messages that wait for an earlier one of their key.
    pub(crate) fn parked(&self) -> usize {
        self.keys.as_ref().map_or(0, |keys| keys.parked)
    }
}
