//! What is in the outbox reaches its broker, in the order of its key.

use callboard::{
    MESSAGE_ID_HEADER,
    postgres::sqlx::{self, Connection, PgConnection},
    prelude::*,
};
use callboard_tests::{assert_mentions, healthy};
use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;

use super::{Act, World, relay_health, run};

async fn relay(world: &World) -> (Database, RunningApp) {
    let database = world.database();
    (
        database.clone(),
        world.app(database, |_| {}).start().await.unwrap(),
    )
}

async fn add(database: &Database, connection: &mut PgConnection, to: &str, key: &str, number: i64) {
    let publish = database.publish(connection, Destination::stream(to), &number);
    publish.key(key).await.unwrap();
}

#[tokio::test]
async fn other_code_publishes_if_its_transaction_commits() {
    let world = World::new().await;
    let (database, app) = relay(&world).await;
    let pool = database.pool().unwrap();
    let mut listener = sqlx::postgres::PgListener::connect_with(&pool)
        .await
        .unwrap();
    listener.listen("callboard_outbox").await.unwrap();

    let mut tx = pool.begin().await.unwrap();
    add(&database, &mut tx, "events.a", "k", 1).await;
    tx.rollback().await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    let publish = database.publish(&mut tx, Destination::stream("events.a"), &2);
    publish
        .id("two")
        .header("Note", r"it's \ fine")
        .await
        .unwrap();
    tx.commit().await.unwrap();
    assert_eq!(listener.recv().await.unwrap().payload(), "test");
    assert_eq!(world.relayed("EVENTS").await, [2]);
    let stored = world.nats.stored("EVENTS").await;
    assert_mentions(format!("{stored:?}"), &["two", r"it's \\ fine"]);
    assert_mentions(
        app.metrics(),
        &["callboard_outbox_published_total{task=\"postgres\"} 1"],
    );
}

#[tokio::test]
async fn a_commit_does_not_scan_an_outbox_that_was_analysed_while_empty() {
    let world = World::new().await;
    let ((database, _app), mut connection) = (relay(&world).await, world.connect().await);
    add(&database, &mut connection, "events.a", "k", 0).await;
    assert_eq!(world.relayed("EVENTS").await, [0]);
    run(&mut connection, "VACUUM ANALYZE callboard_outbox").await;

    // Another session, whose counts have no earlier scans.
    let mut connection = world.connect().await;
    run(&mut connection, "BEGIN; SET CONSTRAINTS ALL IMMEDIATE").await;
    for number in 1..=10 {
        add(&database, &mut connection, "events.a", "k", number).await;
    }
    let counts = sqlx::query_as::<_, (i64, i64)>(
        "SELECT n_tup_upd, seq_scan FROM pg_stat_xact_user_tables WHERE relname = 'callboard_outbox'",
    );
    assert_eq!(counts.fetch_one(&mut connection).await.unwrap(), (10, 0));
}

#[tokio::test]
async fn what_could_never_be_published_is_refused_at_once() {
    let world = World::new().await;
    let (unstarted, mut connection) = (world.database(), world.connect().await);
    let error = unstarted
        .publish(&mut connection, "a", &1)
        .await
        .unwrap_err();
    assert_mentions(error, &["with_database"]);

    let (database, _app) = relay(&world).await;
    let error = database
        .publish(&mut connection, "a b", &1)
        .await
        .unwrap_err();
    assert_mentions(error, &["\"a b\"", "subject"]);
    let error = database
        .publish(&mut connection, "a", &"x".repeat(2 << 20))
        .await
        .unwrap_err();
    assert_mentions(error, &["max_payload"]);
    let error = database
        .publish(&mut connection, "a", &1)
        .header("H", "\n")
        .await
        .unwrap_err();
    assert_mentions(error, &["line break"]);
    assert_eq!(
        world.numbers("SELECT count(*) FROM callboard_outbox").await,
        [0]
    );
}

