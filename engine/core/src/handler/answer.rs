//! What a handler answers with.

use crate::{Encode, Headers, publish::Destination};

/// A handler's answer. It goes to the mount's `reply_to`, or else to the requester.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply<T>(pub T);

/// A [`Reply`] that can have headers, a key and a destination of its own.
#[derive(Clone, Debug)]
#[must_use = "return it from the handler"]
pub struct Response<T> {
    value: T,
    envelope: Envelope,
}

/// All of a [`Response`] but its value.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Envelope {
    /// See [`Response::to`].
    pub destination: Option<Destination>,
    /// See [`Response::header`].
    pub headers: Headers,
    /// See [`Response::key`].
    pub key: Option<String>,
}

impl<T> Response<T> {
    /// One that is sent as a [`Reply`] would be.
    pub fn new(value: T) -> Self {
        Self {
            value,
            envelope: Envelope::default(),
        }
    }

    /// Sends it here instead. On NATS a bare string is a Core subject, as for a publish, so name a
    /// [`Destination::stream`] if the input must not be acknowledged before a stream has stored it.
    pub fn to(mut self, destination: impl Into<Destination>) -> Self {
        self.envelope.destination = Some(destination.into());
        self
    }

    /// Adds a header (on Pulsar, a property).
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.envelope.headers.append(name.into(), value);
        self
    }

    /// Sets Pulsar's key, in place of the input's key and ordering key. NATS has none, and refuses it.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.envelope.key = Some(key.into());
        self
    }
}

/// What a handler gives on success: `()`, a [`Reply`], a [`Response`], or an `Option` of one.
#[diagnostic::on_unimplemented(
    message = "a handler cannot answer with `{Self}`",
    note = "answer with `()`, or with `Reply(value)` where the value is `serde::Serialize`"
)]
pub trait Answer {
    /// Whether there is ever something to send.
    const IS_REPLY: bool;

    /// Whether it can name a destination of its own.
    const HAS_ENVELOPE: bool = false;

    /// What to send.
    fn value(&self) -> Option<&dyn Encode>;

    /// What is sent with it, and where.
    fn envelope(&self) -> Option<&Envelope> {
        None
    }
}

impl Answer for () {
    const IS_REPLY: bool = false;

    #[inline]
    fn value(&self) -> Option<&dyn Encode> {
        None
    }
}

impl<T: Encode> Answer for Reply<T> {
    const IS_REPLY: bool = true;

    fn value(&self) -> Option<&dyn Encode> {
        Some(&self.0)
    }
}

impl<T: Encode> Answer for Response<T> {
    const IS_REPLY: bool = true;
    const HAS_ENVELOPE: bool = true;

    fn value(&self) -> Option<&dyn Encode> {
        Some(&self.value)
    }

    fn envelope(&self) -> Option<&Envelope> {
        Some(&self.envelope)
    }
}

impl<A: Answer> Answer for Option<A> {
    const IS_REPLY: bool = A::IS_REPLY;
    const HAS_ENVELOPE: bool = A::HAS_ENVELOPE;

    fn value(&self) -> Option<&dyn Encode> {
        self.as_ref()?.value()
    }

    fn envelope(&self) -> Option<&Envelope> {
        self.as_ref()?.envelope()
    }
}
