//! The orders in PostgreSQL. A handler that takes `Tx` writes and publishes exactly once.

use callboard::{
    postgres::{SCHEMA, sqlx},
    prelude::*,
};
use serde::{Deserialize, Serialize};

use crate::checkout::Outcome;

const TABLES: &str = "
    CREATE TABLE orders (
        id bigint PRIMARY KEY,
        item text NOT NULL,
        cents bigint NOT NULL,
        status text NOT NULL DEFAULT 'placed',
        is_reported boolean NOT NULL DEFAULT false
    )";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Sales {
    pub orders: i64,
    pub cents: i64,
}

pub fn mount(b: &mut Mounts) {
    let outcomes = JetStreamSubject::new("outcomes.{id}", "OUTCOMES").durable("record");
    b.include(record)
        .source(outcomes.create_stream())
        .workers(8);
    b.include(report)
        .reply_to(Destination::stream("reports.daily"));
}

#[subscriber]
async fn record(outcome: &Outcome, Path(id): Path<i64>, mut tx: Tx) -> sqlx::Result<()> {
    let status = match outcome {
        Outcome::Paid => "paid",
        Outcome::Expired => "expired",
    };
    let update = sqlx::query("UPDATE orders SET status = $1 WHERE id = $2");
    update.bind(status).bind(id).execute(&mut *tx).await?;
    Ok(())
}

/// Each sale is in exactly one report, also if the service was down at two o'clock.
#[subscriber(Schedule::cron("0 2 * * *").time_zone("Europe/Berlin"))]
pub async fn report(_: &Tick, mut tx: Tx) -> sqlx::Result<Reply<Sales>> {
    let sales = sqlx::query_as(
        "WITH sold AS (
            UPDATE orders SET is_reported = true WHERE status = 'paid' AND NOT is_reported
            RETURNING cents
        )
        SELECT count(*), coalesce(sum(cents), 0)::bigint FROM sold",
    );
    let (orders, cents) = sales.fetch_one(&mut *tx).await?;
    Ok(Reply(Sales { orders, cents }))
}

/// Stands in for your migration tool. The lock has replicas take turns.
pub async fn migrate(database: &Database) -> sqlx::Result<()> {
    let mut tx = database.pool()?.begin().await?;
    let lock = sqlx::query("SELECT pg_advisory_xact_lock(1)");
    lock.execute(&mut *tx).await?;
    let is_new = sqlx::query_scalar("SELECT to_regclass('orders') IS NULL");
    if is_new.fetch_one(&mut *tx).await? {
        sqlx::raw_sql(SCHEMA).execute(&mut *tx).await?;
        sqlx::raw_sql(TABLES).execute(&mut *tx).await?;
    }
    tx.commit().await
}
