//! The contestant's side of a run. The waiting is done off its runtime, on a thread of its own.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, process};

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::handler::RUN;
use crate::usage::{Usage, peak_memory};
use crate::{Orders, job};

/// A run that handles nothing for this long has lost messages.
const PATIENCE: Duration = Duration::from_secs(20);
/// One in-memory backlog is at most this many messages and bytes, whatever the scale.
const BACKLOG_MESSAGES: usize = 1 << 20;
const BACKLOG_BYTES: usize = 128 << 20;
/// A timer may round by this many microseconds. Any earlier would be a way to hide lateness.
const EARLY: i64 = 2_000;

/// The last line that a contestant prints, as JSON.
#[derive(Debug, Deserialize, Serialize)]
pub struct Report {
    pub usage: Usage,
    /// Resident bytes before the first message.
    pub idle_memory: u64,
    pub peak_memory: u64,
    /// Zero unless the run has retries.
    pub p99_lateness: Duration,
}

/// Measures from the first handler call until the runner closes standard input.
///
/// Prints a line when ready. For each count that the runner then writes, prints a line once that
/// many messages are handled.
pub async fn measure() -> Usage {
    off_the_runtime(|| {
        for line in io::stdin().lines() {
            wait_for(line.expect("a line").parse().expect("a count"));
            println!("handled");
        }
        let mut usage = Usage::default();
        usage.add_since(*RUN.first_call.get().expect("a handler call"));
        usage
    })
    .await
}

/// Measures the draining of backlogs, each made with `publish` while the handler waits at a gate.
pub async fn measure_backlogs(mut publish: impl FnMut(&[u8]) + Send + 'static) -> Usage {
    off_the_runtime(move || {
        let mut orders = Orders::new(job().body);
        let backlog = BACKLOG_MESSAGES.min(BACKLOG_BYTES / orders.size());
        let backlog = backlog.next_multiple_of(64);
        let mut usage = Usage::default();
        for first in (0..job().messages).step_by(backlog) {
            let end = job().messages.min(first + backlog);
            RUN.close_gate();
            (first..end).for_each(|number| publish(orders.payload(number)));

            let start = Usage::now();
            RUN.open_gate();
            wait_for(end);
            usage.add_since(start);
        }
        usage
    })
    .await
}

/// Checks the run and prints its report. Call it after shutdown, so that late repeats count too.
pub fn report(usage: Usage) {
    // Read before sorting the lateness adds to it.
    let peak_memory = peak_memory();
    RUN.tally.check().unwrap_or_else(|problem| fail(&problem));

    let mut lateness: Vec<i64> = RUN.retries.iter().map(|late| late.load(Relaxed)).collect();
    lateness.sort_unstable();
    if let Some(earliest) = lateness.first().filter(|&&late| late < -EARLY) {
        fail(&format!("a retry came {} µs before it was due", -earliest));
    }
    let p99 = lateness.get(lateness.len() * 99 / 100).copied();
    let report = Report {
        usage,
        idle_memory: RUN.idle_memory,
        peak_memory,
        p99_lateness: Duration::from_micros(p99.unwrap_or(0).try_into().unwrap_or(0)),
    };
    println!("{}", serde_json::to_string(&report).expect("plain data"));
}

async fn off_the_runtime(run: impl FnOnce() -> Usage + Send + 'static) -> Usage {
    LazyLock::force(&RUN);
    println!("ready");
    spawn_blocking(run).await.expect("the run completes")
}

fn wait_for(count: usize) {
    if !RUN.tally.wait_for(count, PATIENCE + job().retry_delay) {
        let problem = RUN.tally.check().err().unwrap_or_default();
        fail(&format!("stalled: {problem}"));
    }
}

fn fail(problem: &str) -> ! {
    eprintln!("FAILED: {problem}");
    process::exit(1);
}
