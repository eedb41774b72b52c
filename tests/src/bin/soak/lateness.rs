//! Measures how late JetStream's retries come while others are being asked for.

use std::{collections::HashMap, time::Duration};

use callboard_tests::{Job, Scripted, Server, Step, health, ms};
use tokio::time::{Instant, interval};

use crate::Result;

const DELAY: u64 = 1000;
const LOAD: Duration = Duration::from_secs(10);
/// For a stream with one replica.
const PROMISE: Duration = ms(250);

/// What goes on while the retries wait.
#[derive(Clone, Copy, Debug)]
enum Load {
    /// So many messages a second, each of which is retried.
    Retries(u64),
    /// After 2,000 that are retried, a backlog of so many that are not.
    Backlog(u64),
}

pub async fn measure() -> Result<()> {
    let mut is_kept = true;
    for replicas in [1, 3] {
        for load in [
            Load::Retries(500),
            Load::Retries(5000),
            Load::Backlog(600_000),
        ] {
            let server = match replicas {
                1 => Server::with_jobs().await,
                _ => Server::cluster().await,
            };
            let late = lateness(&server, load).await?;
            let at = |percent: usize| late[(late.len() - 1) * percent / 100];
            println!(
                "{replicas} replicas, {load:?}: late by {:.0?} (median), {:.0?} (p99), {:.0?} (most)",
                at(50),
                at(99),
                at(100),
            );
            is_kept &= replicas > 1 || at(100) < PROMISE;
        }
    }
    match is_kept {
        true => Ok(()),
        false => Err(format!("on one replica, a retry was over {PROMISE:?} late").into()),
    }
}

/// Of each retry, in rising order.
async fn lateness(server: &Server, load: Load) -> Result<Vec<Duration>> {
    let (handler, mut sent) = (Scripted::default(), 0);
    let retried = [Step::RetryAfter(DELAY), Step::Ack];
    if let Load::Backlog(count) = load {
        server.send_all("jobs", 0..2000, &retried).await;
        for _ in 0..count / 2000 {
            sent += 2000;
            server.send_all("jobs", sent..sent + 2000, &[]).await;
            server.filled("JOBS", sent).await;
        }
        sent += 2000;
        server.filled("JOBS", sent).await;
    }
    let app = server.run(|b| _ = b.include(handler.on(Server::jobs())));
    let app = app.await;
    let (start, mut ticks) = (Instant::now(), interval(ms(2)));
    while let Load::Retries(rate) = load
        && ticks.tick().await < start + LOAD
    {
        for _ in 0..rate / 500 {
            let job = Job::bytes(sent, &retried);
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
