//! The inbox and the outbox, while the service, the broker and the database are killed.

use std::{
    cell::Cell,
    collections::{HashMap, hash_map::Entry},
    iter::repeat_n,
};

use async_nats::jetstream::{consumer::pull::OrderedConfig, message::PublishMessage};
use callboard::{
    MESSAGE_ID_HEADER,
    postgres::{
        SCHEMA,
        sqlx::{self, Connection, Executor, PgConnection},
    },
    prelude::*,
};
use callboard_tests::{Server, ms};
use fastrand::Rng;
use futures_util::{StreamExt, future::join_all};
use serde_json::json;
use tempfile::TempDir;
use test_brokers::{Postgres, Proxy};
use tokio::time::sleep;

use crate::{Mode, Options, Result, service::Orders};

const KEYS: i64 = 64;
/// Messages that are sent at once.
const ROUND: u64 = 50;
/// How far the traffic may run ahead of the service.
const LEAD: u64 = 1000;

/// `orders` has no key, so that only the inbox keeps a second row out.
const TABLES: &str = "CREATE TABLE orders (number bigint);
    CREATE TABLE versions AS SELECT generate_series(0, 63)::bigint AS key, 0::bigint AS version";

/// Its event has the number, and its place among those of its key.
#[subscriber(Server::jobs().ack_wait(ms(3000)))]
async fn book(
    &number: &i64,
    mut tx: Tx,
) -> std::result::Result<Response<(i64, i64)>, HandlerOutcome> {
    let book = "WITH booked AS (INSERT INTO orders VALUES ($1))
        UPDATE versions SET version = version + 1 WHERE key = $2 RETURNING version";
    let book = sqlx::query_scalar(book).bind(number).bind(number % KEYS);
    let version = book.fetch_one(&mut *tx).await?;
    match fastrand::u32(..2000) {
        0 => std::future::pending().await,
        1..4 => panic!("bad luck"),
        4..14 => Err(HandlerOutcome::fail("bad luck")),
        _ => Ok(Response::new((number, version)).key((number % KEYS).to_string())),
    }
}

/// `urls` has the broker's and the database's.
pub fn service<S: Send + Sync + 'static>(engine: Engine<S>, urls: &str) -> Engine<S> {
    let (broker, database) = urls.split_once(' ').unwrap_or_default();
    let engine = engine.with_database(Database::new(database).connections(6));
    engine.with_broker(NatsBroker::new(broker), |b| {
        let mount = b.include(book).reply_to(Destination::stream("events"));
        mount.workers(8).timeout(ms(1000)).backoff(ms(100));
    })
}

#[derive(Clone, Copy)]
enum Fault {
    Kill,
    BrokerKill,
    DatabaseKill,
    Cut,
    Silence,
}

pub async fn run(options: &Options) -> Result<()> {
    let (server, postgres) = (Server::with_jobs().await, Postgres::start());
    // So short a duplicate window hides next to no repeat.
    let events = json!({ "subjects": ["events"], "duplicate_window": 100_000_000 });
    server.create_stream("EVENTS", events).await;
    let mut connection = PgConnection::connect(&postgres.url()).await?;
    connection.execute(SCHEMA).await?;
    connection.execute(TABLES).await?;

    let (folders, mut replicas) = (
        [TempDir::new()?, TempDir::new()?, TempDir::new()?],
        Vec::new(),
    );
    for folder in &folders {
        let proxy = Proxy::start(postgres.port());
        let orders = Orders {
            mode: Mode::Postgres,
            url: format!(
                "{} postgres://postgres@127.0.0.1:{}/postgres",
                server.url(),
                proxy.port()
            ),
            folder: folder.path().into(),
            seed: options.seed,
            is_keyed: false,
            partitions: None,
            has_bank: false,
        };
        replicas.push((orders.start().await?, orders, proxy));
    }

    let plan = [
        (Fault::Kill, "service kill", options.kills),
        (Fault::BrokerKill, "broker restart", options.restarts),
        (Fault::DatabaseKill, "database restart", options.restarts),
        (Fault::Cut, "cut link", options.cuts),
        (Fault::Silence, "silent link", options.silences),
    ];
    let mut faults = Vec::from_iter(plan.iter().flat_map(|it| repeat_n(it.0, it.2)));
    let mut dice = Rng::with_seed(options.seed);
    dice.shuffle(&mut faults);
    let (sent, is_calm) = (Cell::new(0), Cell::new(false));
    let storm = async {
        let stride = (options.messages / (faults.len() as u64 + 1)).max(ROUND);
        for fault in faults {
            // Each strikes a service that is at work again.
            let goal = booked(&postgres).await + stride / 2;
            while booked(&postgres).await < goal {
                sleep(ms(50)).await;
            }
            let (process, orders, proxy) = &mut replicas[dice.usize(..folders.len())];
            match fault {
                Fault::Kill => {
                    process.signal("KILL");
                    process.exit().await;
                    *process = orders.start().await?;
                }
                Fault::BrokerKill => server.nodes[0].restart(),
                Fault::DatabaseKill => postgres.restart(),
                Fault::Cut => proxy.cut(),
                Fault::Silence => {
                    proxy.swallow();
                    sleep(ms(dice.u64(200..2000))).await;
                    proxy.restore();
                }
            }
        }
        is_calm.set(true);
        Result::Ok(())
    };
    let traffic = async {
        while !is_calm.get() || sent.get() < options.messages {
            if sent.get() % (LEAD / 2) == 0 {
                while booked(&postgres).await + LEAD < sent.get() {
                    sleep(ms(50)).await;
                }
            }
            join_all((sent.get()..sent.get() + ROUND).map(|it| send(&server, it))).await;
            sent.set(sent.get() + ROUND);
        }
        Ok(())
    };
    tokio::try_join!(storm, traffic)?;

    let stored = server.stream("JOBS").await.cached_info().state.messages;
    while crate::jetstream::backlog(&server, stored).await > 0
        || count(&postgres, "SELECT count(*) FROM callboard_outbox").await > 0
    {
        if let Some((process, ..)) = replicas.iter_mut().find_map(|it| it.0.ended().map(|_| it)) {
            return Err(format!("a replica ended by itself: {:#?}", process.lines()).into());
        }
        sleep(ms(200)).await;
    }
    plan.iter()
        .for_each(|(_, name, count)| println!("{name}: {count}"));
    balance(&server, &postgres, sent.get()).await
}

