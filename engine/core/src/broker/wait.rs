//! Start-up's wait for a broker that is not there yet.

use std::{cell::Cell, fmt::Display, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

const STARTING: &str = "starting";
const PAUSE: Duration = Duration::from_millis(250);
const REMIND_EVERY: Duration = Duration::from_secs(10);

/// How long start-up still waits.
pub struct BrokerWait {
    limit: Cell<Duration>,
    since: Cell<Option<Instant>>,
    logged_at: Cell<Option<Instant>>,
    /// Why the app is not ready, for the readiness probe.
    cause: watch::Sender<String>,
}

impl BrokerWait {
    /// One that allows `limit` for each step.
    pub fn new(limit: Duration) -> Self {
        Self {
            limit: Cell::new(limit),
            since: Cell::new(None),
            logged_at: Cell::new(None),
            cause: watch::Sender::new(STARTING.to_owned()),
        }
    }

    /// Says why start-up waits, and pauses. Returns whether to try again.
    pub async fn pause(&self, cause: impl Display) -> bool {
        let now = Instant::now();
        let since = self.since.get().unwrap_or(now);
        self.since.set(Some(since));
        let left = self.limit.get().saturating_sub(now - since);
        if left.is_zero() {
            return false;
        }
        let cause = format!("waiting for the broker: {cause}");
        if (self.logged_at.get()).is_none_or(|it| now - it >= REMIND_EVERY) {
            self.logged_at.set(Some(now));
            tracing::warn!("{cause}; start-up fails in {left:.0?}");
        }
        self.cause.send_replace(cause);
        sleep(PAUSE.min(left)).await;
        true
    }

    /// Gives the next step of start-up the whole time again.
    pub fn renew(&self) {
        self.since.set(None);
        self.cause.send_replace(STARTING.to_owned());
    }

    /// Nothing is waited for from now on.
    pub fn end(&self) {
        self.limit.set(Duration::ZERO);
    }

    /// Why the app is not ready.
    pub fn cause(&self) -> watch::Receiver<String> {
        self.cause.subscribe()
    }
}
