//! The calls of one handler among several on a subscription.

use std::time::Duration;

use callboard_core::Outcome;

use super::Histogram;

/// What the handler of one kind of message has done since the app started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KindHealth {
    /// The handler's name, or `(other)` for the messages that match no handler.
    pub name: String,
    /// Calls that acknowledged their message.
    pub acked: u64,
    /// Calls that ended in `retry_after`.
    pub deferred: u64,
    /// Calls that ended in an error, `retry()`, a panic or a timeout.
    pub failed: u64,
    /// Messages that were rejected, or could not be decoded.
    pub rejected: u64,
    /// Messages that were dropped or skipped.
    pub discarded: u64,
    /// How long calls took, decoding included.
    pub handler_time: Histogram,
}

impl KindHealth {
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }

    pub(crate) fn add(&mut self, outcome: &Outcome, time: Duration) {
        *match outcome {
            Outcome::Ack => &mut self.acked,
            Outcome::RetryAfter(_) => &mut self.deferred,
            Outcome::Dropped => &mut self.discarded,
            _ if outcome.has_failed() == Some(true) => &mut self.failed,
            _ => &mut self.rejected,
        } += 1;
        self.handler_time.add(time, 1);
    }
}
