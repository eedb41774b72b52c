//! The rule that health follows: work that waits while little or nothing finishes is never fine.
//!
//! It looks only at samples and the time, so it also notices a stall whose cause nobody foresaw.

use std::{collections::VecDeque, fmt, time::Duration};

use callboard_core::pace::{Rate, Trend, Trends};
use tokio::time::Instant;

/// How long a call or a key may hold work up, where calls are known to be quicker.
const HELD_UP: Duration = Duration::from_secs(30);
/// How long parked messages may keep all others out. A backlog is read about this often.
const FULL: Duration = Duration::from_secs(3);
/// How long work may wait with nothing finishing.
const STANDSTILL: Duration = Duration::from_secs(60);
/// How long any one call may run that has no timeout to end it.
const ENDLESS: Duration = Duration::from_secs(600);
/// How long a slow call that finished is taken as a sign of what is usual.
const MEMORY: Duration = Duration::from_secs(3600);
/// Samples over which the limit is judged.
const LIMITS: usize = 7;

/// A subscription at one moment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sample {
    /// Running totals: messages that are done with for good, retries, and calls that timed out.
    pub(crate) finished: u64,
    pub(crate) retried: u64,
    pub(crate) timeouts: u64,
    /// Messages that wait to run, here or at the broker.
    pub(crate) waiting: u64,
    /// Messages that are queued, parked or running.
    pub(crate) in_mailbox: u64,
    /// Messages whose calls have ended, and whose reply or dead letter is not confirmed.
    pub(crate) unconfirmed: u64,
    /// Whether a message comes back again and again.
    pub(crate) repeats: bool,
    pub(crate) workers: usize,
    pub(crate) batch: usize,
    /// The age of each running call, the oldest first.
    pub(crate) calls: Vec<Duration>,
    pub(crate) oldest_message: Option<String>,
    /// The age of the oldest call that has messages parked behind it.
    pub(crate) blocking_call: Option<Duration>,
    pub(crate) has_timeout: bool,
    pub(crate) held_key: Option<HeldKey>,
    /// Whether all that it holds is parked, and that fills it or more waits at the broker.
    pub(crate) is_full: bool,
    pub(crate) limit: Bottleneck,
    /// Whether it starts no calls on purpose, or has lost its broker.
    pub(crate) is_halted: bool,
    /// Whether health already has a cause that accounts for a standstill.
    pub(crate) is_explained: bool,
}

/// The key that has waited longest for one message's retries, with others parked behind it.
#[derive(Clone, Debug)]
pub(crate) struct HeldKey {
    pub(crate) message: String,
    pub(crate) attempts: u32,
    pub(crate) time: Duration,
    pub(crate) parked: usize,
}

/// What keeps the next message from starting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Bottleneck {
    Workers(usize),
    Rate(Rate),
    Mailbox,
    Keys,
    Confirmations,
    #[default]
    Broker,
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workers(workers) => write!(f, "the workers ({workers}) are the limit"),
            Self::Rate(Rate { messages, per }) => {
                write!(f, "the rate limit ({messages}/{per:?}) is the limit")
            }
            Self::Mailbox => f.write_str("the mailbox is the limit"),
            Self::Keys => f.write_str("key order is the limit"),
            Self::Confirmations => f.write_str("replies or dead letters wait to be confirmed"),
            Self::Broker => f.write_str("the broker delivers no more"),
        }
    }
}

/// What the samples so far come to. Each sentence is a cause for health.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Findings {
    pub(crate) trend: Option<Trend>,
    pub(crate) behind: Option<String>,
    pub(crate) hung: Option<String>,
    pub(crate) held_key: Option<String>,
    pub(crate) standstill: Option<String>,
}

/// What is remembered from one sample to the next.
pub(crate) struct Progress {
    last: (Instant, Sample),
    trends: Trends,
    limits: VecDeque<Bottleneck>,
    /// When something last finished or nothing waited, and the retries until then.
    moved: (Instant, u64),
    /// The longest call that has lately finished, and when it did.
    slowest: Option<(Duration, Instant)>,
}

