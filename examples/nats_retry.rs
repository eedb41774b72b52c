//! `retry_after` on a Core subject and on a JetStream stream.
//!
//! Start `nats-server -js` (or set `NATS_URL`), run `cargo run --example nats_retry`, and publish
//! `{"id": 1, "settled": false}` to `payments.settled` or `payments.stored`.

use std::{env, time::Duration};

use callboard::prelude::*;
use serde::Deserialize;

const RECHECK: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Payment {
    id: u64,
    settled: bool,
}

fn check(payment: &Payment, ctx: &Context<'_>) -> HandlerOutcome {
    let (subject, attempt) = (ctx.subject(), ctx.attempt());
    if payment.settled {
        tracing::info!(payment.id, subject, attempt, "settled");
        HandlerOutcome::ack()
    } else {
        tracing::info!(
            payment.id,
            subject,
            attempt,
            "still open; next look in {RECHECK:?}"
        );
        HandlerOutcome::retry_after(RECHECK)
    }
}

/// Core forgets a message once it is sent, so the engine holds a copy and publishes it when due.
#[subscriber("payments.settled")]
async fn reconcile(payment: &Payment, ctx: &mut Context<'_>) -> HandlerOutcome {
    check(payment, ctx)
}

/// JetStream is told the delay, and keeps the message itself.
#[subscriber(
    JetStreamSubject::new("payments.stored", "PAYMENTS").durable("reconciler").create_stream()
)]
async fn store(payment: &Payment, ctx: &mut Context<'_>) -> HandlerOutcome {
    check(payment, ctx)
}

#[callboard::app]
fn app() -> impl App {
    let url = env::var("NATS_URL").unwrap_or_else(|_| "nats://localhost:4222".into());
    Engine::new(AppInfo::new("payments", "0.1.0")).with_broker(NatsBroker::new(url), |b| {
        b.include(reconcile).max_attempts(10);
        b.include(store).max_attempts(10);
    })
}
