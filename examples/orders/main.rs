//! A whole service: it quotes prices on NATS Core, charges orders from JetStream, and exports the
//! paid ones through Pulsar to an archive.
//!
//! ```text
//! prices.quote  -> quote   -> the requester
//! orders.placed -> charge  -> orders.paid -> export -> order-exports -> archive
//! ```
//!
//! It needs protoc. To run, it also needs the brokers at `NATS_URL` and `PULSAR_URL`; its tests
//! need none.
//!
//!     cargo run --example orders --features pulsar
//!     cargo test --example orders --features pulsar

mod handlers;
mod shop;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, env, time::Duration};

use callboard::prelude::*;

use self::shop::Shop;

fn url(variable: &str, default: &str) -> String {
    env::var(variable).unwrap_or_else(|_| default.to_owned())
}

/// The state is an argument, so that a test can keep a clone to look into.
fn service(shop: Shop) -> Engine<Shop> {
    let nats = NatsBroker::new(url("NATS_URL", "nats://localhost:4222"));
    let pulsar = PulsarBroker::new(url("PULSAR_URL", "pulsar://localhost:6650"));
    Engine::new(AppInfo::new("orders", "0.1.0"))
        .on_startup(async |()| Ok::<_, Infallible>(shop))
        .with_broker(nats, |b| {
            b.include(handlers::quote).workers(8);
            b.include(handlers::charge)
                .workers(16)
                .timeout(Duration::from_secs(10))
                .max_attempts(10)
                .reply_to(Destination::stream("orders.paid"));
            b.include(handlers::export)
                .reply_to(Destination::topic("order-exports"));
        })
        .with_broker(pulsar, |b| {
            b.include(handlers::archive)
                .batch(100)
                .batch_wait(Duration::from_secs(1));
        })
}

#[callboard::app]
fn app() -> impl App {
    service(Shop::default())
}