/// Returns once the stream has the number, which it may then have twice.
async fn send(server: &Server, number: u64) {
    loop {
        let message = PublishMessage::build().payload(number.to_string().into());
        let sent = server
            .jetstream
            .send_publish("jobs", message.message_id(number.to_string()));
        if let Ok(receipt) = sent.await
            && receipt.await.is_ok()
        {
            return;
        }
        sleep(ms(100)).await;
    }
}

/// It waits for a database that is away.
async fn count(postgres: &Postgres, sql: &'static str) -> u64 {
    loop {
        if let Ok(mut connection) = PgConnection::connect(&postgres.url()).await
            && let Ok(count) = sqlx::query_scalar::<_, i64>(sql)
                .fetch_one(&mut connection)
                .await
        {
            return count.unsigned_abs();
        }
        sleep(ms(50)).await;
    }
}

async fn booked(postgres: &Postgres) -> u64 {
    count(postgres, "SELECT sum(version)::bigint FROM versions").await
}

async fn balance(server: &Server, postgres: &Postgres, sent: u64) -> Result<()> {
    let rows = count(postgres, "SELECT count(*) FROM orders").await;
    let numbers = count(postgres, "SELECT count(DISTINCT number) FROM orders").await;
    let stream = server.stream("EVENTS").await;
    let stored = stream.cached_info().state.messages;
    let reader = stream.create_consumer(OrderedConfig::default()).await?;
    let mut events = reader.messages().await?.take(stored.try_into()?);
    let (mut ids, mut versions) = (HashMap::new(), [0; KEYS as usize]);
    let (mut second_ids, mut out_of_order) = (0, 0);
    while let Some(event) = events.next().await {
        let event = event?;
        let (number, version): (i64, i64) = serde_json::from_slice(&event.payload)?;
        let id = event
            .headers
            .as_ref()
            .and_then(|it| it.get(MESSAGE_ID_HEADER));
        let id = id.ok_or("an event has no id")?.to_string();
        match ids.entry(number) {
            Entry::Occupied(first) => second_ids += u64::from(*first.get() != id),
            Entry::Vacant(first) => {
                first.insert(id);
                let last = &mut versions[(number % KEYS) as usize];
                out_of_order += u64::from(std::mem::replace(last, version) != version - 1);
            }
        }
    }
    let events = ids.len() as u64;
    println!(
        "{sent} sent: {} without a row, {} second rows, {} without an event, {second_ids} second ids, \
         {out_of_order} out of order, {} repeats of an id",
        sent - numbers,
        rows - numbers,
        sent - events,
        stored - events,
    );
    match [rows, numbers, events] == [sent; 3] && second_ids + out_of_order == 0 {
        true => Ok(()),
        false => Err("the books do not balance".into()),
    }
}
