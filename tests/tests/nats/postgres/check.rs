//! `check` and start-up verify the database.

use callboard::prelude::*;
use callboard_tests::{Logs, assert_mentions};

use super::{Act, Calls, World, place};

fn mount(b: &mut Mounts<Calls>) {
    b.include(place).reply_to("events.placed");
}

async fn problems(world: &World, database: Database) -> String {
    let report = world.app(database, mount).check().await;
    String::from_iter(report.problems.iter().map(|it| format!("{it}\n")))
}

#[tokio::test]
async fn it_names_what_the_tables_lack() {
    let world = World::new().await;
    assert_eq!(problems(&world, world.database()).await, "");
    let damages = [
        (
            "ALTER TABLE callboard_outbox DISABLE TRIGGER callboard_outbox_commit",
            "trigger",
        ),
        (
            "DROP INDEX callboard_inbox_age",
            "index on (app, handled_at)",
        ),
        (
            "ALTER TABLE callboard_inbox DROP CONSTRAINT callboard_inbox_pkey",
            "primary key",
        ),
        (
            "ALTER TABLE callboard_outbox DROP COLUMN envelope",
            "`envelope text`",
        ),
        ("ALTER TABLE callboard_outbox SET UNLOGGED", "unlogged"),
        (
            "COMMENT ON TABLE callboard_outbox IS 'callboard format 2'",
            "format 2",
        ),
        ("DROP TABLE callboard_inbox", "callboard_inbox is missing"),
    ];
    for (damage, finding) in damages {
        world.sql(damage).await;
        assert_mentions(problems(&world, world.database()).await, &[finding]);
    }
    let error = world
        .app(world.database(), mount)
        .start()
        .await
        .unwrap_err();
    assert_mentions(error, &["callboard_inbox is missing", "SCHEMA"]);
}

#[tokio::test]
async fn the_grants_that_it_asks_for_are_enough() {
    let world = World::new().await;
    world
        .sql("CREATE ROLE service LOGIN; GRANT INSERT ON orders TO service")
        .await;
    let database = || Database::new(world.url_at(world.port).replace("postgres@", "service@"));
    let found = problems(&world, database()).await;
    assert_eq!(found.lines().count(), 2, "{found}");
    for line in found.lines() {
        world
            .sql(&format!(
                "{} TO service",
                &line[line.find("GRANT").unwrap()..]
            ))
            .await;
    }
    let database = database();
    let _app = world.start(database.clone(), |_| {}).await;
    world.order(1, Act::Nothing, "").await;
    world.nats.settled(1).await;
    let mut connection = database.pool().unwrap().acquire().await.unwrap();
    database
        .publish(&mut connection, Destination::stream("audit"), &2)
        .await
        .unwrap();
    assert_eq!(world.relayed("AUDIT").await, [1, 2]);
}

#[tokio::test]
async fn mistakes_in_the_settings_are_named_without_the_password() {
    let world = World::new().await;
    let url = |port| world.url_at(port).replace("postgres@", "nobody:secret@");
    let cases = [
        (
            Database::new("mysql://me:secret@127.0.0.1/db"),
            "postgres://",
        ),
        (
            Database::new("postgres://me:secret@127.0.0.1:port/db"),
            "malformed",
        ),
        (Database::new(url(world.port)), "\"nobody\" does not exist"),
        (Database::new(url(test_brokers::free_port())), "refused"),
        (
            Database::new(url(world.port) + "?sslmode=require"),
            "add sqlx",
        ),
        (world.database().connections(0), "`connections`"),
    ];
    for (database, finding) in cases {
        let found = problems(&world, database).await;
        assert!(
            found.contains(finding) && !found.contains("secret"),
            "{found}"
        );
        assert!(!found.contains("at line"), "{found}");
    }
}

#[tokio::test]
async fn a_handler_with_tx_needs_a_database() {
    let server = callboard_tests::Server::with_jobs().await;
    let app = || {
        let engine = server
            .engine()
            .on_startup(async |()| Ok::<_, String>(Calls::default()));
        engine.with_broker(NatsBroker::new(server.url()), mount)
    };
    assert_mentions(format!("{:?}", app().check().await), &["with_database"]);
    assert_mentions(
        app().start().await.unwrap_err(),
        &["`place`", "with_database"],
    );
}

#[subscriber(callboard_tests::Server::jobs())]
async fn both(_id: &i64, _tx: Tx, _total: callboard::Entity<i64>) {}

#[tokio::test]
async fn a_handler_cannot_take_both_tx_and_an_entity() {
    let world = World::new().await;
    let app = world.app(world.database(), |b| _ = b.include(both).by_key());
    assert_mentions(app.start().await.unwrap_err(), &["cannot commit together"]);
}

#[tokio::test]
async fn a_migration_that_waits_for_the_database_has_its_cause_logged() {
    let (logs, port) = (Logs::capture(), test_brokers::free_port());
    let database = Database::new(format!("postgres://me@127.0.0.1:{port}/to_migrate"));
    let app = Engine::new(AppInfo::new("test", "1"))
        .with_database(database.clone())
        .on_startup(async move |()| database.pool()?.acquire().await.map(drop))
        .with_broker(MemoryBroker::new(), |_| {});
    tokio::select! {
        ended = app.start() => panic!("the cause was not logged: {:?}", ended.err()),
        _ = logs.line(&["to_migrate", "refused"]) => {}
    }
}

#[tokio::test]
#[should_panic(expected = "use `TestApp::start_live`")]
async fn a_tx_on_virtual_time_is_told_what_to_use() {
    let url = format!("postgres://me@127.0.0.1:{}/db", test_brokers::free_port());
    let app = Engine::new(AppInfo::new("test", "1"))
        .with_database(Database::new(url))
        .on_startup(async |()| Ok::<_, String>(Calls::default()))
        .with_broker(MemoryBroker::new(), mount);
    let app = callboard::testing::TestApp::start(app).await.unwrap();
    app.wait_for("place", 1, callboard_tests::ms(100)).await;
}
