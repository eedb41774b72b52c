//! The workloads with partitions and entities.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Error, Result, ensure};
use callboard::prelude::*;
use callboard::{Entity, Mount};
use common::{Account, Order, REPLIES, Source, Usage, job};
use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use crate::handlers::{answer, each, source};

const NAME: &str = "accounts";
/// A question that comes before the owner is ready gets no answer.
const ASK_AGAIN: Duration = Duration::from_millis(10);

#[subscriber(source())]
async fn book(order: &Order, mut account: Entity<Account>) {
    common::handle(order).await;
    account.book(order);
}

#[subscriber(source())]
async fn book_and_answer(order: &Order, mut account: Entity<Account>) -> Reply<Order> {
    account.book(order);
    Reply(common::answer(order).await)
}

pub fn mount(b: &mut Mounts) -> &mut Mount {
    let (job, replies) = (job(), Destination::stream(REPLIES));
    let mount = match (is_ledger(), job.sharing.replies) {
        (false, false) => b.include(each),
        (false, true) => b.include(answer).reply_to(replies),
        (true, false) => b.include(book),
        (true, true) => b.include(book_and_answer).reply_to(replies),
    };
    match job.source {
        Source::Pulsar { .. } => mount.by_key(),
        _ if job.has_key_in_subject() => mount.by_token(1),
        _ => mount.by_header(job.key_header()),
    };
    mount.partitions(job.sharing.partitions).name(NAME)
}

fn is_ledger() -> bool {
    job().task == common::Task::Ledger
}

pub async fn run(app: impl Fn() -> Engine) -> Result<Usage> {
    let apps = try_join_all((0..job().sharing.replicas).map(|_| app().start())).await?;
    let (handled, (settled, before)) = tokio::join!(common::measure(), settle(&apps));
    // It returns after the last commit.
    try_join_all(apps.iter().map(RunningApp::shutdown)).await?;
    let mut usage = common::usage_so_far();
    eprintln!("shutdown took {:.2?}", usage.wall - handled.wall);
    if apps.len() > 1 {
        eprintln!("{before} messages were handled before the replicas had even shares");
        let rest = job().messages.saturating_sub(before);
        ensure!(rest > 0, "the run is too short");
        let (mut since, whole) = (Usage::default(), job().messages as f64 / rest as f64);
        since.add_since(settled);
        (usage.wall, usage.cpu) = (since.wall.mul_f64(whole), since.cpu.mul_f64(whole));
    }
    common::note_peak_memory();
    drop(apps);
    // A second app, which knows only what the broker has. It would also repeat what was not committed.
    let (launched, second) = (Instant::now(), app().start().await?);
    if job().sharing.restores {
        while timeout(ASK_AGAIN, second.entity::<Account>(NAME, 0))
            .await
            .is_err()
        {}
        common::note_start_up(launched.elapsed());
    }
    if is_ledger() {
        check_balances(&second).await?;
    }
    second.shutdown().await?;
    Ok(usage)
}

/// Waits until the replicas have even shares, and says how many messages they had handled by then.
async fn settle(apps: &[RunningApp]) -> (Usage, usize) {
    let share = job().sharing.partitions as usize / apps.len();
    loop {
        let all = Vec::from_iter(apps.iter().map(|it| it.health().subscriptions.remove(0)));
        let mut shares = all
            .iter()
            .map(|it| it.partitions.iter().filter(|it| it.is_here).count());
        if apps.len() == 1 || shares.all(|it| it == share) {
            return (
                Usage::now(),
                all.iter().map(|it| it.counts.acked as usize).sum(),
            );
        }
        sleep(ASK_AGAIN).await;
    }
}

async fn check_balances(app: &RunningApp) -> Result<()> {
    let mut balances = Vec::new();
    for partition in 0..job().sharing.partitions {
        for entity in app.entities(NAME).list(partition).await? {
            let account = entity.state.and_then(|it| Account::from_message_pack(&it));
            let cents = account.context("an entity has no account")?.cents;
            balances.push((str::from_utf8(&entity.key)?.parse()?, cents));
        }
    }
    common::check_balances(job(), balances).map_err(Error::msg)
}
