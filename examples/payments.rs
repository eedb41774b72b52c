//! The README's first service. It needs `nats-server -js`.

use std::{env, time::Duration};

use callboard::prelude::*;

#[derive(serde::Deserialize)]
struct Payment {
    id: u64,
    settled: bool,
}

#[subscriber(JetStreamSubject::new("payments", "PAYMENTS").durable("ledger").create_stream())]
async fn reconcile(payment: &Payment) -> HandlerOutcome {
    if !payment.settled {
        return HandlerOutcome::retry_after(Duration::from_secs(30));
    }
    println!("booked {}", payment.id);
    HandlerOutcome::ack()
}

#[callboard::app]
fn app() -> impl App {
    let url = env::var("NATS_URL").unwrap_or("nats://localhost:4222".into());
    Engine::new(AppInfo::new("payments", "0.1.0")).with_broker(NatsBroker::new(url), |b| {
        b.include(reconcile).workers(16).max_attempts(5);
    })
}
