//! A service with two handlers on one source, for tests of the subcommands.
//!
//! `billing` rejects every order until FIXED is set. Settings give the broker's URL.

use std::{env, time::Duration};

use callboard::{Broker, Source, prelude::*};

#[derive(serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
struct Order {
    id: u64,
}

fn is(variable: &str, order: &Order) -> bool {
    env::var(variable).is_ok_and(|id| id == order.id.to_string())
}

fn source(reader: &str) -> Source {
    match (env::var("TOPIC"), env::var("STREAM")) {
        (Ok(topic), _) => PulsarSubscription::new(topic, reader).into(),
        (_, Ok(stream)) => JetStreamSubject::new("orders", stream)
            .durable(reader)
            .into(),
        _ => "orders".into(),
    }
}

#[subscriber(source("billing"))]
async fn billing(order: &Order, ctx: &mut Context<'_>) -> HandlerOutcome {
    let (id, attempt, subject) = (order.id, ctx.attempt(), ctx.subject());
    let headers: Vec<_> = ctx.headers().iter().map(|(name, _)| name).collect();
    eprintln!("billing {id} attempt {attempt} on {subject} with {headers:?}");
    if is("HANGS_ON", order) {
        std::future::pending::<()>().await;
    }
    match env::var("FIXED").is_ok() && !is("FAILS_ON", order) {
        true => HandlerOutcome::ack(),
        false => HandlerOutcome::reject("no such customer"),
    }
}

#[subscriber(source("audit"))]
async fn audit(order: &Raw) {
    eprintln!("audit of {} bytes", order.len());
}

#[derive(Clone, Default, serde::Deserialize, serde::Serialize)]
struct Customer {
    orders: u64,
    cents: i64,
}

/// TALLY names its durable or subscription. One that ends in `2` skips what is stored.
fn tally_source() -> Source {
    let reader = env::var("TALLY").unwrap_or_default();
    let skips = reader.ends_with('2');
    let stream = JetStreamSubject::new("orders", "ORDERS").durable(&reader);
    match env::var("TOPIC").map(|topic| PulsarSubscription::new(topic, reader)) {
        Ok(topic) if skips => topic.start_at_latest().into(),
        Ok(topic) => topic.into(),
        Err(_) if skips => stream.start_at_latest().into(),
        Err(_) => stream.into(),
    }
}

#[subscriber(tally_source())]
async fn tally(order: &Order, mut customer: Entity<Customer>) -> HandlerOutcome {
    if is("TALLY_HOLDS", order) {
        return HandlerOutcome::retry_after(Duration::from_secs(3600));
    } else if is("TALLY_REJECTS", order) {
        return HandlerOutcome::reject("as asked");
    } else if is("TALLY_SENDS", order) {
        customer.publish("orders", &Order { id: order.id + 1 });
    }
    customer.orders += 1;
    customer.cents += (1 << 53) + 1;
    eprintln!("tally {} is at {}", order.id, customer.orders);
    let again = Order { id: order.id };
    customer.remind("dormant", Duration::from_hours(24 * 365), &again);
    HandlerOutcome::ack()
}

#[callboard::app]
async fn app() -> std::io::Result<impl App> {
    assert!(env::var("PANICS").is_err(), "it was told to panic");
    if let Ok(path) = env::var("CATALOG") {
        tokio::fs::read(path).await?;
    }
    let broker: Broker = match env::var("TOPIC") {
        Ok(_) => PulsarBroker::new("set by the test").into(),
        Err(_) => NatsBroker::new("set by the test").into(),
    };
    // Pulsar's tests share a broker, so each fleet has its own name.
    let name = env::var("FLEET").unwrap_or("test".into());
    let version = env::var("VERSION").unwrap_or("1".into());
    let mut engine = Engine::new(AppInfo::new(name, version))
        .on_startup(async |()| {
            eprintln!("on_startup");
            Ok::<_, &str>(())
        })
        .with_broker(broker, |b| {
            b.include(audit);
            if env::var("TALLY").is_ok() {
                let mount = b.include(tally).by_key_of(|it: &Order| it.id);
                if let Ok(count) = env::var("PARTITIONS") {
                    mount.partitions(count.parse().unwrap());
                }
            }
            if env::var("MOUNTS_LATER").is_ok() {
                return;
            }
            let mount = b.include(billing);
            if let Ok(destination) = env::var("DEAD_LETTER") {
                mount.dead_letter(destination);
            }
        });
    if env::var("MOUNTS_LATER").is_ok() {
        engine = engine.after_start_with_app(async |_, app| {
            app.mount(|b: &mut Mounts| _ = b.include(billing)).await
        });
    }
    Ok(match env::var("FLEET") {
        Ok(_) => engine.fleet(),
        Err(_) => engine,
    })
}
