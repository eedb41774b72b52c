//! How long messages wait, and how long calls take.

use std::time::Duration;

use tokio::time::Instant;

use crate::health::Histogram;

/// Reading the clock for each call would cost as much as a small decode. So above this many calls
/// in a time slice, which is a millisecond at most, one call stands for several.
const TIMED_PER_SLICE: u64 = 8;

pub(crate) struct Timings {
    pub(crate) queue: Histogram,
    pub(crate) handler: Histogram,
    epoch: Instant,
    untimed: u32,
    stride: u32,
    started_before_slice: u64,
    /// The time of the last call that was timed.
    latest: Duration,
}

/// A moment as nanoseconds since the mailbox was made, in half the room of an `Instant`.
pub(super) type Stamp = u64;

/// A call that is being timed.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    started: Stamp,
    /// How many calls it stands for.
    weight: u32,
    waited: Duration,
}

impl Timing {
    pub(super) fn age(&self, now: Stamp) -> Duration {
        Duration::from_nanos(now.saturating_sub(self.started))
    }
}

impl Timings {
    pub(super) fn new() -> Self {
        Self {
            queue: Histogram::default(),
            handler: Histogram::default(),
            epoch: Instant::now(),
            untimed: 0,
            stride: 1,
            started_before_slice: 0,
            latest: Duration::ZERO,
        }
    }

    pub(super) fn now(&self) -> Stamp {
        self.epoch.elapsed().as_nanos() as u64
    }

    /// A run is always timed, which also tells when it has stalled.
    #[inline]
    pub(super) fn started(&mut self, arrived: Stamp, is_run: bool) -> Option<Timing> {
        self.untimed += 1;
        if self.untimed < self.stride && !is_run {
            return None;
        }
        let (started, weight) = (self.now(), std::mem::take(&mut self.untimed));
        let waited = Duration::from_nanos(started.saturating_sub(arrived));
        self.queue.add(waited, weight);
        Some(Timing {
            started,
            weight,
            waited,
        })
    }

    /// Counts the first `calls` of a run, and makes `timing` that of the next. They share the time
    /// evenly as far as that is usual, and the next gets the rest, so one slow call still shows.
    pub(super) fn passed(&mut self, timing: &mut Timing, calls: u32) {
        let each = (timing.age(self.now()) / (calls + 1)).min(self.latest * 2);
        self.queue.add(timing.waited, calls);
        self.handler.add(each, calls + timing.weight - 1);
        timing.started += (each * calls).as_nanos() as u64;
        timing.weight = 1;
    }

    /// Returns how long the call took.
    pub(super) fn ended(&mut self, timing: Timing) -> Duration {
        self.latest = timing.age(self.now());
        self.handler.add(self.latest, timing.weight);
        self.latest
    }

    pub(super) fn end_slice(&mut self, started: u64) {
        let calls = started - std::mem::replace(&mut self.started_before_slice, started);
        self.stride = (calls / TIMED_PER_SLICE).clamp(1, 256) as u32;
    }
}
