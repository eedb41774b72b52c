//! The limits on starting a call. They can change while the subscription runs.

use std::{collections::VecDeque, time::Duration};

use callboard_core::{
    HandlerOutcome, Outcome, after,
    broker::Delivery,
    pace::{AutoWorkers, Breaker, Rate, RateLimiter},
};
use tokio::time::Instant;

use crate::settings::{Settings, Workers};

pub(crate) struct Gate {
    pub(crate) is_paused: bool,
    /// Another subscription runs a suspect alone.
    pub(crate) is_held: bool,
    /// It waits to be resumed, and is not merely held for a shutdown.
    pub(crate) hands_back: bool,
    /// No worker has come free for so long that fetching more would only hoard it.
    pub(crate) is_stalled: bool,
    /// Shutdown has begun, so no batch will grow.
    pub(crate) is_closing: bool,
    /// Only the owner works on the source, and this replica is not that.
    pub(crate) stands_by: bool,
    /// When this replica's lease is in doubt.
    pub(crate) lease: Option<Instant>,
    pub(crate) max_queued: Option<usize>,
    /// Messages in a call.
    pub(crate) batch: usize,
    batch_wait: Duration,
    batch_due: Option<Instant>,
    workers: usize,
    auto: Option<Box<AutoWorkers>>,
    rate: Option<Box<RateLimiter>>,
    breaker: Option<Box<Breaker>>,
}

/// When the next call may start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Opening {
    Now,
    At(Instant),
    /// Not until something else changes.
    Never,
}

/// Asked before each call, since a process that was frozen wakes with its queue still full.
#[inline]
pub(super) fn has_lapsed(lease: Option<Instant>) -> bool {
    lease.is_some_and(|until| until <= Instant::now())
}

impl Gate {
    pub(crate) fn new(settings: &Settings) -> Self {
        let mut gate = Self {
            is_paused: settings.starts_paused,
            is_held: false,
            hands_back: settings.starts_paused,
            is_stalled: false,
            is_closing: false,
            stands_by: false,
            lease: None,
            max_queued: settings.mailbox,
            batch: settings.batch.unwrap_or(1),
            batch_wait: settings.batch_wait,
            batch_due: None,
            workers: 1,
            auto: None,
            rate: None,
            breaker: settings
                .breaker
                .map(|breaker| Box::new(Breaker::new(breaker))),
        };
        gate.set_workers(settings.workers());
        gate.set_rate(settings.rate);
        gate
    }

    #[inline]
    pub(crate) fn workers(&self) -> usize {
        self.workers
    }

    pub(crate) fn set_workers(&mut self, workers: Workers) {
        (self.workers, self.auto) = match workers {
            Workers::Fixed(workers) => (workers, None),
            Workers::Auto(range) => (
                *range.start(),
                Some(Box::new(AutoWorkers::new(range, Instant::now()))),
            ),
        };
    }

    pub(crate) fn rate(&self) -> Option<Rate> {
        self.rate.as_ref().map(|limiter| limiter.rate())
    }

    pub(crate) fn set_rate(&mut self, rate: Option<Rate>) {
        self.rate = rate.map(|rate| Box::new(RateLimiter::new(rate, Instant::now())));
    }

    /// The rate limit, if calls start as fast as it allows.
    pub(super) fn rate_reached(&self, now: Instant) -> Option<Rate> {
        let limiter = self.rate.as_ref()?;
        limiter.is_reached(now).then(|| limiter.rate())
    }

    /// Whether what is queued waits only for more to make up a batch.
    pub(super) fn is_filling_batch(&self, ready: usize, now: Instant) -> bool {
        let others = self.rate.as_ref().map_or(now, |it| it.opens_at().max(now));
        ready < self.largest_batch() && self.batch_due.is_some_and(|due| due > others)
    }

    #[inline]
    pub(crate) fn breaker_is_open(&self) -> bool {
        self.breaker
            .as_ref()
            .is_some_and(|breaker| breaker.open_until().is_some())
    }

    /// Whether a queue that does not move is only doing as it is told.
    pub(crate) fn is_holding_back(&self, now: Instant) -> bool {
        self.is_held
            || self.breaker_is_open()
            || self.batch_due.is_some_and(|due| due > now)
            || self.rate.as_ref().is_some_and(|rate| rate.opens_at() > now)
    }

