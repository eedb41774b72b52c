//! Runs on JetStream in which Callboard keeps its place in a log, and runs with live traffic.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use common::{Job, Orders, REPLIES, Report};
use test_brokers::Nats;

use super::cluster::Group;
use super::nats::Connection;
use super::{jetstream, output};
use crate::consumer::Consumer;

const LOGS: &str = "CALLBOARD_LOGS_bench";
/// Live messages come at 10,000 a second.
const TICK: Duration = Duration::from_millis(1);
const PER_TICK: usize = 10;
/// Enough to reach every partition, so that all are owned before any message is timed.
const WARM_UP: usize = 256;

pub fn drain(nodes: &[Nats], job: &Job, contestant: Command) -> Result<Report> {
    // Made ahead of the run, so that its leader can be placed.
    jetstream::create(nodes, LOGS, "_CALLBOARD.dead.bench~logs.>")?;
    let run = || super::complete(job, contestant);
    let report = match job.sharing.replies {
        true => jetstream::collect(nodes, job, REPLIES, run)?,
        false => run()?,
    };
    let mut connection = Connection::open(&nodes[0])?;
    for stream in [LOGS, &job.stream] {
        Group::Stream(stream).check(nodes, &mut connection)?;
    }
    connection.request(&Group::Stream(LOGS).api("DELETE"), b"")?;
    Ok(report)
}

/// Times each message from its publishing until its output is seen.
pub fn live(nodes: &[Nats], job: &Job, contestant: Command) -> Result<Report> {
    jetstream::create(nodes, &job.stream, &job.filter())?;
    jetstream::create(nodes, jetstream::OUTPUT, REPLIES)?;
    let (mut sender, mut listener) = (Connection::open(&nodes[0])?, Connection::open(&nodes[0])?);
    listener.subscribe(REPLIES)?;
    let mut consumer = Consumer::start(contestant)?;
    let (warm_up, mut orders) = (WARM_UP.min(job.messages / 128 * 64), Orders::new(job.body));
    let (mut sent, mut seen) = (Vec::new(), vec![Instant::now(); job.messages]);
    thread::scope(|scope| {
        let listening = scope.spawn(|| {
            output::check(job, |_| {
                let number = listener.next_number()?;
                seen.get_mut(number)
                    .into_iter()
                    .for_each(|it| *it = Instant::now());
                Ok(number)
            })
        });
        sender.publish(job, &job.subject, &mut orders, 0..warm_up)?;
        consumer.wait_for(warm_up)?;
        let mut next_tick = Instant::now();
        for first in (warm_up..job.messages).step_by(PER_TICK) {
            thread::sleep(next_tick.saturating_duration_since(Instant::now()));
            next_tick += TICK;
            let numbers = first..job.messages.min(first + PER_TICK);
            sent.resize(sent.len() + numbers.len(), Instant::now());
            sender.publish(job, &job.subject, &mut orders, numbers)?;
        }
        listening
            .join()
            .map_err(|_| anyhow!("the listener panicked"))?
    })?;
    consumer.wait_for(job.messages)?;
    let report = consumer.finish()?;
    for stream in [jetstream::OUTPUT, &job.stream] {
        sender.request(&Group::Stream(stream).api("DELETE"), b"")?;
    }
    let mut times = Vec::from_iter(
        seen[warm_up..]
            .iter()
            .zip(sent)
            .map(|(seen, sent)| *seen - sent),
    );
    times.sort_unstable();
    Ok(Report {
        p50_round_trip: times[times.len() / 2],
        p99_round_trip: times[times.len() * 99 / 100],
        ..report
    })
}
