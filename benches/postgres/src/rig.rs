//! The servers, and one timed run.

use std::{
    env,
    process::{Child, Command},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use async_nats::jetstream::{self, message::PublishMessage, stream};
use sqlx::{Connection, Executor, PgConnection};
use test_brokers::{Nats, Postgres};
use tokio::time::sleep;

use crate::{Contestant, Job, Order, delay};

/// All contestants use Callboard's inbox table. The others' outbox has only what they need.
const TABLES: &str = "CREATE TABLE orders (id bigint PRIMARY KEY, customer text, cents bigint);
    CREATE TABLE events (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, payload bytea NOT NULL)";

pub struct Rig {
    nats: Nats,
    postgres: Postgres,
    jetstream: jetstream::Context,
    admin: PgConnection,
    next_id: i64,
}

struct Service(Child);

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Rig {
    pub async fn start() -> Result<Self> {
        // So that filling the inbox starts no checkpoint that lasts into a run.
        let (nats, postgres) = (
            Nats::start(),
            Postgres::with_settings(&["max_wal_size=8GB"]),
        );
        let mut admin = PgConnection::connect(&postgres.url()).await?;
        admin.execute(callboard::postgres::SCHEMA).await?;
        admin.execute(TABLES).await?;
        let jetstream = jetstream::new(async_nats::connect(nats.url()).await?);
        Ok(Self {
            nats,
            postgres,
            jetstream,
            admin,
            next_id: 0,
        })
    }

    /// The URL of the database, at this distance.
    pub async fn database_behind(&mut self, delay: Duration) -> Result<String> {
        if delay.is_zero() {
            return Ok(self.postgres.url());
        }
        let port = delay::start(self.postgres.port(), delay).await?;
        let url = format!("postgres://postgres@127.0.0.1:{port}/postgres");
        let (mut connection, began) = (PgConnection::connect(&url).await?, Instant::now());
        for _ in 0..200 {
            connection.ping().await?;
        }
        eprintln!("a round trip takes {:.2?}", began.elapsed() / 200);
        Ok(url)
    }

    /// Adds rows whose ids are spread as evenly as those of new messages.
    pub async fn fill_inbox(&mut self, rows: u64) -> Result<()> {
        let fill = "INSERT INTO callboard_inbox SELECT 'bench', 'place',
            'id:' || lpad(to_hex(n * (9223372036854775807 / $1)), 16, '0') FROM generate_series(1, $1) n";
        if rows > 0 {
            let fill = sqlx::query(fill).bind(i64::try_from(rows)?);
            fill.execute(&mut self.admin).await?;
            self.admin.execute("VACUUM ANALYZE callboard_inbox").await?;
            self.admin.execute("CHECKPOINT").await?;
        }
        Ok(())
    }

    /// Messages a second, from when a tenth of their events are in the stream until all are.
    pub async fn run(
        &mut self,
        contestant: Contestant,
        database: &str,
        workers: usize,
        messages: u64,
    ) -> Result<f64> {
        self.admin
            .execute("TRUNCATE orders, events, callboard_outbox")
            .await?;
        self.new_stream("ORDERS", "orders").await?;
        let mut events = self.new_stream("EVENTS", "events").await?;
        self.send(messages).await?;
        let job = Job {
            contestant,
            nats: self.nats.url(),
            database: database.to_owned(),
            workers,
        };
        let mut service = Command::new(env::current_exe()?);
        service.args(["--serve", &serde_json::to_string(&job)?]);
        let (mut service, mut warm) = (Service(service.spawn()?), None);
        let deadline = Instant::now() + Duration::from_secs(60);
        let rate = loop {
            ensure!(Instant::now() < deadline, "{contestant:?} did not finish");
            sleep(Duration::from_millis(10)).await;
            ensure!(service.0.try_wait()?.is_none(), "{contestant:?} ended");
            let count = events.info().await?.state.messages;
            if count >= messages / 10 {
                let (first, since) = *warm.get_or_insert((count, Instant::now()));
                if count >= messages {
                    break (count - first) as f64 / since.elapsed().as_secs_f64();
                }
            }
        };
        let rows = sqlx::query_scalar("SELECT count(*) FROM orders");
        let rows: i64 = rows.fetch_one(&mut self.admin).await?;
        ensure!(rows as u64 == messages, "{contestant:?} wrote {rows} rows");
        Ok(rate)
    }

    async fn new_stream(&self, name: &str, subject: &str) -> Result<stream::Stream> {
        let _ = self.jetstream.delete_stream(name).await;
        let config = stream::Config {
            name: name.into(),
            subjects: vec![subject.into()],
            ..Default::default()
        };
        Ok(self.jetstream.create_stream(config).await?)
    }

    async fn send(&mut self, messages: u64) -> Result<()> {
        let mut receipts = Vec::new();
        for left in (0..messages).rev() {
            self.next_id += 1;
            let id = self.next_id;
            let order = Order {
                id,
                customer: format!("customer-{}", id % 1000),
                cents: id % 9973,
            };
            // Scattered, as random ids are.
            let message_id = format!(
                "{:016x}",
                (id as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1
            );
            let message = PublishMessage::build().payload(serde_json::to_vec(&order)?.into());
            receipts.push(
                self.jetstream
                    .send_publish("orders", message.message_id(message_id))
                    .await?,
            );
            if left % 1000 == 0 {
                for receipt in receipts.drain(..) {
                    receipt.await?;
                }
            }
        }
        Ok(())
    }
}
