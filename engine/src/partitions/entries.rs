//! What the entries of a partition's table mean. The first byte of a key gives its kind, and all
//! values are MessagePack.

use std::{borrow::Cow, num::NonZeroU64};

use bytes::Bytes;
use callboard_core::{BrokerError, History, Message, Schema, SchemaKind, broker::Offset};
use serde::{Deserialize, Serialize};

use super::log::damaged;

/// An entity's key, and its state.
pub(crate) const STATE: u8 = b's';
/// A [`reminder_key`], and its [`Reminder`].
pub(crate) const REMINDER: u8 = b'r';
/// A key's hash, and its [`OpenKey`].
pub(super) const OPEN: u8 = b'k';
/// The number of the first of one commit's outputs, and each of them with its key's hash.
pub(super) const OUTPUTS: u8 = b'o';
/// Another log's id, and which of its outputs have come.
pub(super) const SENDER: u8 = b'f';
/// The offset of an output that came a second time.
pub(super) const REPEAT: u8 = b'd';
/// The position of a dead letter's message, and when it was replayed, if it was.
pub(super) const LETTER: u8 = b'l';
/// Alone. It is there while the owner of a mount with a cap is at work, and has its noted runs.
/// See `progress::suspects`.
pub(super) const WATCH: u8 = b'w';
/// Alone. After an import, the inputs beyond the position that the states hold already.
/// See `positions`.
pub(super) const IMPORTED: u8 = b'i';

pub(crate) fn key(kind: u8, rest: impl AsRef<[u8]>) -> Vec<u8> {
    [&[kind], rest.as_ref()].concat()
}

/// The number that follows a key's kind.
pub(super) fn number<const N: usize>(key: &[u8]) -> Result<[u8; N], BrokerError> {
    key[1..]
        .try_into()
        .map_err(|_| damaged("a key cannot be read"))
}

/// With the entity's length first, so that an empty `name` gives what all its reminders start with.
pub(crate) fn reminder_key(entity: &[u8], name: &str) -> Vec<u8> {
    let length = (entity.len() as u16).to_be_bytes();
    [&[REMINDER], &length[..], entity, name.as_bytes()].concat()
}

/// The entity and the name.
pub(crate) fn split_reminder_key(key: &[u8]) -> (&[u8], &[u8]) {
    let (length, rest) = key[1..].split_first_chunk().unwrap_or((&[0; 2], &[]));
    let length = u16::from_be_bytes(*length).into();
    rest.split_at_checked(length).unwrap_or((rest, &[]))
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(value).expect("our own types can always be written")
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, BrokerError> {
    rmp_serde::from_slice(bytes).map_err(|_| damaged("an entry cannot be read"))
}

/// Not from the thread's generator, which a test may have seeded.
pub(crate) fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

/// Times are stored as nanoseconds since the Unix epoch.
pub(crate) fn now() -> u64 {
    callboard_core::since_epoch().as_nanos() as u64
}

pub(crate) fn in_future(wait: std::time::Duration) -> u64 {
    now().saturating_add(u64::try_from(wait.as_nanos()).unwrap_or(u64::MAX))
}

/// Which input this is, and its place in its key's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Place {
    /// A message's own. For any other input, how far the source had been read when it came.
    pub(super) offset: Offset,
    /// The id of a reminder or a replay, and 0 for a message of the source.
    pub(super) local: u64,
}

impl Place {
    pub(super) fn is_local(self) -> bool {
        self.local != 0
    }

    /// A reminder gets another offset after a restore.
    pub(super) fn is(self, other: Self) -> bool {
        self.identity() == other.identity()
    }

    /// What stays the same through a restore.
    pub(super) fn identity(self) -> Self {
        let offset = if self.is_local() { 0 } else { self.offset };
        Self { offset, ..self }
    }
}

/// A key that is not done with everything through the position.
#[derive(Serialize, Deserialize)]
pub(super) struct OpenKey<'a> {
    /// Its messages after this offset are still to run.
    pub(super) after: Option<Offset>,
    pub(super) retry: Option<Cow<'a, Retry>>,
}

/// The input that a key waits for.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Retry {
    pub(super) place: Place,
    pub(super) attempt: u32,
    pub(super) due: u64,
    /// As JSON, which leaves out what is empty.
    pub(super) history: Option<String>,
}

impl Retry {
    pub(super) fn history(&self) -> Option<Box<History>> {
        History::from_json(self.history.as_ref()?.as_bytes()).map(Box::new)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reminder<'a> {
    pub(crate) id: u64,
    pub(crate) due: u64,
    pub(crate) message: Stored<'a>,
}

/// A message that an entity has sent.
#[derive(Serialize, Deserialize)]
pub(crate) struct Output<'a> {
    pub(crate) key: NonZeroU64,
    /// Unless it is the subscription's own.
    pub(crate) broker: Option<Broker>,
    pub(crate) needs_stream: bool,
    pub(crate) message: Stored<'a>,
}

/// One of the app's brokers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Broker {
    /// See [`Router::broker_name`](callboard_core::publish::Router::broker_name).
    Name(String),
    /// Its place in the app. It is only read.
    Place(usize),
}

/// A message, less its position.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stored<'a> {
    subject: Cow<'a, str>,
    headers: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    payload: Bytes,
    details: Option<Box<StoredDetails>>,
}

#[derive(Serialize, Deserialize)]
struct StoredDetails {
    key: Option<String>,
    key_is_base64: bool,
    ordering_key: Option<Bytes>,
    event_time: Option<u64>,
    null_value: bool,
    /// Its kind's code, its definition and its properties.
    schema: Option<(i32, Bytes, Properties)>,
}

type Properties = Vec<(String, String)>;

impl<'a> From<&'a Message> for Stored<'a> {
    fn from(message: &'a Message) -> Self {
        let details = message.details.as_ref().map(|it| StoredDetails {
            key: it.key.clone(),
            key_is_base64: it.key_is_base64,
            ordering_key: it.ordering_key.clone(),
            event_time: it.event_time,
            null_value: it.null_value,
            schema: (it.schema.as_ref()).map(|it| {
                (
                    it.kind().code(),
                    it.definition().clone(),
                    it.properties().into(),
                )
            }),
        });
        let headers = message.headers.iter();
        Self {
            subject: (*message.subject).into(),
            headers: headers.map(|it| (it.0.into(), it.1.into())).collect(),
            payload: message.payload.clone(),
            details: details.map(Box::new),
        }
    }
}

impl From<Stored<'_>> for Message {
    fn from(stored: Stored) -> Self {
        let mut message = Message::new(stored.subject, stored.payload);
        for (name, value) in stored.headers {
            message.headers.append(name.into_owned(), value);
        }
        if let Some(from) = stored.details {
            let to = message.details_mut();
            (to.key, to.key_is_base64) = (from.key, from.key_is_base64);
            (to.ordering_key, to.event_time) = (from.ordering_key, from.event_time);
            to.null_value = from.null_value;
            to.schema = from.schema.map(|(kind, definition, properties)| {
                Schema::stored(SchemaKind::from_code(kind), definition, properties, None)
            });
        }
        message
    }
}
