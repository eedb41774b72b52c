use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{Kind, Retention, Source, StreamSettings, mistake};
use crate::subject;

/// One NATS Core subject. Core keeps nothing: a retry is a copy, published here after its delay.
#[derive(Clone, Debug)]
pub struct CoreSubject(Core);

/// The NATS Core subjects that match a pattern. Its mount must name where retries go, with
/// [`out_retry`](crate::Mount::out_retry).
///
/// A pattern that begins with a wildcard skips the protocol's own subjects, which begin with `_`
/// or `$`.
#[derive(Clone, Debug)]
pub struct CoreWildcard(Core);

#[derive(Clone, Debug)]
pub(crate) struct Core {
    pub(crate) subject: String,
    pub(crate) is_wildcard: bool,
    pub(crate) group: Option<String>,
}

impl CoreSubject {
    /// Reads `subject`.
    pub fn new(subject: impl Into<String>) -> Self {
        Self(Core {
            subject: subject.into(),
            is_wildcard: false,
            group: None,
        })
    }

    /// Shares the messages among the group's members. Without one, each replica gets them all.
    #[must_use]
    pub fn queue_group(mut self, group: impl Into<String>) -> Self {
        self.0.group = Some(group.into());
        self
    }
}

impl CoreWildcard {
    /// Reads what matches `pattern`, where `*` stands for one token and a final `>` for the rest.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self(Core {
            subject: pattern.into(),
            is_wildcard: true,
            group: None,
        })
    }

    /// Shares the messages among the group's members. Without one, each replica gets them all.
    #[must_use]
    pub fn queue_group(mut self, group: impl Into<String>) -> Self {
        self.0.group = Some(group.into());
        self
    }
}

impl Core {
    pub(crate) fn bare(subject: String) -> Self {
        Self {
            is_wildcard: subject::has_wildcard(&subject),
            subject,
            group: None,
        }
    }

    pub(super) fn mistakes(&self) -> Vec<String> {
        let check = match self.is_wildcard {
            true => subject::check_pattern,
            false => check_one_subject,
        };
        let subject = mistake("subject", &self.subject, check);
        let group = self
            .group
            .as_ref()
            .and_then(|it| mistake("queue group", it, subject::check_literal));
        subject.into_iter().chain(group).collect()
    }
}

fn check_one_subject(subject: &str) -> Result<(), &'static str> {
    subject::check_pattern(subject)?;
    match subject::has_wildcard(subject) {
        true => Err("has a wildcard; use `CoreWildcard::new` for it"),
        false => Ok(()),
    }
}

/// One or more subjects of a JetStream stream, read through a pull consumer with explicit acknowledgements.
#[derive(Clone, Debug)]
pub struct JetStreamSubject {
    /// None covers another.
    pub(crate) subjects: Vec<String>,
    pub(crate) stream: String,
    pub(crate) durable: Option<String>,
    pub(crate) ack_wait: Option<Duration>,
    pub(crate) max_ack_pending: Option<u32>,
    /// Of the stream, if that is to be made.
    pub(crate) creates: Option<StreamSettings>,
    #[cfg_attr(not(feature = "nats"), allow(dead_code))]
    pub(crate) start: Start,
}

/// Where a new consumer starts.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "nats"), allow(dead_code))]
pub(crate) enum Start {
    Earliest,
    Latest,
    Sequence(u64),
    Time(SystemTime),
}

impl JetStreamSubject {
    /// Reads the messages of `stream` that match `subject`, from the earliest.
    pub fn new(subject: impl Into<String>, stream: impl Into<String>) -> Self {
        Self {
            subjects: vec![subject.into()],
            stream: stream.into(),
            durable: None,
            ack_wait: None,
            max_ack_pending: None,
            creates: None,
            start: Start::Earliest,
        }
    }

    /// Reads the messages that match `subject` too, through the same consumer and in the stream's order.
    #[must_use]
    pub fn and_subject(mut self, subject: impl Into<String>) -> Self {
        subject::include(&mut self.subjects, subject.into());
        self
    }

    /// Names the consumer, so that the server keeps its place between runs and replicas share it.
    /// Without a name, each run makes a new consumer, and an interest stream is refused.
    #[must_use]
    pub fn durable(mut self, name: impl Into<String>) -> Self {
        self.durable = Some(name.into());
        self
    }

    /// How soon the server redelivers the messages of a service that died: 30 s unless set, and at
    /// least 100 ms. It does not limit a handler, whose lease is renewed.
    #[must_use]
    pub fn ack_wait(mut self, wait: Duration) -> Self {
        self.ack_wait = Some(wait);
        self
    }

