//! The `nats_retry` example with one hand-written handler, mounted twice.
//!
//!     cargo run --example manual_nats_retry

use std::{env, time::Duration};

use callboard::prelude::*;
use serde::Deserialize;

#[derive(Deserialize)]
struct Payment {
    id: u64,
    settled: bool,
}

/// Asks for an open payment to come back. How it comes back is up to the source.
struct Reconcile {
    recheck: Duration,
}

impl Handle<Payment> for Reconcile {
    async fn handle(
        &self,
        payment: &Payment,
        _outs: &(),
        ctx: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        let (subject, attempt) = (ctx.subject(), ctx.attempt());
        if payment.settled {
            tracing::info!(payment.id, subject, attempt, "settled");
            return Ok(());
        }
        tracing::info!(
            payment.id,
            subject,
            attempt,
            "still open; next look in {:?}",
            self.recheck
        );
        Err(HandlerOutcome::retry_after(self.recheck))
    }
}

#[callboard::app]
fn app() -> impl App {
    let url = env::var("NATS_URL").unwrap_or_else(|_| "nats://localhost:4222".into());
    let recheck = Duration::from_secs(30);
    let stored = JetStreamSubject::new("payments.stored", "PAYMENTS")
        .durable("reconciler")
        .create_stream();
    Engine::new(AppInfo::new("payments", "0.1.0")).with_broker(NatsBroker::new(url), |b| {
        b.include(subscriber("payments.settled", Reconcile { recheck }).build())
            .name("reconcile")
            .max_attempts(10);
        b.include(subscriber(stored, Reconcile { recheck }).build())
            .name("store")
            .max_attempts(10);
    })
}
