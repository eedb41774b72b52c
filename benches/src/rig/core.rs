//! Core keeps nothing, so the runner publishes while the consumer runs.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use common::{Job, Orders, Report};
use test_brokers::Nats;

use super::nats::Connection;
use crate::consumer::Consumer;

const CHUNK: usize = 8_192;
/// Unhandled messages allowed: half of what the client buffers, and at 1 KB half of the server's.
const WINDOW: usize = 4 * CHUNK;
/// Retried messages are published at 100,000 a second.
const TICK: Duration = Duration::from_millis(1);
const PER_TICK: usize = 100;

/// Long enough for the last message to be pending before the first is due.
pub fn retry_delay(messages: usize) -> Duration {
    TICK * (messages / PER_TICK) as u32 + Duration::from_millis(500)
}

/// Publishes as fast as the consumer keeps up.
pub fn flood(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    let (mut consumer, mut connection) = start(server, contestant)?;
    let mut orders = Orders::new(job.body);
    for first in (0..job.messages).step_by(CHUNK) {
        consumer.wait_for((first + CHUNK).saturating_sub(WINDOW))?;
        let numbers = first..job.messages.min(first + CHUNK);
        connection.publish(&job.subject, &mut orders, numbers)?;
    }
    consumer.wait_for(job.messages)?;
    consumer.finish()
}

/// Publishes at a fixed rate, so that every contestant's retries fall due at that rate.
pub fn pace(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    let (mut consumer, mut connection) = start(server, contestant)?;
    let mut orders = Orders::new(job.body);
    let mut next_tick = Instant::now();
    for first in (0..job.messages).step_by(PER_TICK) {
        thread::sleep(next_tick.saturating_duration_since(Instant::now()));
        next_tick += TICK;
        let numbers = first..job.messages.min(first + PER_TICK);
        connection.publish(&job.subject, &mut orders, numbers)?;
    }
    consumer.wait_for(job.messages)?;
    consumer.finish()
}

fn start(server: &Nats, contestant: Command) -> Result<(Consumer, Connection)> {
    let consumer = Consumer::start(contestant)?;
    // A client may call itself subscribed before the server has read the subscription.
    thread::sleep(Duration::from_millis(50));
    Ok((consumer, Connection::open(server)?))
}
