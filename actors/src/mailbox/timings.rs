//! How long messages wait, and how long calls take.

use std::time::Duration;

use tokio::time::Instant;

/// Reading the clock for each call would cost as much as a small decode. So above this many calls
/// in a turn, which is a millisecond at most, one call stands for several.
const TIMED_PER_TURN: u64 = 8;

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

    fn add(&mut self, duration: Duration, times: u32) {
        let bucket = Self::BOUNDS.partition_point(|bound| *bound < duration.as_secs_f64());
        self.counts[bucket] += u64::from(times);
        self.sum = self.sum.saturating_add(duration.saturating_mul(times));
    }
}

pub(crate) struct Timings {
    pub(crate) queue: Histogram,
    pub(crate) handler: Histogram,
    epoch: Instant,
    untimed: u32,
    stride: u32,
    started_before_turn: u64,
}

/// A moment, in half the room of an `Instant`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Stamp(u64);

/// A call that is being timed, and how many it stands for.
#[derive(Clone, Copy)]
pub(super) struct Sample(Stamp, u32);

impl Timings {
    pub(super) fn new() -> Self {
        Self {
            queue: Histogram::default(),
            handler: Histogram::default(),
            epoch: Instant::now(),
            untimed: 0,
            stride: 1,
            started_before_turn: 0,
        }
    }

    pub(super) fn now(&self) -> Stamp {
        Stamp(self.epoch.elapsed().as_nanos() as u64)
    }

    #[inline]
    pub(super) fn started(&mut self, arrived: Stamp) -> Option<Sample> {
        self.untimed += 1;
        if self.untimed < self.stride {
            return None;
        }
        let (now, weight) = (self.now(), std::mem::take(&mut self.untimed));
        self.queue.add(
            Duration::from_nanos(now.0.saturating_sub(arrived.0)),
            weight,
        );
        Some(Sample(now, weight))
    }

    pub(super) fn ended(&mut self, Sample(started, weight): Sample) {
        self.handler.add(
            Duration::from_nanos(self.now().0.saturating_sub(started.0)),
            weight,
        );
    }

    pub(super) fn end_turn(&mut self, started: u64) {
        let calls = started - std::mem::replace(&mut self.started_before_turn, started);
        self.stride = (calls / TIMED_PER_TURN).clamp(1, 256) as u32;
    }
}
