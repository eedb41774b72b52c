//! Streams on file storage. Each run drains the backlog through a new durable.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use common::{Job, Orders, REPLIES, Report};
use serde_json::json;
use test_brokers::Nats;

use super::nats::Connection;
use super::{core, output};
use crate::consumer::Consumer;

/// The server sheds publishes that are far ahead of its storage, so each chunk is awaited.
const CHUNK: usize = 2_000;
const CHUNK_BYTES: usize = 4 << 20;
/// The stream for what a contestant sends.
const OUTPUT: &str = "OUTPUT";

pub fn fill(server: &Nats, job: &Job) -> Result<()> {
    let mut connection = Connection::open(server)?;
    create(&mut connection, &job.stream, &job.subject)?;
    let mut orders = Orders::new(job.body);
    let chunk = CHUNK.min(CHUNK_BYTES / orders.size());
    for first in (0..job.messages).step_by(chunk) {
        let end = job.messages.min(first + chunk);
        connection.publish(job, &job.subject, &mut orders, first..end)?;
        let (info, began) = (
            format!("$JS.API.STREAM.INFO.{}", job.stream),
            Instant::now(),
        );
        while connection.request(&info, b"")?["state"]["messages"] != end {
            ensure!(began.elapsed().as_secs() < 20, "the stream lost messages");
        }
    }
    Ok(())
}

pub fn drain(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    let mut connection = Connection::open(server)?;
    let api = |verb| {
        format!(
            "$JS.API.CONSUMER.{verb}.{}.{}",
            job.stream, job.subscription
        )
    };

    let mut consumer = Consumer::start(contestant)?;
    consumer.wait_for(job.messages)?;
    super::wait_for_acks(|| {
        let info = connection.request(&api("INFO"), b"")?;
        ensure!(
            info["config"]["ack_policy"] == "explicit",
            "acks must be explicit"
        );
        info["num_ack_pending"]
            .as_u64()
            .context("no count of pending acks")
    })?;
    let report = consumer.finish()?;
    connection.request(&api("DELETE"), b"")?;
    Ok(report)
}

/// Drains the backlog, and checks the replies.
pub fn relay(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    collect(server, job, REPLIES, || drain(server, job, contestant))
}

/// Stores what the contestant publishes.
pub fn store(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    collect(server, job, &job.subject, || {
        super::publish(job, contestant)
    })
}

/// Gives the subscriptions an empty stream to idle on.
pub fn wake(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    let mut connection = Connection::open(server)?;
    create(&mut connection, &job.stream, &format!("{}.*", job.subject))?;
    let report = core::wake(server, job, contestant)?;
    connection.request(&format!("$JS.API.STREAM.DELETE.{}", job.stream), b"")?;
    Ok(report)
}

/// Stores `subject` in a new stream during the run, and then reads that back.
fn collect(
    server: &Nats,
    job: &Job,
    subject: &str,
    run: impl FnOnce() -> Result<Report>,
) -> Result<Report> {
    let mut connection = Connection::open(server)?;
    create(&mut connection, OUTPUT, subject)?;
    let report = run()?;

    let config =
        json!({ "stream_name": OUTPUT, "config": { "name": "check", "ack_policy": "none" } });
    let api = |verb| format!("$JS.API.CONSUMER.{verb}.{OUTPUT}.check");
    let stored = &connection.request(&api("CREATE"), config.to_string().as_bytes())?["num_pending"];
    ensure!(
        *stored == job.messages,
        "{stored} of {} messages were stored",
        job.messages
    );
    output::check(job, |place| {
        if place % CHUNK == 0 {
            let pull = json!({ "batch": CHUNK.min(job.messages - place) });
            connection.ask(&api("MSG.NEXT"), pull.to_string().as_bytes())?;
        }
        connection.next_number()
    })?;
    connection.request(&format!("$JS.API.STREAM.DELETE.{OUTPUT}"), b"")?;
    Ok(report)
}

fn create(connection: &mut Connection, stream: &str, subject: &str) -> Result<()> {
    let config = json!({ "name": stream, "subjects": [subject] }).to_string();
    connection.request(
        &format!("$JS.API.STREAM.CREATE.{stream}"),
        config.as_bytes(),
    )?;
    Ok(())
}
