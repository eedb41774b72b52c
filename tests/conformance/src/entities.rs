//! What entities promise.

use std::time::{Duration, SystemTime};

use callboard::{Outcome, ReplayOptions, Selection, prelude::*, testing::Fault};
use futures_util::{FutureExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    PATIENCE, Site, assert_mentions, ms,
    replicas::{KEY_HEADER, NAME, Replicas, Route},
};

const SECOND: Duration = Duration::from_secs(1);
/// Two keys with one hash.
const TWINS: [&str; 2] = ["8yn0iYCKYHlIj4-BwPqk", "GReLUrM4wMqfg9yzV3KQ"];

static MENDED: Mutex<Vec<u64>> = Mutex::new(Vec::new());

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Command {
    Add(i64),
    Transfer {
        to: String,
        cents: i64,
        route: Route,
    },
    /// Adds, publishes and sets a reminder, and then ends badly.
    Spoil(Spoil, Route),
    /// Is rejected until its number is [`MENDED`].
    AddOnceMended(u64, i64),
    Remind {
        name: String,
        cents: i64,
    },
    Cancel(String),
    Reminded {
        due: SystemTime,
        cents: i64,
    },
    Grow(usize),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Spoil {
    Fail,
    Retry,
    Reject,
    Drop,
    Panic,
    Hang,
    RemindOfAnotherType,
    Outgrow,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Account {
    /// Every change, in order.
    changes: Vec<i64>,
    ballast: String,
}

#[subscriber("replaced")]
async fn book(
    command: &Command,
    ctx: &mut Context<'_>,
    mut account: Entity<Account>,
) -> Result<Reply<i64>, HandlerOutcome> {
    let add = |account: &mut Entity<Account>, route: &Route, to: &str, cents| {
        let output = account.publish(&*route.input, &Command::Add(cents));
        match route.is_partitioned {
            true => output.key(to),
            false => output.header(KEY_HEADER, to),
        };
    };
    match command.clone() {
        Command::Add(cents) => account.changes.push(cents),
        Command::Transfer { to, cents, route } => {
            account.changes.push(-cents);
            add(&mut account, &route, &to, cents);
        }
        Command::Spoil(spoil, route) => {
            account.changes.push(-1);
            add(&mut account, &route, "a", -2);
            account.remind("spoilt", Duration::ZERO, &Command::Add(-3));
            match spoil {
                Spoil::Fail => return Err(HandlerOutcome::fail("as asked")),
                Spoil::Retry => return Err(HandlerOutcome::retry()),
                Spoil::Reject => return Err(HandlerOutcome::reject("as asked")),
                Spoil::Drop => return Err(HandlerOutcome::drop()),
                Spoil::Panic => panic!("scripted panic"),
                Spoil::Hang => std::future::pending().await,
                Spoil::RemindOfAnotherType => account.remind("text", SECOND, &7_u8),
                Spoil::Outgrow => account.ballast = "x".repeat(2 << 20),
            }
        }
        Command::AddOnceMended(bug, _) if !MENDED.lock().contains(&bug) => {
            return Err(HandlerOutcome::reject("too soon"));
        }
        Command::AddOnceMended(_, cents) => account.changes.push(cents),
        Command::Remind { name, cents } => {
            let due = ctx.now() + SECOND * 8;
            account.remind(name, SECOND * 8, &Command::Reminded { due, cents });
        }
        Command::Cancel(name) => account.cancel(name),
        Command::Reminded { due, cents } => {
            account
                .changes
                .push(if ctx.now() < due { 0 } else { cents })
        }
        Command::Grow(bytes) => account.ballast = "x".repeat(bytes),
    }
    Ok(Reply(account.changes.last().copied().unwrap_or_default()))
}

pub(crate) fn all<S: Site>(site: &S) -> Vec<LocalBoxFuture<'_, ()>> {
    vec![
        a_call_that_is_not_acknowledged_leaves_nothing(site).boxed_local(),
        each_transfer_counts_once_through_lost_receipts_a_cut_link_and_a_kill(site).boxed_local(),
        reminders_outlive_their_replica_and_come_once(site).boxed_local(),
        any_replica_reads_and_asks_any_entity(site).boxed_local(),
        whole_keys_name_entities_and_no_key_is_a_dead_letter(site).boxed_local(),
        a_replayed_letter_counts_once(site).boxed_local(),
        a_state_may_grow_and_one_that_cannot_be_read_is_kept(site).boxed_local(),
        a_compacted_log_is_restored_and_can_move(site).boxed_local(),
    ]
}

async fn start(site: &impl Site, name: &str) -> Replicas {
    Replicas::start(site, name, |b| b.include(book).workers(4)).await
}

/// Waits until the entity has that many changes, and returns them.
async fn changes(replicas: &Replicas, key: &str, count: usize) -> Vec<i64> {
    let read = async || {
        let account = replicas
            .drive(replicas.test.running().entity::<Account>(NAME, key))
            .await;
        account
            .map(|it| it.unwrap_or_default().changes)
            .map_err(|it| it.to_string())
    };
    let has_all = |it: &Result<Vec<i64>, _>| it.as_ref().is_ok_and(|it| it.len() >= count);
    replicas.until(read, has_all).await.unwrap()
}

async fn a_call_that_is_not_acknowledged_leaves_nothing<S: Site>(site: &S) {
    use Spoil::*;
    let replicas = Replicas::start(site, "spoilt", |b| {
        b.include(book).max_attempts(1).timeout(SECOND * 3)
    })
    .await;
    for spoil in [
        Fail,
        Retry,
        Reject,
        Drop,
        Panic,
        Hang,
        RemindOfAnotherType,
        Outgrow,
    ] {
        replicas
            .send(Some("a"), &Command::Spoil(spoil, replicas.route()))
            .await;
    }
    for cents in [1, 2] {
        replicas.send(Some("a"), &Command::Add(cents)).await;
        changes(&replicas, "a", cents as usize).await;
    }
    assert_eq!(changes(&replicas, "a", 2).await, [1, 2]);
    let outputs = replicas.until(async || replicas.outputs::<i64>(), |it| it.len() >= 2);
    assert_eq!(outputs.await, [1, 2]);
    replicas
        .test
        .published(&replicas.place.input)
        .assert_count(0);
    let letters = replicas.test.dead_letters();
    assert_eq!(letters.len(), 7);
    assert_mentions(&letters[5].error, &["`u8`", "Command"]);
    assert_mentions(&letters[6].error, &["its state", "limit"]);
    replicas.stop().await;
}

async fn each_transfer_counts_once_through_lost_receipts_a_cut_link_and_a_kill<S: Site>(site: &S) {
    let replicas = start(site, "transfers").await;
    let (second, keys) = (replicas.join().await, ["a", "b", "c", "d", "e", "f"]);
    for cents in 1..=36 {
        match cents {
            7 | 25 => {
                for fault in [
                    Fault::LostCommit,
                    Fault::LostCommitReceipt,
                    Fault::LostReceipt,
                ]
                .repeat(3)
                {
                    replicas.test.inject(fault, ">");
                }
            }
            13 => replicas.test.replica(0).disconnect(SECOND * 2).await,
            31 => second.kill().await,
            _ => {}
        }
        let (from, to) = (
            keys[cents as usize % 6],
            keys[(cents as usize + 1) % 6].to_owned(),
        );
        let route = replicas.route();
        replicas
            .send(Some(from), &Command::Transfer { to, cents, route })
            .await;
    }
    for key in keys {
        changes(&replicas, key, 12).await;
    }
    // Whatever was sent again is read before these.
    replicas.test.shutdown().await.unwrap();
    replicas.join().await;
    for (place, key) in (0..).zip(keys) {
        replicas.send(Some(key), &Command::Add(0)).await;
        let changes = changes(&replicas, key, 13).await;
        let of = |sign| Vec::from_iter(changes.iter().map(|it| it * sign).filter(|it| *it > 0));
        let sent_by = |place| Vec::from_iter((1..=36).filter(|it| it % 6 == place));
        assert_eq!((of(-1), of(1)), (sent_by(place), sent_by((place + 5) % 6)));
    }
    let outputs = replicas.test.published(&replicas.place.input);
    for (a, b) in outputs
        .iter()
        .flat_map(|a| outputs.iter().map(move |b| (a, b)))
    {
        assert_eq!(a.id().unwrap() == b.id().unwrap(), a.payload == b.payload);
    }
    replicas.stop().await;
}

async fn reminders_outlive_their_replica_and_come_once<S: Site>(site: &S) {
    let replicas = start(site, "reminders").await;
    for (name, cents) in [
        ("cancelled", 1),
        ("replaced", 2),
        ("kept", 3),
        ("replaced", 4),
    ] {
        let name = name.to_owned();
        replicas
            .send(Some("a"), &Command::Remind { name, cents })
            .await;
    }
    replicas
        .send(Some("a"), &Command::Cancel("cancelled".into()))
        .await;
    replicas
        .until(async || replicas.outputs::<i64>(), |it| it.len() >= 5)
        .await;
    replicas.test.replica(0).kill().await;
    replicas.join().await;
    assert_eq!(changes(&replicas, "a", 2).await, [3, 4]);

    replicas.test.shutdown().await.unwrap();
    replicas.join().await;
    replicas.send(Some("a"), &Command::Add(5)).await;
    assert_eq!(changes(&replicas, "a", 3).await, [3, 4, 5]);
    replicas.stop().await;
}

async fn any_replica_reads_and_asks_any_entity<S: Site>(site: &S) {
    let replicas = start(site, "asked").await;
    let apps = [replicas.test.running(), replicas.join().await.running()];
    for (cents, key) in (1..).zip(["a", "b", "c", "d", "e", "f"]) {
        let [asks, reads] = [0, 1].map(|it| &apps[(cents as usize / 2 + it) % 2]);
        let read = || replicas.drive(reads.entity::<Account>(NAME, key));
        assert!(read().await.unwrap().is_none());
        let message = replicas.publish(asks, Some(key), &Command::Add(cents));
        let reply = replicas
            .drive(asks.ask::<i64>(NAME, message, PATIENCE))
            .await;
        assert_eq!(reply.unwrap(), cents);
        assert_eq!(read().await.unwrap().unwrap().changes, [cents]);
    }
    let bad = Command::Spoil(Spoil::Reject, replicas.route());
    let message = replicas.publish(&apps[0], Some("a"), &bad);
    let refusal = replicas.test.ask::<i64>(NAME, message, PATIENCE).await;
    assert_mentions(refusal.unwrap_err(), &["not applied", "as asked"]);
    replicas.stop().await;
}

async fn whole_keys_name_entities_and_no_key_is_a_dead_letter<S: Site>(site: &S) {
    let [a, b] = TWINS.map(|it| callboard_core::key_hash(it.as_bytes()));
    assert_eq!(a, b);
    let replicas = start(site, "keys").await;
    replicas.send(None, &Command::Add(9)).await;
    for (cents, key) in (1..).zip(TWINS.repeat(2)) {
        replicas.send(Some(key), &Command::Add(cents)).await;
    }
    assert_eq!(changes(&replicas, TWINS[0], 2).await, [1, 3]);
    assert_eq!(changes(&replicas, TWINS[1], 2).await, [2, 4]);
    let letters = replicas.until(async || replicas.test.dead_letters(), |it| !it.is_empty());
    assert_mentions(&letters.await[0].error, &["no key"]);
    replicas.stop().await;
}

async fn a_replayed_letter_counts_once<S: Site>(site: &S) {
    let replicas = start(site, "replayed").await;
    let apps = [replicas.test.running(), replicas.join().await.running()];
    // More than there are partitions.
    let keys = ["a", "b", "c", "d", "e"];
    let bug = fastrand::u64(..);
    for key in keys {
        replicas
            .send(Some(key), &Command::AddOnceMended(bug, 7))
            .await;
        replicas.send(Some(key), &Command::Add(1)).await;
    }
    for key in keys {
        assert_eq!(changes(&replicas, key, 1).await, [1]);
    }
    MENDED.lock().push(bug);
    let selection = Selection {
        error: Some("too soon".into()),
        ..Selection::default()
    };
    for (app, expected) in apps.iter().zip([5, 0]) {
        let replay = app
            .dead_letters()
            .replay(selection.clone(), ReplayOptions::default());
        let report = replicas.drive(replay.finished()).await;
        assert_eq!(
            (report.succeeded, report.failed),
            (expected, 0),
            "{report:?}"
        );
    }
    for key in keys {
        assert_eq!(changes(&replicas, key, 2).await, [1, 7]);
    }
    replicas.stop().await;
}

#[derive(Default, Serialize, Deserialize)]
struct Grown {
    #[serde(default)]
    bonus: i64,
    ballast: String,
    changes: Vec<i64>,
}

#[subscriber("replaced")]
async fn grown(_: &Command, mut account: Entity<Grown>) -> Reply<i64> {
    let bonus = account.bonus;
    account.changes.push(100 + bonus);
    Reply(0)
}

#[subscriber("replaced")]
async fn unrelated(_: &Command, mut count: Entity<u32>) -> Reply<i64> {
    *count += 1;
    Reply(0)
}

async fn a_state_may_grow_and_one_that_cannot_be_read_is_kept<S: Site>(site: &S) {
    let replicas = start(site, "versions").await;
    replicas.send(Some("a"), &Command::Add(1)).await;
    changes(&replicas, "a", 1).await;

    replicas
        .test
        .restart(replicas.app_with(|b| b.include(unrelated)))
        .await
        .unwrap();
    replicas.send(Some("a"), &Command::Add(2)).await;
    replicas.send(Some("b"), &Command::Add(3)).await;
    let health = async || replicas.test.health().to_string();
    replicas
        .until(health, |it| it.contains("cannot be read as a `u32`"))
        .await;
    let count = async || replicas.test.entity::<u32>(NAME, "b").await.unwrap();
    replicas.until(count, |it| *it == Some(1)).await;

    replicas
        .test
        .restart(replicas.app_with(|b| b.include(grown)))
        .await
        .unwrap();
    assert_eq!(changes(&replicas, "a", 2).await, [1, 100]);
    replicas.stop().await;
}

async fn a_compacted_log_is_restored_and_can_move<S: Site>(site: &S) {
    let (old, new) = (start(site, "compacted").await, start(site, "moved").await);
    // Each is a commit of its own, and far more than a log may hold beyond its state.
    for count in 1..=8 {
        old.send(Some("a"), &Command::Grow(100_000 + count)).await;
        old.send(Some("a"), &Command::Add(count as i64)).await;
        changes(&old, "a", count).await;
        old.pass(ms(400)).await;
    }
    let (name, cents) = ("moves".to_owned(), 10);
    old.send(Some("b"), &Command::Remind { name, cents }).await;
    old.until(async || old.outputs::<i64>(), |it| it.len() >= 17)
        .await;
    old.test.restart(old.app()).await.unwrap();
    old.send(Some("a"), &Command::Add(9)).await;
    assert_eq!(changes(&old, "a", 9).await, Vec::from_iter(1..=9));
    let calls = old.test.subscription(NAME);
    assert!(calls.iter().all(|it| it.outcome == Outcome::Ack), "{calls}");

    let (from, mut all) = (old.test.running().entities(NAME), Vec::new());
    for partition in 0..old.drive(from.partitions()).await.unwrap() {
        all.extend(old.drive(from.list(partition)).await.unwrap());
    }
    let added = new
        .drive(new.test.running().entities(NAME).import(all, false))
        .await;
    assert_eq!(added.unwrap(), 2);
    new.send(Some("a"), &Command::Add(10)).await;
    assert_eq!(changes(&new, "a", 10).await, Vec::from_iter(1..=10));
    assert_eq!(changes(&new, "b", 1).await, [10]);
    tokio::join!(old.stop(), new.stop());
}
