//! A filled topic, which each run drains through a new Shared subscription.

use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use common::{Job, KEEPER, REPLIES, Report};
use serde_json::Value;
use test_brokers::Pulsar;

use crate::consumer::Consumer;
use crate::programs::{FEEDER, Programs};

const EARLIEST: &str = r#"{"ledgerId":-1,"entryId":-1}"#;

pub fn broker(is_cached: bool) -> &'static Pulsar {
    // By default an entry is cached for seconds, and the runs take longer than that.
    const KEEP: &str = "managedLedgerCacheEvictionTimeThresholdMillis=3600000";
    static CACHING: LazyLock<Pulsar> = LazyLock::new(|| Pulsar::start(&[KEEP.to_owned()]));
    if is_cached {
        &CACHING
    } else {
        Pulsar::shared()
    }
}

pub fn fill(broker: &Pulsar, job: &Job, programs: &Programs) -> Result<()> {
    if job.task.has_log() {
        let path = format!(
            "/admin/v2/persistent/public/default/{}/partitions",
            job.subject
        );
        let (status, answer) = broker.admin("PUT", &path, &job.sharing.partitions.to_string());
        ensure!(status == 204, "PUT {path}: {status} {answer}");
    }
    subscription(broker, "PUT", &job.subject, KEEPER, EARLIEST)?;
    let status = programs.command(FEEDER, job)?.status()?;
    ensure!(status.success(), "the feeder ended with {status}");
    Ok(())
}

pub fn drain(broker: &Pulsar, job: &Job, contestant: Command) -> Result<Report> {
    subscription(broker, "PUT", &job.subject, &job.subscription, EARLIEST)?;
    let mut consumer = Consumer::start(contestant)?;
    consumer.wait_for(job.messages)?;
    super::wait_for_acks(|| Ok(broker.backlog(&job.subject, &job.subscription)))?;
    let report = consumer.finish()?;
    let forced = format!("{}?force=true", job.subscription);
    subscription(broker, "DELETE", &job.subject, &forced, "")?;
    Ok(report)
}

/// Runs the ledger, which checks its own balances.
pub fn book(broker: &Pulsar, job: &Job, contestant: Command) -> Result<Report> {
    subscription(broker, "PUT", &job.subject, &job.subscription, EARLIEST)?;
    super::complete(job, contestant)
}

/// Drains the backlog, and counts the replies.
pub fn relay(broker: &Pulsar, job: &Job, contestant: Command) -> Result<Report> {
    collect(broker, job, REPLIES, || drain(broker, job, contestant))
}

/// Stores what the contestant publishes.
pub fn store(broker: &Pulsar, job: &Job, contestant: Command) -> Result<Report> {
    collect(broker, job, &job.subject, || {
        super::complete(job, contestant)
    })
}

/// Fails unless `topic` gains the job's number of messages during the run.
fn collect(
    broker: &Pulsar,
    job: &Job,
    topic: &str,
    run: impl FnOnce() -> Result<Report>,
) -> Result<Report> {
    subscription(broker, "PUT", topic, &job.subscription, EARLIEST)?;
    let path = format!("/admin/v2/persistent/public/default/{topic}/stats");
    let stored = || {
        let stats: Value = serde_json::from_str(&broker.admin("GET", &path, "").1)?;
        stats["msgInCounter"]
            .as_u64()
            .context("no count of messages")
    };
    let before = stored()?;
    let report = run()?;
    let count = stored()? - before;
    ensure!(
        count == job.messages as u64,
        "{count} of {} messages were stored",
        job.messages
    );
    Ok(report)
}

fn subscription(broker: &Pulsar, method: &str, topic: &str, name: &str, body: &str) -> Result<()> {
    let path = format!("/admin/v2/persistent/public/default/{topic}/subscription/{name}");
    let (status, answer) = broker.admin(method, &path, body);
    ensure!(status == 204, "{method} {path}: {status} {answer}");
    Ok(())
}
