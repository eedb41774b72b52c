//! Entities from outside, and their reminders.

use std::time::Duration;

use anyhow::{Result, ensure};
use callboard::StoredEntity;
use callboard::prelude::*;

use crate::{PATIENCE, Rig, handled, meter, publish_all, source, to};

const PARTITIONS: u32 = 16;
const KEYS: usize = 1000;

#[subscriber(source())]
async fn book(cents: &u64, mut account: Entity<u64>) -> Reply<u64> {
    *account += cents;
    Reply(*account)
}

#[subscriber(source())]
async fn remind(cents: &u64, mut account: Entity<u64>) {
    account.remind("dormant", Duration::from_secs(86_400), cents);
}

fn ledger(b: &mut Mounts) {
    b.include(book)
        .by_token(1)
        .partitions(PARTITIONS)
        .workers(64);
}

pub async fn ask(rig: &Rig) -> Result<()> {
    let app = rig.app(ledger).start().await?;
    let publisher = app.publisher();
    let ask = async |number: usize| {
        let deposit = publisher.publish(to(number % KEYS), &1);
        let balance: u64 = app.ask("book", deposit, PATIENCE).await?;
        ensure!(balance > 0, "a deposit is missing");
        Ok(())
    };
    let read = async |number: usize| {
        let balance: Option<u64> = app.entity("book", number % KEYS).await?;
        ensure!(balance.is_some(), "an entity is missing");
        Ok(())
    };
    for number in 0..KEYS {
        ask(number).await?;
    }
    let (few, many) = (rig.count(3000), rig.count(60_000));
    meter::calls("`ask`, one at a time", few, 1, ask).await?;
    meter::calls("`ask`, 256 at a time", many, 256, ask).await?;
    meter::calls("`entity`, one at a time", few, 1, read).await?;
    meter::calls("`entity`, 256 at a time", many, 256, read).await?;
    Ok(app.shutdown().await?)
}

pub async fn import(rig: &Rig) -> Result<()> {
    let (app, count) = (rig.app(ledger).start().await?, rig.count(1_000_000));
    let entities = app.entities("book");
    let all = Vec::from_iter((0..count).map(|number| StoredEntity {
        key: format!("customer-{number}").into(),
        // 7, in MessagePack.
        state: Some(vec![7]),
        reminders: Vec::new(),
    }));
    let importing = async {
        entities.import(all, false).await?;
        Ok(Vec::new())
    };
    meter::work("`import` of entities", count, importing).await?;
    let listing = async {
        let mut found = 0;
        for partition in 0..PARTITIONS {
            found += entities.list(partition).await?.len();
        }
        ensure!(found == count, "{found} of {count} entities are listed");
        Ok(Vec::new())
    };
    meter::work("`list` of them all", count, listing).await?;
    Ok(app.shutdown().await?)
}

pub async fn reminders(rig: &Rig) -> Result<()> {
    let app = rig.app(|b| {
        let mount = b.include(remind).by_key_of(|key: &u64| *key);
        mount.partitions(PARTITIONS).workers(64).start_paused();
    });
    let (app, count) = (app.start().await?, rig.count(1_000_000));
    let publisher = app.publisher();
    publish_all(count, |key| publisher.publish(to(0), &key)).await?;
    app.subscription("remind")?.resume();
    let setting = async { handled(&app, count).await.map(|()| Vec::new()) };
    meter::work("Setting a reminder in each entity", count, setting).await?;
    Ok(app.shutdown().await?)
}
