//! What a feed tells the server about its messages: when to send it, and what to send again.
//!
//! A consumer has one timer for all redeliveries, and each delayed NAK puts that off by 10 ms. So
//! while they come often they are sent together, at times on which replicas agree, with what is
//! left of their delays. Among more than 1,024 pending messages the timer also gives up when any
//! acknowledgement arrives, so those wait a moment afterwards.
//!
//! Nothing confirms a settlement, and one that is sent during an election or on a dying connection
//! is lost. Each is kept until the consumer has twice been seen undisturbed after it.

use std::{
    collections::BTreeMap,
    mem::take,
    time::{Duration, UNIX_EPOCH},
};

use async_nats::Subject;
use bytes::Bytes;
use callboard_core::{MAX_DELAY, TimerQueue, after, broker::Verdict};
use tokio::time::Instant;

use super::leases::Place;

const PERIOD: Duration = Duration::from_millis(100);
/// How many acknowledgements are kept for a consumer that cannot be asked how it is doing.
const MAX_UNCONFIRMED: usize = 4 << 20;

const NAK: Bytes = Bytes::from_static(b"-NAK");

pub(super) struct Settlements {
    /// How this consumer's acknowledgement subjects begin.
    pub(super) prefix: String,
    /// Whether the server has enough pending for its timer to give up.
    pub(super) is_crowded: bool,
    period: Duration,
    ready: Vec<(Subject, Bytes)>,
    quiet_until: Instant,
    retries: BTreeMap<Place, Retry>,
    /// The retries that are not yet sent.
    gathered: TimerQueue<Place>,
    /// When delayed NAKs were last sent, and when they may be next.
    sent_at: Option<Instant>,
    next_at: Instant,
    /// What was acknowledged since the last look at the consumer, and before that.
    acks: [Vec<Place>; 2],
    are_acks_sorted: bool,
}

struct Retry {
    subject: Subject,
    due: Instant,
    /// How often the consumer has been seen undisturbed since it was sent.
    looks: Option<u8>,
}

impl Settlements {
    pub(super) fn new(prefix: String, lease: Duration) -> Self {
        let now = Instant::now();
        Self {
            prefix,
            is_crowded: false,
            // A gathered retry's lease is not renewed, and has half of its time left at least.
            period: PERIOD.min(lease / 4).max(Duration::from_millis(1)),
            ready: Vec::new(),
            quiet_until: now,
            retries: BTreeMap::new(),
            gathered: TimerQueue::default(),
            sent_at: None,
            next_at: now,
            acks: Default::default(),
            are_acks_sorted: true,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, place: Place, subject: Subject, verdict: Verdict, now: Instant) {
        let body = match verdict {
            // The same as `+ACK`, and cheaper at both ends.
            Verdict::Ack => Bytes::new(),
            // With no reason: servers before 2.10.4 ignore one that has.
            Verdict::Terminate => Bytes::from_static(b"+TERM"),
            Verdict::HandBack => return self.hand_back(subject),
            Verdict::Retry(delay) | Verdict::Redeliver(delay) => {
                return self.gather(place, subject, after(now, delay), now);
            }
        };
        self.acks[0].push(place);
        self.are_acks_sorted = false;
        self.ready.push((subject, body));
    }

    pub(super) fn hand_back(&mut self, subject: Subject) {
        self.ready.push((subject, NAK));
    }

    /// Has a message that another may hold delivered again, if it is pending. The server ignores a NAK
    /// whose consumer sequence is not above its ack floor, so it gets the latest of its `deliveries`.
    pub(super) fn recall(&mut self, sequence: u64, deliveries: u64) {
        self.hand_back(format!("{}1.{sequence}.{deliveries}.0.0", self.prefix).into());
    }

    /// Whether the message has an acknowledgement that may not have arrived.
    pub(super) fn has_acknowledged(&mut self, place: Place) -> bool {
        if !std::mem::replace(&mut self.are_acks_sorted, true) {
            self.acks.iter_mut().for_each(|it| it.sort());
        }
        self.acks.iter().any(|it| it.binary_search(&place).is_ok())
    }

    pub(super) fn renew(&mut self, subject: Subject) {
        self.ready.push((subject, Bytes::from_static(b"+WPI")));
    }

    fn gather(&mut self, place: Place, subject: Subject, due: Instant, now: Instant) {
        if self.gathered.is_empty() {
            let is_frequent = self.sent_at.is_some_and(|it| now - it < self.period * 2);
            let clock = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
            let wait = self.period - Duration::from_nanos((clock % self.period.as_nanos()) as u64);
            self.next_at = if is_frequent { now + wait } else { now };
        }
        let looks = None;
        self.retries.insert(
            place,
            Retry {
                subject,
                due,
                looks,
            },
        );
        self.gathered.push(due, place);
    }

    /// Notes that a message has come again. If that is too early, because its NAK was lost, it is
    /// sent back and this returns true.
    pub(super) fn defers(&mut self, place: Place, subject: &Subject, may_defer: bool) -> bool {
        let now = Instant::now();
        // The server's clock may run a little faster.
        let is_early = |it: &Retry| may_defer && it.due > now + self.period / 10;
        let early = self.retries.remove(&place).filter(is_early);
        early
            .map(|it| self.gather(place, subject.clone(), it.due, now))
            .is_some()
    }

    /// When [`take_due`](Self::take_due) has more to give.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let retries = self.gathered.next_due().map(|due| due.min(self.next_at));
        let others = (!self.ready.is_empty()).then_some(self.quiet_until);
        retries
            .into_iter()
            .chain(others)
            .min()
            .map(|it| it.max(self.quiet_until))
    }

