//! Which way the number of waiting messages is going.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// The times over which growth is looked for, in seconds. The shortest that shows anything decides.
const SPANS: [u64; 3] = [8, 32, 128];
/// Fewer messages than this come and go by chance.
const FEW: u64 = 5;
/// A backlog that stays level is trouble once it is this many seconds of work.
const STANDING: f64 = 30.0;

/// Which way a backlog is going.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trend {
    /// It grows, or is long and does not shrink.
    Behind {
        /// Messages a second by which it grows.
        growth: f64,
        /// Messages a second that finish here.
        rate: f64,
    },
    /// It shrinks, and at this pace is gone in this time.
    CatchingUp(Duration),
}

/// The recent lengths of a backlog.
#[derive(Debug, Default)]
pub struct Trends {
    points: VecDeque<Point>,
    last: Option<Trend>,
}

#[derive(Clone, Copy, Debug)]
struct Point {
    at: Instant,
    waiting: u64,
    finished: u64,
}

impl Trends {
    /// Takes a reading, about once a second while anything changes. `finished` is a running total,
    /// and `one_round` is how many messages the busy workers take when they next come free.
    pub fn update(
        &mut self,
        waiting: u64,
        finished: u64,
        one_round: u64,
        now: Instant,
    ) -> Option<Trend> {
        let longest = Duration::from_secs(SPANS[2]);
        while self.points.get(1).is_some_and(|it| now - it.at >= longest) {
            self.points.pop_front();
        }
        self.points.push_back(Point {
            at: now,
            waiting,
            finished,
        });
        self.last = (waiting > one_round && waiting >= FEW)
            .then(|| self.judge(now))
            .flatten();
        self.last
    }

    fn judge(&self, now: Instant) -> Option<Trend> {
        let was_behind = matches!(self.last, Some(Trend::Behind { .. }));
        let mut standing = None;
        for span in SPANS {
            let points = [4, 3, 2, 1, 0].map(|quarters| self.before(now, span * quarters / 4));
            let lengths = points.map(|it| it.waiting as f64);
            let [first, _, middle, late, last] = lengths;
            let seconds = span as f64;
            let rate = (points[4].finished - points[0].finished) as f64 / seconds;
            let (rise, fall) = (last - first, middle - last);
            let behind = Trend::Behind {
                growth: (rise / seconds).max(0.0),
                rate,
            };
            // A mailbox holds up to a second of work when all is well.
            if last < rate {
                return None;
            }
            // Bursts that pile up show in the lows between them.
            let lows = [0, 1, 2, 3].map(|it| self.lowest(points[it].at, points[it + 1].at));
            if keeps_rising(&lengths) || (span > SPANS[0] && keeps_rising(&lows)) {
                return Some(behind);
            }
            // Between bursts that are too much, it falls for a moment too.
            let keeps_falling = last <= late && late <= middle && (!was_behind || middle <= first);
            if keeps_falling && fall >= (rate * seconds / 20.0).max(2.0) {
                let left = last / fall * seconds / 2.0;
                return Some(Trend::CatchingUp(Duration::from_secs(left.ceil() as u64)));
            }
            let is_standing = span > SPANS[0]
                && now - points[0].at >= Duration::from_secs(span)
                && rate * seconds >= FEW as f64
                && last >= first
                && lengths.iter().all(|it| *it >= rate * STANDING);
            standing = standing.or((was_behind || is_standing).then_some(behind));
        }
        standing
    }

    fn lowest(&self, from: Instant, to: Instant) -> f64 {
        let within = self.points.iter().filter(|it| (from..=to).contains(&it.at));
        within.map(|it| it.waiting).min().unwrap_or(0) as f64
    }

    /// The reading that held this many seconds ago, or else the first.
    fn before(&self, now: Instant, seconds: u64) -> Point {
        // Timers wake a little late.
        let age = Duration::from_secs(seconds).saturating_sub(Duration::from_millis(400));
        let older = self.points.partition_point(|it| now - it.at >= age);
        self.points[older.saturating_sub(1)]
    }
}

/// One burst rises in only a part of the time.
fn keeps_rising(lengths: &[f64]) -> bool {
    let rise = lengths[lengths.len() - 1] - lengths[0];
    rise >= FEW as f64 && lengths.windows(2).all(|it| it[1] - it[0] >= rise / 10.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The trend in each second, of one worker that finishes `rate` messages in it.
    fn trends(rate: u64, arrivals: impl IntoIterator<Item = u64>) -> Vec<Option<Trend>> {
        let (mut trends, mut now) = (Trends::default(), Instant::now());
        let (mut waiting, mut finished) = (0, 0);
        trends.update(0, 0, 1, now);
        let each = arrivals.into_iter().map(|arrived| {
            let done = rate.min(waiting + arrived);
            (waiting, finished) = (waiting + arrived - done, finished + done);
            now += Duration::from_secs(1);
            trends.update(waiting, finished, 1, now)
        });
        each.collect()
    }

    fn is_behind(trend: &Option<Trend>) -> bool {
        matches!(trend, Some(Trend::Behind { .. }))
    }

    #[test]
    fn an_overload_is_behind_within_eight_seconds_and_then_catches_up() {
        for rate in [1, 100, 1_000_000] {
            let trends = trends(rate, [rate * 5; 20].into_iter().chain([0; 90]));
            let (growth, rate) = (rate as f64 * 4.0, rate as f64);
            assert_eq!(trends[7], Some(Trend::Behind { growth, rate }));
            assert!(trends[7..20].iter().all(is_behind));
            assert_eq!(trends[29], Some(Trend::CatchingUp(Duration::from_secs(70))));
            assert_eq!(trends[109], None);
        }
    }

    #[test]
    fn a_short_burst_is_never_behind() {
        for seconds in 1..=4 {
            let trends = trends(100, (0..600).map(|it| if it < seconds { 9000 } else { 0 }));
            assert!(!trends.iter().any(is_behind), "{seconds} s");
        }
    }

    #[test]
    fn bursts_are_behind_only_if_they_pile_up() {
        let bursts = |size| trends(100, (0..300).map(|it| if it % 5 == 0 { size } else { 0 }));
        assert!(!bursts(490).iter().any(is_behind));
        assert!(bursts(1000)[40..].iter().all(is_behind));
    }

    #[test]
    fn a_long_backlog_that_stays_is_behind_and_a_short_one_is_not() {
        let level = |first| trends(100, [first].into_iter().chain([100; 200]));
        assert!(level(10_000)[35..].iter().all(is_behind));
        assert!(level(500).iter().all(Option::is_none));
    }
}
