//! An entity's contract with its handler, on virtual time.

use std::{collections::BTreeMap, time::Duration};

use callboard::{
    ReplayOptions, Selection,
    prelude::*,
    testing::{Fault, TestApp},
};
use callboard_tests::assert_mentions;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::{engine, nats};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Account {
    cents: i64,
}

#[derive(Serialize, Deserialize)]
enum Change {
    Add(i64),
    /// Changes all that it can, and then fails on its first attempts.
    AddAfter(i64, u32),
    /// Adds only to an account that has this much.
    Needs(i64),
    Send(u32, i64),
    Later(String, u64, i64),
    Cancel(String),
    WrongReminder,
    Huge,
    BrokenHeader,
    /// Takes a minute.
    Slow,
    ToPulsar,
    Close,
}

fn ledger() -> JetStreamSubject {
    JetStreamSubject::new("ledger.*", "LEDGER").durable("accounts")
}

#[subscriber(ledger())]
async fn book(
    change: &Change,
    mut account: Entity<Account>,
    ctx: &mut Context<'_>,
) -> Result<Reply<i64>, HandlerOutcome> {
    match change {
        Change::Add(cents) => account.cents += cents,
        Change::AddAfter(cents, failures) => {
            account.cents += cents;
            account.publish("audit", cents);
            if ctx.attempt() <= *failures {
                account.remind("never", HOUR, &Change::Add(1_000_000));
                assert!(ctx.attempt() > 1, "the first attempt panics");
                return Err(HandlerOutcome::retry_after(HOUR));
            }
        }
        Change::Needs(cents) if account.cents < *cents => {
            return Err(HandlerOutcome::reject("too little"));
        }
        Change::Needs(_) => account.cents += 1,
        Change::Send(to, cents) => {
            account.cents -= cents;
            account.publish(format!("ledger.{to}"), &Change::Add(*cents));
        }
        Change::Later(name, hours, cents) => {
            account.remind(name, HOUR * *hours as u32, &Change::Add(*cents))
        }
        Change::Cancel(name) => account.cancel(name),
        Change::WrongReminder => account.remind("wrong", HOUR, &7_u8),
        Change::Huge => _ = account.publish("audit", &Raw(vec![0; 9 << 20].into())),
        Change::BrokenHeader => _ = account.publish("audit", &1).header("note", "a\nb"),
        Change::Slow => tokio::time::sleep(HOUR / 60).await,
        Change::ToPulsar => _ = account.publish(Destination::topic("orders"), &1),
        Change::Close => account.delete(),
    }
    Ok(Reply(account.cents))
}

fn bank() -> impl App {
    engine().with_broker(nats(), |b| {
        b.include(book)
            .by_token(1)
            .partitions(4)
            .workers(8)
            .max_attempts(5)
            .reply_to(Destination::stream("balances"));
    })
}

async fn cents(test: &TestApp, account: u32) -> Option<i64> {
    let account: Option<Account> = test
        .run(test.running().entity("book", account))
        .await
        .unwrap();
    account.map(|it| it.cents)
}

fn balances(test: &TestApp) -> Vec<i64> {
    test.published("balances").payloads()
}

#[tokio::test]
async fn a_call_that_fails_leaves_nothing_and_its_key_waits_through_a_restart() {
    let test = TestApp::start(bank()).await.unwrap();
    test.publish("ledger.1", &Change::AddAfter(10, 2)).await;
    test.publish("ledger.1", &Change::Add(5)).await;
    test.publish("ledger.2", &Change::Add(7)).await;
    test.advance(HOUR / 2).await;
    assert_eq!(
        (cents(&test, 1).await, cents(&test, 2).await),
        (None, Some(7))
    );
    assert_mentions(test.health(), &["1 messages wait behind", "ledger.1"]);

    test.restart(bank()).await.unwrap();
    test.advance(HOUR / 4).await;
    assert_eq!(balances(&test), [7]);
    test.advance(HOUR * 5).await;
    assert_eq!(balances(&test), [7, 10, 15]);
    assert_eq!(test.published("audit").payloads::<i64>(), [10]);
}