    /// What is to be sent now.
    pub(super) fn take_due(&mut self, now: Instant) -> Vec<(Subject, Bytes)> {
        if now < self.quiet_until {
            return Vec::new();
        }
        let takes_all = self.next_at <= now;
        while let Some(due) = self
            .gathered
            .next_due()
            .filter(|due| takes_all || *due <= now)
        {
            let retry = self
                .gathered
                .pop()
                .and_then(|(_, place)| self.retries.get_mut(&place));
            let Some(retry) = retry.filter(|it| it.looks.is_none() && it.due == due) else {
                continue;
            };
            retry.looks = Some(0);
            let body = match due.saturating_duration_since(now).min(MAX_DELAY) {
                Duration::ZERO => NAK,
                delay => {
                    self.sent_at = Some(now);
                    format!("-NAK {{\"delay\":{}}}", delay.as_nanos()).into()
                }
            };
            self.ready.push((retry.subject.clone(), body));
        }
        if self.is_crowded && self.sent_at == Some(now) {
            self.quiet_until = now + self.period * 2 / 5;
        }
        take(&mut self.ready)
    }

    pub(super) fn take_all(&mut self) -> Vec<(Subject, Bytes)> {
        let now = Instant::now();
        (self.quiet_until, self.next_at) = (now, now);
        self.take_due(now)
    }

    /// The consumer has the leader and the connection that it had at the last look. It has ignored
    /// what is beyond `delivered`, where a server that was killed has lost its latest state.
    pub(super) fn undisturbed(&mut self, delivered: u64) {
        self.acks.swap(0, 1);
        self.acks[0].retain(|it| it.0 > delivered);
        self.retries.retain(|_, retry| {
            retry.looks = retry.looks.map(|looks| looks + 1);
            retry.looks < Some(2)
        });
    }

    /// The consumer could not be looked at.
    pub(super) fn unseen(&mut self) {
        if self.acks[0].len() + self.retries.len() > MAX_UNCONFIRMED {
            self.undisturbed(u64::MAX);
        }
    }

    /// Sends again what may have been lost, above the consumer's ack floor.
    pub(super) fn repeat(&mut self, floor: u64) {
        let [newer, older] = take(&mut self.acks);
        self.acks[0] = older
            .into_iter()
            .chain(newer)
            .filter(|it| it.0 > floor)
            .collect();
        self.are_acks_sorted = false;
        for (sequence, _) in &self.acks[0] {
            self.ready
                .push((ack_subject(&self.prefix, *sequence), Bytes::new()));
        }
        let now = Instant::now();
        let sent: Vec<_> = self
            .retries
            .extract_if(.., |_, it| it.looks.is_some())
            .collect();
        // One that is due may be running on another replica by now.
        for (place, retry) in sent.into_iter().filter(|(_, it)| it.due > now) {
            self.gather(place, retry.subject, retry.due, now);
        }
    }

