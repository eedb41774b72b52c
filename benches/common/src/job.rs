//! What the runner asks of one process.

use std::env;
use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Body, Keys};

/// The subject or topic that stores the replies to JetStream and Pulsar messages.
pub const REPLIES: &str = "replies";
/// The Pulsar subscription that keeps a topic's messages for the runs to come.
pub const KEEPER: &str = "keeper";
/// The most messages in one call of [`Task::Batch`].
pub const BATCH: usize = 256;

/// How many apps share the messages of [`Task::Replicas`].
pub const REPLICAS: usize = 4;

/// One run. It travels as JSON in the process's only argument.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Job {
    pub source: Source,
    pub task: Task,
    pub url: String,
    /// The subject or topic to read, or to publish to.
    pub subject: String,
    /// The JetStream stream that stores the subject.
    pub stream: String,
    /// The name of the JetStream durable or the Pulsar subscription.
    pub subscription: String,
    pub messages: usize,
    pub body: Body,
    pub workers: usize,
    pub work: Work,
    /// How long each message waits in [`Source::CoreRetries`].
    pub retry_delay: Duration,
    pub tuning: Tuning,
    pub keys: Option<Keys>,
    pub sharing: Sharing,
}

impl Job {
    /// The header that holds a message's key. RustStream reads keys from no other.
    pub fn key_header(&self) -> &'static str {
        match self.source {
            Source::Memory | Source::Pulsar { .. } => "partition-key",
            _ => "nats-partition-key",
        }
    }

    /// The key of the message with this number, if it has one.
    pub fn key(&self, number: usize) -> Option<String> {
        self.keys.map(|keys| keys.of(number).to_string())
    }

    pub fn has_key_in_subject(&self) -> bool {
        self.keys.is_some_and(|it| it.is_in_subject)
    }

    /// What matches the subjects of its messages.
    pub fn filter(&self) -> String {
        let key = if self.has_key_in_subject() { ".*" } else { "" };
        format!("{}{key}", self.subject)
    }

    /// The subject and a unique name for each subscription of [`Task::Idle`].
    pub fn subscriptions(&self) -> impl Iterator<Item = (String, String)> {
        (0..self.messages).map(|number| {
            let subject = format!("{}.{number}", self.subject);
            (subject, format!("{}-{number}", self.subscription))
        })
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Source {
    Memory,
    Core,
    /// Core, with every message retried once.
    CoreRetries,
    JetStream,
    /// Pulsar, fed by a producer that puts `batch` messages in an entry.
    Pulsar {
        batch: u32,
        /// Whether the broker still has the entries in memory, or must read them from its bookie.
        is_cached: bool,
    },
}

/// What the contestant does with its broker.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Task {
    /// Handles one message a call.
    Consume,
    /// The same, through a `Handle` written by hand.
    Manual,
    /// The same, in an actor.
    Actor,
    /// The same, inside one layer of middleware.
    Layer,
    /// The same, in order within each key.
    Keyed,
    /// Handles slices of [`BATCH`] messages.
    Batch,
    /// Retries each message after a delay of its own, as a backoff with jitter does.
    Jitter,
    /// Answers each message: on Core to the requester, elsewhere to [`REPLIES`].
    Reply,
    /// Opens a subscription for each message, and idles before they come.
    Idle,
    /// Sends the messages, with as many in flight as there are workers.
    Publish,
    /// Publishes each message in a test harness, which returns once it is handled.
    Test,
    /// Rejects each message, which then becomes a dead letter.
    Reject,
    /// Handles each message as a dead letter that is replayed.
    Replay,
    /// Shares the messages among [`REPLICAS`] apps.
    Replicas,
    /// Handles one message a call, in order within each key, with the keys shared out in partitions.
    Partitions,
    /// The same, and adds each message to its key's durable balance exactly once.
    Ledger,
}

impl Task {
    /// Whether Callboard keeps its place in a log, and acknowledges nothing.
    pub fn has_log(self) -> bool {
        matches!(self, Self::Partitions | Self::Ledger)
    }
}

/// The rest of a task that [has a log](Task::has_log).
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Sharing {
    pub partitions: u32,
    /// How many apps run in the process.
    pub replicas: usize,
    /// What a state holds besides its balance.
    pub state_bytes: usize,
    /// Whether each message has an output, on [`REPLIES`].
    pub replies: bool,
    /// Whether the messages come at a steady rate, and not from a backlog.
    pub is_live: bool,
    /// Whether a second start is timed.
    pub restores: bool,
}

impl Default for Sharing {
    fn default() -> Self {
        Self {
            partitions: 16,
            replicas: 1,
            state_bytes: 0,
            replies: false,
            is_live: false,
            restores: false,
        }
    }
}

/// What a handler does besides ticking its message off.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Work {
    Nothing,
    /// Yields to its runtime once.
    Yield,
    /// Awaits a task that it spawns, and so cannot go on until the runtime has run.
    Spawn,
    Sleep(Duration),
    /// Uses this much of its thread's CPU time.
    Compute(Duration),
}

/// Departures from RustStream's defaults. The other contestants have none.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Tuning {
    pub current_thread: bool,
    /// Runs the workers on this many threads of their own.
    pub threads: Option<usize>,
    /// More workers than the job has, which gives up its order.
    pub workers: Option<usize>,
    /// Takes slices of this many messages. On JetStream that is also the size of a pull.
    pub slice: Option<usize>,
    pub max_ack_pending: Option<i64>,
    /// How long a Pulsar slice waits to fill.
    pub batch_wait: Option<Duration>,
    /// Runs as if the messages had no keys.
    pub ignores_keys: bool,
}

/// This process's job.
#[inline]
pub fn job() -> &'static Job {
    static JOB: LazyLock<Job> = LazyLock::new(|| {
        let json = env::args().nth(1).expect("a job from the benchmark runner");
        serde_json::from_str(&json).expect("a job in the runner's format")
    });
    &JOB
}
