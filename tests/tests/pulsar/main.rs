//! The Pulsar transport, against real brokers.

mod access;
mod ack_timeout;
mod batches;
mod check;
mod chunks;
mod entities;
mod failover;
mod failures;
mod front;
mod java;
mod key_order;
mod letter_stores;
mod letters;
mod logs;
mod outbox;
mod overload;
mod owners;
mod pauses;
mod payloads;
mod policies;
mod producers;
mod publishing;
mod reading;
mod recovery;
mod retries;
mod schedules;
mod schemas;
mod seekable;
mod shutdown;
mod spec;
mod suspects;
mod topics;

use callboard::{SubscriptionHealth, prelude::*};
use callboard_tests::{Process, Scripted, Topic, eventually, health};

/// An app that reads `source` from a broker that may be reached in any way.
fn app(broker: PulsarBroker, handler: &Scripted, source: PulsarSubscription) -> Engine {
    Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
        b.include(handler.on(source));
    })
}

/// Why such an app does not start.
async fn refusal(broker: PulsarBroker, source: PulsarSubscription) -> String {
    let started = app(broker, &Scripted::default(), source).start().await;
    started.expect_err("it started").to_string()
}

async fn service(topic: &Topic<'_>) -> Process {
    let url = topic.broker.url();
    let variables = [("SOURCE", "pulsar"), ("URL", &url), ("TOPIC", &topic.name)];
    Process::service(env!("CARGO_BIN_EXE_service"), &variables).await
}

async fn acked(app: &RunningApp, count: u64) -> SubscriptionHealth {
    health(app, |it| it.counts.acked == count).await
}

async fn retried(app: &RunningApp, count: u64) {
    health(app, |it| it.counts.retried == count).await;
}

async fn dead_lettered(app: &RunningApp, count: u64) -> SubscriptionHealth {
    health(app, |it| it.counts.dead_lettered == count).await
}

async fn healthy(app: &RunningApp) {
    health(app, |it| it.is_ready && it.causes.is_empty()).await;
}

/// Waits until `is_met`.
async fn until(what: &str, is_met: impl Fn() -> bool) {
    eventually(async || is_met().then_some(()).ok_or_else(|| what.to_owned())).await;
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}
