//! How an app is doing, read without the help of any actor.

use std::{collections::BTreeMap, fmt, sync::atomic::Ordering::Relaxed, time::Duration};

use callboard_core::{
    Cause,
    pace::{Rate, Trend},
    transport::Concern,
};

use crate::{Histogram, mailbox::Mailbox, sampler::news, subscription::Subscription};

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
    /// What to do about each of them, in the same order, and then about a pause.
    pub advice: Vec<&'static str>,
    /// What is worth knowing and is no trouble: that it is catching up.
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
    /// Calls that timed out.
    pub timeouts: u64,
    /// Of `acked`, the repeats that `dedupe` skipped.
    pub duplicates: u64,
    /// Times that a key went on without the retry that it waited for.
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
    /// Whether every subscription is served by its broker, and the app is not stopping.
    pub fn is_ready(&self) -> bool {
        self.subscriptions.iter().all(|it| it.is_ready)
    }

    /// Whether a restart would not help. A pause or an outage of the broker leaves this true.
    pub fn is_live(&self) -> bool {
        self.subscriptions.iter().all(|it| it.is_live)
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
            (it.causes.iter().chain(&it.news)).try_for_each(|cause| write!(f, "; {cause}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl Subscription {
    pub(crate) fn health(&self) -> SubscriptionHealth {
        use Concern::{
            Breaker, Connection, Copies, DeadLetters, Flow, Permission, Replies, Stall, Target,
        };

        self.with_mailbox(Mailbox::cut_runs);
        let mailbox = self.mailbox.lock();
        let (queued, parked, running) = (mailbox.queued(), mailbox.parked(), mailbox.running());
        let (oldest_call, order_breaks) = (mailbox.oldest_call(), mailbox.order_breaks());
        let (queue_time, handler_time) = (mailbox.timings.queue, mailbox.timings.handler);
        let gate = &mailbox.gate;
        let (is_paused, workers, max_queued, rate_limit) =
            (gate.is_paused, gate.workers(), gate.max_queued, gate.rate());
        drop(mailbox);
        let troubles = self.troubles.lock().clone();
        let has = |concerns: &[Concern]| concerns.iter().any(|it| troubles.contains_key(it));
        let is_served = !has(&[Connection, Concern::Subscription, Permission]);
        let status = match () {
            () if self.is_stopping() => Status::Stopping,
            () if is_paused || has(&[Breaker]) => Status::Paused,
            () if !is_served || has(&[Flow, Stall, Target, Concern::Standstill]) => Status::Stalled,
            () if !troubles.is_empty() => Status::Degraded,
            () if queued + parked + running > 0 => Status::Running,
            () => Status::Idle,
        };
        let pending_retries = self.pending.lock().count();
        let (backlog, trend) = (self.backlog().map(|it| it.total), *self.trend.lock());
        let dead_letters = self.letter_causes.lock().clone();
        let disconnects = self.disconnects.lock().clone();
        SubscriptionHealth {
            name: self.name.to_string(),
            source: self.source.to_string(),
            status,
            causes: troubles.values().cloned().collect(),
            advice: (troubles.keys().copied().map(advice))
                .chain(is_paused.then_some("it is paused; resume it to go on"))
                .collect(),
            news: news(trend),
            is_paused,
            is_ready: is_served
                && !has(&[Copies, DeadLetters, Replies])
                && status != Status::Stopping,
            queued,
            is_live: !self.is_wedged.load(Relaxed),
            backlog,
            falling_behind: match trend {
                Some(Trend::Behind { growth, .. }) => Some(growth),
                _ => None,
            },
            catches_up_in: match trend {
                Some(Trend::CatchingUp(left)) => Some(left),
                _ => None,
            },
            dead_letters,
            disconnects,
            queue_time,
            handler_time,
            parked,
            running,
            oldest_message: oldest_call.as_ref().map(|(_, message)| message.label()),
            oldest_running: oldest_call.map(|(since, _)| since.elapsed()),
            unsettled: self.unsettled.load(Relaxed),
            workers,
            mailbox: max_queued,
            rate_limit,
            pending_retries,
            pending_letters: self.letters_waiting.load(Relaxed),
            counts: Counts {
                order_breaks,
                ..*self.counts.lock()
            },
        }
    }
}

fn advice(concern: Concern) -> &'static str {
    match concern {
        Concern::Connection => "check the broker and the network; it reconnects by itself",
        Concern::Subscription => {
            "check the stream, consumer or topic at the broker; it keeps trying"
        }
        Concern::Permission => "give the app's user that permission at the broker",
        Concern::Flow => "mend at the broker what the cause names; messages then flow again",
        Concern::Retention => "raise the stream's limits, or add workers or replicas",
        Concern::Interruption => {
            "check the network and the producers' headers, or move to JetStream, which keeps messages"
        }
        Concern::Stall => {
            "find what the call waits for; give a handler that blocks `threads(n)`, and a slow one a `timeout`"
        }
        Concern::Threads => {
            "find what blocks; `max_attempts` keeps one message from taking a thread with each retry"
        }
        Concern::Restarts => "look for a handler that stops its actix `System` or `Arbiter`",
        Concern::Failures => {
            "mend the cause, or set `max_attempts` so that the message becomes a dead letter"
        }
        Concern::Overflow => {
            "raise `workers` or `mailbox`, or move to JetStream, which holds a backlog"
        }
        Concern::DeadLetters => {
            "make room with `dead replay` or `dead purge`, or let the app write to the store; it keeps trying"
        }
        Concern::Notes => "let the app make and write to its store for notes",
        Concern::Copies => {
            "check that the app may publish to the retry subject; the copies are kept"
        }
        Concern::StateFolder => {
            "make the state folder writable, or set CALLBOARD_STATE_DIR; move a damaged file out of it"
        }
        Concern::Breaker => "mend what the handler depends on; the breaker closes by itself",
        Concern::Target => "start the actor again, or restart the app",
        Concern::Replies => {
            "check that the reply's destination exists, and that the app may publish there"
        }
        Concern::Budget => "mend the cause of the crashes",
        Concern::Hung => "find what those calls wait for, and give the mount a shorter `timeout`",
        Concern::HeldKey => {
            "mend what that message waits for, or set `give_up_after` or `max_attempts`"
        }
        Concern::Standstill => {
            "find what the handler waits for or why it retries, or raise the limit that the cause names"
        }
        Concern::Behind => "raise the limit that the cause names, or add replicas",
    }
}
