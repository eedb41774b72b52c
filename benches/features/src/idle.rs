//! Subscriptions that have no messages.

use std::time::Instant;

use anyhow::{Result, ensure};
use callboard::prelude::*;

use crate::{Rig, meter};

#[subscriber]
async fn order(_: &u64) {}

#[subscriber(Schedule::cron("0 2 1 1 *").time_zone("Europe/Berlin"))]
async fn yearly(_: &Tick) {}

fn tenant(b: &mut Mounts, number: usize) {
    let name = format!("tenant-{number}");
    let source = JetStreamSubject::new(&name, &name).durable(&name);
    b.include(order).source(source.create_stream()).name(name);
}

pub async fn mount(rig: &Rig) -> Result<()> {
    let (app, count) = (rig.app(|b| tenant(b, 0)).start().await?, rig.count(500));
    let mount = async |it| Ok(app.mount(|b| tenant(b, it + 1)).await?);
    meter::calls("`mount`, with a new stream and durable", count, 1, mount).await?;
    let unmount = async |it| Ok(app.unmount(&format!("tenant-{}", it + 1)).await?);
    meter::calls("`unmount`", count, 1, unmount).await?;
    Ok(app.shutdown().await?)
}

pub async fn subscriptions(rig: &Rig, is_in_fleet: bool) -> Result<()> {
    let count = rig.count(100);
    let app = rig.app(|b| (0..count).for_each(|it| tenant(b, it)));
    match is_in_fleet {
        true => idle(rig, "The same, with `fleet()`", count, app.fleet()).await,
        false => idle(rig, "JetStream subscriptions", count, app).await,
    }
}

pub async fn schedules(rig: &Rig) -> Result<()> {
    let count = rig.count(1000);
    let app = rig.app(|b| (0..count).for_each(|it| _ = b.include(yearly).name(it.to_string())));
    idle(rig, "Schedules", count, app).await
}

async fn idle(rig: &Rig, name: &str, count: usize, app: Engine) -> Result<()> {
    let launched = Instant::now();
    let app = app.start().await?;
    meter::idle(name, count, launched, &rig.nats).await?;
    ensure!(app.health().is_healthy(), "the app is not healthy");
    Ok(app.shutdown().await?)
}
