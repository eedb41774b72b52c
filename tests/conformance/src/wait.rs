//! Waiting for what an app does.

use std::time::{Duration, Instant};

use callboard::{RunningApp, SubscriptionHealth};

/// Long enough for a busy machine. A test that passes never waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Asks until `check` gives `Ok`, and fails with its last `Err` when patience runs out.
pub async fn eventually<T>(mut check: impl AsyncFnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match check().await {
            Ok(value) => return value,
            Err(state) => assert!(start.elapsed() < PATIENCE, "gave up waiting: {state}"),
        }
        tokio::time::sleep(ms(5)).await;
    }
}

/// Waits until the health of the app's first subscription satisfies `is_met`.
pub async fn health(
    app: &RunningApp,
    is_met: impl Fn(&SubscriptionHealth) -> bool,
) -> SubscriptionHealth {
    eventually(async || {
        let health = app.health().subscriptions.remove(0);
        if is_met(&health) {
            Ok(health)
        } else {
            Err(format!("{health:#?}"))
        }
    })
    .await
}

/// Waits until health gives a cause that contains `text`, and returns that cause.
pub async fn cause(app: &RunningApp, text: &str) -> String {
    eventually(async || {
        let health = app.health();
        let mut causes = health.subscriptions.iter().flat_map(|it| &it.causes);
        causes
            .find(|cause| cause.contains(text))
            .cloned()
            .ok_or_else(|| format!("no {text:?} in {health}"))
    })
    .await
}

/// Waits until nothing at all is wrong.
pub async fn healthy(app: &RunningApp) {
    let is_healthy = async || app.health().is_healthy().then_some(());
    eventually(async || is_healthy().await.ok_or(app.health().to_string())).await;
}

/// Asserts that `text` contains each of `parts`.
#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