#[tokio::test]
async fn reminders_come_once_and_can_be_replaced_cancelled_and_deleted() {
    let test = TestApp::start(bank()).await.unwrap();
    for (name, hours, cents) in [("a", 1, 1), ("a", 3, 10), ("b", 2, 100), ("c", 2, 1000)] {
        test.publish("ledger.1", &Change::Later(name.into(), hours, cents))
            .await;
    }
    test.publish("ledger.1", &Change::Cancel("c".into())).await;
    test.publish("ledger.2", &Change::Later("a".into(), 1, 5))
        .await;
    test.publish("ledger.2", &Change::Close).await;

    test.advance(HOUR * 2 - Duration::from_secs(1)).await;
    assert_eq!(cents(&test, 1).await, None);
    test.advance(Duration::from_secs(1)).await;
    assert_eq!(cents(&test, 1).await, Some(100));
    test.restart(bank()).await.unwrap();
    test.advance(HOUR * 24 * 365).await;
    assert_eq!(
        (cents(&test, 1).await, cents(&test, 2).await),
        (Some(110), None)
    );
}

#[tokio::test]
async fn an_overdue_reminder_follows_what_was_published_before_it_fell_due() {
    let test = TestApp::start(bank()).await.unwrap();
    test.publish("ledger.1", &Change::Later("deadline".into(), 2, -50))
        .await;
    test.shutdown().await.unwrap();
    test.add_replica(bank())
        .await
        .unwrap()
        .running()
        .subscription("book")
        .unwrap()
        .pause();
    test.publish("ledger.1", &Change::Cancel("deadline".into()))
        .await;
    test.advance(HOUR * 3).await;
    test.restart(bank()).await.unwrap();
    test.advance(HOUR).await;
    assert_eq!(balances(&test), [0, 0]);
}

#[tokio::test]
async fn so_does_one_that_fell_due_while_its_owner_was_frozen() {
    let test = TestApp::start(bank()).await.unwrap();
    test.publish("ledger.1", &Change::Later("deadline".into(), 1, -50))
        .await;
    test.replica(0).freeze().await;
    test.publish("ledger.1", &Change::Cancel("deadline".into()))
        .await;
    test.advance(HOUR * 2).await;
    test.replica(0).thaw().await;
    test.advance(HOUR).await;
    assert_eq!(balances(&test), [0, 0]);
}

#[tokio::test]
async fn so_does_one_that_fell_due_during_a_short_outage() {
    let test = TestApp::start(bank()).await.unwrap();
    test.publish("ledger.1", &Change::Later("deadline".into(), 1, -50))
        .await;
    test.advance(HOUR - Duration::from_secs(2)).await;
    test.replica(0).disconnect(Duration::from_secs(4)).await;
    test.publish("ledger.1", &Change::Cancel("deadline".into()))
        .await;
    test.advance(HOUR).await;
    assert_eq!(balances(&test), [0, 0]);
}

#[tokio::test]
async fn so_does_one_that_fell_due_behind_bursts_of_slow_calls() {
    let app = engine().with_broker(nats(), |b| _ = b.include(book).by_token(1).workers(1));
    let test = TestApp::start(app).await.unwrap();
    test.publish("ledger.1", &Change::Later("deadline".into(), 1, -50))
        .await;
    for _ in 0..2 {
        let publisher = test.running().publisher();
        let burst = (100..200).map(|it| publisher.publish(format!("ledger.{it}"), &Change::Slow));
        assert!(
            test.run(join_all(burst.map(IntoFuture::into_future)))
                .await
                .iter()
                .all(Result::is_ok)
        );
    }
    test.publish("ledger.1", &Change::Cancel("deadline".into()))
        .await;
    test.advance(HOUR * 5).await;
    assert_eq!(
        (test.subscription("book").len(), cents(&test, 1).await),
        (202, None)
    );
}

#[tokio::test]
async fn a_retry_goes_on_although_thousands_of_reminders_wait_behind_it() {
    let test = TestApp::start(bank()).await.unwrap();
    for name in 0..2100 {
        test.publish("ledger.1", &Change::Later(name.to_string(), 1, 1))
            .await;
    }
    test.advance(HOUR / 2).await;
    test.publish("ledger.1", &Change::AddAfter(10, 2)).await;
    test.advance(HOUR * 3).await;
    assert_eq!(cents(&test, 1).await, Some(2110));
}

