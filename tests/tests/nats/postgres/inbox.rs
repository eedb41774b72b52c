//! A message's effects commit once, or not at all.

use std::time::Duration;

use callboard::prelude::*;
use callboard_tests::{Server, assert_mentions, health, ms};

use super::{Act, Calls, Order, World, insert, relay_health};

#[tokio::test]
async fn a_row_a_reply_and_a_message_commit_together() {
    let world = World::new().await;
    let _app = world.start(world.database(), |_| {}).await;
    world.order(1, Act::Nothing, "").await;
    world.nats.settled(1).await;
    assert_eq!(world.orders().await, [1]);
    assert_eq!(world.relayed("EVENTS").await, [1]);
    assert_eq!(world.relayed("AUDIT").await, [1]);
}

#[tokio::test]
async fn any_other_end_leaves_nothing() {
    let world = World::new().await;
    let tune = |it: &mut callboard::Mount| _ = it.max_attempts(1).timeout(ms(3000));
    let _app = world.start(world.database(), tune).await;
    let acts = [
        Act::Fail,
        Act::Panic,
        Act::Hang,
        Act::Reject,
        Act::Swallow,
        Act::Disconnect,
    ];
    for (id, act) in (1..).zip(acts) {
        world.order(id, act, "").await;
    }
    let letters = world.nats.letters(Server::DEFAULT_STORE, acts.len()).await;
    assert_mentions(
        format!("{letters:?}"),
        &[
            "division by zero",
            "after one of its statements had failed",
            "keeps failing",
        ],
    );
    let left = "SELECT count(*) FROM callboard_inbox UNION ALL SELECT count(*) FROM pg_stat_activity \
        WHERE datname = current_database() AND wait_event = 'PgSleep'";
    world.until(left, &[0, 0]).await;
    assert!(world.orders().await.is_empty());
    assert!(world.relayed("EVENTS").await.is_empty() && world.relayed("AUDIT").await.is_empty());
}

#[tokio::test]
async fn a_nested_transaction_is_a_savepoint() {
    let world = World::new().await;
    let _app = world.start(world.database(), |_| {}).await;
    world.order(1, Act::Nest, "").await;
    world.nats.settled(1).await;
    assert_eq!(world.calls(), [(1, 1), (1, 2)]);
    assert_eq!(world.orders().await, [1, 100]);
}

#[tokio::test]
async fn another_replica_knows_a_repeat_by_its_position_or_its_id() {
    let world = World::new().await;
    let long = "é".repeat(3000);
    let ids = ["", "plain", r"it's a \'); --", &long];
    let first = world.start(world.database(), |_| {}).await;
    for (id, message_id) in (1..).zip(ids) {
        world.order(id, Act::Nothing, message_id).await;
    }
    world.nats.settled(4).await;
    first.shutdown().await.unwrap();

    // As if every acknowledgement had been lost, and then the publisher had repeated itself.
    let stream = world.nats.stream("JOBS").await;
    stream.delete_consumer("workers").await.unwrap();
    for message_id in &ids[1..] {
        world.order(9, Act::Nothing, message_id).await;
    }
    let second = world.start(world.database(), |_| {}).await;
    health(&second, |it| {
        (it.counts.acked, it.counts.duplicates) == (7, 7)
    })
    .await;
    assert_eq!(world.calls().len(), 4);
    assert_eq!(world.orders().await, [1, 2, 3, 4]);
    assert_eq!(world.relayed("AUDIT").await, [1, 2, 3, 4]);
}

#[tokio::test]
async fn a_repeat_waits_for_the_first_to_end() {
    let world = World::new().await;
    let gate = world.close_gate().await;
    let _app = world.start(world.database(), |it| _ = it.workers(2)).await;
    world.order(1, Act::Gate, "same").await;
    world.until_waiting(1).await;
    world.order(2, Act::Nothing, "same").await;
    world.until_waiting(2).await;
    drop(gate);
    world.nats.settled(2).await;
    assert_eq!(world.calls(), [(1, 1)]);
}

#[subscriber(Server::jobs())]
pub(super) async fn place_all(
    orders: &[Order],
    mut tx: Tx,
    calls: State<Calls>,
) -> Result<Vec<HandlerOutcome>, HandlerOutcome> {
    for order in orders {
        calls.0.0.lock().push((order.id, 0));
        insert(&mut tx, order.id).await?;
        tx.publish(Destination::stream("audit"), &order.id).await?;
    }
    let outcome = |it: &Order| match it.act {
        Act::Reject => HandlerOutcome::reject("no"),
        _ => HandlerOutcome::ack(),
    };
    Ok(orders.iter().map(outcome).collect())
}

