//! A feed's regular look at its consumer and its stream.

use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::consumer::Consumer;
use crate::connection::api::ApiError;

/// The least time between two inquiries, however urgent.
const PAUSE: Duration = Duration::from_millis(250);
/// While messages flow. A deleted consumer repeats this much.
pub(super) const INTERVAL: Duration = Duration::from_secs(1);
/// A paused consumer sends the same heartbeats as an idle one.
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
/// A request that is sent during an election is never answered.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// When to ask next.
pub(super) struct Inquiry {
    is_running: bool,
    pub(super) is_urgent: bool,
    last_at: Instant,
}

pub(super) struct Answer {
    /// `None` if there is no news of it.
    pub(super) stream: Option<Value>,
    /// Of the sequences that were asked about, those that the stream no longer has.
    pub(super) missing: Vec<u64>,
    /// `None` means that it is gone.
    pub(super) consumer: Result<Option<Value>, ApiError>,
}

impl Inquiry {
    pub(super) fn new() -> Self {
        Self {
            is_running: false,
            is_urgent: false,
            last_at: Instant::now(),
        }
    }

    pub(super) fn due(&self, is_idle: bool) -> Option<Instant> {
        let wait = match () {
            () if self.is_urgent => PAUSE,
            () if is_idle => IDLE_INTERVAL,
            () => INTERVAL,
        };
        (!self.is_running).then(|| self.last_at + wait)
    }

    /// Makes the next due at once, or if one is running, soon after that.
    pub(super) fn hurry(&mut self) {
        (self.is_urgent, self.last_at) = (
            true,
            self.last_at.checked_sub(PAUSE).unwrap_or(self.last_at),
        );
    }

    pub(super) fn begin(
        &mut self,
        consumer: &Consumer,
        sequences: Vec<u64>,
    ) -> impl Future<Output = Answer> + use<> {
        (self.is_running, self.is_urgent) = (true, false);
        let (api, stream, name) = (
            consumer.api.clone(),
            consumer.stream.clone(),
            consumer.name.clone(),
        );
        let may_look = !consumer.stream_info.is_null();
        async move {
            let is_missing = async |sequence: &u64| {
                let found = api.message(&stream, ">", *sequence).await.ok()?;
                found
                    .is_none_or(|it| it["message"]["seq"] != *sequence)
                    .then_some(*sequence)
            };
            let mut missing = Vec::new();
            let look = async {
                // First, so that the consumer's answer is the later one.
                let info = api.stream(&stream).await.ok()?;
                for some in sequences.chunks(16) {
                    missing.extend(
                        join_all(some.iter().map(is_missing))
                            .await
                            .into_iter()
                            .flatten(),
                    );
                }
                info
            };
            let look = OptionFuture::from(may_look.then_some(look));
            let info = timeout(PATIENCE / 2, look).await.ok().flatten().flatten();
            let late = |_| {
                Err(ApiError::Failed(format!(
                    "it did not answer within {PATIENCE:?}"
                )))
            };
            let consumer = timeout(PATIENCE, api.consumer(&stream, &name)).await;
            Answer {
                stream: info,
                missing,
                consumer: consumer.unwrap_or_else(late),
            }
        }
    }

    pub(super) fn end(&mut self) {
        (self.is_running, self.last_at) = (false, Instant::now());
    }
}
