//! How an app is doing, read without the help of any actor.

mod advice;
mod events;
mod histogram;
mod kind;
mod monitor;
mod progress;
mod summary;

use std::{collections::BTreeMap, fmt, time::Duration};

use callboard_core::{Cause, TaskHealth, broker::PartitionHealth, pace::Rate};

pub(crate) use self::{
    advice::{advice, news, plain_cause},
    events::EventLog,
    monitor::Monitor,
    progress::{Bottleneck, Findings, HeldKey, Progress, Sample},
    summary::{LINES_PER_INTERVAL, LOG_INTERVAL, Summary},
};
pub use self::{
    events::{Event, EventKind, Events},
    histogram::Histogram,
    kind::KindHealth,
};

/// How each subscription of an app is doing. Its `Display` form is a line for each.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// Sorted by name.
    pub subscriptions: Vec<SubscriptionHealth>,
    /// Its background tasks, such as the outbox's relay.
    pub tasks: Vec<TaskHealth>,
}

/// How one subscription is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscriptionHealth {
    /// Its name.
    pub name: String,
    /// What it reads.
    pub source: String,
    /// In a word.
    pub status: Status,
    /// What is wrong, a sentence for each thing.
    pub causes: Vec<String>,
    /// The same without any text from a message, a handler or a broker, for a wider audience.
    pub plain_causes: Vec<String>,
    /// What to do about each of them, in the same order, and then about a pause.
    pub advice: Vec<&'static str>,
    /// What is worth knowing and is no trouble: that it is standing by, or catching up.
    pub news: Option<String>,
    /// Whether it waits to be resumed.
    pub is_paused: bool,
    /// Whether its broker serves it, and takes what it publishes.
    pub is_ready: bool,
    /// False while it has lost as many blocked threads as it may, which a restart would mend.
    pub is_live: bool,
    /// Messages that wait at the broker, where it says.
    pub backlog: Option<u64>,
    /// While it is falling behind, by how many messages a second.
    pub falling_behind: Option<f64>,
    /// While it is catching up, how long that should still take.
    pub catches_up_in: Option<Duration>,
    /// Who works on each partition, where replicas share its keys. Without `partitions` there is one.
    pub partitions: Vec<PartitionHealth>,
    /// Messages that wait for a worker.
    pub queued: usize,
    /// Messages that wait for an earlier one of their key.
    pub parked: usize,
    /// Calls in progress.
    pub running: usize,
    /// How long the oldest of them has run, to within 100 ms.
    pub oldest_running: Option<Duration>,
    /// Which message that call has, without its content.
    pub oldest_message: Option<String>,
    /// Messages that are received and not yet settled, whatever they wait for.
    pub unsettled: usize,
    /// How many calls may run at once just now.
    pub workers: usize,
    /// The mailbox's size, if one is set.
    pub mailbox: Option<usize>,
    /// The rate limit, if one is set.
    pub rate_limit: Option<Rate>,
    /// Core retries that wait for their time.
    pub pending_retries: usize,
    /// Messages that wait for their dead letter to be stored.
    pub pending_letters: usize,
    /// What it has done since the app started.
    pub counts: Counts,
    /// Its dead letters since then, by cause.
    pub dead_letters: BTreeMap<Cause, u64>,
    /// The NATS connections that it has lost since then, by cause.
    pub disconnects: BTreeMap<&'static str, u64>,
    /// How long each call's first message had waited in the mailbox.
    pub queue_time: Histogram,
    /// How long calls took, decoding included.
    pub handler_time: Histogram,
    /// Each handler's part, if it has several.
    pub kinds: Vec<KindHealth>,
}

/// A subscription's condition in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It is handling messages.
    Running,
    /// It is waiting for messages.
    Idle,
    /// It starts no calls until it is resumed, or its circuit breaker closes.
    Paused,
    /// It handles messages, but something is wrong.
    Degraded,
    /// Something keeps it from handling messages.
    Stalled,
    /// Shutdown has begun or is over.
    Stopping,
}

impl Status {
    /// Every status.
    pub const ALL: &[Self] = &[
        Self::Running,
        Self::Idle,
        Self::Paused,
        Self::Degraded,
        Self::Stalled,
        Self::Stopping,
    ];
}

/// Its name in lower case.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Running totals. Each delivery is counted in `received`, and once it is settled, in exactly one
/// of the six counts after that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Deliveries from the broker, retries included.
    pub received: u64,
    /// Handled.
    pub acked: u64,
    /// Scheduled for another attempt.
    pub retried: u64,
    /// Stored as dead letters.
    pub dead_lettered: u64,
    /// Discarded by the handler, with `HandlerOutcome::drop`.
    pub discarded: u64,
    /// Let go without an outcome, to run later or elsewhere.
    pub handed_back: u64,
    /// Lost because a Core mailbox was full.
    pub dropped: u64,
    /// Calls that failed, panicked or timed out.
    pub failures: u64,
    /// Calls that panicked or timed out.
    pub crashes: u64,
    /// Calls that timed out.
    pub timeouts: u64,
    /// Of `acked`, the repeats that `dedupe` or an inbox skipped.
    pub duplicates: u64,
    /// Messages that could not keep their place in their key's order.
    pub order_breaks: u64,
    /// Actors that died and were replaced.
    pub restarts: u64,
}

impl Counts {
    pub(crate) fn add(&mut self, more: &Self) {
        self.acked += more.acked;
        self.retried += more.retried;
        self.dead_lettered += more.dead_lettered;
        self.discarded += more.discarded;
        self.handed_back += more.handed_back;
        self.dropped += more.dropped;
        self.failures += more.failures;
        self.crashes += more.crashes;
        self.timeouts += more.timeouts;
    }
}

impl Health {
    /// Whether every subscription is served by its broker, every task is ready, and the app is not stopping.
    pub fn is_ready(&self) -> bool {
        self.subscriptions.iter().all(|it| it.is_ready) && self.tasks.iter().all(|it| it.is_ready)
    }

    /// Whether a restart would not help. A pause or an outage of the broker leaves this true.
    pub fn is_live(&self) -> bool {
        self.subscriptions.iter().all(|it| it.is_live)
    }

    /// Whether the app is ready and nothing at all is wrong.
    pub fn is_healthy(&self) -> bool {
        self.is_ready()
            && self.subscriptions.iter().all(|it| it.causes.is_empty())
            && self.tasks.iter().all(|it| it.causes.is_empty())
    }

    /// The subscription with this name.
    pub fn subscription(&self, name: &str) -> Option<&SubscriptionHealth> {
        self.subscriptions.iter().find(|it| it.name == name)
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for it in &self.subscriptions {
            write!(f, "{}: {:?}", it.name, it.status)?;
            (it.causes.iter().chain(&it.news)).try_for_each(|cause| write!(f, "; {cause}"))?;
            writeln!(f)?;
        }
        for it in self.tasks.iter().filter(|it| !it.causes.is_empty()) {
            writeln!(f, "{}: {}", it.name, it.causes.join("; "))?;
        }
        Ok(())
    }
}
