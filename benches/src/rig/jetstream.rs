//! Streams on file storage, with a replica on each node. Each run drains the backlog through a new
//! durable.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use common::{Job, Orders, REPLIES, Report};
use serde_json::json;
use test_brokers::Nats;

use super::cluster::Group;
use super::nats::Connection;
use super::{core, output};
use crate::consumer::Consumer;

/// The server sheds publishes that are far ahead of its storage, so each chunk is awaited.
const CHUNK: usize = 2_000;
const CHUNK_BYTES: usize = 4 << 20;
/// The stream for what a contestant sends.
pub const OUTPUT: &str = "OUTPUT";

pub fn fill(nodes: &[Nats], job: &Job) -> Result<()> {
    let mut connection = Connection::open(&nodes[0])?;
    create(nodes, &job.stream, &job.filter())?;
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

/// Makes the job's durable ahead of the run, so that its leader can be placed. The contestant is
/// started once and killed, to learn the settings that it would give a durable of its own.
pub fn place_durable(nodes: &[Nats], job: &Job, contestant: Command) -> Result<()> {
    let mut connection = Connection::open(&nodes[0])?;
    let durable = Group::Consumer(&job.stream, &job.subscription);
    // It may have begun to reply by then.
    create(nodes, OUTPUT, REPLIES)?;
    drop(Consumer::start(contestant)?);
    let config = connection.request(&durable.api("INFO"), b"")?["config"].take();
    connection.request(&durable.api("DELETE"), b"")?;
    let request = json!({ "stream_name": job.stream, "config": config });
    connection.request(&durable.api("CREATE"), request.to_string().as_bytes())?;
    connection.request(&Group::Stream(OUTPUT).api("DELETE"), b"")?;
    Group::Stream(&job.stream).place(nodes)?;
    durable.place(nodes)
}

pub fn drain(nodes: &[Nats], job: &Job, contestant: Command) -> Result<Report> {
    let mut connection = Connection::open(&nodes[0])?;
    let durable = Group::Consumer(&job.stream, &job.subscription);

    let mut consumer = Consumer::start(contestant)?;
    consumer.wait_for(job.messages)?;
    super::wait_for_acks(|| {
        let info = connection.request(&durable.api("INFO"), b"")?;
        ensure!(
            info["config"]["ack_policy"] == "explicit",
            "acks must be explicit"
        );
        info["num_ack_pending"]
            .as_u64()
            .context("no count of pending acks")
    })?;
    let report = consumer.finish()?;
    Group::Stream(&job.stream).check(nodes, &mut connection)?;
    durable.check(nodes, &mut connection)?;
    connection.request(&durable.api("DELETE"), b"")?;
    Ok(report)
}

/// Drains the backlog, and checks the replies.
pub fn relay(nodes: &[Nats], job: &Job, contestant: Command) -> Result<Report> {
    collect(nodes, job, REPLIES, || drain(nodes, job, contestant))
}

/// Stores what the contestant publishes.
pub fn store(nodes: &[Nats], job: &Job, contestant: Command) -> Result<Report> {
    collect(nodes, job, &job.subject, || {
        super::complete(job, contestant)
    })
}

/// Gives the subscriptions an empty stream to idle on.
pub fn wake(nodes: &[Nats], job: &Job, contestant: Command) -> Result<Report> {
    let mut connection = Connection::open(&nodes[0])?;
    create(nodes, &job.stream, &format!("{}.*", job.subject))?;
    let report = core::wake(&nodes[0], job, contestant)?;
    connection.request(&format!("$JS.API.STREAM.DELETE.{}", job.stream), b"")?;
    Ok(report)
}

/// Stores `subject` in a new stream during the run, and then reads that back.
pub fn collect(
    nodes: &[Nats],
    job: &Job,
    subject: &str,
    run: impl FnOnce() -> Result<Report>,
) -> Result<Report> {
    let mut connection = Connection::open(&nodes[0])?;
    create(nodes, OUTPUT, subject)?;
    let report = run()?;
    Group::Stream(OUTPUT).check(nodes, &mut connection)?;

    let reader = Group::Consumer(OUTPUT, "check");
    let config = json!({ "durable_name": "check", "ack_policy": "none" });
    let request = json!({ "stream_name": OUTPUT, "config": config }).to_string();
    connection.request(&reader.api("CREATE"), request.as_bytes())?;
    reader.place(nodes)?;
    let stored = &connection.request(&reader.api("INFO"), b"")?["num_pending"];
    ensure!(
        *stored == job.messages,
        "{stored} of {} messages were stored",
        job.messages
    );
    output::check(job, |place| {
        if place % CHUNK == 0 {
            let pull = json!({ "batch": CHUNK.min(job.messages - place) });
            connection.ask(&reader.api("MSG.NEXT"), pull.to_string().as_bytes())?;
        }
        connection.next_number()
    })?;
    connection.request(&format!("$JS.API.STREAM.DELETE.{OUTPUT}"), b"")?;
    Ok(report)
}

pub fn create(nodes: &[Nats], name: &str, subject: &str) -> Result<()> {
    let stream = Group::Stream(name);
    let config = json!({ "name": name, "subjects": [subject], "num_replicas": nodes.len() });
    Connection::open(&nodes[0])?.request(&stream.api("CREATE"), config.to_string().as_bytes())?;
    stream.place(nodes)
}