    /// Whether this replica is to start no call.
    #[inline]
    pub(super) fn is_halted(&self) -> bool {
        self.is_paused || self.stands_by || has_lapsed(self.lease)
    }

    /// The most messages in a call. More than the rate's would exceed it at once.
    #[inline]
    fn largest_batch(&self) -> usize {
        (self.rate.as_ref()).map_or(self.batch, |it| self.batch.min(it.rate().messages as usize))
    }

    #[inline]
    pub(super) fn opening(&mut self, ready: usize, is_alone: bool) -> Opening {
        if self.is_held || self.is_halted() {
            Opening::Never
        } else if self.is_untimed() {
            Opening::Now
        } else {
            self.timed_opening(ready >= self.largest_batch() || is_alone || self.is_closing)
        }
    }

    #[inline]
    fn is_untimed(&self) -> bool {
        self.batch == 1 && self.rate.is_none() && self.breaker.is_none()
    }

    /// Whether calls may start and end without its hearing of each.
    #[inline]
    pub(super) fn allows_runs(&self) -> bool {
        self.is_untimed() && self.auto.is_none()
    }

    fn timed_opening(&mut self, is_batch_whole: bool) -> Opening {
        if self
            .breaker
            .as_ref()
            .is_some_and(|breaker| breaker.is_probing())
        {
            return Opening::Never;
        }
        let batch = (!is_batch_whole).then(|| {
            *self
                .batch_due
                .get_or_insert_with(|| after(Instant::now(), self.batch_wait))
        });
        let rate = self.rate.as_ref().map(|rate| rate.opens_at());
        let breaker = self
            .breaker
            .as_ref()
            .and_then(|breaker| breaker.open_until());
        match batch.max(rate).max(breaker) {
            Some(time) if time > Instant::now() => Opening::At(time),
            _ => Opening::Now,
        }
    }

    /// How many of the first `wanted` may share a call. From its second failure on, each halves the
    /// batch that a message may be in, or one that fails every batch would take the same others
    /// with it for ever.
    #[inline]
    pub(super) fn fitting(&self, wanted: usize, ready: &VecDeque<Delivery>) -> usize {
        if self.batch == 1 {
            return wanted;
        }
        let wanted = wanted.min(self.largest_batch());
        let mut most = wanted;
        for (count, delivery) in ready.iter().take(wanted).enumerate() {
            let halvings = delivery.failures().saturating_sub(1);
            most = most.min(self.batch.checked_shr(halvings).unwrap_or(0));
            if count >= most {
                return count.max(1);
            }
        }
        wanted
    }

    /// Notes a call's start, and returns its time if that is needed at its end.
    #[inline]
    pub(super) fn started(&mut self, serial: u64, messages: usize) -> Option<Instant> {
        self.batch_due = None;
        if let Some(rate) = &mut self.rate {
            rate.spend(messages, Instant::now());
        }
        if let Some(breaker) = &mut self.breaker {
            breaker.started(serial);
        }
        self.auto.is_some().then(Instant::now)
    }

    /// `outcome` is `None` if the call says nothing of the handler.
    #[inline]
    pub(super) fn ended(
        &mut self,
        serial: u64,
        since: Option<Instant>,
        outcome: Option<&HandlerOutcome>,
        deliveries: &[Delivery],
        is_full: bool,
    ) {
        if self.breaker.is_none() && self.auto.is_none() {
            return;
        }
        // A batch in which anything succeeds has reached its dependency.
        let outcomes = outcome.map_or(&[][..], HandlerOutcome::outcomes);
        let outcome = outcomes
            .iter()
            .min_by_key(|it| it.has_failed().map_or(2, u8::from));
        let now = Instant::now();
        if let Some(breaker) = &mut self.breaker {
            let failed_before = deliveries.iter().all(|it| it.failures() > 0);
            breaker.ended(serial, outcome, failed_before, now);
        }
        if let (Some(auto), Some(since), Some(outcome)) = (&mut self.auto, since, outcome) {
            // An overloaded dependency is often met with `retry_after`.
            let has_failed = outcome
                .has_failed()
                .unwrap_or(matches!(outcome, Outcome::RetryAfter(_)));
            auto.ended(since, has_failed, is_full, now);
            self.workers = auto.workers();
        }
    }
}
