//! What a stream's limits do to messages that are not yet handled.
//!
//! An age limit is known beforehand, so a retry that it would cut short becomes a dead letter at
//! once. Other limits strike at any time, and a retry that is due may not be pulled in time. So the
//! feed keeps a copy of each waiting message that is at risk, to make the letter from.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use callboard_core::{
    Message, Outcome, Position, after,
    broker::{Concern, Delivery, Intake, TimeLeft},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    consumer::{Consumer, filters, stored_subjects},
    inquiry,
    leases::{Leases, place},
    samples::{Sample, Samples},
};
use crate::connection::api::limit;

/// How late a retry may be.
const MARGIN: Duration = Duration::from_millis(250);
/// A retry that falls due within this of its expiry is at risk from a pause or a backlog.
const NEAR: Duration = Duration::from_secs(3600);
/// How often a retry is looked for that is due and has not come, and how many at each inquiry.
const LOOK_AGAIN: Duration = Duration::from_secs(5);
const LOOKS_AGAIN: usize = 64;
/// How long health shows that messages were dropped.
const SHOWN: Duration = Duration::from_secs(60);

pub(super) struct Retention {
    stream: Value,
    samples: Samples,
    shown_until: Option<Instant>,
    dropped: u64,
    waiting: BTreeMap<u64, Waiting>,
    room: usize,
    time_left: TimeLeft,
    /// The consumer sequence up to which every delivery is accounted for.
    deliveries: u64,
    /// When one of them was last found to have gone to another replica.
    shared_at: Option<Instant>,
}

struct Waiting {
    due: Instant,
    delivery: Delivery,
    looked_for_at: Option<Instant>,
}

fn reads_all(stream: &Value, consumer: &Consumer) -> bool {
    filters::beyond(
        &[">"],
        &filters::of(consumer.config()),
        &stored_subjects(stream),
    )
    .is_empty()
}

/// Says so if the stream has dropped messages of the consumer's while nobody was reading.
pub(super) fn overtaken_before(consumer: &Consumer) -> Option<String> {
    let (stream, name) = (&consumer.stream_info, &consumer.name);
    let sample = Sample::of(stream, consumer)?;
    let (from, to) = (sample.delivered + 1, sample.first - 1);
    (from <= to && sample.deliveries > 0 && reads_all(stream, consumer)).then(|| {
        format!(
            "stream {:?} dropped messages {from} to {to} before consumer {name:?} had read them",
            consumer.stream
        )
    })
}

impl Retention {
    /// `room` is the memory for copies.
    pub(super) fn new(consumer: &Consumer, room: usize) -> Self {
        Self {
            stream: consumer.stream_info.clone(),
            samples: Samples::default(),
            shown_until: None,
            dropped: 0,
            waiting: BTreeMap::new(),
            room,
            time_left: time_left(&consumer.stream_info),
            deliveries: consumer.deliveries(),
            shared_at: None,
        }
    }

    /// Takes note of a look at the consumer, and at its stream if there is news of that.
    pub(super) fn learn(
        &mut self,
        stream: Option<Value>,
        consumer: &Consumer,
        leases: &Leases,
        intake: &dyn Intake,
    ) {
        if self
            .shown_until
            .take_if(|it| *it <= Instant::now())
            .is_some()
        {
            self.dropped = 0;
            intake.report(Concern::Retention, None);
        }
        let Some(stream) = stream else {
            return;
        };
        let (then, now) = (self.samples.last, Sample::of(&stream, consumer));
        let count = self.samples.add(now, reads_all(&stream, consumer));
        let (source, name) = (&consumer.stream, &consumer.name);
        let cause = match then.zip(now) {
            None => overtaken_before(consumer),
            Some((then, now)) => match count {
                0 => (now.is_overtaken_since(&then) && self.dropped == 0 && stream["config"]["retention"] == "limits").then(|| {
                    format!("stream {source:?} is dropping messages ahead of consumer {name:?}, which has a backlog; those on its subjects are lost")
                }),
                count => {
                    self.dropped += count;
                    Some(format!(
                        "stream {source:?} has dropped {} or more messages before consumer {name:?} had read them",
                        self.dropped
                    ))
                }
            },
        };
        let is_here = |it: &u64| self.waiting.contains_key(it) || leases.has_sequence(*it);
        self.samples.forget_own(is_here);
        let is_plain = stream["config"]["retention"] == "limits" && reads_all(&stream, consumer);
        let unfinished = self.samples.dropped_unfinished.take().filter(|_| is_plain);
        let cause = cause.or(unfinished.map(|sequence| {
            format!(
                "stream {source:?} has dropped message {sequence}, which consumer {name:?} had not \
                 finished; unless another replica had it or its copy, it is lost"
            )
        }));
        cause.into_iter().for_each(|it| self.report(it, intake));
        self.time_left = time_left(&stream);
        intake.set_time_left(self.time_left.clone());
        self.stream = stream;
    }

    /// Has health show a loss for a while.
    pub(super) fn report(&mut self, cause: String, intake: &dyn Intake) {
        self.shown_until = Some(Instant::now() + SHOWN);
        intake.report(Concern::Retention, Some(cause));
    }

    /// The consumer is another one.
    pub(super) fn forget(&mut self, consumer: &Consumer) {
        self.samples = Samples::starting_at(Sample::of(&self.stream, consumer));
        self.deliveries = consumer.deliveries();
        self.take_where(|_, _| true);
    }

