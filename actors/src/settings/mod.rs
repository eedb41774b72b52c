//! How one subscription runs.

mod key;
mod limits;

use std::{ops::RangeInclusive, time::Duration};

use callboard_core::{
    Codec, Dedupe, Layers, Supervision,
    pace::{CircuitBreaker, Rate},
    settle::Policy,
};

pub use self::{key::KeyOf, limits::Limit};

/// How many calls run at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Workers {
    /// This many.
    Fixed(usize),
    /// As many as prove useful, within this range.
    Auto(RangeInclusive<usize>),
}

/// A mount's settings as plain values. The engine checks them at start-up.
#[derive(Clone)]
pub struct Settings {
    /// Calls at once.
    pub workers: Option<Workers>,
    /// Threads of its own, for calls that block.
    pub threads: Option<usize>,
    /// Whether, without `threads`, a backlog may bring in more threads.
    pub spreads: bool,
    /// How many messages may wait for a worker.
    pub mailbox: Option<usize>,
    /// How much memory they may take.
    pub mailbox_bytes: Option<usize>,
    /// Messages in a call, for a handler that takes a slice.
    pub batch: Option<usize>,
    /// How long a batch waits to fill.
    pub batch_wait: Duration,
    /// What keeps messages in order.
    pub key: Option<KeyOf>,
    /// How fast calls may start.
    pub rate: Option<Rate>,
    /// Whether it waits to be resumed before its first call.
    pub starts_paused: bool,
    /// What stops calls while they fail.
    pub breaker: Option<CircuitBreaker>,
    /// Where a call is cancelled.
    pub timeout: Option<Duration>,
    /// The rules for retries.
    pub policy: Policy,
    /// What repeated crashes lead to.
    pub supervision: Supervision,
    /// How much memory pending Core retries may take.
    pub retry_bytes: usize,
    /// What skips repeats.
    pub dedupe: Option<Dedupe>,
    /// The format of payloads and replies, if not the broker's.
    pub codec: Option<Codec>,
    /// What runs around calls.
    pub layers: Layers,
}

impl Settings {
    /// Calls at once: unless set, one for each thread.
    pub fn workers(&self) -> Workers {
        self.workers
            .clone()
            .unwrap_or(Workers::Fixed(self.threads.unwrap_or(1)))
    }

    /// Each value that cannot work, with its fix.
    pub fn mistakes(&self) -> Vec<String> {
        let cap = |cap: Option<u32>| cap.map(|it| it as usize);
        let counts = [
            (Limit::THREADS, self.threads),
            (Limit::MAILBOX, self.mailbox),
            (Limit::MAILBOX_BYTES, self.mailbox_bytes),
            (Limit::BATCH, self.batch),
            (Limit::RETRY_BYTES, Some(self.retry_bytes)),
            (Limit::BREAKER, self.breaker.map(|it| it.failures)),
            (Limit::MAX_FAILURES, cap(self.policy.max_failures)),
            (Limit::MAX_ATTEMPTS, cap(self.policy.max_attempts)),
        ];
        let counts = counts.map(|(limit, count)| limit.mistake(count?));
        let others = [
            self.rate.and_then(Limit::rate_mistake),
            self.workers.as_ref().and_then(Workers::mistake),
            self.timeout
                .filter(Duration::is_zero)
                .map(|_| "timeout(0) cancels every call; use a longer one".into()),
        ];
        counts.into_iter().chain(others).flatten().collect()
    }
}

impl Workers {
    pub(crate) fn mistake(&self) -> Option<String> {
        match self {
            Self::Fixed(workers) => Limit::WORKERS.mistake(*workers),
            Self::Auto(range) if range.is_empty() || *range.start() == 0 => Some(format!(
                "workers_auto({range:?}) needs a range that rises from 1 or more"
            )),
            Self::Auto(range) => (Limit::WORKERS.mistake(*range.end()))
                .map(|mistake| format!("workers_auto({range:?}) goes too far: {mistake}")),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            workers: None,
            threads: None,
            spreads: true,
            mailbox: None,
            mailbox_bytes: None,
            batch: None,
            batch_wait: Duration::from_millis(10),
            key: None,
            rate: None,
            starts_paused: false,
            breaker: None,
            timeout: None,
            policy: Policy::default(),
            supervision: Supervision::default(),
            retry_bytes: 2 << 30,
            dedupe: None,
            codec: None,
            layers: Layers::default(),
        }
    }
}
