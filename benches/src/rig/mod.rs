//! The broker's side of a run: feeding the consumer, and knowing when it is done.

mod core;
mod jetstream;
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
use crate::consumer::Consumer;
use crate::programs::Programs;

/// The broker for one workload.
pub enum Rig {
    Memory,
    Nats(Nats),
    Pulsar(&'static Pulsar),
}

impl Rig {
    pub fn start(source: Source) -> Self {
        match source {
            Source::Memory => Self::Memory,
            Source::Core | Source::CoreRetries | Source::JetStream => Self::Nats(Nats::start()),
            Source::Pulsar { is_cached, .. } => Self::Pulsar(pulsar::broker(is_cached)),
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Memory => String::new(),
            Self::Nats(server) => server.url(),
            Self::Pulsar(broker) => broker.url(),
        }
    }

    /// Stores the job's backlog, where the broker keeps one. Any number of runs can then read it.
    pub fn fill(&self, job: &Job, programs: &Programs) -> Result<()> {
        match (self, job.source) {
            _ if matches!(job.task, Task::Idle | Task::Publish) => Ok(()),
            (Self::Nats(server), Source::JetStream) => jetstream::fill(server, job),
            (Self::Pulsar(broker), _) => pulsar::fill(broker, job, programs),
            _ => Ok(()),
        }
    }

    pub fn run(&self, job: &Job, contestant: Command) -> Result<Report> {
        match self {
            Self::Memory => Consumer::start(contestant)?.finish(),
            Self::Nats(server) => {
                let run = match (job.source, job.task) {
                    (Source::CoreRetries, _) => core::pace,
                    (Source::Core, Task::Reply) => core::request,
                    (Source::Core, Task::Idle) => core::wake,
                    (Source::Core, Task::Publish) => core::listen,
                    (Source::Core, _) => core::flood,
                    (_, Task::Reply) => jetstream::relay,
                    (_, Task::Idle) => jetstream::wake,
                    (_, Task::Publish) => jetstream::store,
                    _ => jetstream::drain,
                };
                run(server, job, contestant)
            }
            Self::Pulsar(broker) => match job.task {
                Task::Publish => pulsar::store(broker, job, contestant),
                Task::Reply => pulsar::relay(broker, job, contestant),
                _ => pulsar::drain(broker, job, contestant),
            },
        }
    }
}

fn publish(job: &Job, contestant: Command) -> Result<Report> {
    let mut publisher = Consumer::start(contestant)?;
    publisher.wait_for(job.messages)?;
    publisher.finish()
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
