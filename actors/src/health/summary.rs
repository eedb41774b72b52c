//! What happens too often for a log line each: dropped messages, failures and dead letters.

use std::{mem, time::Duration};

use callboard_core::broker::Concern;
use tokio::time::Instant;

use super::monitor::Monitor;

pub(crate) const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Failures logged one by one in each interval.
pub(crate) const LINES_PER_INTERVAL: u64 = 10;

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
    pub(crate) fn is_empty(&self, monitor: &Monitor) -> bool {
        let is_overflowing = monitor.has(Concern::Overflow);
        let stats = monitor.stats.lock();
        stats.log_lines == 0 && stats.failing_until.is_none() && !is_overflowing
    }

    pub(crate) fn update(&mut self, monitor: &Monitor, now: Instant) {
        let dropped = monitor.counts().dropped;
        if dropped > self.dropped_before {
            let cause = format!(
                "the mailbox is full and has dropped {dropped} messages; raise `workers` or `mailbox`"
            );
            monitor.report(Concern::Overflow, Some(cause));
        }
        if now - self.since < LOG_INTERVAL {
            return;
        }
        self.since = now;
        let name = &*monitor.name;
        match dropped - mem::replace(&mut self.dropped_before, dropped) {
            0 => _ = monitor.report(Concern::Overflow, None),
            count => tracing::warn!(
                subscription = name,
                "dropped {count} messages in {LOG_INTERVAL:?}"
            ),
        }
        let mut stats = monitor.stats.lock();
        let unlogged = mem::take(&mut stats.log_lines).saturating_sub(LINES_PER_INTERVAL);
        let has_recovered = stats.failing_until.take_if(|until| *until <= now).is_some();
        drop(stats);
        if unlogged > 0 {
            tracing::warn!(
                subscription = name,
                "{unlogged} more failures and dead letters in {LOG_INTERVAL:?}"
            );
        }
        if has_recovered {
            monitor.report(Concern::Failures, None);
        }
    }
}
