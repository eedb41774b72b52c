//! The contestant's side of a run. The waiting is done off its runtime, on a thread of its own.

use std::fmt::Display;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, process};

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::handler::RUN;
use crate::usage::{Usage, peak_memory};
use crate::{Order, Orders, job};

/// A run that handles nothing for this long has lost messages.
const PATIENCE: Duration = Duration::from_secs(20);
/// One in-memory backlog is at most this many messages and bytes, whatever the scale.
const BACKLOG_MESSAGES: usize = 1 << 20;
const BACKLOG_BYTES: usize = 128 << 20;
/// A timer may round by this many microseconds. Any earlier would be a way to hide lateness.
const EARLY: i64 = 2_000;
/// What start-up leaves running gets this long to end, before the idle time is measured.
const SETTLING: Duration = Duration::from_millis(500);
const IDLING: Duration = Duration::from_secs(3);

/// The last line that a contestant prints, as JSON.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Report {
    pub usage: Usage,
    /// Resident bytes before the first message.
    pub idle_memory: u64,
    pub peak_memory: u64,
    /// Zero unless the run has retries.
    pub p99_lateness: Duration,
    /// Zero unless the run idles.
    pub start_up: Duration,
    pub idle_usage: Usage,
    /// The runner fills these in, where it makes requests.
    pub p50_round_trip: Duration,
    pub p99_round_trip: Duration,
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
        usage_so_far()
    })
    .await
}

/// What has been used since the first handler call.
pub fn usage_so_far() -> Usage {
    let mut usage = Usage::default();
    usage.add_since(*RUN.first_call.get().expect("a handler call"));
    usage
}

/// Fixes the peak that is reported, ahead of checks that would add to it.
pub fn note_peak_memory() -> u64 {
    static PEAK: LazyLock<u64> = LazyLock::new(peak_memory);
    *PEAK
}

pub fn note_start_up(time: Duration) {
    RUN.idling.get_or_init(|| (time, Usage::default()));
}

/// Measures the draining of backlogs, each made with `publish` while the handler waits at a gate.
///
/// `publish` takes a message's key, if it has one, and its payload.
pub async fn measure_backlogs(
    mut publish: impl FnMut(Option<String>, &[u8]) + Send + 'static,
) -> Usage {
    off_the_runtime(move || {
        let mut orders = Orders::new(job().body);
        let backlog = BACKLOG_MESSAGES.min(BACKLOG_BYTES / orders.size());
        let backlog = backlog.next_multiple_of(64);
        let mut usage = Usage::default();
        for first in (0..job().messages).step_by(backlog) {
            let end = job().messages.min(first + backlog);
            RUN.close_gate();
            for number in first..end {
                publish(job().key(number), orders.payload(number));
            }

            let start = Usage::now();
            RUN.open_gate();
            wait_for(end);
            usage.add_since(start);
        }
        usage
    })
    .await
}

/// Notes the start-up that began at `launched` and the cost of idling, and then takes the messages.
pub async fn measure_idling(launched: Instant) -> Usage {
    let start_up = launched.elapsed();
    sleep(SETTLING).await;
    let (start, mut idle) = (Usage::now(), Usage::default());
    sleep(IDLING).await;
    idle.add_since(start);
    RUN.idling.get_or_init(|| (start_up, idle));
    measure().await
}

/// Like [`measure`], while it sends each order with `publish` and ticks it off once that returns.
pub async fn measure_publishing<T, E: Display>(
    publish: impl AsyncFn(Order) -> Result<T, E>,
) -> Usage {
    let send = async |number| match publish(Order::numbered(number)).await {
        Ok(_) => RUN.tally.mark(number),
        Err(error) => fail(&error.to_string()),
    };
    let sending = async {
        RUN.first_call.get_or_init(Usage::now);
        let numbers = stream::iter(0..job().messages);
        match job().workers {
            1 => numbers.for_each(&send).await,
            window => numbers.for_each_concurrent(window, &send).await,
        }
    };
    tokio::join!(measure(), sending).0
}

/// Measures a test that sends each order with `publish`, which returns once that is handled.
pub async fn measure_test(publish: impl AsyncFn(Order)) -> Usage {
    RUN.open_gate();
    println!("ready");
    let (start, mut usage) = (Usage::now(), Usage::default());
    for number in 0..job().messages {
        publish(Order::numbered(number)).await;
    }
    usage.add_since(start);
    usage
}

/// Checks the run and prints its report. Call it after shutdown, so that late repeats count too.
pub fn report(usage: Usage) {
    // Read before sorting the lateness adds to it.
    let peak_memory = note_peak_memory();
    RUN.check().unwrap_or_else(|problem| fail(&problem));

    let mut lateness: Vec<i64> = RUN.retries.iter().map(|late| late.load(Relaxed)).collect();
    lateness.sort_unstable();
    if let Some(earliest) = lateness.first().filter(|&&late| late < -EARLY) {
        fail(&format!("a retry came {} µs before it was due", -earliest));
    }
    let p99 = lateness.get(lateness.len() * 99 / 100).copied();
    let (start_up, idle_usage) = RUN.idling.get().copied().unwrap_or_default();
    let report = Report {
        usage,
        idle_memory: RUN.idle_memory,
        peak_memory,
        p99_lateness: Duration::from_micros(p99.unwrap_or(0).try_into().unwrap_or(0)),
        start_up,
        idle_usage,
        p50_round_trip: Duration::ZERO,
        p99_round_trip: Duration::ZERO,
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