#[tokio::test]
async fn a_row_that_commits_after_one_with_a_higher_id_is_not_skipped() {
    let world = World::new().await;
    let (database, _app) = relay(&world).await;
    let (mut slow, mut quick) = (world.connect().await, world.connect().await);
    // It takes its last id at once, as a commit that is about to end would have.
    run(&mut slow, "BEGIN; SET CONSTRAINTS ALL IMMEDIATE").await;
    add(&database, &mut slow, "events.a", "slow", 1).await;
    add(&database, &mut quick, "events.a", "quick", 2).await;
    assert_eq!(world.relayed("EVENTS").await, [2]);
    run(&mut slow, "COMMIT").await;
    assert_eq!(world.relayed("EVENTS").await, [2, 1]);
}

#[tokio::test]
async fn order_is_that_of_the_commits_and_outlasts_the_app() {
    let world = World::new().await;
    let (database, app) = relay(&world).await;
    app.shutdown().await.unwrap();
    let (mut slow, mut quick) = (world.connect().await, world.connect().await);
    let mut tx = slow.begin().await.unwrap();
    add(&database, &mut tx, "events.a", "k", 2).await;
    add(&database, &mut tx, "events.b", "k", 3).await;
    add(&database, &mut quick, "events.a", "k", 1).await;
    tx.commit().await.unwrap();
    let _relay = relay(&world).await;
    assert_eq!(world.relayed("EVENTS").await, [1, 2, 3]);
}

#[tokio::test]
async fn three_replicas_keep_each_key_in_order() {
    let world = World::new().await;
    world
        .sql("INSERT INTO orders VALUES (0), (1000), (2000)")
        .await;
    let replicas = join_all([(); 3].map(|()| relay(&world))).await;
    // Core has no duplicate window to hide a second relay behind.
    let mut seen = world.nats.client.subscribe("plain.*").await.unwrap();
    world.nats.round_trip().await;
    let writer = async |number: usize| {
        let (mut connection, database) = (world.connect().await, &replicas[number % 3].0);
        for round in 0..50 {
            let (key, mut tx) = (
                (round + number as i64) % 3,
                connection.begin().await.unwrap(),
            );
            let next = sqlx::query_scalar(
                "UPDATE orders SET id = id + 1 WHERE id / 1000 = $1 RETURNING id",
            );
            let next: i64 = next.bind(key).fetch_one(&mut *tx).await.unwrap();
            database
                .publish(&mut tx, format!("plain.{key}"), &next)
                .await
                .unwrap();
            tx.commit().await.unwrap();
        }
    };
    join_all((0..6).map(writer)).await;
    let mut last = [0, 1000, 2000];
    for _ in 0..300 {
        let number: usize = serde_json::from_slice(&seen.next().await.unwrap().payload).unwrap();
        last[number / 1000] += 1;
        assert_eq!(number, last[number / 1000]);
    }
}

#[tokio::test]
async fn a_refused_message_holds_up_only_its_key_and_shows_in_health() {
    let world = World::new().await;
    let (database, app) = relay(&world).await;
    let mut connection = world.connect().await;
    add(&database, &mut connection, "later", "held", 1).await;
    add(&database, &mut connection, "events.a", "held", 2).await;
    add(&database, &mut connection, "events.a", "free", 3).await;
    world.nats.filled("EVENTS", 1).await;
    let health = relay_health(&app, |it| {
        it.metric("outbox_backlog") == Some(2.0) && !it.causes.is_empty()
    })
    .await;
    assert_mentions(
        &health.causes[0],
        &["1 messages", "cannot publish to \"later\""],
    );
    assert!(health.metric("outbox_lag_seconds") > Some(0.0) && !app.health().is_healthy());
    assert_mentions(
        app.metrics(),
        &["callboard_outbox_failing{task=\"postgres\"} 1"],
    );
    assert_eq!(world.stored("EVENTS").await, [3]);

    world.nats.add_stream("LATER", "later").await;
    assert_eq!(world.relayed("EVENTS").await, [3, 2]);
    assert_eq!(world.stored("LATER").await, [1]);
    healthy(&app).await;
}