#[tokio::test]
async fn what_could_never_be_stored_or_sent_fails_its_call() {
    let test = TestApp::start(bank()).await.unwrap();
    test.publish("ledger.1", &Change::WrongReminder).await;
    test.publish("ledger.2", &Change::Huge).await;
    test.publish("ledger.3", &Change::BrokenHeader).await;
    test.advance(HOUR).await;
    let mut errors = Vec::from_iter(test.dead_letters().into_iter().map(|it| it.error));
    errors.sort();
    assert_mentions(&errors[0], &["\"audit\"", "line break"]);
    assert_mentions(&errors[1], &["\"wrong\"", "`u8`", "Change"]);
    assert_mentions(&errors[2], &["what it sends", "the limit is"]);
}

#[tokio::test]
async fn an_unsent_output_finds_its_broker_after_a_deploy_that_has_others() {
    let mount = |b: &mut Mounts| _ = b.include(book).by_token(1);
    let pulsar = || PulsarBroker::new("pulsar://127.0.0.1:1");
    let app = engine()
        .with_broker(nats(), mount)
        .with_broker(pulsar(), |_| {});
    let test = TestApp::start(app).await.unwrap();
    (0..100).for_each(|_| test.inject(Fault::RefusedPublish, "orders"));
    test.publish("ledger.1", &Change::ToPulsar).await;
    test.replica(0).kill().await;

    test.restart(engine().with_broker(nats(), mount))
        .await
        .unwrap();
    test.advance(HOUR).await;
    assert_mentions(test.health(), &["\"orders\"", "no longer has its broker"]);

    let swapped = engine()
        .with_broker(pulsar(), |b| _ = b.include(order))
        .with_broker(nats(), mount);
    test.restart(swapped).await.unwrap();
    test.advance(HOUR).await;
    assert_eq!(test.subscription("order").payloads::<u8>(), [1]);
}

#[subscriber("orders")]
async fn order(_: &u8) {}

#[tokio::test]
async fn a_replayed_letter_goes_through_its_owner_and_stays_if_it_fails_again() {
    let test = TestApp::start(bank()).await.unwrap();
    test.add_replica(bank()).await.unwrap();
    for account in 0..6 {
        test.publish(&format!("ledger.{account}"), &Change::Needs(10))
            .await;
    }
    let letters = test.running().dead_letters();
    let replay = async || {
        let replay = letters.replay(Selection::default(), ReplayOptions::default());
        let report = test.run(replay.finished()).await;
        (report.succeeded, report.failed)
    };
    assert_eq!(replay().await, (0, 6));
    for account in 0..4 {
        test.publish(&format!("ledger.{account}"), &Change::Add(10))
            .await;
    }
    assert_eq!((replay().await, replay().await), ((4, 2), (0, 2)));
    assert_eq!(
        (cents(&test, 3).await, cents(&test, 4).await),
        (Some(11), None)
    );
    assert_eq!(test.dead_letters().len(), 6);
    assert_eq!(balances(&test), [10, 10, 10, 10, 11, 11, 11, 11]);
}

