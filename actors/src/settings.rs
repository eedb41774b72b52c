//! How one subscription runs.

use std::{num::NonZeroU64, ops::RangeInclusive, sync::Arc, time::Duration};

use callboard_core::{
    Codec, Dedupe, Layers, Message, Supervision,
    pace::{CircuitBreaker, Rate},
    settle::Policy,
};

const MAX_THREADS: usize = 1024;

/// How many calls run at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Workers {
    /// This many.
    Fixed(usize),
    /// As many as prove useful, within this range.
    Auto(RangeInclusive<usize>),
}

/// The hash of a message's key, if it has one. It may be users' code.
pub type KeyOf = Arc<dyn Fn(&Message, &Codec) -> Option<NonZeroU64> + Send + Sync>;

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
        let counts = [
            ("threads", self.threads),
            ("mailbox", self.mailbox),
            ("mailbox_bytes", self.mailbox_bytes),
            ("batch", self.batch),
            ("retry_bytes", Some(self.retry_bytes)),
            ("rate_limit", self.rate.map(|rate| rate.messages as usize)),
            (
                "circuit_breaker",
                self.breaker.map(|breaker| breaker.failures),
            ),
            (
                "max_failures",
                self.policy.max_failures.map(|it| it as usize),
            ),
            (
                "max_attempts",
                self.policy.max_attempts.map(|it| it as usize),
            ),
        ];
        let zeroes = counts
            .into_iter()
            .map(|(setting, count)| zero(setting, count?));
        let others = [
            self.workers.as_ref().and_then(Workers::mistake),
            self.timeout
                .filter(Duration::is_zero)
                .map(|_| "timeout(0) cancels every call; use a longer one".into()),
            self.threads
                .filter(|it| *it > MAX_THREADS)
                .map(|it| format!("threads({it}) is too many; use {MAX_THREADS} at most")),
        ];
        zeroes.chain(others).flatten().collect()
    }
}

impl Workers {
    pub(crate) fn mistake(&self) -> Option<String> {
        match self {
            Self::Fixed(workers) => zero("workers", *workers),
            Self::Auto(range) => (range.is_empty() || *range.start() == 0).then(|| {
                format!("workers_auto({range:?}) needs a range that rises from 1 or more")
            }),
        }
    }
}

pub(crate) fn zero(setting: &str, count: usize) -> Option<String> {
    (count == 0).then(|| format!("{setting}(0) lets nothing run; use 1 or more"))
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
