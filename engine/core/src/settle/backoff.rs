use std::time::Duration;

/// How long a message waits after `retry()`, a failure, a panic or a timeout.
///
/// The default starts at one second and doubles up to five minutes, with jitter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    max: Duration,
    jitter: bool,
}

impl Backoff {
    /// Waits `first`, then twice as long each time, up to `max`.
    ///
    /// Jitter takes up to a quarter off each wait, so that messages that failed together do not
    /// return together.
    pub const fn exponential(first: Duration, max: Duration) -> Self {
        Self {
            first,
            max,
            jitter: true,
        }
    }

    /// Waits exactly `delay` each time.
    pub const fn fixed(delay: Duration) -> Self {
        Self::exponential(delay, delay).without_jitter()
    }

    /// The same waits, exactly.
    #[must_use]
    pub const fn without_jitter(mut self) -> Self {
        self.jitter = false;
        self
    }

    /// The wait after failed attempt number `attempt`. `chance` is a random number in `0.0..1.0`.
    pub fn delay(&self, attempt: u32, chance: f64) -> Duration {
        let factor = 2_u32.saturating_pow(attempt.saturating_sub(1));
        let delay = self.first.saturating_mul(factor).min(self.max);
        if !self.jitter {
            return delay;
        }
        // Whole milliseconds, since timers have no finer step.
        let cut = Duration::from_millis((delay.as_millis() as f64 * chance / 4.0) as u64);
        delay.saturating_sub(cut)
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Duration::from_secs(1), Duration::from_secs(300))
    }
}

impl From<Duration> for Backoff {
    fn from(delay: Duration) -> Self {
        Self::fixed(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_doubles_from_one_second_to_five_minutes() {
        let seconds = |attempt| Backoff::default().delay(attempt, 0.0).as_secs();
        assert_eq!(
            [1, 2, 3, 9, 10, u32::MAX].map(seconds),
            [1, 2, 4, 256, 300, 300]
        );
    }

    #[test]
    fn jitter_takes_off_at_most_a_quarter() {
        assert_eq!(Backoff::default().delay(1, 0.9999).as_millis(), 751);
        let endless = Backoff::exponential(Duration::MAX, Duration::MAX);
        assert!(endless.delay(u32::MAX, 0.9999) >= Duration::MAX / 4 * 3);
    }
}
