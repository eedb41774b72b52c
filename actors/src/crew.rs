//! What the workers on one thread share.

use std::{cell::Cell, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    mailbox::{Call, Ending, Ticket},
    subscription::Subscription,
};

/// Outcomes are settled in groups, since each group wakes another thread.
const MAX_GROUP: usize = 1024;

/// A turn lasts from one settling of outcomes to the next.
pub struct Crew {
    pub(crate) subscription: Arc<Subscription>,
    turn_began: Cell<Instant>,
    ended: Cell<usize>,
    turn_is_over: Cell<bool>,
}

impl Crew {
    pub(crate) fn new(subscription: Arc<Subscription>) -> Self {
        Self {
            subscription,
            turn_began: Cell::new(Instant::now()),
            ended: Cell::new(0),
            turn_is_over: Cell::new(false),
        }
    }

    /// Hands in the worker's last call, if any, and gives it the next. With `None` the worker ends.
    #[inline]
    pub(crate) fn exchange(&self, last: Option<(Ticket, Ending)>) -> Option<Call> {
        let mut goes_on = true;
        if let Some((_, ending)) = &last {
            self.count_ending();
            // A handler that never waits would otherwise never give the thread back.
            goes_on = ending.since.is_some() || !self.turn_is_over.get();
        }
        let mut mailbox = self.subscription.mailbox.lock();
        if let Some((ticket, ending)) = last {
            mailbox.finish(ticket, ending);
        }
        if goes_on { mailbox.start() } else { None }
    }

    #[inline]
    fn count_ending(&self) {
        let ended = self.ended.get() + 1;
        self.ended.set(ended);
        // Reading the clock costs as much as a small decode, so fast handlers do it rarely.
        if ended >= MAX_GROUP || (ended.is_power_of_two() && self.turn_left().is_zero()) {
            self.turn_is_over.set(true);
        }
    }

    fn turn_left(&self) -> Duration {
        self.subscription
            .linger
            .saturating_sub(self.turn_began.get().elapsed())
    }

    pub(crate) fn turn_is_over(&self) -> bool {
        self.turn_is_over.get()
    }

    /// Whether any call has ended in this turn.
    pub(crate) fn has_outcomes(&self) -> bool {
        self.ended.get() > 0
    }

    pub(crate) fn begin_turn(&self) {
        self.turn_began.set(Instant::now());
        self.ended.set(0);
        self.turn_is_over.set(false);
    }
}
