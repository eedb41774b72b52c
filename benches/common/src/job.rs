//! What the runner asks of one process.

use std::env;
use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Body;

/// The JetStream stream that holds the backlog.
pub const STREAM: &str = "ORDERS";

/// One run. It travels as JSON in the process's only argument.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Job {
    pub source: Source,
    pub url: String,
    /// The subject or topic to read.
    pub subject: String,
    /// The name of the JetStream durable or the Pulsar subscription.
    pub subscription: String,
    pub messages: usize,
    pub body: Body,
    pub workers: usize,
    /// Whether the handler yields to its runtime once.
    pub yields: bool,
    /// How long each message waits in [`Source::CoreRetries`].
    pub retry_delay: Duration,
    pub tuning: Tuning,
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
    },
}

/// Departures from RustStream's defaults. The other contestants have none.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Tuning {
    pub current_thread: bool,
    /// Runs a lone worker on a thread of its own, with `threads(1)`.
    pub own_thread: bool,
    /// Takes slices of this many messages. On JetStream that is also the size of a pull.
    pub slice: Option<usize>,
    pub max_ack_pending: Option<i64>,
    /// How long a Pulsar slice waits to fill.
    pub batch_wait: Option<Duration>,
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
