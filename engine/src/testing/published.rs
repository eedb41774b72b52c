//! What a test can learn of the messages that the app sent.

use std::{fmt, ops::Deref, sync::Arc};

use callboard_core::one_line;

use crate::{Codec, Message, Payload};

/// Messages that the app has published, oldest first. It derefs to a slice of them.
#[derive(Clone, Debug)]
pub struct Published {
    pub(super) pattern: String,
    pub(super) messages: Vec<Arc<Message>>,
    /// One for each message.
    pub(super) codecs: Vec<Codec>,
}

impl Published {
    /// Asserts how many there are.
    #[track_caller]
    pub fn assert_count(&self, count: usize) -> &Self {
        assert!(self.len() == count, "expected {count} messages, but {self}");
        self
    }

    /// Asserts their [`payloads`](Self::payloads).
    #[track_caller]
    pub fn assert_payloads<T: Payload + PartialEq + fmt::Debug>(&self, expected: &[T]) -> &Self {
        let actual = self.payloads::<T>();
        assert!(actual == expected, "expected {expected:?}, but {self}");
        self
    }

    /// Each payload, in the format of the mount that reads its subject or replies there, or else in
    /// the broker's.
    ///
    /// # Panics
    /// If one is not a `T`.
    #[track_caller]
    pub fn payloads<T: Payload>(&self) -> Vec<T> {
        decode_all(self.iter().zip(&self.codecs), self)
    }
}

#[track_caller]
pub(super) fn decode_all<'a, T: Payload>(
    messages: impl Iterator<Item = (&'a Arc<Message>, &'a Codec)>,
    all: &dyn fmt::Display,
) -> Vec<T> {
    let payloads = messages.map(|(message, codec)| T::decode(message, codec));
    match payloads.collect() {
        Ok(payloads) => payloads,
        Err(error) => panic!("{error}; {all}"),
    }
}

impl Deref for Published {
    type Target = [Arc<Message>];

    fn deref(&self) -> &[Arc<Message>] {
        &self.messages
    }
}

impl fmt::Display for Published {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the app published {} on `{}`", self.len(), self.pattern)?;
        self.iter().try_for_each(|message| {
            let payload = one_line(&String::from_utf8_lossy(&message.payload), 200);
            write!(f, "\n  `{}`: {payload}", message.subject)
        })
    }
}
