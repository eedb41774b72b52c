//! A database that goes away costs no attempt, and no commit is guessed at.

use callboard::{Mount, prelude::*};
use callboard_tests::{assert_mentions, eventually, health, healthy, ms};
use test_brokers::{Postgres, Proxy};

use super::{Act, Calls, Order, World, inbox::place_all, relay_health};

fn one_attempt(mount: &mut Mount) {
    mount.max_attempts(1).workers(4);
}

/// Makes each commit of an order wait for the gate.
const SLOW_COMMIT: &str = "CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER gate AFTER INSERT ON orders INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION gate()";

#[tokio::test]
async fn a_crash_of_the_database_spends_no_attempt() {
    let postgres = Postgres::start();
    let world = World::on(&postgres).await;
    let _gate = world.close_gate().await;
    let app = world
        .start(world.database(), |it| one_attempt(it.timeout(ms(3000))))
        .await;
    world.order(1, Act::Gate, "").await;
    world.until_waiting(1).await;
    postgres.kill();
    world.order(2, Act::Nothing, "").await;
    let relay = relay_health(&app, |it| !it.is_ready).await;
    assert_mentions(&relay.causes[0], &["127.0.0.1", "cannot be used"]);
    assert!(!app.health().is_ready() && app.health().is_live());
    assert_mentions(
        app.metrics(),
        &["callboard_task_ready{task=\"postgres\"} 0"],
    );
    // Past the time limit of both calls.
    health(&app, |it| {
        it.running == 2 && it.oldest_running > Some(ms(4000))
    })
    .await;

    // A replica that starts meanwhile waits too.
    let late = world.start(world.database(), one_attempt).await;
    assert!(!late.health().is_ready());
    postgres.restart();
    world.nats.settled(2).await;
    assert_eq!(world.orders().await, [1, 2]);
    assert!(world.calls().iter().all(|(_, attempt)| *attempt == 1));
    let counts = app.health().subscriptions[0].counts;
    assert_eq!((counts.received, counts.acked, counts.failures), (2, 2, 0));
    assert_eq!(world.relayed("EVENTS").await.len(), 2);
    healthy(&app).await;
    healthy(&late).await;
}

#[tokio::test]
async fn a_shutdown_during_an_outage_does_not_wait_and_loses_nothing() {
    let world = World::new().await;
    let nowhere = Database::new(world.url_at(test_brokers::free_port()));
    let app = world.start(nowhere, one_attempt).await;
    world.order(1, Act::Nothing, "").await;
    health(&app, |it| it.running == 1).await;
    app.shutdown().await.unwrap();
    let counts = app.health().subscriptions[0].counts;
    assert_eq!(
        (counts.retried, counts.handed_back, counts.dead_lettered),
        (1, 0, 0)
    );

    let _app = world.start(world.database(), one_attempt).await;
    world.nats.settled(1).await;
    assert_eq!(world.orders().await, [1]);
}

#[tokio::test]
async fn a_link_that_falls_silent_spends_no_attempt() {
    let world = World::new().await;
    let (proxy, gate) = (Proxy::start(world.port), world.close_gate().await);
    let app = world
        .start(Database::new(world.url_at(proxy.port())), one_attempt)
        .await;
    relay_health(&app, |it| it.metric("outbox_backlog") == Some(0.0)).await;
    world.order(1, Act::Gate, "").await;
    world.until_waiting(1).await;
    // The server keeps the transaction open, and with it the lock on the inbox row.
    proxy.swallow();
    drop(gate);
    relay_health(&app, |it| !it.is_ready).await;
    proxy.restore();
    world.nats.settled(1).await;
    assert_eq!(world.calls(), [(1, 1), (1, 1)]);
    assert_eq!(world.orders().await, [1]);
}

#[tokio::test]
async fn a_commit_whose_answer_is_lost_is_not_repeated() {
    let world = World::new().await;
    world.sql(SLOW_COMMIT).await;
    let (proxy, gate) = (Proxy::start(world.port), world.close_gate().await);
    // On Core and without an id, so that only this call can know.
    let database = Database::new(world.url_at(proxy.port()));
    let app = world
        .start(database, |it| one_attempt(it.source("orders")))
        .await;
    let order = Order {
        id: 1,
        act: Act::Nothing,
    };
    app.publisher().publish("orders", &order).await.unwrap();
    world.until_waiting(1).await;
    proxy.swallow();
    drop(gate);
    world.until("SELECT id FROM orders", &[1]).await;
    proxy.cut();
    proxy.restore();
    health(&app, |it| it.counts.acked == 1).await;
    assert_eq!(world.calls(), [(1, 1)]);
    assert_eq!(world.orders().await, [1]);
    assert_eq!(
        app.health().tasks[0].metric("commits_resolved_total"),
        Some(1.0)
    );
    proxy.cut();
    assert_eq!(world.relayed("AUDIT").await, [1]);
}

#[tokio::test]
async fn a_commit_that_was_cut_short_is_made_again() {
    let world = World::new().await;
    world.sql(SLOW_COMMIT).await;
    let gate = world.close_gate().await;
    let app = world.start(world.database(), one_attempt).await;
    world.order(1, Act::Nothing, "").await;
    world.until_waiting(1).await;
    let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
        WHERE datname = current_database() AND wait_event_type = 'Lock'";
    world.sql(end).await;
    eventually(async || {
        (world.calls().len() == 2)
            .then_some(())
            .ok_or("one call".into())
    })
    .await;
    drop(gate);
    world.nats.settled(1).await;
    assert_eq!(world.calls(), [(1, 1), (1, 1)]);
    assert_eq!(world.orders().await, [1]);
    assert_eq!(world.relayed("AUDIT").await, [1]);
    assert_eq!(
        app.health().tasks[0].metric("commits_resolved_total"),
        Some(1.0)
    );
}

#[tokio::test]
async fn a_batch_is_not_taken_for_committed_because_a_repeat_of_one_message_is() {
    let world = World::new().await;
    world.sql(SLOW_COMMIT).await;
    let gate = world.close_gate().await;
    for (id, message_id) in (1..).zip(["a", "b", "c"]) {
        world.order(id, Act::Nothing, message_id).await;
    }
    let mount = |b: &mut Mounts<Calls>| _ = b.include(place_all).batch(3).batch_wait(ms(5000));
    let _app = world.app(world.database(), mount).start().await.unwrap();
    world.until_waiting(1).await;
    // As another replica would, that was given the first message.
    let repeat = world.sql("INSERT INTO callboard_inbox VALUES ('test', 'place_all', 'id:a')");
    let end = async {
        world.until_waiting(2).await;
        let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
            WHERE datname = current_database() AND wait_event = 'advisory'";
        world.sql(end).await;
    };
    tokio::join!(repeat, end);
    drop(gate);
    world.nats.settled(3).await;
    assert_eq!(world.orders().await, [2, 3]);
}

#[tokio::test]
async fn a_commit_that_the_database_refuses_is_a_failure() {
    let world = World::new().await;
    world
        .sql("ALTER TABLE orders ADD UNIQUE (id) INITIALLY DEFERRED; INSERT INTO orders VALUES (1)")
        .await;
    let _app = world.start(world.database(), one_attempt).await;
    world.order(1, Act::Nothing, "").await;
    let letters = world
        .nats
        .letters(callboard_tests::Server::DEFAULT_STORE, 1)
        .await;
    assert_mentions(format!("{letters:?}"), &["did not commit", "duplicate key"]);
    assert!(world.relayed("EVENTS").await.is_empty());
}
