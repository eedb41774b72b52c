//! One stream on file storage, which each run drains through a new durable.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use common::{Job, Orders, Report, STREAM};
use serde_json::json;
use test_brokers::Nats;

use super::nats::Connection;
use crate::consumer::Consumer;

/// The server sheds publishes that are far ahead of its storage, so each chunk awaits a receipt.
const CHUNK: usize = 2_000;

pub fn fill(server: &Nats, job: &Job) -> Result<()> {
    let mut connection = Connection::open(server)?;
    let config = json!({ "name": STREAM, "subjects": [job.subject] }).to_string();
    connection.request(
        &format!("$JS.API.STREAM.CREATE.{STREAM}"),
        config.as_bytes(),
    )?;
    let mut orders = Orders::new(job.body);
    for first in (0..job.messages).step_by(CHUNK) {
        let last = job.messages.min(first + CHUNK) - 1;
        connection.publish(&job.subject, &mut orders, first..last)?;
        let receipt = connection.request(&job.subject, orders.payload(last))?;
        ensure!(
            receipt["seq"] == last + 1,
            "the stream lost messages: {receipt}"
        );
    }
    Ok(())
}

pub fn drain(server: &Nats, job: &Job, contestant: Command) -> Result<Report> {
    let mut connection = Connection::open(server)?;
    let api = |verb| format!("$JS.API.CONSUMER.{verb}.{STREAM}.{}", job.subscription);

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
