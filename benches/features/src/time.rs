//! Messages that wait: for their delay, or behind their key's retry.

use std::mem;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use callboard::prelude::*;
use tokio::time::interval;

use crate::{Rig, handled, meter, publish_all, source, to};

const HOUR: Duration = Duration::from_secs(3600);

static LATENESS: Mutex<Vec<Duration>> = Mutex::new(Vec::new());

#[subscriber(source())]
async fn note_lateness(due: &SystemTime) {
    let lateness = due.elapsed().unwrap_or_default();
    LATENESS.lock().expect("no call panics").push(lateness);
}

#[subscriber(source())]
async fn retry_or_ack(is_retried: &bool) -> HandlerOutcome {
    match is_retried {
        true => HandlerOutcome::retry_after(HOUR),
        false => HandlerOutcome::ack(),
    }
}

pub async fn delays(rig: &Rig) -> Result<()> {
    let app = rig.app(|b| _ = b.include(note_lateness)).start().await?;
    let (publisher, waiting, due) = (app.publisher(), rig.count(100_000), rig.count(500));
    let delayed = |number, delay| {
        let message = publisher.publish(to(number), &(SystemTime::now() + delay));
        message.delay(delay)
    };
    let storing = async {
        publish_all(waiting, |it| delayed(it, HOUR)).await?;
        Ok(Vec::new())
    };
    meter::work("Publishing with a `delay` of an hour", waiting, storing).await?;
    let falling_due = async {
        let mut pace = interval(Duration::from_millis(10));
        for number in 0..due {
            pace.tick().await;
            delayed(number, Duration::from_secs(1)).await?;
        }
        handled(&app, due).await?;
        Ok(mem::take(&mut *LATENESS.lock().expect("no call panics")))
    };
    meter::work("Lateness of others, while those wait", due, falling_due).await?;
    Ok(app.shutdown().await?)
}

pub async fn behind_retry(rig: &Rig) -> Result<()> {
    let app = rig.app(|b| {
        let mount = b.include(retry_or_ack).by_token(1);
        mount.partitions(16).workers(64).start_paused();
    });
    let (app, count) = (app.start().await?, rig.count(1_000_000));
    let publisher = app.publisher();
    publish_all(count, |_| publisher.publish(to(0), &true)).await?;
    publisher.publish(to(1), &false).await?;
    app.subscription("retry_or_ack")?.resume();
    let passing = async { handled(&app, 1).await.map(|()| Vec::new()) };
    meter::work("Passing messages behind one key's retry", count, passing).await?;
    Ok(app.shutdown().await?)
}
