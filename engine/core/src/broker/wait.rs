//! Start-up's wait for a broker that is not there yet.

use std::{cell::Cell, fmt::Display, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{BrokerError, ErrorKind};

const LEAST_TRIES: u32 = 4;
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

    /// Tries again while the broker is unavailable and start-up waits. It tries a few times in any
    /// case, since a stream that was just made has no leader yet.
    pub async fn outlast<T>(
        &self,
        attempt: impl AsyncFn() -> Result<T, BrokerError>,
    ) -> Result<T, BrokerError> {
        let mut tries = 0;
        loop {
            tries += 1;
            match attempt().await {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    if tries < LEAST_TRIES {
                        sleep(PAUSE).await;
                    } else if !self.pause(&error).await {
                        return Err(error);
                    }
                }
                result => return result,
            }
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_broker_that_is_unavailable_is_tried_again() {
        let (wait, tries) = (BrokerWait::new(Duration::ZERO), Cell::new(0));
        let attempt = async || match tries.replace(tries.get() + 1) {
            0 => Err::<(), _>(BrokerError::unavailable("no leader")),
            _ => Err(BrokerError::denied("no")),
        };
        let error = wait.outlast(attempt).await.unwrap_err();
        assert_eq!((error.kind(), tries.get()), (ErrorKind::Denied, 2));
    }
}
