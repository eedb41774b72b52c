//! The distribution of a time.

use std::time::Duration;

/// How often each duration occurred. Above 8,000 calls a second it is estimated from a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Histogram {
    /// For each of [`BOUNDS`](Self::BOUNDS), how many were within it and above the one before;
    /// then how many were above them all.
    pub counts: [u64; Self::BOUNDS.len() + 1],
    /// Their total.
    pub sum: Duration,
}

impl Histogram {
    /// The upper ends of the buckets, in seconds.
    pub const BOUNDS: [f64; 17] = [
        1e-5, 1e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0,
        60.0, 600.0,
    ];

    /// How many there were.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub(crate) fn add(&mut self, duration: Duration, times: u32) {
        let seconds = duration.as_secs_f64();
        let bucket = Self::BOUNDS.iter().take_while(|it| **it < seconds).count();
        self.counts[bucket] += u64::from(times);
        self.sum = self.sum.saturating_add(duration.saturating_mul(times));
    }
}
