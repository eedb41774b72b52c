//! RustStream, in the shape of ruststream-sqlx's relay guide: the handler writes its event to a
//! table in its own transaction, and a subscription of that table publishes it.
//!
//! Its `outbox` middleware records a message outside the handler's transaction, which promises less.

use std::{future::pending, num::NonZeroUsize};

use anyhow::Result;
use async_nats::jetstream;
use ruststream::prelude::*;
use ruststream_nats::{JetStreamSubject, NatsBroker};
use ruststream_sqlx::{Inbox, InboxQueue, SqlxBroker};
use sqlx::{PgPool, postgres::PgPoolOptions};

use crate::{Job, Order, plain};

#[derive(Inbox, sqlx::FromRow)]
#[inbox(table = "events")]
struct Event {
    #[field(id, generated)]
    id: i64,
    #[field(payload)]
    payload: Vec<u8>,
}

struct Place(PgPool);

impl Handle<Order> for Place {
    async fn handle(
        &self,
        order: &Order,
        _: &(),
        ctx: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        let id = ctx.headers().get_str("Nats-Msg-Id").expect("an id");
        let placed = async { plain::place(&mut *self.0.acquire().await?, id, order).await };
        placed.await.map_err(|_| HandlerOutcome::retry())
    }
}

/// It sends a whole batch before it waits for a receipt.
struct Relay(jetstream::Context);

impl Handle<[Order]> for Relay {
    async fn handle(
        &self,
        orders: &[Order],
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), Vec<HandlerOutcome>> {
        let events = orders
            .iter()
            .map(|it| (it.id, serde_json::to_vec(it).expect("JSON")));
        let sent = plain::publish(&self.0, events.collect()).await;
        sent.map_err(|_| orders.iter().map(|_| HandlerOutcome::retry()).collect())
    }
}

pub async fn serve(job: Job) -> Result<()> {
    let pool = || PgPoolOptions::new().test_before_acquire(false);
    let own = pool()
        .max_connections(job.workers.try_into()?)
        .connect(&job.database)
        .await?;
    let jetstream = jetstream::new(async_nats::connect(&job.nats).await?);
    let (workers, batch) = (
        NonZeroUsize::try_from(job.workers)?,
        NonZeroUsize::try_from(1000)?,
    );
    let tables = SqlxBroker::new(pool().connect(&job.database).await?);
    let _running = RustStream::new(AppInfo::new("bench", "0"))
        .with_broker(NatsBroker::new(&job.nats), |b| {
            let orders = JetStreamSubject::new("orders", "ORDERS").durable("workers");
            b.include(subscriber(orders, Place(own)).workers(workers).build());
        })
        .with_broker(tables, |b| {
            let events = InboxQueue::<Event>::new("events").poll_interval(plain::POLL);
            let relay = subscriber("events", Relay(jetstream)).map_source(|_| events);
            b.include(relay.batch(batch).build());
        })
        .start()
        .await?;
    pending().await
}