#[tokio::test]
async fn a_batch_is_one_transaction_without_its_repeats() {
    let world = World::new().await;
    world
        .sql("INSERT INTO callboard_inbox VALUES ('test', 'place_all', 'id:old')")
        .await;
    let stored = world
        .nats
        .jetstream
        .publish("jobs", "not JSON".into())
        .await;
    stored.unwrap().await.unwrap();
    for (id, message_id) in (1..).zip(["a", "old", "b", "a", ""]) {
        world.order(id, Act::Nothing, message_id).await;
    }
    let mount = |b: &mut Mounts<Calls>| _ = b.include(place_all).batch(6).batch_wait(ms(2000));
    let app = world.app(world.database(), mount).start().await.unwrap();
    health(&app, |it| {
        (
            it.counts.acked,
            it.counts.duplicates,
            it.counts.dead_lettered,
        ) == (5, 2, 1)
    })
    .await;
    assert_eq!(world.calls(), [(1, 0), (3, 0), (5, 0)]);
    assert_eq!(
        world
            .numbers("SELECT count(DISTINCT xmin::text) FROM orders")
            .await,
        [1]
    );

    // One that is rejected rolls the others back, and they run again.
    world.order(6, Act::Nothing, "").await;
    world.order(7, Act::Reject, "").await;
    world.nats.settled(8).await;
    assert_eq!(world.orders().await, [1, 3, 5, 6]);
    assert_eq!(world.relayed("AUDIT").await, [1, 3, 5, 6]);
}

#[tokio::test]
async fn a_letter_that_is_replayed_twice_counts_once() {
    let world = World::new().await;
    world
        .sql("ALTER TABLE orders ADD CONSTRAINT none CHECK (false)")
        .await;
    let app = world
        .start(world.database(), |it| _ = it.max_attempts(1))
        .await;
    world.order(1, Act::Nothing, "").await;
    world.nats.letters(Server::DEFAULT_STORE, 1).await;
    world.sql("ALTER TABLE orders DROP CONSTRAINT none").await;
    // The letter cannot be removed after its replay.
    let store = Server::DEFAULT_STORE;
    let mut config = world
        .nats
        .api(&format!("STREAM.INFO.{store}"), serde_json::json!({}))
        .await;
    config["config"]["deny_delete"] = true.into();
    world
        .nats
        .api(&format!("STREAM.UPDATE.{store}"), config["config"].take())
        .await;
    for _ in 0..2 {
        let replay = app
            .dead_letters()
            .replay(Default::default(), Default::default());
        assert_mentions(
            format!("{:?}", replay.finished().await),
            &["its letter stays"],
        );
    }
    assert_eq!(world.orders().await, [1]);
}

#[tokio::test]
async fn inbox_rows_go_after_30_days_or_the_time_that_is_set() {
    let world = World::new().await;
    let old = "INSERT INTO callboard_inbox SELECT app, 'place', format('id:%s-%s', days, n),
            now() - make_interval(days => days)
        FROM (VALUES ('test', 31, 6000), ('test', 29, 2), ('test', 1, 1), ('other', 99, 1)) it (app, days, count),
            generate_series(1, count) n";
    world.sql(old).await;
    let count = "SELECT count(*) FROM callboard_inbox";
    let app = world.start(world.database(), |_| {}).await;
    relay_health(&app, |it| it.metric("inbox_expired_total") == Some(6000.0)).await;
    assert_eq!(world.numbers(count).await, [4]);
    app.shutdown().await.unwrap();

    let week = world
        .database()
        .keep_inbox_for(Duration::from_secs(7 * 24 * 3600));
    let _app = world.start(week, |_| {}).await;
    world.until(count, &[2]).await;
    world.order(1, Act::Nothing, "29-1").await;
    world.order(2, Act::Nothing, "1-1").await;
    world.nats.settled(2).await;
    assert_eq!(world.orders().await, [1]);
}

/// It holds its transaction while it needs the pool, and a transaction of another subscription.
struct Outer(Database);

impl Handle<Order, (), Tx, (), Calls> for Outer {
    async fn handle(
        &self,
        order: &Order,
        tx: &Tx,
        ctx: &mut Context<'_, (), Calls>,
    ) -> Result<(), HandlerOutcome> {
        insert(&mut tx.clone(), order.id).await?;
        insert(&mut *self.0.pool()?.acquire().await?, -order.id).await?;
        let request = ctx.publisher().publish("inner", &order.id);
        assert_eq!(request.request::<i64>(ms(60_000)).await?, order.id);
        Ok(())
    }
}

#[subscriber("inner")]
async fn inner(id: &i64, _tx: Tx) -> Reply<i64> {
    Reply(*id)
}

#[tokio::test]
async fn more_workers_than_connections_cannot_deadlock() {
    let world = World::new().await;
    let database = world.database().connections(1);
    let app = world.app(database.clone(), |b| {
        b.include(subscriber(Server::jobs(), Outer(database)).build())
            .workers(32)
            .max_attempts(1);
        b.include(inner).workers(32);
    });
    for id in 1..=32 {
        world.order(id, Act::Nothing, "").await;
    }
    let _app = app.start().await.unwrap();
    world.nats.settled(32).await;
    assert_eq!(world.orders().await.len(), 64);
}

#[subscriber(Server::jobs())]
async fn slow(order: &Order, mut tx: Tx) -> Result<(), HandlerOutcome> {
    tokio::time::sleep(ms(100)).await;
    Ok(insert(&mut tx, order.id).await?)
}

#[tokio::test]
async fn waiting_for_a_connection_is_outside_the_time_limit() {
    let world = World::new().await;
    for id in 0..40 {
        world.order(id, Act::Nothing, "").await;
    }
    let mount = |b: &mut Mounts<Calls>| {
        _ = b
            .include(slow)
            .workers(40)
            .timeout(ms(3000))
            .max_attempts(1)
    };
    let _app = world
        .app(world.database().connections(1), mount)
        .start()
        .await
        .unwrap();
    world.nats.settled(40).await;
    assert_eq!(world.orders().await.len(), 40);
}
