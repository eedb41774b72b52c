//! The `pulsar_settlement_ack_timeout` example with a hand-written handler. It takes the same
//! messages.
//!
//!     cargo run --features pulsar --example manual_pulsar_settlement_ack_timeout

use std::{env, time::Duration};

use callboard::prelude::*;
use serde::Deserialize;

#[derive(Deserialize)]
struct Export {
    id: u64,
    first_try: Option<String>,
}

/// Plays an archive that fails on the first attempt, in the way that an export asks for.
struct Upload {
    /// It must be shorter than the subscription's `ack_timeout`.
    pause: Duration,
}

impl Handle<Export> for Upload {
    async fn handle(
        &self,
        export: &Export,
        _outs: &(),
        ctx: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        match (export.first_try.as_deref(), ctx.attempt()) {
            (Some("refused"), 1) => {
                tracing::warn!(export.id, "the archive is busy");
                Err(HandlerOutcome::retry_after(self.pause))
            }
            // The engine drops this future when the timeout runs out.
            (Some("hangs"), 1) => std::future::pending().await,
            (_, attempt) => {
                tracing::info!(export.id, attempt, "archived");
                Ok(())
            }
        }
    }
}

#[callboard::app]
fn app() -> impl App {
    let url = env::var("PULSAR_URL").unwrap_or_else(|_| "pulsar://localhost:6650".into());
    let timeout = Duration::from_secs(3);
    let exports = PulsarSubscription::new("exports", "archiver").ack_timeout(timeout);
    let upload = Upload { pause: timeout / 3 };
    Engine::new(AppInfo::new("archiver", "0.1.0")).with_broker(PulsarBroker::new(url), |b| {
        b.include(subscriber(exports, upload).build())
            .max_attempts(5);
    })
}
