//! `ack_timeout` on a Pulsar subscription: a hung call is cancelled, and its message comes back.
//!
//! Start Pulsar (or set `PULSAR_URL`), run
//!
//!     cargo run --features pulsar --example pulsar_settlement_ack_timeout
//!
//! and publish `{"id": 1}`, `{"id": 2, "first_try": "refused"}` or `{"id": 3, "first_try": "hangs"}`
//! to the topic `exports`.

use std::{
    collections::HashSet,
    convert::Infallible,
    env,
    sync::{Arc, Mutex},
    time::Duration,
};

use callboard::prelude::*;
use serde::Deserialize;

const ACK_TIMEOUT: Duration = Duration::from_secs(3);
/// A delay of `ACK_TIMEOUT` or more would be refused.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Export {
    id: u64,
    #[serde(default)]
    first_try: String,
}

/// Stands in for a remote service, and fails once in the way that an export asks for.
#[derive(Clone, Default)]
struct Archive(Arc<Mutex<HashSet<u64>>>);

impl Archive {
    async fn upload(&self, export: &Export) -> Result<(), &'static str> {
        let is_first_try = self.0.lock().unwrap().insert(export.id);
        match &*export.first_try {
            "refused" if is_first_try => Err("the archive is busy"),
            "hangs" if is_first_try => std::future::pending().await,
            _ => Ok(()),
        }
    }
}

#[derive(Clone, FromRef)]
struct AppState {
    archive: Archive,
}

#[subscriber(PulsarSubscription::new("exports", "archiver").ack_timeout(ACK_TIMEOUT))]
async fn upload(
    export: &Export,
    State(archive): State<Archive>,
    ctx: &mut Context<'_, (), AppState>,
) -> HandlerOutcome {
    if let Err(error) = archive.upload(export).await {
        tracing::warn!(export.id, "{error}; next try in {PAUSE:?}");
        return HandlerOutcome::retry_after(PAUSE);
    }
    tracing::info!(export.id, attempt = ctx.attempt(), "archived");
    HandlerOutcome::ack()
}

#[callboard::app]
fn app() -> impl App<State = AppState> {
    let url = env::var("PULSAR_URL").unwrap_or_else(|_| "pulsar://localhost:6650".into());
    let archive = Archive::default();
    Engine::new(AppInfo::new("archiver", "0.1.0"))
        .on_startup(async move |()| Ok::<_, Infallible>(AppState { archive }))
        .with_broker(PulsarBroker::new(url), |b| {
            // Timeouts count as attempts, so an export that always hangs ends as a dead letter.
            b.include(upload).max_attempts(5);
        })
}
