//! How an app is doing, read without the help of any actor.

use std::{fmt, sync::atomic::Ordering::Relaxed};

use callboard_core::transport::Concern;

use crate::subscription::Subscription;

/// How each subscription of an app is doing. Its `Display` form is a line for each.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// Sorted by name.
    pub subscriptions: Vec<SubscriptionHealth>,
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
    /// Whether its broker is serving it.
    pub is_ready: bool,
    /// Messages that wait for a worker.
    pub queued: usize,
    /// Calls in progress.
    pub running: usize,
    /// Core retries that wait for their time.
    pub pending_retries: usize,
    /// Messages that wait for their dead letter to be stored.
    pub pending_letters: usize,
    /// What it has done since the app started.
    pub counts: Counts,
}

/// A subscription's condition in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It is handling messages.
    Running,
    /// It is waiting for messages.
    Idle,
    /// It starts no calls until it is resumed.
    Paused,
    /// It handles messages, but something is wrong.
    Degraded,
    /// Something keeps it from handling messages.
    Stalled,
    /// Shutdown has begun or is over.
    Stopping,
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
    /// Sent round for another attempt.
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
    }
}

impl Health {
    /// Whether every subscription is served by its broker, and the app is not stopping.
    pub fn is_ready(&self) -> bool {
        self.subscriptions.iter().all(|it| it.is_ready)
    }

    /// Whether the app is ready and nothing at all is wrong.
    pub fn is_healthy(&self) -> bool {
        self.is_ready() && self.subscriptions.iter().all(|it| it.causes.is_empty())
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
            it.causes
                .iter()
                .try_for_each(|cause| write!(f, "; {cause}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl Subscription {
    pub(crate) fn health(&self) -> SubscriptionHealth {
        use Concern::{Connection, Flow, Permission, Stall};

        let mailbox = self.mailbox.lock();
        let (queued, running, is_paused) =
            (mailbox.queued(), mailbox.running(), mailbox.is_paused());
        drop(mailbox);
        let troubles = self.troubles.lock().clone();
        let has = |concerns: &[Concern]| concerns.iter().any(|it| troubles.contains_key(it));
        let is_served = !has(&[Connection, Concern::Subscription, Permission]);
        let status = match () {
            () if self.is_stopping() => Status::Stopping,
            () if is_paused => Status::Paused,
            () if !is_served || has(&[Flow, Stall]) => Status::Stalled,
            () if !troubles.is_empty() => Status::Degraded,
            () if queued + running > 0 => Status::Running,
            () => Status::Idle,
        };
        let pending_retries = self.pending.lock().count();
        SubscriptionHealth {
            name: self.name.to_string(),
            source: self.source.to_string(),
            status,
            causes: troubles.values().cloned().collect(),
            is_ready: is_served && !has(&[Concern::Copies]) && status != Status::Stopping,
            queued,
            running,
            pending_retries,
            pending_letters: self.letters_waiting.load(Relaxed),
            counts: *self.counts.lock(),
        }
    }
}