impl Progress {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            last: (now, Sample::default()),
            trends: Trends::default(),
            limits: VecDeque::new(),
            moved: (now, 0),
            slowest: None,
        }
    }

    pub(crate) fn judge(&mut self, sample: Sample, now: Instant) -> Findings {
        self.learn(&sample, now);
        let findings = match sample.is_halted {
            true => Findings::default(),
            false => self.findings(&sample, now),
        };
        self.last = (now, sample);
        findings
    }

    /// Takes the last sample to have held until `now`.
    pub(crate) fn skip_to(&mut self, now: Instant) {
        let (then, mut sample) = self.last.clone();
        sample.calls.iter_mut().for_each(|age| *age += now - then);
        self.judge(sample, now);
    }

    fn learn(&mut self, sample: &Sample, now: Instant) {
        let (then, last) = &self.last;
        let has_finished = sample.finished > last.finished;
        if has_finished || !last.has_work() || last.is_halted {
            self.moved = (now, sample.retried);
        }
        if has_finished {
            let oldest = |it: &Sample| it.calls.first().copied().unwrap_or_default();
            let has_ended = oldest(sample) < oldest(last) + (now - *then) / 2;
            let took = match has_ended && sample.timeouts == last.timeouts {
                true => oldest(last),
                false => Duration::ZERO,
            };
            let stands = |(slowest, at): &(Duration, Instant)| {
                *slowest > took && now - *at < MEMORY.max(*slowest * 4)
            };
            self.slowest = self.slowest.filter(stands).or(Some((took, now)));
        }
        if sample.is_halted {
            self.trends = Trends::default();
        }
        if self.limits.len() == LIMITS {
            self.limits.pop_front();
        }
        self.limits.push_back(sample.limit);
    }

    fn findings(&mut self, sample: &Sample, now: Instant) -> Findings {
        let waiting = sample.waiting;
        let one_round = sample.calls.len().max(1).saturating_mul(sample.batch);
        let trend = (self.trends).update(waiting, sample.finished, one_round as u64, now);
        let behind = match trend {
            Some(Trend::Behind { growth, rate }) => Some(format!(
                "falling behind: {waiting} messages wait, {growth:.1} more each second, while \
                 {rate:.1} a second finish here; {}",
                self.limit()
            )),
            _ => None,
        };
        let is_stopped = sample.is_full
            && sample.in_mailbox == self.last.1.in_mailbox
            && now - self.moved.0 >= FULL;
        let held_key = sample
            .held_key
            .as_ref()
            .filter(|it| is_stopped || it.time >= HELD_UP);
        let held_key = held_key.map(|it| {
            let others = match is_stopped {
                true => "; every other key waits for it too, since `mailbox_bytes` or the broker's window is full",
                false => "",
            };
            format!(
                "{} has been retried for {} s ({} attempts), and {} of its key are parked behind it{others}",
                it.message,
                it.time.as_secs(),
                it.attempts,
                it.parked
            )
        });
        let hung = self.hung(sample);
        let is_explained = sample.is_explained || held_key.is_some() || hung.is_some();
        Findings {
            trend,
            behind,
            hung,
            held_key,
            standstill: self.standstill(sample, now).filter(|_| !is_explained),
        }
    }

    /// `least`, or more where calls are known to be slow.
    fn patience(&self, least: Duration) -> Duration {
        self.slowest.map_or(least, |(it, _)| least.max(it * 2))
    }

    fn hung(&self, sample: &Sample) -> Option<String> {
        let (oldest, message) = (*sample.calls.first()?, sample.oldest_message.as_ref()?);
        // Until a call has finished, a long one is no sign of anything.
        let patience = self.patience(self.slowest.map_or(ENDLESS, |_| HELD_UP));
        let count = sample.calls.partition_point(|age| *age >= patience);
        let is_trouble = count > sample.workers / 2
            || sample.blocking_call >= Some(patience)
            || (!sample.has_timeout && oldest >= self.patience(ENDLESS));
        is_trouble.then(|| {
            format!(
                "{count} of {} workers have been on one call for over {} s; the oldest has run \
                 for {} s on {message}",
                sample.workers,
                patience.as_secs(),
                oldest.as_secs()
            )
        })
    }

    fn standstill(&self, sample: &Sample, now: Instant) -> Option<String> {
        let (time, retried) = (now - self.moved.0, sample.retried - self.moved.1);
        if !sample.has_work() || time < self.patience(STANDSTILL) {
            return None;
        }
        let (waiting, running) = (sample.waiting + sample.unconfirmed, sample.calls.len());
        let mut cause = format!(
            "nothing has finished for {} s: {waiting} messages wait, {running} calls run, and \
             {retried} attempts have ended in a retry",
            time.as_secs()
        );
        if waiting > 0 {
            cause = format!("{cause}; {}", self.limit());
        }
        Some(cause)
    }

    /// The most frequent of late, since one sample may fall between two calls.
    fn limit(&self) -> Bottleneck {
        let count = |limit: &&Bottleneck| self.limits.iter().filter(|it| it == limit).count();
        (self.limits.iter().max_by_key(count).copied()).unwrap_or_default()
    }
}

impl Sample {
    /// Whether any message waits. One that runs does not, nor one that asked for a later time.
    pub(crate) fn has_work(&self) -> bool {
        self.waiting + self.unconfirmed > 0 || self.repeats
    }
}
