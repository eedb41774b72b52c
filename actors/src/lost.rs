//! The blocked threads that a subscription has replaced, until each comes back and ends.

use std::{rc::Rc, sync::atomic::Ordering::Relaxed};

use callboard_core::transport::Concern;
use tokio::time::Instant;

use crate::{subscription::Subscription, threads::Thread};

/// How many a subscription may have, beyond the n of `threads(n)`.
const MAX_LOST: usize = 16;
/// How many different reasons health gives.
const MAX_REASONS: usize = 3;

pub(crate) struct LostThreads {
    threads: Vec<LostThread>,
    limit: usize,
}

pub(crate) struct LostThread {
    thread: Rc<Thread>,
    /// The seat of the call that blocks it, for as long as that call's outcome counts.
    seat: Option<usize>,
    is_stopped: bool,
    reason: String,
    since: Instant,
}

impl LostThread {
    pub(crate) fn new(
        thread: Rc<Thread>,
        seat: Option<usize>,
        reason: String,
        since: Instant,
    ) -> Self {
        Self {
            thread,
            seat,
            is_stopped: false,
            reason,
            since,
        }
    }
}

impl LostThreads {
    pub(crate) fn new(subscription: &Subscription) -> Self {
        Self {
            threads: Vec::new(),
            limit: MAX_LOST + subscription.settings.threads.unwrap_or(0),
        }
    }

    pub(crate) fn add(&mut self, thread: LostThread) {
        self.threads.push(thread);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.threads.len() >= self.limit
    }

    /// Stops those that have no call left, forgets those that have ended, and tells health.
    pub(crate) fn update(&mut self, subscription: &Subscription, now: Instant) {
        if self.threads.is_empty() {
            return;
        }
        self.threads.retain(|it| !it.thread.has_ended());
        for lost in self.threads.iter_mut().filter(|it| !it.is_stopped) {
            let has_call = |seat| subscription.mailbox.lock().seats.running(seat) > 0;
            if !lost.seat.is_some_and(has_call) {
                lost.thread.stop();
                lost.is_stopped = true;
            }
        }
        subscription.is_wedged.store(self.is_full(), Relaxed);
        subscription.set_trouble(Concern::Threads, self.cause(now));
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
