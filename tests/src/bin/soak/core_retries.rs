//! Measures what kill -9 costs Core's pending retries, which are written behind.

use std::{collections::HashMap, fs, path::PathBuf, time::Duration};

use callboard_tests::{Server, eventually, ms};
use fastrand::Rng;
use tempfile::TempDir;
use tokio::time::{Instant, interval};

use crate::{
    Mode, Options, Result,
    journal::{self, Journal},
    service::{CORE_DELAY, Orders, SUBJECT},
};

const PER_MILLISECOND: u64 = 5;
const PROMISE: Duration = ms(200);
/// Sent after the restart, so that its retry is the last to fall due.
const LAST: u64 = u64::MAX;

pub async fn measure(options: &Options) -> Result<()> {
    let mut dice = Rng::with_seed(options.seed);
    let (mut deferred, mut ages) = (0, Vec::new());
    for _ in 0..options.kills {
        // Past the first due time, so that copies leave the store as fast as they enter it.
        let (count, lost) = kill_after(CORE_DELAY + ms(dice.u64(200..1200))).await?;
        deferred += count;
        ages.extend(lost);
    }
    let oldest = ages.iter().max().copied().unwrap_or_default();
    println!(
        "{deferred} retries at {} a second, {} kills: {} lost, the oldest {oldest:.0?} old",
        PER_MILLISECOND * 1000,
        options.kills,
        ages.len(),
    );
    if oldest >= PROMISE {
        return Err(format!("a retry older than {PROMISE:?} was lost").into());
    }
    Ok(())
}

/// How many retries were asked for, and the age of each that the next process did not run.
async fn kill_after(load: Duration) -> Result<(usize, Vec<Duration>)> {
    let (server, folder) = (Server::start().await, TempDir::new()?);
    let orders = Orders {
        is_keyed: false,
        has_bank: false,
        partitions: None,
        mode: Mode::Core,
        url: server.url(),
        folder: folder.path().into(),
        seed: 0,
    };
    let send = |number: u64| server.client.publish(SUBJECT, number.to_string().into());
    let service = orders.start().await?;
    let (start, mut ticks, mut number) = (Instant::now(), interval(ms(1)), 0);
    while ticks.tick().await < start + load {
        for _ in 0..PER_MILLISECOND {
            number += 1;
            send(number).await?;
        }
    }
    let signalled = journal::now();
    drop(service);
    server.round_trip().await;

    let mut journal = Journal::open(folder.path(), Journal::DEFERRED)?;
    let mut waiting: HashMap<_, _> = journal.news()?.into_iter().collect();
    let deferred = waiting.len();
    let killed = waiting.values().copied().fold(signalled, Duration::max);

    let files = fs::read_dir(folder.path().join("test"))?;
    let files: Vec<PathBuf> = files.flatten().map(|file| file.path()).collect();
    let _heir = orders.start().await?;
    eventually(async || match files.iter().find(|file| file.exists()) {
        Some(file) => Err(format!("{} is not adopted", file.display())),
        None => Ok(()),
    })
    .await;
    send(LAST).await?;
    waiting.insert(LAST, killed);
    let mut journal = Journal::open(folder.path(), Journal::HANDLED)?;
    while waiting.contains_key(&LAST) {
        ticks.tick().await;
        for (number, _) in journal.news()? {
            waiting.remove(&number);
        }
    }
    let ages = waiting.into_values().map(|asked| killed - asked);
    Ok((deferred, ages.collect()))
}
