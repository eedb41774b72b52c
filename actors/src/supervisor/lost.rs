//! The blocked threads that a subscription has replaced, until each comes back and ends.

use std::rc::Rc;

use callboard_core::broker::Concern;
use tokio::time::Instant;

use super::threads::Thread;
use crate::subscription::Subscription;

/// How many a subscription may have, beyond the n of `threads(n)`.
const MAX_LOST: usize = 16;
/// How many different reasons health gives.
const MAX_REASONS: usize = 3;

pub(super) struct LostThreads {
    threads: Vec<LostThread>,
    limit: usize,
}

pub(super) struct LostThread {
    thread: Rc<Thread>,
    /// The consumer of the call that blocks it, for as long as that call's outcome counts.
    consumer: Option<usize>,
    is_stopped: bool,
    reason: String,
    since: Instant,
}

impl LostThread {
    pub(super) fn new(
        thread: Rc<Thread>,
        consumer: Option<usize>,
        reason: String,
        since: Instant,
    ) -> Self {
        Self {
            thread,
            consumer,
            is_stopped: false,
            reason,
            since,
        }
    }
}

impl LostThreads {
    pub(super) fn new(subscription: &Subscription) -> Self {
        Self {
            threads: Vec::new(),
            limit: MAX_LOST + subscription.settings.threads.unwrap_or(0),
        }
    }

    pub(super) fn add(&mut self, thread: LostThread) {
        self.threads.push(thread);
    }

    pub(super) fn is_full(&self) -> bool {
        self.threads.len() >= self.limit
    }

    /// Stops those that have no call left, forgets those that have ended, and tells health.
    pub(super) fn update(&mut self, subscription: &Subscription, now: Instant) {
        if self.threads.is_empty() {
            return;
        }
        self.threads.retain(|it| !it.thread.has_ended());
        for lost in self.threads.iter_mut().filter(|it| !it.is_stopped) {
            let has_call = |consumer| {
                subscription
                    .mailbox
                    .with(|it| it.consumers.running(consumer))
                    > 0
            };
            if !lost.consumer.is_some_and(has_call) {
                lost.thread.stop();
                lost.is_stopped = true;
            }
        }
        subscription.monitor.stats.lock().needs_restart = self.is_full();
        subscription.monitor.report(
            Concern::Threads,
            self.cause(now).map(|cause| {
                match subscription.mailbox.with(|it| it.has_blocked_keys()) {
                    true => format!("{cause}; its key waits until the call returns"),
                    false => cause,
                }
            }),
        );
    }

    fn cause(&self, now: Instant) -> Option<String> {
        let seconds = (now - self.threads.first()?.since).as_secs();
        let mut reasons = Vec::new();
        for lost in self.threads.iter().rev() {
            if reasons.len() < MAX_REASONS && !reasons.contains(&&*lost.reason) {
                reasons.push(&*lost.reason);
            }
        }
        let (count, limit, reasons) = (self.threads.len(), self.limit, reasons.join(", or "));
        let lost = match count {
            1 => format!("a thread was replaced, and has been blocked for {seconds} s {reasons}"),
            _ => format!(
                "{count} threads were replaced, each blocked for up to {seconds} s {reasons}"
            ),
        };
        Some(match self.is_full() {
            true => format!("{lost}; at {limit} no more are replaced"),
            false => lost,
        })
    }
}
