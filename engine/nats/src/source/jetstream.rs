use std::{
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use callboard_core::broker::{BrokerSource, Parameters, Plan, Source, mistake};

use super::{PROTOCOL, Retention, StreamSettings};
use crate::subject;

/// One or more subjects of a JetStream stream, read through a pull consumer with explicit acknowledgements.
#[derive(Clone, Debug)]
pub struct JetStreamSubject {
    /// None covers another.
    pub(crate) subjects: Vec<String>,
    parameters: Parameters,
    pub(crate) stream: String,
    pub(crate) durable: Option<String>,
    pub(crate) ack_wait: Option<Duration>,
    pub(crate) max_ack_pending: Option<u32>,
    /// Of the stream, if that is to be made.
    pub(crate) creates: Option<StreamSettings>,
    #[cfg_attr(not(feature = "client"), allow(dead_code))]
    pub(crate) start: Start,
}

/// Where a new consumer starts.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "client"), allow(dead_code))]
pub(crate) enum Start {
    Earliest,
    Latest,
    Sequence(u64),
    Time(SystemTime),
}

impl JetStreamSubject {
    /// Reads the messages of `stream` that match `subject`, from the earliest.
    pub fn new(subject: impl Into<String>, stream: impl Into<String>) -> Self {
        let mut parameters = Parameters::default();
        Self {
            subjects: vec![parameters.add(subject.into())],
            parameters,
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
        subject::include(&mut self.subjects, self.parameters.add(subject.into()));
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

    /// The `ack_wait` that it names, if it names one.
    pub fn declared_ack_wait(&self) -> Option<Duration> {
        self.ack_wait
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
}

impl fmt::Display for JetStreamSubject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in stream {}", self.subjects.join(", "), self.stream)
    }
}

impl BrokerSource for JetStreamSubject {
    fn protocol(&self) -> &'static str {
        PROTOCOL
    }

    fn addresses(&self) -> Vec<&str> {
        self.subjects.iter().map(String::as_str).collect()
    }

    fn reads(&self, subject: &str) -> bool {
        self.subjects.iter().any(|it| subject::covers(it, subject))
    }

    fn shared_durable(&self, other: &Source) -> Option<String> {
        let is_same = |it: &&Self| (&it.stream, &it.durable) == (&self.stream, &self.durable);
        BrokerSource::durable(other.get().filter(is_same)?)
    }

    fn durable(&self) -> Option<String> {
        Some(format!(
            "durable {:?} of stream {:?}",
            self.durable.as_ref()?,
            self.stream
        ))
    }

    fn stream(&self) -> Option<&str> {
        Some(&self.stream)
    }

    fn parameters(&self) -> Option<&Parameters> {
        Some(&self.parameters)
    }

    fn plan_mistakes(&self, plan: &Plan, _: &[Plan]) -> Vec<String> {
        Vec::from_iter(plan.dead_letter_mistake(subject::check_literal))
    }

    fn mistakes(&self) -> Vec<String> {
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
