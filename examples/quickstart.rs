//! Four orders and no broker: one is acknowledged, one asks to be retried, one makes the handler
//! panic, and one ends as a dead letter.
//!
//!     cargo run --example quickstart

use std::time::Duration;

use callboard::{EventKind, prelude::*};
use serde::Deserialize;

#[derive(Deserialize)]
struct Order {
    item: String,
}

#[subscriber("orders")]
async fn ship(order: &Order, ctx: &mut Context<'_>) -> HandlerOutcome {
    let (item, attempt) = (order.item.as_str(), ctx.attempt());
    match (item, attempt) {
        ("lamp", 1) => {
            println!("{item}: out of stock, retry in 200 ms");
            HandlerOutcome::retry_after(Duration::from_millis(200))
        }
        ("vase", 1) => panic!("dropped the vase"),
        ("piano", _) => {
            println!("{item}: attempt {attempt} failed");
            HandlerOutcome::fail("it does not fit the van")
        }
        _ => {
            println!("{item}: shipped on attempt {attempt}");
            HandlerOutcome::ack()
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = MemoryBroker::new();
    let app = Engine::new(AppInfo::new("shop", "0.1.0"))
        .with_broker(broker.clone(), |b| {
            b.include(ship)
                .max_attempts(3)
                .backoff(Duration::from_millis(300));
        })
        .start()
        .await?;

    for item in ["book", "lamp", "vase", "piano"] {
        broker.publish("orders", format!(r#"{{"item": "{item}"}}"#))?;
    }

    let mut events = app.events();
    while let Some(event) = events.recv().await {
        match event.kind {
            EventKind::Crashed { cause, .. } => println!("survived: {cause}"),
            EventKind::DeadLettered { .. } => break,
            _ => {}
        }
    }
    app.shutdown().await?;
    for letter in broker.dead_letters() {
        println!(
            "dead letter after {} attempts: {}",
            letter.attempts, letter.error
        );
    }
    Ok(())
}