#[tokio::test]
async fn any_replica_can_ask_an_entity() {
    let test = TestApp::start(bank()).await.unwrap();
    test.add_replica(bank()).await.unwrap();
    let running = test.running();
    let ask = async |account: u32, change| {
        let message = running
            .publisher()
            .publish(format!("ledger.{account}"), &change);
        test.run(running.ask::<i64>("book", message, HOUR)).await
    };
    for account in 0..8 {
        assert_eq!(ask(account, Change::Add(3)).await.unwrap(), 3);
        assert_eq!(ask(account, Change::Send(9, 1)).await.unwrap(), 2);
    }
    let refusal = ask(1, Change::Needs(10)).await.unwrap_err();
    assert_mentions(refusal, &["not applied", "too little"]);
    assert_eq!(cents(&test, 9).await, Some(8));
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Grown {
    cents: i64,
    #[serde(default)]
    rates: BTreeMap<(u8, u8), f64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Renamed {
    balance: i64,
}

#[subscriber(ledger())]
async fn grown(_: &Change, mut account: Entity<Grown>) {
    account.rates.insert((1, 2), f64::NAN);
    account.cents += 1;
}

#[subscriber(ledger())]
async fn renamed(_: &Change, mut account: Entity<Renamed>) {
    account.balance += 1;
}

#[tokio::test]
async fn a_state_that_cannot_be_read_holds_up_its_key_until_a_type_can() {
    let test = TestApp::start(bank()).await.unwrap();
    test.publish("ledger.1", &Change::Add(40)).await;
    let wrong = engine().with_broker(nats(), |b| {
        b.include(renamed)
            .name("book")
            .by_token(1)
            .partitions(4)
            .max_attempts(2);
    });
    test.restart(wrong).await.unwrap();
    for account in [1, 2, 1] {
        test.publish(&format!("ledger.{account}"), &Change::Close)
            .await;
    }
    test.advance(HOUR).await;
    assert_mentions(test.health(), &["cannot be read", "Renamed", "ledger.1"]);
    assert!(
        test.run(test.running().entity::<Renamed>("book", 2))
            .await
            .unwrap()
            .is_some()
    );
    assert!(test.dead_letters().is_empty());

    let right = engine().with_broker(nats(), |b| {
        b.include(grown)
            .name("book")
            .by_token(1)
            .partitions(4)
            .max_attempts(2);
    });
    test.restart(right).await.unwrap();
    test.advance(HOUR).await;
    let account: Grown = test
        .run(test.running().entity("book", "1"))
        .await
        .unwrap()
        .unwrap();
    assert!(account.cents == 42 && account.rates[&(1, 2)].is_nan());
}

#[tokio::test]
async fn what_is_listed_can_be_imported_under_another_count_of_partitions() {
    let test = TestApp::start(bank()).await.unwrap();
    for account in 0..20 {
        test.publish(&format!("ledger.{account}"), &Change::Add(account))
            .await;
    }
    test.publish("ledger.3", &Change::Later("fee".into(), 1, 100))
        .await;
    let (entities, mut all) = (test.running().entities("book"), Vec::new());
    for partition in 0..test.run(entities.partitions()).await.unwrap() {
        all.extend(test.run(entities.list(partition)).await.unwrap());
    }

    let with = |source: JetStreamSubject| {
        engine().with_broker(nats(), |b| {
            b.include(book).source(source).by_token(1).partitions(7);
        })
    };
    let refusal = test.restart(with(ledger())).await.unwrap_err().to_string();
    assert_mentions(&refusal, &["4 partitions", "7", "entity export"]);

    let other = TestApp::start(with(ledger())).await.unwrap();
    let entities = other.running().entities("book");
    let mut bad = all.clone();
    bad[19].state = Some(vec![0xc1]);
    assert!(other.run(entities.import(bad, false)).await.is_err());
    assert_eq!(
        other
            .run(entities.import(all.clone(), false))
            .await
            .unwrap(),
        20
    );
    assert_eq!(other.run(entities.import(all, false)).await.unwrap(), 0);
    other.advance(HOUR * 2).await;
    assert_eq!(
        (cents(&other, 19).await, cents(&other, 3).await),
        (Some(19), Some(103))
    );
}

#[subscriber(ledger())]
async fn many(_: &[Change], _: Entity<Account>) {}

#[subscriber(ledger())]
async fn two(_: &Change, _: Entity<Account>, _: Entity<Renamed>) {}

#[tokio::test]
async fn a_mount_that_cannot_have_entities_or_partitions_fails_start_up() {
    let app = engine().with_broker(nats(), |b| {
        b.include(grown);
        b.include(renamed).source("core").by_key();
        b.include(many).by_key();
        b.include(two).by_key();
        b.include(book).by_key().partitions(0);
        b.include(book)
            .name("twice")
            .by_key()
            .dedupe(Dedupe::by_message_id(HOUR));
    });
    let problems = TestApp::start(app).await.unwrap_err().to_string();
    assert_mentions(
        &problems,
        &[
            "needs a key",
            "read again",
            "a batch",
            "one state",
            "partitions(0)",
            "`dedupe` would skip",
        ],
    );
}
