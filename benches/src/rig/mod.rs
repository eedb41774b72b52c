//! The broker's side of a run: feeding the consumer, and knowing when it is done.

mod cluster;
mod core;
mod jetstream;
mod kafka;
mod logs;
mod nats;
mod output;
mod pulsar;

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use common::{Job, Report, Source, Task};
use test_brokers::{Nats, Pulsar};

pub use self::core::retry_delay;
pub use self::kafka::KafkaRig;
use crate::consumer::Consumer;
use crate::contestant::Kind;
use crate::programs::Programs;
use crate::workload::Workload;

/// The broker for one workload.
pub enum Rig {
    Memory,
    Core(Nats),
    /// One node, or a cluster.
    JetStream(Vec<Nats>),
    Pulsar(&'static Pulsar),
}

impl Rig {
    pub fn start(workload: &Workload) -> Self {
        match workload.source {
            Source::Memory => Self::Memory,
            Source::Core | Source::CoreRetries => Self::Core(Nats::start()),
            Source::JetStream if workload.is_clustered => Self::JetStream(Nats::cluster(3)),
            Source::JetStream => Self::JetStream(vec![Nats::start()]),
            Source::Pulsar { is_cached, .. } => Self::Pulsar(pulsar::broker(is_cached)),
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Memory => String::new(),
            Self::Core(server) => server.url(),
            // In a cluster it leads nothing, as is so for two clients in three.
            Self::JetStream(nodes) => nodes[nodes.len() - 1].url(),
            Self::Pulsar(broker) => broker.url(),
        }
    }

    /// Stores the job's backlog, where the broker keeps one. Any number of runs can then read it.
    pub fn fill(&self, job: &Job, programs: &Programs) -> Result<()> {
        match self {
            _ if matches!(job.task, Task::Idle | Task::Publish) || job.sharing.is_live => Ok(()),
            Self::JetStream(nodes) => jetstream::fill(nodes, job),
            Self::Pulsar(broker) => pulsar::fill(broker, job, programs),
            _ => Ok(()),
        }
    }

    pub fn run(
        &self,
        job: &Job,
        kind: Kind,
        command: impl Fn() -> Result<Command>,
    ) -> Result<Report> {
        let contestant = command()?;
        match self {
            Self::Memory => Consumer::start(contestant)?.finish(),
            Self::Core(server) => {
                let run = match (job.source, job.task) {
                    (Source::CoreRetries, _) => core::pace,
                    (_, Task::Reply) => core::request,
                    (_, Task::Idle) => core::wake,
                    (_, Task::Publish) => core::listen,
                    _ => core::flood,
                };
                run(server, job, contestant)
            }
            Self::JetStream(nodes) => {
                let has_log = job.task.has_log() && kind == Kind::Callboard;
                if nodes.len() > 1 && !has_log {
                    jetstream::place_durable(nodes, job, command()?)?;
                }
                let run = match job.task {
                    _ if job.sharing.is_live => logs::live,
                    _ if has_log => logs::drain,
                    Task::Reply => jetstream::relay,
                    Task::Idle => jetstream::wake,
                    Task::Publish => jetstream::store,
                    _ => jetstream::drain,
                };
                run(nodes, job, contestant)
            }
            Self::Pulsar(broker) => match job.task {
                Task::Publish => pulsar::store(broker, job, contestant),
                Task::Ledger => pulsar::book(broker, job, contestant),
                Task::Reply => pulsar::relay(broker, job, contestant),
                _ => pulsar::drain(broker, job, contestant),
            },
        }
    }
}

/// Runs a contestant that needs nothing from the runner.
fn complete(job: &Job, contestant: Command) -> Result<Report> {
    let mut contestant = Consumer::start(contestant)?;
    contestant.wait_for(job.messages)?;
    contestant.finish()
}

/// Polls until the broker has taken every acknowledgement.
///
/// A consumer may be far ahead of its acks, so only a count that stops falling is an error.
fn wait_for_acks(mut unacknowledged: impl FnMut() -> Result<u64>) -> Result<()> {
    let (mut lowest, mut since) = (u64::MAX, Instant::now());
    let started = since;
    loop {
        match unacknowledged()? {
            0 => return Ok(()),
            left if left < lowest => (lowest, since) = (left, Instant::now()),
            left => ensure!(
                since.elapsed().as_secs() < 20,
                "{left} were never acknowledged"
            ),
        }
        // Asking costs the broker CPU, so a long wait asks less often.
        thread::sleep(Duration::from_millis(1) + started.elapsed() / 50);
    }
}
