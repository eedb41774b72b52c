//! As much of JetStream's streams as publishers see, and the positions that readers see.

use std::{collections::HashMap, sync::Arc, time::Duration};

use callboard_core::{
    BrokerError, Message, Position, broker::Source, publish::Receipt, since_epoch,
};
use callboard_nats::subject;
use callboard_pulsar::PulsarSubscription;
use tokio::time::Instant;

/// JetStream's default.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Streams {
    streams: Vec<Stream>,
    entries: u64,
}

#[derive(Default)]
pub(super) struct Stream {
    /// Unknown for one that the app only publishes to.
    name: Option<String>,
    subjects: Vec<String>,
    last: u64,
    last_of_subject: HashMap<Arc<str>, u64>,
    ids: HashMap<String, (u64, Instant)>,
}

impl Streams {
    /// Makes the stream that `source` reads, if it reads one.
    pub(super) fn provide(&mut self, source: &Source) {
        let Some(name) = source.stream() else {
            return;
        };
        for subject in source.addresses() {
            match self
                .streams
                .iter_mut()
                .find(|it| it.name.as_deref() == Some(name))
            {
                Some(stream) => subject::include(&mut stream.subjects, subject.to_owned()),
                None => self
                    .streams
                    .push(Stream::new(Some(name.to_owned()), subject)),
            }
        }
    }

    /// Makes a stream for a subject that has none.
    pub(super) fn provide_for(&mut self, subject: &str) {
        if self.stream_of(subject).is_none() {
            self.streams.push(Stream::new(None, subject));
        }
    }

    /// Appends a message to the stream of its subject, if that has one.
    pub(super) fn store(&mut self, message: &mut Message) -> Result<Receipt, BrokerError> {
        let Some(stream) = self.stream_of(&message.subject) else {
            return Ok(Receipt::default());
        };
        if let Some(sequence) = stream.original_of(message) {
            return Ok(Receipt::stored(sequence, true));
        }
        stream.check_expectations(message)?;
        message.position = stream.append(message);
        Ok(Receipt::stored(stream.last, false))
    }

    /// Gives a stored message the kind of position that a reader of `source` sees.
    pub(super) fn place(&mut self, source: &Source, message: &mut Message) {
        if source.get::<PulsarSubscription>().is_some() {
            self.entries += 1;
            message.position = Position::Entry {
                ledger: 0,
                entry: self.entries,
                partition: -1,
                index: -1,
                published_at: since_epoch().as_millis() as u64,
            };
        } else if source.stream().is_none() {
            message.position = Position::Nowhere;
        }
    }

    pub(super) fn stream_of(&mut self, name: &str) -> Option<&mut Stream> {
        let mut streams = self.streams.iter_mut();
        streams.find(|stream| stream.subjects.iter().any(|it| subject::covers(it, name)))
    }
}

impl Stream {
    fn new(name: Option<String>, subject: &str) -> Self {
        Self {
            name,
            subjects: vec![subject.to_owned()],
            ..Self::default()
        }
    }

    fn original_of(&self, message: &Message) -> Option<u64> {
        let (sequence, stored) = self.ids.get(message.id()?)?;
        (stored.elapsed() < DUPLICATE_WINDOW).then_some(*sequence)
    }

    fn check_expectations(&self, message: &Message) -> Result<(), BrokerError> {
        let of_subject = self.last_of_subject.get(&message.subject).unwrap_or(&0);
        for (what, actual) in [
            ("Stream", self.name.clone()),
            ("Last-Sequence", Some(self.last.to_string())),
            ("Last-Subject-Sequence", Some(of_subject.to_string())),
        ] {
            let header = format!("Nats-Expected-{what}");
            if let (Some(expected), Some(actual)) = (message.headers.get_str(&header), actual)
                && expected != actual
            {
                return Err(BrokerError::refused(format!(
                    "{header} is {expected}, but the stream has {actual}"
                )));
            }
        }
        Ok(())
    }

    fn append(&mut self, message: &Message) -> Position {
        self.last += 1;
        self.last_of_subject
            .insert(message.subject.clone(), self.last);
        if let Some(id) = message.id() {
            if self.ids.len() == self.ids.capacity() {
                self.ids
                    .retain(|_, (_, stored)| stored.elapsed() < DUPLICATE_WINDOW);
            }
            self.ids.insert(id.to_owned(), (self.last, Instant::now()));
        }
        Position::Stream {
            sequence: self.last,
            stored_at: since_epoch().as_nanos() as u64,
            consumer_sequence: 0,
            pending: 0,
        }
    }
}
