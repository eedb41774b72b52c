//! The inbox and the outbox, on a real PostgreSQL.

mod check;
mod inbox;
mod orphans;
mod outages;
mod relay;

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicU32, Ordering},
};

use async_nats::HeaderMap;
use callboard::{
    Mount, TaskHealth,
    postgres::{
        SCHEMA,
        sqlx::{self, AssertSqlSafe, Connection, PgConnection},
    },
    prelude::*,
};
use callboard_tests::{Server, eventually};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use test_brokers::Postgres;

/// What the handler does between its insert and its reply.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Act {
    Nothing,
    /// Waits for the lock of [`World::close_gate`].
    Gate,
    Fail,
    Panic,
    Hang,
    Reject,
    /// Ignores the error of a statement.
    Swallow,
    /// Commits one nested transaction, rolls another back, and fails on the first attempt.
    Nest,
    /// Ends its own connection.
    Disconnect,
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: i64,
    act: Act,
}

/// The id and attempt of each call.
#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<(i64, u32)>>>);

async fn insert(connection: &mut PgConnection, id: i64) -> sqlx::Result<()> {
    let insert = sqlx::query("INSERT INTO orders VALUES ($1)").bind(id);
    insert.execute(connection).await.map(drop)
}

#[subscriber(Server::jobs())]
async fn place(
    order: &Order,
    mut tx: Tx,
    calls: State<Calls>,
    ctx: &mut Context<'_>,
) -> Result<Reply<i64>, HandlerOutcome> {
    calls.0.0.lock().push((order.id, ctx.attempt()));
    insert(&mut tx, order.id).await?;
    tx.publish(Destination::stream("audit"), &order.id).await?;
    let mut run = async |sql| sqlx::query(sql).execute(&mut *tx).await.map(drop);
    match order.act {
        Act::Nothing => {}
        Act::Gate => run("SELECT pg_advisory_xact_lock_shared(7)").await?,
        Act::Fail => run("SELECT 1 / 0").await?,
        Act::Panic => panic!("scripted panic"),
        Act::Hang => run("SELECT pg_sleep(1000)").await?,
        Act::Reject => return Err(HandlerOutcome::reject("no")),
        Act::Swallow => drop(run("SELECT 1 / 0").await),
        Act::Disconnect => run("SELECT pg_terminate_backend(pg_backend_pid())").await?,
        Act::Nest => {
            let mut kept = tx.begin().await?;
            insert(&mut kept, 100).await?;
            kept.commit().await?;
            insert(&mut *tx.begin().await?, 200).await?;
            if ctx.attempt() == 1 {
                return Err(HandlerOutcome::retry_after(callboard_tests::ms(1)));
            }
        }
    }
    Ok(Reply(order.id))
}

/// NATS with the streams `JOBS`, `EVENTS` and `AUDIT`, and a database with the tables.
struct World {
    nats: Server,
    port: u16,
    name: String,
    calls: Calls,
}

impl World {
    /// With a database of its own on a server that the tests share.
    async fn new() -> Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(Postgres::start);
        Self::on(&SHARED).await
    }

    async fn on(postgres: &Postgres) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let mut admin = PgConnection::connect(&postgres.url()).await.unwrap();
        run(&mut admin, &format!("CREATE DATABASE {name}")).await;
        let world = Self {
            nats: Server::with_jobs().await,
            port: postgres.port(),
            name,
            calls: Calls::default(),
        };
        world.nats.add_stream("EVENTS", "events.>").await;
        world.nats.add_stream("AUDIT", "audit").await;
        // No key, so that only the inbox keeps a second row out.
        world
            .sql(&format!("{SCHEMA} CREATE TABLE orders (id bigint)"))
            .await;
        world
    }

    fn url_at(&self, port: u16) -> String {
        format!("postgres://postgres@127.0.0.1:{port}/{}", self.name)
    }

    fn database(&self) -> Database {
        Database::new(self.url_at(self.port))
    }

    async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.url_at(self.port))
            .await
            .unwrap()
    }

    async fn sql(&self, sql: &str) {
        run(&mut self.connect().await, sql).await;
    }

    async fn numbers(&self, sql: &'static str) -> Vec<i64> {
        let mut connection = self.connect().await;
        sqlx::query_scalar(sql)
            .fetch_all(&mut connection)
            .await
            .unwrap()
    }

    async fn orders(&self) -> Vec<i64> {
        self.numbers("SELECT id FROM orders ORDER BY id").await
    }

    /// Waits until `sql` gives these numbers.
    async fn until(&self, sql: &'static str, wanted: &[i64]) {
        eventually(async || match self.numbers(sql).await {
            found if found == wanted => Ok(()),
            found => Err(format!("{sql}: {found:?}")),
        })
        .await
    }

    /// Holds up [`Act::Gate`] until the result is dropped.
    async fn close_gate(&self) -> PgConnection {
        let mut connection = self.connect().await;
        run(&mut connection, "SELECT pg_advisory_lock(7)").await;
        connection
    }

    async fn until_waiting(&self, sessions: i64) {
        let sql = "SELECT count(*) FROM pg_stat_activity \
            WHERE datname = current_database() AND wait_event_type = 'Lock'";
        self.until(sql, &[sessions]).await;
    }

    fn app(&self, database: Database, mount: impl FnOnce(&mut Mounts<Calls>)) -> Engine<Calls> {
        let calls = self.calls.clone();
        (self.nats.engine())
            .on_startup(async |()| Ok::<_, String>(calls))
            .with_database(database)
            .with_broker(NatsBroker::new(self.nats.url()), mount)
    }

    /// A replica with the handler [`place`].
    async fn start(&self, database: Database, tune: impl FnOnce(&mut Mount)) -> RunningApp {
        let app = self.app(database, |b| {
            tune(b.include(place).reply_to("events.placed"))
        });
        app.start().await.unwrap()
    }

    /// Stores an order under a message id, if that is not empty. The stream has forgotten ids that
    /// it has seen, as it would after its duplicate window.
    async fn order(&self, id: i64, act: Act, message_id: &str) {
        let mut headers = HeaderMap::new();
        if !message_id.is_empty() {
            // The stream looks only for the usual case.
            headers.insert("nats-msg-id", message_id);
        }
        let payload = serde_json::to_vec(&Order { id, act }).unwrap();
        let sent = (self.nats.jetstream).publish_with_headers("jobs", headers, payload.into());
        assert!(!sent.await.unwrap().await.unwrap().duplicate);
    }

    /// The numbers in a stream, once the outbox is empty.
    async fn relayed(&self, stream: &str) -> Vec<i64> {
        self.until("SELECT count(*) FROM callboard_outbox", &[0])
            .await;
        self.stored(stream).await
    }

    async fn stored(&self, stream: &str) -> Vec<i64> {
        let messages = self.nats.stored(stream).await.into_iter();
        messages
            .map(|it| serde_json::from_slice(&it.payload).unwrap())
            .collect()
    }

    fn calls(&self) -> Vec<(i64, u32)> {
        self.calls.0.lock().clone()
    }
}

async fn run(connection: &mut PgConnection, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql))
        .execute(connection)
        .await
        .unwrap();
}

/// Waits until the relay's health satisfies `is_met`.
async fn relay_health(app: &RunningApp, is_met: impl Fn(&TaskHealth) -> bool) -> TaskHealth {
    eventually(async || match app.health().tasks.remove(0) {
        health if is_met(&health) => Ok(health),
        health => Err(format!("{health:?}")),
    })
    .await
}
