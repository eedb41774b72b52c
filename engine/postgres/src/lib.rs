//! Write to PostgreSQL and publish, exactly once.
//!
//! A handler takes a [`Tx`]. Its statements, an inbox row for its message, and its reply and other
//! outgoing messages commit together. The app's [`Database`] relays the outbox to the brokers.
//!
//! Applications reach this crate as `callboard::postgres`, with the feature `postgres`.

mod database;
mod inbox;
mod orphans;
mod outbox;
mod pool;
mod relay;
mod row;
mod schema;
mod sql;
mod status;
mod tx;

/// The driver that a [`Tx`] is a connection of.
pub use sqlx;

pub use self::{
    database::Database,
    outbox::{OutboxError, OutboxPublish},
    schema::SCHEMA,
    tx::Tx,
};
