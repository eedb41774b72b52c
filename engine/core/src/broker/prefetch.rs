use std::time::Duration;

use tokio::time::Instant;

/// A mailbox holds about this much work, so that a backlog stays at the broker for other replicas.
/// It must exceed two round trips to the broker, or the measured rate could not grow.
const HORIZON: Duration = Duration::from_millis(500);

/// Measures how fast messages are settled, to say how many are worth fetching ahead.
#[derive(Debug)]
pub(crate) struct Prefetch {
    since: Instant,
    current: usize,
    previous: usize,
}

impl Prefetch {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            since: now,
            current: 0,
            previous: 0,
        }
    }

    pub(crate) fn settled(&mut self, count: usize, now: Instant) {
        self.roll(now);
        self.current += count;
    }

    /// At least one, so that a worker that comes free has its next message at hand.
    pub(crate) fn ahead(&mut self, now: Instant) -> usize {
        self.roll(now);
        self.current.max(self.previous).max(1)
    }

    fn roll(&mut self, now: Instant) {
        let elapsed = now - self.since;
        if elapsed >= HORIZON {
            let previous = if elapsed < HORIZON * 2 {
                self.current
            } else {
                0
            };
            *self = Self {
                previous,
                ..Self::new(now)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_small_follows_the_rate_and_forgets() {
        let start = Instant::now();
        let mut prefetch = Prefetch::new(start);
        assert_eq!(prefetch.ahead(start), 1);
        prefetch.settled(900, start + HORIZON / 2);
        assert_eq!(prefetch.ahead(start + HORIZON), 900);
        prefetch.settled(3, start + HORIZON);
        assert_eq!(prefetch.ahead(start + HORIZON * 2), 3);
        assert_eq!(prefetch.ahead(start + HORIZON * 9), 1);
    }
}
