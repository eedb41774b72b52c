//! Messages, their payloads, and the forms in which they are stored.

#[cfg(feature = "avro")]
mod avro;
mod codec;
mod headers;
mod history;
mod key;
mod key_value;
mod letter;
mod packed;
mod payload;
mod position;
mod schema;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use bytes::Bytes;

#[cfg(feature = "avro")]
pub use self::avro::Avro;
#[cfg(feature = "json")]
pub use self::codec::Format;
#[cfg(feature = "protobuf")]
pub use self::payload::Proto;
pub use self::{
    codec::Codec,
    headers::{Headers, MESSAGE_ID_HEADER, RETRY_COUNT_HEADER},
    history::History,
    key::{Key, key_hash},
    key_value::KeyValue,
    letter::{Cause, DeadLetter},
    packed::Packed,
    payload::{Encode, Input, Payload, Raw},
    position::Position,
    schema::{Schema, SchemaKind},
};
use crate::one_line;

/// Roughly what allocations add to the bytes that they hold.
const PER_MESSAGE: usize = 192;
/// Its place in the list, and the allocator's least for its name and for its value.
const PER_HEADER: usize = 48 + 2 * 32;

/// A message as a broker carries it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The concrete subject or topic.
    pub subject: Arc<str>,
    /// The undecoded body.
    pub payload: Bytes,
    /// Its headers or properties.
    pub headers: Headers,
    /// Where the broker keeps it.
    pub position: Position,
    /// What few messages have, boxed to keep the others small.
    pub details: Option<Box<Details>>,
}

// With its reference counts it then fits the allocator's fastest size class.
const _: () = assert!(size_of::<Message>() <= 104);

/// The optional parts of a [`Message`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Details {
    /// Where a NATS requester waits for an answer.
    pub reply: Option<String>,
    /// Pulsar's partition key.
    pub key: Option<String>,
    /// Whether `key` is bytes in base64. A key that came as other bytes than UTF-8 is too.
    pub key_is_base64: bool,
    /// Pulsar's ordering key.
    pub ordering_key: Option<Bytes>,
    /// Pulsar's event time, in milliseconds since the Unix epoch.
    pub event_time: Option<u64>,
    /// Whether the producer sent no value, as opposed to an empty one.
    pub null_value: bool,
    /// The schema that the payload was written with.
    pub schema: Option<Schema>,
    /// That schema's version on the topic that the message was first sent to.
    pub schema_version: Option<u64>,
    /// The names and values of the Pulsar properties that are not UTF-8. Among the headers they
    /// have replacement characters.
    pub binary_properties: Vec<(Bytes, Bytes)>,
}

impl Details {
    fn weight(&self) -> usize {
        let texts = [&self.reply, &self.key].into_iter().flatten();
        let ordering_key = self.ordering_key.as_ref().map_or(0, Bytes::len);
        let binary = self.binary_properties.iter();
        let binary = binary.map(|(name, value)| PER_HEADER + name.len() + value.len());
        PER_MESSAGE + texts.map(String::len).chain(binary).sum::<usize>() + ordering_key
    }
}

impl Message {
    /// A message with no headers.
    pub fn new(subject: impl Into<Arc<str>>, payload: impl Into<Bytes>) -> Self {
        Self {
            subject: subject.into(),
            payload: payload.into(),
            headers: Headers::new(),
            position: Position::Nowhere,
            details: None,
        }
    }

    /// Replaces the headers.
    #[must_use]
    pub fn with_headers(mut self, headers: Headers) -> Self {
        self.headers = headers;
        self
    }

    /// Where a NATS requester waits for an answer.
    pub fn reply(&self) -> Option<&str> {
        self.details.as_ref()?.reply.as_deref()
    }

    /// The id that its publisher gave it.
    pub fn id(&self) -> Option<&str> {
        self.headers.get_str(MESSAGE_ID_HEADER)
    }

    /// What orders it by default: Pulsar's ordering key or key, and elsewhere its subject.
    pub fn key(&self) -> Option<&[u8]> {
        let own = self.details.as_ref().and_then(|it| {
            it.ordering_key
                .as_deref()
                .or(it.key.as_ref().map(String::as_bytes))
        });
        match self.position {
            Position::Entry { .. } => own,
            _ => own.or(Some(self.subject.as_bytes())),
        }
    }

    /// The same for a message and its retries. A Core message has no position, and its copies
    /// differ from it only in their headers.
    pub fn identity(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.subject, self.position, &self.payload).hash(&mut hasher);
        hasher.finish()
    }

    /// The schema that it names, if it names one.
    fn writer_schema(&self) -> Result<Option<&Schema>, String> {
        match self
            .details
            .as_ref()
            .map(|it| (&it.schema, it.schema_version))
        {
            Some((Some(schema), _)) => Ok(Some(schema)),
            Some((None, Some(version))) => Err(format!(
                "the broker does not have version {version} of its schema"
            )),
            _ => Ok(None),
        }
    }

    /// The optional parts, made if there are none yet.
    pub fn details_mut(&mut self) -> &mut Details {
        self.details.get_or_insert_default()
    }

    /// Roughly the memory that it takes, in bytes.
    #[inline]
    pub fn weight(&self) -> usize {
        let details = self.details.as_ref().map_or(0, |it| it.weight());
        Self::weight_of(&self.subject, self.headers.iter(), &self.payload) + details
    }

    #[inline]
    pub(crate) fn weight_of<'a>(
        subject: &str,
        headers: impl Iterator<Item = (&'a str, &'a str)>,
        payload: &[u8],
    ) -> usize {
        let headers = headers.map(|(name, value)| PER_HEADER + name.len() + value.len());
        PER_MESSAGE + subject.len() + payload.len() + headers.sum::<usize>()
    }

    /// Names the message for a log line or for health, without its content.
    pub fn label(&self) -> String {
        let subject = one_line(&self.subject, 256);
        match self.position {
            Position::Nowhere => format!("a message on `{subject}`"),
            position => format!("message {position} on `{subject}`"),
        }
    }
}