    /// Whether it can drop a message that is newer than others that it keeps.
    fn drops_between(&self) -> bool {
        let config = &self.stream["config"];
        config["allow_rollup_hdrs"] == true
            || (limit(config, "max_msgs_per_subject").is_some()
                && config["discard_new_per_subject"] != true)
    }

    /// Notes that `delivery` is left to the stream for `delay`.
    pub(super) fn watch(&mut self, delivery: &Delivery, delay: Duration) {
        let config = &self.stream["config"];
        let is_limited = ["max_msgs", "max_bytes"]
            .iter()
            .any(|it| limit(config, it).is_some());
        let may_drop =
            config.is_null() || (is_limited && config["discard"] == "old") || self.drops_between();
        let may_drop = may_drop
            || (self.time_left)(&delivery.message)
                .is_some_and(|left| left.saturating_sub(delay) < NEAR);
        let sequence = place(delivery.message.position).0;
        self.release(sequence);
        let Some(room) = self
            .room
            .checked_sub(delivery.message.weight())
            .filter(|_| may_drop)
        else {
            return;
        };
        self.room = room;
        let mut message = Message::clone(&delivery.message);
        // A payload keeps all of its read buffer alive.
        message.payload = Bytes::copy_from_slice(&message.payload);
        let mut copy = Delivery::new(message, 0, delivery.attempt);
        copy.history.clone_from(&delivery.history);
        let waiting = Waiting {
            due: after(Instant::now(), delay),
            delivery: copy,
            looked_for_at: None,
        };
        self.waiting.insert(sequence, waiting);
    }

    /// Notes that the consumer has made `deliveries`, of which `own` are new and came to this feed.
    #[inline]
    pub(super) fn count(&mut self, deliveries: u64, own: u64) {
        if deliveries > self.deliveries + own {
            self.shared_at = Some(Instant::now());
        }
        self.deliveries = self.deliveries.max(deliveries);
    }

    /// The message has come again.
    pub(super) fn release(&mut self, sequence: u64) {
        let copy = self.waiting.remove(&sequence);
        self.room += copy.map_or(0, |it| it.delivery.message.weight());
    }

    /// The waiting messages that are due or about to be, and could be missing from between others.
    pub(super) fn look_for(&mut self) -> Vec<u64> {
        if !self.drops_between() {
            return Vec::new();
        }
        let (now, mut repeats) = (Instant::now(), 0..LOOKS_AGAIN);
        let near =
            (self.waiting.iter_mut()).filter(|(_, it)| it.due <= now + inquiry::INTERVAL * 3 / 2);
        let wanted = near.filter_map(|(sequence, it)| {
            let is_due = it
                .looked_for_at
                .is_none_or(|it| now - it >= LOOK_AGAIN && repeats.next().is_some());
            is_due
                .then(|| it.looked_for_at = Some(now))
                .map(|()| *sequence)
        });
        wanted.collect()
    }

    /// The waiting messages that the stream no longer has, each with its defect.
    pub(super) fn take_dropped(
        &mut self,
        consumer: &Consumer,
        mut missing: Vec<u64>,
    ) -> Vec<Delivery> {
        missing.sort_unstable();
        let first = self.samples.last.map_or(0, |it| it.first);
        // Redeliveries come first, so a replica that has pulled since has it, and may be done with it.
        let shared_at = self.shared_at;
        self.take_where(|_, it| shared_at >= Some(it.due));
        // To a user who cannot see the stream, it shows in the ack floor alone.
        let floor = if self.stream.is_null() {
            consumer.ack_floor
        } else {
            0
        };
        let is_gone = |sequence, _: &_| {
            sequence < first || sequence <= floor || missing.binary_search(&sequence).is_ok()
        };
        let mut dropped = self.take_where(is_gone);
        (dropped.iter_mut()).for_each(|it| it.defect = Some(Box::new(Outcome::Expired)));
        dropped
    }

    fn take_where(&mut self, is_taken: impl Fn(u64, &Waiting) -> bool) -> Vec<Delivery> {
        let taken = self
            .waiting
            .extract_if(.., |sequence, it| is_taken(*sequence, it));
        let taken: Vec<_> = taken.map(|(_, it)| it.delivery).collect();
        self.room += taken.iter().map(|it| it.message.weight()).sum::<usize>();
        taken
    }
}

/// Ages are by the server's clock.
fn time_left(stream: &Value) -> TimeLeft {
    let clock = || UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i128;
    let theirs = stream["ts"]
        .as_str()
        .and_then(|it| it.parse::<Timestamp>().ok());
    let lead = theirs.map_or(0, |it| it.as_nanosecond() - clock());
    let max_age = limit(&stream["config"], "max_age").map(Duration::from_nanos);
    let has_ttl = stream.is_null() || stream["config"]["allow_msg_ttl"] == true;
    Arc::new(move |message| {
        let Position::Stream { stored_at, .. } = message.position else {
            return None;
        };
        let life = match message.headers.get_str("Nats-TTL").filter(|_| has_ttl) {
            Some(ttl) if ttl.eq_ignore_ascii_case("never") => None,
            own => own.and_then(ttl).into_iter().chain(max_age).min(),
        };
        let age = (clock() + lead - i128::from(stored_at))
            .try_into()
            .unwrap_or(0);
        Some(life?.saturating_sub(Duration::from_nanos(age) + MARGIN))
    })
}

/// Seconds, or a duration such as `1h30m`.
fn ttl(text: &str) -> Option<Duration> {
    let ttl = text
        .parse()
        .map(SignedDuration::from_secs)
        .or_else(|_| text.parse());
    Duration::try_from(ttl.ok()?)
        .ok()
        .filter(|it| !it.is_zero())
}
