use std::time::Duration;

use tokio::time::Instant;

use crate::after;

/// Timers wake late, so this much lost time may be made up. An idle hour is not.
const CATCH_UP: Duration = Duration::from_millis(10);

/// So many messages in so much time, evenly spaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// How many.
    pub messages: u32,
    /// In how long.
    pub per: Duration,
}

/// Holds calls to a [`Rate`].
#[derive(Debug)]
pub struct RateLimiter {
    rate: Rate,
    next: Instant,
}

impl RateLimiter {
    /// The first call may start at once.
    pub fn new(rate: Rate, now: Instant) -> Self {
        Self { rate, next: now }
    }

    /// The limit.
    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// When the next call may start.
    pub fn opens_at(&self) -> Instant {
        self.next
    }

    /// Whether calls start as fast as it allows.
    pub fn is_reached(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.next) < CATCH_UP
    }

    /// Counts a call of this many messages.
    pub fn spend(&mut self, messages: usize, now: Instant) {
        let cost = self
            .rate
            .per
            .saturating_mul(messages.try_into().unwrap_or(u32::MAX))
            / self.rate.messages.max(1);
        let from = if now.saturating_duration_since(self.next) > CATCH_UP {
            now
        } else {
            self.next
        };
        self.next = after(from, cost);
    }
}
