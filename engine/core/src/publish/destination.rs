use std::{fmt, sync::Arc};

use crate::one_line;

/// Where a reply or a published message goes.
///
/// A bare string is a subject or topic on the handler's own broker, or on the app's first for a
/// publisher outside any handler. The constructors pick the app's NATS or Pulsar broker.
#[derive(Clone, Debug)]
pub struct Destination {
    pub(super) name: Arc<str>,
    pub(super) kind: Kind,
    pub(super) broker: Option<String>,
    pub(super) fault: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bare,
    Subject,
    Stream,
    Topic,
}

impl Destination {
    /// A NATS Core subject. A message counts as sent once the server has received it.
    pub fn subject(subject: impl Into<Arc<str>>) -> Self {
        Self::new(subject.into(), Kind::Subject)
    }

    /// A NATS subject that a JetStream stream stores. A message counts as sent once it has.
    pub fn stream(subject: impl Into<Arc<str>>) -> Self {
        Self::new(subject.into(), Kind::Stream)
    }

    /// A Pulsar topic. A message counts as sent once the broker has stored it.
    pub fn topic(topic: impl Into<Arc<str>>) -> Self {
        Self::new(topic.into(), Kind::Topic)
    }

    /// Appends one token to a NATS subject. Use it for text from outside: a dot, a wildcard or
    /// white space in it makes the publish fail instead of going elsewhere.
    #[must_use]
    pub fn token(mut self, token: &str) -> Self {
        if token.contains('.') {
            self.fault = Some(format!(
                "the subject token {:?} contains a dot",
                one_line(token, 120)
            ));
        }
        self.name = format!("{}.{token}", self.name).into();
        self
    }

    /// Picks a broker by the name that `name_broker` gave it, where the app has several of a kind.
    #[must_use]
    pub fn on(mut self, broker: impl Into<String>) -> Self {
        self.broker = Some(broker.into());
        self
    }

    /// The subject or topic.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it was given as a bare string.
    #[doc(hidden)]
    pub fn is_bare(&self) -> bool {
        self.kind == Kind::Bare
    }

    fn new(name: Arc<str>, kind: Kind) -> Self {
        Self {
            name,
            kind,
            broker: None,
            fault: None,
        }
    }
}

impl From<&str> for Destination {
    fn from(name: &str) -> Self {
        Self::new(name.into(), Kind::Bare)
    }
}

impl From<String> for Destination {
    fn from(name: String) -> Self {
        Self::new(name.into(), Kind::Bare)
    }
}

impl From<&Destination> for Destination {
    fn from(destination: &Self) -> Self {
        destination.clone()
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&one_line(&self.name, 256))
    }
}