    /// The consumer is another one, on which these sequences may be other messages.
    pub(super) fn forget(&mut self) {
        self.acks = Default::default();
        self.retries.clear();
    }
}

/// Enough to acknowledge or renew a message, for which the server looks at its sequence alone.
pub(super) fn ack_subject(prefix: &str, sequence: u64) -> Subject {
    format!("{prefix}1.{sequence}.0.0.0").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn settlements() -> Settlements {
        Settlements::new("a.".into(), SECOND * 30)
    }

    fn words(sent: Vec<(Subject, Bytes)>) -> Vec<String> {
        let word = |(subject, body): (Subject, Bytes)| format!("{subject} {}", body.escape_ascii());
        sent.into_iter().map(word).collect()
    }

    #[test]
    fn frequent_retries_leave_the_server_s_timer_time_to_run_and_keep_their_due_times() {
        let (mut settlements, start) = (settlements(), Instant::now());
        let (mut times, mut count) = (Vec::new(), 0);
        for step in 0..1100 {
            let now = start + Duration::from_millis(step);
            if step < 1000 {
                settlements.add(
                    (step, 0),
                    step.to_string().into(),
                    Verdict::Retry(SECOND),
                    now,
                );
            }
            let sent = settlements.take_due(now);
            times.extend(sent.first().map(|_| step));
            for (subject, body) in sent {
                let left = 1000 + subject.parse::<u64>().unwrap() - step;
                assert_eq!(body, format!("-NAK {{\"delay\":{left}000000}}"));
                count += 1;
            }
            // As if the wall clock moved with this one.
            settlements.next_at = start + PERIOD * (step as u32 / 100 + 1);
        }
        assert_eq!(
            (count, times),
            (1000, (0..=10).map(|it| it * 100).collect())
        );
    }

    #[test]
    fn what_is_not_known_to_have_arrived_is_sent_again() {
        let (mut settlements, now) = (settlements(), Instant::now());
        for sequence in 1..=4 {
            settlements.add((sequence, 0), "s".into(), Verdict::Ack, now);
            if sequence < 3 {
                settlements.undisturbed(6);
            }
        }
        settlements.add((5, 0), "r".into(), Verdict::Retry(SECOND * 100), now);
        settlements.add((6, 0), "h".into(), Verdict::HandBack, now);
        assert_eq!(settlements.take_all().len(), 6);
        settlements.repeat(2);
        let sent = words(settlements.take_all());
        assert_eq!(sent[..2], ["a.1.3.0.0.0 ", "a.1.4.0.0.0 "]);
        assert!(
            sent[2].starts_with("r -NAK {") && sent.len() == 3,
            "{sent:?}"
        );

        settlements.undisturbed(6);
        settlements.undisturbed(6);
        settlements.repeat(0);
        assert!(settlements.take_all().is_empty());
    }

    #[test]
    fn an_acknowledgement_is_kept_until_the_consumer_has_got_there() {
        let mut settlements = settlements();
        settlements.add((9, 5), "s".into(), Verdict::Ack, Instant::now());
        (0..3).for_each(|_| settlements.undisturbed(8));
        assert!(settlements.has_acknowledged((9, 5)) && !settlements.has_acknowledged((9, 6)));
        (0..2).for_each(|_| settlements.undisturbed(9));
        assert!(!settlements.has_acknowledged((9, 5)));
    }

    #[test]
    fn a_retry_that_comes_early_is_sent_back() {
        let (mut settlements, now) = (settlements(), Instant::now());
        settlements.add((1, 0), "first".into(), Verdict::Retry(SECOND * 100), now);
        settlements.take_all();
        assert!(!settlements.defers((1, 9), &"other".into(), true));
        assert!(settlements.defers((1, 0), &"second".into(), true));
        assert!(words(settlements.take_all())[0].starts_with("second -NAK {"));
    }
}
