//! Measures how late JetStream's retries come while others are being asked for.

use std::{collections::HashMap, time::Duration};

use callboard_tests::{Job, Scripted, Server, Step, health, ms};
use tokio::time::{Instant, interval};

use crate::Result;

const DELAY: u64 = 1000;
const LOAD: Duration = Duration::from_secs(10);
/// For a stream with one replica.
const PROMISE: Duration = ms(250);

pub async fn measure() -> Result<()> {
    let mut is_kept = true;
    for (replicas, rate) in [(1, 500), (1, 5000), (3, 500), (3, 5000)] {
        let server = match replicas {
            1 => Server::with_jobs().await,
            _ => Server::cluster().await,
        };
        let late = lateness(&server, rate).await?;
        let at = |percent: usize| late[(late.len() - 1) * percent / 100];
        println!(
            "{replicas} replicas, {rate} retries a second: late by {:.0?} (median), {:.0?} (p99), {:.0?} (most)",
            at(50),
            at(99),
            at(100),
        );
        is_kept &= replicas > 1 || at(100) < PROMISE;
    }
    match is_kept {
        true => Ok(()),
        false => Err(format!("on one replica, a retry was over {PROMISE:?} late").into()),
    }
}

/// Of each retry, in rising order.
async fn lateness(server: &Server, rate: u64) -> Result<Vec<Duration>> {
    let handler = Scripted::default();
    let app = server.run(|b| _ = b.include(handler.on(Server::jobs())));
    let app = app.await;
    let (start, mut ticks, mut sent) = (Instant::now(), interval(ms(2)), 0);
    while ticks.tick().await < start + LOAD {
        for _ in 0..rate / 500 {
            let job = Job::bytes(sent, &[Step::RetryAfter(DELAY), Step::Ack]);
            server.client.publish("jobs", job).await?;
            sent += 1;
        }
    }
    health(&app, |it| it.counts.acked >= sent).await;
    app.shutdown().await?;

    let mut asked = HashMap::new();
    let calls = handler.seen().into_iter();
    let waits = calls.filter_map(|call| Some(call.at - asked.insert(call.id, call.at)?));
    let mut late = Vec::from_iter(waits.map(|wait| wait.saturating_sub(ms(DELAY))));
    late.sort();
    Ok(late)
}
