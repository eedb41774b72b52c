//! What happens too often for a log line each: dropped messages, failures and dead letters.

use std::{mem, time::Duration};

use callboard_core::transport::Concern;
use tokio::time::Instant;

use crate::subscription::Subscription;

pub(crate) const INTERVAL: Duration = Duration::from_secs(10);
/// Failures logged one by one in each interval.
pub(crate) const LINES_PER_INTERVAL: u64 = 10;

/// What the summary needs to know of recent failures.
#[derive(Default)]
pub(crate) struct Failures {
    lines: u64,
    /// Until when health names a message that keeps failing.
    pub(crate) named_until: Option<Instant>,
}

impl Subscription {
    pub(crate) fn may_log(&self) -> bool {
        let mut failures = self.failures.lock();
        failures.lines += 1;
        failures.lines <= LINES_PER_INTERVAL
    }
}

pub(crate) struct Summary {
    since: Instant,
    dropped_before: u64,
}

impl Summary {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            since: now,
            dropped_before: 0,
        }
    }

    /// Whether it has nothing left to log, and no trouble left to end.
    pub(crate) fn is_empty(&self, subscription: &Subscription) -> bool {
        let is_quiet = {
            let failures = subscription.failures.lock();
            failures.lines == 0 && failures.named_until.is_none()
        };
        is_quiet
            && !subscription
                .troubles
                .lock()
                .contains_key(&Concern::Overflow)
    }

    pub(crate) fn update(&mut self, subscription: &Subscription, now: Instant) {
        let dropped = subscription.counts.lock().dropped;
        if dropped > self.dropped_before {
            let cause = format!(
                "the mailbox is full and has dropped {dropped} messages; raise `workers` or `mailbox`"
            );
            subscription.set_trouble(Concern::Overflow, Some(cause));
        }
        if now - self.since < INTERVAL {
            return;
        }
        self.since = now;
        let name = &*subscription.name;
        match dropped - mem::replace(&mut self.dropped_before, dropped) {
            0 => subscription.set_trouble(Concern::Overflow, None),
            count => tracing::warn!(
                subscription = name,
                "dropped {count} messages in {INTERVAL:?}"
            ),
        }
        let mut failures = subscription.failures.lock();
        let unlogged = mem::take(&mut failures.lines).saturating_sub(LINES_PER_INTERVAL);
        if unlogged > 0 {
            tracing::warn!(
                subscription = name,
                "{unlogged} more failures and dead letters in {INTERVAL:?}"
            );
        }
        if failures
            .named_until
            .take_if(|until| *until <= now)
            .is_some()
        {
            subscription.set_trouble(Concern::Failures, None);
        }
    }
}
