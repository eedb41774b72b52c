//! A memory broker in a real one's place, with as much of JetStream's streams as publishers see.

use std::{collections::HashMap, sync::Arc, time::Duration};

use callboard_core::{
    Packed,
    publish::{InFlight, Outgoing, Receipt, Sender},
    since_epoch,
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{MemoryBroker, Message, Position, broker::Family, source::Kind, subject};

/// JetStream's default.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct StandIn {
    pub(super) broker: MemoryBroker,
    pub(super) family: Family,
    pub(super) storage: Arc<Mutex<Storage>>,
}

#[derive(Default)]
pub(super) struct Storage {
    streams: Vec<Stream>,
    entries: u64,
    /// By subscription, the pending Core retries of an app that has stopped.
    pub(super) copies: HashMap<Arc<str>, Vec<(Instant, Packed)>>,
}

#[derive(Default)]
struct Stream {
    /// Unknown for one that the app only publishes to.
    name: Option<String>,
    subjects: Vec<String>,
    last: u64,
    last_of_subject: HashMap<Arc<str>, u64>,
    ids: HashMap<String, (u64, Instant)>,
}

impl StandIn {
    /// Makes the stream that `source` reads, if it reads one.
    pub(super) fn provide(&self, source: &Kind) {
        let Kind::JetStream(source) = source else {
            return;
        };
        let streams = &mut self.storage.lock().streams;
        let name = Some(source.stream.clone());
        for subject in &source.subjects {
            match streams.iter_mut().find(|stream| stream.name == name) {
                Some(stream) => stream.subjects.push(subject.clone()),
                None => streams.push(Stream::new(name.clone(), subject)),
            }
        }
    }

    pub(super) fn is_streamed(&self, subject: &str) -> bool {
        self.storage.lock().stream_of(subject).is_some()
    }

    /// Gives a message the kind of position that a reader of `source` sees.
    pub(super) fn place(&self, source: &Kind, message: &mut Arc<Message>) {
        let mut storage = self.storage.lock();
        let position = match (source, message.position) {
            (Kind::JetStream(_), Position::Stream { .. })
            | (Kind::Pulsar(_), Position::Entry { .. })
            | (Kind::Bare(_) | Kind::Core(_), Position::Nowhere) => return,
            (Kind::Bare(_) | Kind::Core(_), _) => Position::Nowhere,
            // A dead letter, or another message that has come past the sender.
            (Kind::JetStream(_), _) => storage
                .stream_of(&message.subject)
                .map_or(Position::Nowhere, |stream| stream.append(message)),
            (Kind::Pulsar(_), _) => {
                storage.entries += 1;
                Position::Entry {
                    ledger: 0,
                    entry: storage.entries,
                    partition: -1,
                    index: -1,
                    published_at: since_epoch().as_millis() as u64,
                }
            }
        };
        Arc::make_mut(message).position = position;
    }

    fn publish(&self, outgoing: Outgoing) -> Result<Receipt, String> {
        let Outgoing {
            mut message,
            needs_stream,
            delay,
            ..
        } = outgoing;
        let has_key = message.details.as_ref().is_some_and(|it| it.key.is_some());
        match self.family {
            Family::Nats if has_key || delay.is_some() => {
                return Err("NATS messages have no key and no delay".to_owned());
            }
            Family::Pulsar if needs_stream => return Err("Pulsar has no streams".to_owned()),
            _ => {}
        }
        let mut storage = self.storage.lock();
        if needs_stream && storage.stream_of(&message.subject).is_none() {
            storage.streams.push(Stream::new(None, &message.subject));
        }
        let mut receipt = Receipt::default();
        if let Some(stream) = storage.stream_of(&message.subject) {
            if let Some(sequence) = stream.original_of(&message) {
                return Ok(Receipt::stored(sequence, true));
            }
            stream.check_expectations(&message)?;
            message.position = stream.append(&message);
            if needs_stream {
                receipt = Receipt::stored(stream.last, false);
            }
        }
        self.broker.publish_after(message, delay).map(|()| receipt)
    }
}

impl Sender for StandIn {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let receipts = batch.into_iter().map(|it| self.publish(it)).collect();
        Box::pin(async { InFlight(async { receipts }.boxed_local()) })
    }

    fn request(&self, request: Message) -> LocalBoxFuture<'static, Result<Message, String>> {
        self.broker.request(request)
    }
}

impl Storage {
    fn stream_of(&mut self, name: &str) -> Option<&mut Stream> {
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

    fn check_expectations(&self, message: &Message) -> Result<(), String> {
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
                return Err(format!(
                    "{header} is {expected}, but the stream has {actual}"
                ));
            }
        }
        Ok(())
    }

    fn append(&mut self, message: &Message) -> Position {
        self.last += 1;
        self.last_of_subject
            .insert(message.subject.clone(), self.last);
        if let Some(id) = message.id() {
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