    /// Limits the unsettled messages of all replicas together, those that wait for a retry
    /// included. A new consumer otherwise gets the highest limit that the server allows.
    #[must_use]
    pub fn max_ack_pending(mut self, messages: u32) -> Self {
        self.max_ack_pending = Some(messages);
        self
    }

    /// Starts a new consumer after what the stream already holds. An existing one keeps its place.
    #[must_use]
    pub fn start_at_latest(self) -> Self {
        Self {
            start: Start::Latest,
            ..self
        }
    }

    /// Starts a new consumer at this stream sequence. An existing one keeps its place.
    #[must_use]
    pub fn start_at_sequence(self, sequence: u64) -> Self {
        Self {
            start: Start::Sequence(sequence.max(1)),
            ..self
        }
    }

    /// Starts a new consumer at the first message stored at or after `time`. An existing one keeps
    /// its place.
    #[must_use]
    pub fn start_at_time(self, time: SystemTime) -> Self {
        Self {
            start: Start::Time(time),
            ..self
        }
    }

    /// Makes the stream if it is missing, with the subjects that this app reads from it, and with
    /// three replicas where the cluster has them.
    #[must_use]
    pub fn create_stream(self) -> Self {
        self.create_stream_with(StreamSettings::new())
    }

    /// Like [`create_stream`](Self::create_stream), with settings of your own.
    #[must_use]
    pub fn create_stream_with(mut self, settings: StreamSettings) -> Self {
        self.creates = Some(settings);
        self
    }

    pub(crate) fn reads(&self, subject: &str) -> bool {
        self.subjects.iter().any(|it| subject::covers(it, subject))
    }

    /// What is wrong with reading a stream of interest retention.
    pub(crate) fn interest_mistake(&self) -> Option<String> {
        self.durable.is_none().then(|| {
            format!(
                "stream {:?} has interest retention, so what this run leaves unhandled would be \
                 deleted with its consumer; name that with `.durable(..)`",
                self.stream
            )
        })
    }

    fn overlap_mistake(&self) -> Option<String> {
        self.subjects.iter().enumerate().find_map(|(index, one)| {
            let mut earlier = self.subjects[..index].iter();
            let other = earlier.find(|it| subject::overlap(it, one))?;
            Some(format!(
                "the subjects {other:?} and {one:?} overlap, which a consumer does not allow; \
                 name one that covers both"
            ))
        })
    }

    pub(super) fn mistakes(&self) -> Vec<String> {
        let too_short = self
            .ack_wait
            .filter(|wait| *wait < Duration::from_millis(100));
        // The server counts nanoseconds since 1970 in 63 bits.
        let storable = UNIX_EPOCH..=UNIX_EPOCH + Duration::from_nanos(i64::MAX as u64);
        let is_out_of_range = matches!(self.start, Start::Time(time) if !storable.contains(&time));
        let mistakes = [
            is_out_of_range.then(|| {
                "start_at_time(..) is before 1970 or after 2262; check the time's unit".into()
            }),
            self.overlap_mistake(),
            (self.creates.as_ref())
                .filter(|it| it.retention == Retention::Interest)
                .and_then(|_| self.interest_mistake()),
            mistake("stream name", &self.stream, subject::check_name),
            self.durable
                .as_ref()
                .and_then(|it| mistake("durable name", it, subject::check_name)),
            too_short.map(|wait| {
                format!("ack_wait({wait:?}) leaves no time to renew a lease; use 100 ms or more")
            }),
            (self.max_ack_pending == Some(0))
                .then(|| "max_ack_pending(0) lets nothing through; use 1 or more".into()),
        ];
        let subjects = self.subjects.iter();
        let subjects = subjects.map(|it| mistake("subject", it, subject::check_pattern));
        let settings = self.creates.iter().flat_map(StreamSettings::mistakes);
        subjects.chain(mistakes).flatten().chain(settings).collect()
    }
}

impl From<CoreSubject> for Source {
    fn from(source: CoreSubject) -> Self {
        Self(Kind::Core(source.0))
    }
}

impl From<CoreWildcard> for Source {
    fn from(source: CoreWildcard) -> Self {
        Self(Kind::Core(source.0))
    }
}

impl From<JetStreamSubject> for Source {
    fn from(source: JetStreamSubject) -> Self {
        Self(Kind::JetStream(source))
    }
}
