//! A loop on sqlx and async-nats. Each worker keeps its connection, which saves a pool's two pings.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow};
use async_nats::jetstream::{self, consumer::pull, message::PublishMessage};
use futures_util::{StreamExt, future::try_join_all};
use sqlx::{Connection, PgConnection, query, query_as};
use tokio::{sync::Mutex, task::JoinSet, time::sleep};

use crate::{Job, Order, book};

/// As often as Callboard's relay passes.
pub const POLL: Duration = Duration::from_millis(20);

/// One transaction: the inbox row, the order, and its event.
pub async fn place(connection: &mut PgConnection, id: &str, order: &Order) -> Result<()> {
    let mut tx = connection.begin().await?;
    let claim = query(
        "INSERT INTO callboard_inbox VALUES ('bench', 'place', 'id:' || $1) ON CONFLICT DO NOTHING",
    );
    if claim.bind(id).execute(&mut *tx).await?.rows_affected() > 0 {
        book(&mut tx, order).await?;
        let event = query("INSERT INTO events (payload) VALUES ($1)");
        event
            .bind(serde_json::to_vec(order)?)
            .execute(&mut *tx)
            .await?;
    }
    Ok(tx.commit().await?)
}

/// Sends events under their ids, and waits for all the receipts.
pub async fn publish(jetstream: &jetstream::Context, events: Vec<(i64, Vec<u8>)>) -> Result<()> {
    let mut receipts = Vec::new();
    for (id, payload) in events {
        let message = PublishMessage::build()
            .payload(payload.into())
            .message_id(id.to_string());
        receipts.push(
            jetstream
                .send_publish("events", message)
                .await?
                .into_future(),
        );
    }
    Ok(try_join_all(receipts).await.map(drop)?)
}

pub async fn serve(job: Job) -> Result<()> {
    let jetstream = jetstream::new(async_nats::connect(&job.nats).await?);
    let config = pull::Config {
        durable_name: Some("workers".into()),
        ..Default::default()
    };
    let consumer = jetstream
        .create_consumer_on_stream(config, "ORDERS")
        .await?;
    let (messages, mut tasks) = (
        Arc::new(Mutex::new(consumer.messages().await?)),
        JoinSet::new(),
    );
    for _ in 0..job.workers {
        tasks.spawn(work(
            PgConnection::connect(&job.database).await?,
            messages.clone(),
        ));
    }
    tasks.spawn(relay(
        PgConnection::connect(&job.database).await?,
        jetstream,
    ));
    tasks.join_next().await.context("no tasks")??
}

async fn work(mut connection: PgConnection, messages: Arc<Mutex<pull::Stream>>) -> Result<()> {
    loop {
        let message = messages
            .lock()
            .await
            .next()
            .await
            .context("no more messages")??;
        let id = message
            .headers
            .as_ref()
            .and_then(|it| it.get("Nats-Msg-Id"));
        let order = serde_json::from_slice(&message.payload)?;
        place(&mut connection, id.context("no id")?.as_str(), &order).await?;
        message.ack().await.map_err(|error| anyhow!(error))?;
    }
}

async fn relay(mut connection: PgConnection, jetstream: jetstream::Context) -> Result<()> {
    let take = "DELETE FROM events WHERE id = ANY (ARRAY(
        SELECT id FROM events ORDER BY id LIMIT 1000 FOR UPDATE SKIP LOCKED)) RETURNING id, payload";
    loop {
        let mut tx = connection.begin().await?;
        let events = query_as(take).fetch_all(&mut *tx).await?;
        let is_all = events.len() < 1000;
        publish(&jetstream, events).await?;
        tx.commit().await?;
        if is_all {
            sleep(POLL).await;
        }
    }
}
