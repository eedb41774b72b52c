//! A busy shop on the memory broker, some of whose messages fail. It prints its console's address.
//!
//!     cargo run --example console --features admin
//!
//! Set CALLBOARD_ADMIN for another address than 127.0.0.1:9090.

use std::time::{Duration, Instant};

use callboard::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

#[derive(Deserialize, Serialize)]
struct Order {
    id: u64,
    item: String,
    cents: u64,
}

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// The bank is away for a part of each 20 seconds, so a replay of its dead letters mostly works.
#[subscriber("orders.placed")]
async fn charge(order: &Order, State(opened): State<Instant>) -> Result<(), &'static str> {
    sleep(ms(10 + order.id % 30)).await;
    match opened.elapsed().as_secs() % 20 {
        2 => Err("the bank answered 503"),
        _ => Ok(()),
    }
}

/// Too slow for the rushes, until it is given more workers.
#[subscriber("orders.placed")]
async fn ship(order: &Order, ctx: &mut Context<'_>) -> HandlerOutcome {
    sleep(ms(30)).await;
    if order.id % 401 == 7 && ctx.attempt() == 1 {
        panic!("the label printer jammed");
    }
    match order.id % 293 {
        11 => HandlerOutcome::reject(format!("no van fits a {}", order.item)),
        _ => HandlerOutcome::ack(),
    }
}

#[subscriber("orders.>")]
async fn archive(orders: &[Order]) {
    sleep(ms(orders.len() as u64)).await;
}

/// Orders come in waves, and now and then from a client that sends nonsense.
async fn customers(publisher: Publisher) -> Result<(), callboard::PublishError> {
    for id in 0.. {
        let item = ["lamp", "vase", "piano"][id as usize % 3].to_owned();
        let order = Order {
            id,
            item,
            cents: 499 + id % 90 * 100,
        };
        publisher.publish("orders.placed", &order).await?;
        if id % 997 == 5 {
            let nonsense = Raw(r#"{"id": "<img src=x onerror=alert(1)>"}"#.into());
            publisher.publish("orders.imported", &nonsense).await?;
        }
        sleep(ms(if id % 1000 < 550 { 5 } else { 28 })).await;
    }
    Ok(())
}

#[callboard::app]
fn app() -> impl App {
    Engine::new(AppInfo::new("shop", "1.4.0"))
        .admin("127.0.0.1:9090")
        .on_startup(async |()| Ok::<_, &str>(Instant::now()))
        .with_broker(MemoryBroker::new(), |b| {
            b.defaults().max_attempts(3).backoff(ms(200));
            b.include(charge).workers(8);
            b.include(ship).workers(2);
            b.include(archive);
        })
        .after_start(async |_, publisher| {
            tokio::spawn(customers(publisher));
            Ok::<_, &str>(())
        })
}
