//! Core keeps nothing, so the runner publishes while the consumer runs.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use common::{Job, Orders, Report};
use test_brokers::Nats;

use super::nats::Connection;
use super::output;
use crate::consumer::Consumer;

/// Unhandled messages allowed: half of the count that the client buffers, and of the server's bytes.
const WINDOW_MESSAGES: usize = 32_768;
const WINDOW_BYTES: usize = 32 << 20;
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
    let window = WINDOW_MESSAGES
        .min(WINDOW_BYTES / orders.size())
        .next_multiple_of(64);
    let chunk = (window / 4).next_multiple_of(64);
    for first in (0..job.messages).step_by(chunk) {
        consumer.wait_for((first + chunk).saturating_sub(window))?;
        let numbers = first..job.messages.min(first + chunk);
        connection.publish(job, &job.subject, &mut orders, numbers)?;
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
        connection.publish(job, &job.subject, &mut orders, numbers)?;
    }
    consumer.wait_for(job.messages)?;
    consumer.finish()
}

/// Makes one request at a time, so that each finds the consumer idle.
pub fn request(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    let (mut consumer, mut connection) = start(server, contestant)?;
    let mut orders = Orders::new(job.body);
    let mut round_trips = Vec::with_capacity(job.messages);
    output::check(job, |number| {
        let sent = Instant::now();
        connection.ask(&job.subject, orders.payload(number))?;
        let answer = connection.next_number();
        round_trips.push(sent.elapsed());
        answer
    })?;
    consumer.wait_for(job.messages)?;
    round_trips.sort_unstable();
    Ok(Report {
        p50_round_trip: round_trips[job.messages / 2],
        p99_round_trip: round_trips[job.messages * 99 / 100],
        ..consumer.finish()?
    })
}

/// Sends one message to each subscription once the consumer has idled, to prove that all are live.
pub fn wake(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    let (mut consumer, mut connection) = start(server, contestant)?;
    let mut orders = Orders::new(job.body);
    for (number, (subject, _)) in job.subscriptions().enumerate() {
        connection.publish(job, &subject, &mut orders, number..number + 1)?;
    }
    consumer.wait_for(job.messages)?;
    consumer.finish()
}

/// Receives what the contestant publishes.
pub fn listen(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    let mut connection = Connection::open(server)?;
    connection.subscribe(&job.subject)?;
    let mut publisher = Consumer::start(contestant)?;
    output::check(job, |_| connection.next_number())?;
    publisher.wait_for(job.messages)?;
    let report = publisher.finish()?;
    // A repeat would arrive before this answer.
    let next = connection.request("$JS.API.INFO", b"")?;
    ensure!(next["id"].is_null(), "{next} was one too many");
    Ok(report)
}

fn start(server: &Nats, contestant: Command) -> Result<(Consumer, Connection)> {
    let consumer = Consumer::start(contestant)?;
    // A client may call itself subscribed before the server has read the subscription.
    thread::sleep(Duration::from_millis(50));
    Ok((consumer, Connection::open(server)?))
}
