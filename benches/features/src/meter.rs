//! Measuring, and the rows of the two tables.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use common::Usage;
use futures_util::{StreamExt, TryStreamExt, stream};
use test_brokers::Nats;
use tokio::time::sleep;

pub const WORK_TITLES: &str =
    "| Work | Count | A second | CPU µs each | p50 ms | p99 ms | Peak MiB |
|---|--:|--:|--:|--:|--:|--:|";
pub const IDLE_TITLES: &str =
    "| Idle | Count | Start-up ms | CPU ms a second | The server's | Peak MiB |
|---|--:|--:|--:|--:|--:|";
/// What start-up leaves running gets this long to end.
const SETTLING: Duration = Duration::from_secs(2);
const IDLING: Duration = Duration::from_secs(4);

/// Times `work`, which does `count` things and may say how long each took.
pub async fn work(
    name: &str,
    count: usize,
    work: impl Future<Output = Result<Vec<Duration>>>,
) -> Result<()> {
    let (start, mut used) = (Usage::now(), Usage::default());
    let mut times = work.await?;
    used.add_since(start);
    times.sort_unstable();
    let [p50, p99] = [50, 99].map(|percent| {
        let time = times.get(times.len() * percent / 100);
        time.map_or_else(String::new, |it| format!("{:.2}", millis(*it)))
    });
    let rate = count as f64 / used.wall.as_secs_f64();
    let (cpu, peak) = (millis(used.cpu) * 1e3 / count as f64, peak());
    println!("| {name} | {count} | {rate:.0} | {cpu:.1} | {p50} | {p99} | {peak} |");
    Ok(())
}

/// Times a call for each number, with `at_once` under way.
pub async fn calls(
    name: &str,
    count: usize,
    at_once: usize,
    call: impl AsyncFn(usize) -> Result<()>,
) -> Result<()> {
    let calls = stream::iter(0..count).map(async |number| {
        let began = Instant::now();
        call(number).await.map(|()| began.elapsed())
    });
    work(name, count, calls.buffer_unordered(at_once).try_collect()).await
}

/// Measures an app that has just started, after `launched`, and has nothing to do.
pub async fn idle(name: &str, count: usize, launched: Instant, server: &Nats) -> Result<()> {
    let start_up = millis(launched.elapsed());
    sleep(SETTLING).await;
    let (start, before, mut used) = (Usage::now(), cpu_of(server.pid())?, Usage::default());
    sleep(IDLING).await;
    used.add_since(start);
    let [ours, its] = [used.cpu, cpu_of(server.pid())?.saturating_sub(before)]
        .map(|it| millis(it) / used.wall.as_secs_f64());
    let peak = peak();
    println!("| {name} | {count} | {start_up:.0} | {ours:.1} | {its:.1} | {peak} |");
    Ok(())
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn peak() -> u64 {
    common::peak_memory_of(std::process::id()) >> 20
}

fn cpu_of(process: u32) -> Result<Duration> {
    let mut nanos = 0;
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let times = fs::read_to_string(thread?.path().join("schedstat"))?;
        nanos += times.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanos))
}
