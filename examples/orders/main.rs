//! A service to copy. It takes orders over HTTP, gives each 15 minutes to be paid, keeps them in
//! PostgreSQL, and reports each day's sales. Run as many replicas as you like.
//!
//! ```text
//! PUT /orders/{id} -> a row, and by the outbox orders.{id}.placed -+
//! the payment provider ----------------------> orders.{id}.paid ---+-> checkout, an entity
//!                                                                         |            |
//! GET /orders/{id} <- the row <- record <- outcomes.{id} <----------------+   refunds.{id} -> refund
//! 02:00 in Berlin  -> report  -> reports.daily -> mail
//! ```
//!
//! It needs NATS with JetStream at `NATS_URL`, and PostgreSQL at `DATABASE_URL`. Its tests need no
//! broker, and start a PostgreSQL of their own.
//!
//!     createdb orders
//!     cargo run --example orders --features postgres
//!     curl -X PUT localhost:3000/orders/1 --json '{"item": "lamp", "cents": 3999}'
//!     nats publish orders.1.paid '{"cents": 3999}'
//!     curl localhost:3000/orders/1
//!     cargo test --example orders --features postgres

mod checkout;
mod http;
mod outside;
mod records;
#[cfg(test)]
mod tests;

use std::env;

use callboard::{Broker, prelude::*};

fn setting(variable: &str, default: &str) -> String {
    env::var(variable).unwrap_or_else(|_| default.to_owned())
}

/// All but the HTTP server.
fn service(broker: impl Into<Broker>, database: Database) -> Engine {
    Engine::new(AppInfo::new("orders", "0.1.0"))
        .with_database(database.clone())
        .on_startup(async move |()| records::migrate(&database).await)
        .with_broker(broker, |b| {
            b.defaults().max_failures(10);
            b.group(checkout::mount)
                .group(records::mount)
                .group(outside::mount);
        })
}

#[callboard::app]
fn app() -> impl App {
    let nats = NatsBroker::new(setting("NATS_URL", "nats://localhost:4222"));
    let database = Database::new(setting("DATABASE_URL", "postgres://localhost/orders"));
    let address = setting("ADDRESS", "127.0.0.1:3000");
    service(nats, database.clone()).after_start(async |_, _| http::start(address, database).await)
}
