use std::{ops::RangeInclusive, time::Duration};

use tokio::time::Instant;

const SMALLEST_STEP: f64 = 1.12;
const LARGEST_STEP: f64 = 2.0;
/// A rise in latency that no step of its own explains.
const SWAMPED: f64 = 3.0;
const SHORTEST_SAMPLE: Duration = Duration::from_millis(40);
/// How many samples' time it stays at the count that it has found best.
const DWELL: u32 = 6;

/// Looks for the fewest workers that give the most throughput.
///
/// Throughput is workers over the time per success. So if that time rose nearly as much as the
/// workers did, the extra ones only queued at the dependency. It tries one count after another,
/// going up while more helps and down while it does not. It keeps no baseline that could go stale.
#[derive(Debug)]
pub struct AutoWorkers {
    range: RangeInclusive<usize>,
    workers: usize,
    sample: Sample,
    /// The last sample's workers and seconds per success.
    last: Option<(usize, f64)>,
    is_rising: bool,
    /// Steps in the same direction so far.
    streak: i32,
}

#[derive(Debug)]
struct Sample {
    began: Instant,
    length: u32,
    calls: usize,
    successes: usize,
    time: Duration,
    was_full: bool,
}

impl Sample {
    /// Seconds per success.
    fn cost(&self) -> f64 {
        self.time.as_secs_f64().max(1e-9) / (self.successes as f64).max(0.1)
    }

    fn new(began: Instant, length: u32) -> Self {
        Self {
            began,
            length,
            calls: 0,
            successes: 0,
            time: Duration::ZERO,
            was_full: false,
        }
    }
}

impl AutoWorkers {
    /// Starts at the low end of `range`.
    pub fn new(range: RangeInclusive<usize>, now: Instant) -> Self {
        Self {
            workers: *range.start(),
            range,
            sample: Sample::new(now, 1),
            last: None,
            is_rising: true,
            streak: 0,
        }
    }

    /// The count for now.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// Notes a call's end. `is_full` says that every worker was busy and messages waited.
    pub fn ended(&mut self, started: Instant, has_failed: bool, is_full: bool, now: Instant) {
        let sample = &mut self.sample;
        if started < sample.began {
            return;
        }
        sample.calls += 1;
        sample.successes += usize::from(!has_failed);
        sample.time += now - started;
        sample.was_full |= is_full;
        let length = sample.length;
        let has_enough = sample.calls
            >= self
                .workers
                .saturating_mul(2)
                .max(8)
                .saturating_mul(length as usize);
        let is_swamped =
            |(_, cost): &(usize, f64)| sample.calls >= 8 && sample.cost() > cost * SWAMPED;
        if let Some((workers, cost)) = self.last.filter(is_swamped) {
            // Samples are slow under such a load, so it goes straight to where the old latency would hold.
            let workers = (workers as f64 * cost / sample.cost()) as usize;
            let workers = workers
                .max(self.workers / 16)
                .clamp(*self.range.start(), self.workers);
            *self = Self {
                workers,
                ..Self::new(self.range.clone(), now)
            };
        } else if has_enough && now - sample.began >= SHORTEST_SAMPLE * length {
            self.step(now);
        }
    }

    fn step(&mut self, now: Instant) {
        let sample = std::mem::replace(&mut self.sample, Sample::new(now, 1));
        if !sample.was_full {
            // The count limited nothing, so there is nothing to learn.
            self.last = None;
            return;
        }
        let cost = sample.cost();
        let more_helps = match self.last.replace((self.workers, cost)) {
            _ if sample.successes == 0 => self.workers == *self.range.start(),
            Some((workers, last_cost)) if workers != self.workers => {
                (cost / last_cost).ln() / (self.workers as f64 / workers as f64).ln() < 0.5
            }
            // At an end of the range, or with nothing to compare: try the way that is open.
            _ => self.workers < *self.range.end(),
        };
        let has_turned = std::mem::replace(&mut self.is_rising, more_helps) != more_helps;
        self.streak = if has_turned { 0 } else { self.streak + 1 };
        if has_turned && more_helps {
            self.sample.length = DWELL;
        }
        // Longer steps only once the target is clearly far away.
        let step = SMALLEST_STEP
            .powi(self.streak.clamp(1, 8))
            .min(LARGEST_STEP);
        let workers = match more_helps {
            true => ((self.workers as f64 * step) as usize).max(self.workers + 1),
            false => ((self.workers as f64 / step).ceil() as usize).min(self.workers - 1),
        };
        self.workers = workers.clamp(*self.range.start(), *self.range.end());
    }
}
