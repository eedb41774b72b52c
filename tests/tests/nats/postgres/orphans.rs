//! A proxy that keeps a lost client's session open does not keep its locks held.

use callboard::prelude::*;
use callboard_tests::{eventually, health, ms};
use test_brokers::Proxy;

use super::{Act, Order, World, insert};

const RELAY_PIDS: &str = "SELECT pid::bigint FROM pg_locks WHERE classid = x'63620001'::int \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
const OPEN: &str = "SELECT count(*) FROM pg_stat_activity \
    WHERE datname = current_database() AND state = 'idle in transaction' AND backend_xid IS NOT NULL";

/// Waits until the sessions of the relays satisfy `is_met`.
async fn relays(world: &World, is_met: impl Fn(&[i64]) -> bool) -> Vec<i64> {
    eventually(async || match world.numbers(RELAY_PIDS).await {
        found if is_met(&found) => Ok(found),
        found => Err(format!("the relays are {found:?}")),
    })
    .await
}

#[tokio::test]
async fn the_transactions_of_a_replica_that_is_gone_are_ended_and_no_others() {
    let world = World::new().await;
    let (proxy, gate) = (Proxy::start(world.port), world.close_gate().await);
    let (gone, alive) = (Database::new(world.url_at(proxy.port())), world.database());
    let first = world.start(gone.clone(), |_| {}).await;
    let _second = world
        .start(alive.clone(), |it| _ = it.source("other"))
        .await;
    relays(&world, |it| it.len() == 2).await;
    // These two are the oldest, so that they would be ended first.
    let mut slow = alive.pool().unwrap().begin().await.unwrap();
    insert(&mut slow, 2).await.unwrap();
    // As a migration is, before its app has started.
    let mut early = world.database().pool().unwrap().begin().await.unwrap();
    insert(&mut early, 3).await.unwrap();

    let mut route = gone.pool().unwrap().begin().await.unwrap();
    insert(&mut route, 4).await.unwrap();
    world.order(1, Act::Gate, "").await;
    world.until_waiting(1).await;
    proxy.swallow();
    drop(gate);
    world.until(OPEN, &[4]).await;
    first.shutdown().await.unwrap();

    let _third = world
        .start(world.database(), |it| _ = it.max_failures(1))
        .await;
    world.nats.settled(1).await;
    world.until(OPEN, &[2]).await;
    slow.commit().await.unwrap();
    early.commit().await.unwrap();
    assert_eq!(world.orders().await, [1, 2, 3]);
}

#[tokio::test]
async fn the_transaction_of_a_call_that_times_out_on_a_silent_link_is_ended() {
    let world = World::new().await;
    let (proxy, gate) = (Proxy::start(world.port), world.close_gate().await);
    let database = Database::new(world.url_at(proxy.port()));
    // With no retry, no later call comes to do it.
    let app = world
        .start(database, |it| {
            _ = it.source("orders").timeout(ms(8000)).max_attempts(1)
        })
        .await;
    let first = relays(&world, |it| it.len() == 1).await[0];
    let order = Order {
        id: 1,
        act: Act::Gate,
    };
    app.publisher().publish("orders", &order).await.unwrap();
    world.until_waiting(1).await;
    proxy.swallow();
    proxy.restore();
    health(&app, |it| it.counts.dead_lettered == 1).await;
    // It is still within its statement when the relay first looks.
    relays(&world, |it| it.iter().any(|it| *it != first)).await;
    drop(gate);
    let locks = "SELECT count(*) FROM pg_locks WHERE relation = 'orders'::regclass \
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    world.until(locks, &[0]).await;
    assert!(world.orders().await.is_empty());
}