#[tokio::test]
async fn a_row_for_a_bare_subject_waits_for_the_stream_that_stores_it() {
    let world = World::new().await;
    let config = |most| json!({ "name": "BARE", "subjects": ["bare"], "max_msg_size": most });
    world.nats.create_stream("BARE", config(1)).await;
    let mut plain = world.nats.client.subscribe("plain").await.unwrap();
    world.nats.round_trip().await;
    let (database, app) = relay(&world).await;
    let mut connection = world.connect().await;
    for subject in ["bare", "plain"] {
        database
            .publish(&mut connection, subject, &7)
            .await
            .unwrap();
    }
    assert_eq!(plain.next().await.unwrap().payload, "7");
    relay_health(&app, |it| {
        format!("{it:?}").contains("the stream refused it")
    })
    .await;
    world.nats.api("STREAM.UPDATE.BARE", config(-1)).await;
    assert_eq!(world.relayed("BARE").await, [7]);
}

#[tokio::test]
async fn a_message_that_is_published_twice_has_one_id() {
    let world = World::new().await;
    // The first deletion fails, as if the relay had died after publishing.
    let fail_once = "CREATE SEQUENCE tries;
        CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM 1 / (nextval('tries') - 1); RETURN OLD; END $$;
        CREATE TRIGGER fail_once BEFORE DELETE ON callboard_outbox FOR EACH ROW EXECUTE FUNCTION fail_once()";
    world.sql(fail_once).await;
    let mut seen = world.nats.client.subscribe("audit").await.unwrap();
    let _app = world.start(world.database(), |_| {}).await;
    world.order(1, Act::Nothing, "").await;
    let mut id = async || {
        seen.next()
            .await
            .unwrap()
            .headers
            .unwrap()
            .get(MESSAGE_ID_HEADER)
            .cloned()
            .unwrap()
    };
    assert_eq!(id().await, id().await);
    assert_eq!(world.relayed("AUDIT").await, [1]);
}

#[tokio::test]
async fn the_rows_of_format_1_still_work() {
    let world = World::new().await;
    world.sql(include_str!("format-1.sql")).await;
    let _app = world.start(world.database(), |_| {}).await;
    world.order(1, Act::Nothing, "order-1").await;
    world.order(2, Act::Nothing, "é").await;
    world.nats.settled(2).await;
    assert!(world.calls().is_empty());
    assert_eq!(world.relayed("EVENTS").await, [41, 42]);
    assert_mentions(
        format!("{:?}", world.nats.stored("EVENTS").await),
        &["event-41", "acme"],
    );
}

#[tokio::test]
async fn a_row_whose_receipt_is_slow_holds_up_only_its_key() {
    let world = World::new().await;
    let (database, app) = relay(&world).await;
    // It answers in a stream's place, once it is told to.
    let mut slow = world.nats.client.subscribe("slow").await.unwrap();
    world.nats.client.flush().await.unwrap();
    let mut connection = world.connect().await;
    add(&database, &mut connection, "slow", "one", 1).await;
    add(&database, &mut connection, "events.a", "one", 2).await;
    let held = slow.next().await.unwrap();
    add(&database, &mut connection, "events.a", "other", 3).await;
    world.nats.filled("EVENTS", 1).await;

    // It has not had to fail for that.
    assert_eq!(
        app.health().tasks[0].metric("outbox_failures_total"),
        Some(0.0)
    );

    let client = world.nats.client.clone();
    tokio::spawn(stream::iter([held]).chain(slow).for_each(move |request| {
        let (client, receipt) = (
            client.clone(),
            json!({ "stream": "SLOW", "seq": 1 }).to_string(),
        );
        async move {
            client
                .publish(request.reply.unwrap(), receipt.into())
                .await
                .unwrap()
        }
    }));
    assert_eq!(world.relayed("EVENTS").await, [3, 2]);
}
