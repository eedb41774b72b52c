use std::{fmt, sync::Arc};

use super::ProducerHandle;
use crate::{BrokerError, Schema, one_line};

/// Where a reply or a published message goes.
///
/// A bare string is a subject or topic on the handler's own broker, or on the app's first for a
/// publisher outside any handler. The constructors pick the app's NATS or Pulsar broker.
#[derive(Clone, Debug)]
pub struct Destination {
    pub(super) name: Arc<str>,
    /// `None` for a bare string.
    protocol: Option<&'static str>,
    needs_stream: bool,
    broker: Option<String>,
    fault: Option<String>,
    schema: Option<Schema>,
    is_unkeyed: bool,
}

/// A destination whose broker has been found.
#[derive(Clone, Debug)]
pub struct Address {
    /// The broker's place in the app.
    pub broker: usize,
    /// The subject or topic.
    pub name: Arc<str>,
    /// See [`Outgoing::needs_stream`](super::Outgoing::needs_stream).
    pub needs_stream: bool,
    /// See [`Destination::schema`].
    pub schema: Option<Schema>,
    /// Whether a reply gets the key and the ordering key of its input.
    pub keeps_key: bool,
}

impl Destination {
    /// A NATS Core subject. A message counts as sent once the server has received it.
    pub fn subject(subject: impl Into<Arc<str>>) -> Self {
        Self::with_protocol("nats", subject)
    }

    /// A NATS subject that a JetStream stream stores. A message counts as sent once it has.
    pub fn stream(subject: impl Into<Arc<str>>) -> Self {
        Self {
            needs_stream: true,
            ..Self::subject(subject)
        }
    }

    /// A Pulsar topic. A message counts as sent once the broker has stored it.
    pub fn topic(topic: impl Into<Arc<str>>) -> Self {
        Self::with_protocol("pulsar", topic)
    }

    /// A name at the app's broker of this protocol, for a broker from another crate.
    pub fn with_protocol(protocol: &'static str, name: impl Into<Arc<str>>) -> Self {
        Self::new(name.into(), Some(protocol))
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

    /// Writes messages in the format of `schema`, and declares it to Pulsar.
    #[must_use]
    pub fn schema(mut self, schema: Schema) -> Self {
        self.schema = Some(schema);
        self
    }

    /// Sends replies to Pulsar without the key and the ordering key of their inputs.
    #[must_use]
    pub fn unkeyed(mut self) -> Self {
        self.is_unkeyed = true;
        self
    }

    /// The subject or topic.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it was given as a bare string.
    pub fn is_bare(&self) -> bool {
        self.protocol.is_none()
    }

    /// Whether a stream must confirm what is sent there.
    pub fn needs_stream(&self) -> bool {
        self.needs_stream
    }

    fn new(name: Arc<str>, protocol: Option<&'static str>) -> Self {
        Self {
            name,
            protocol,
            needs_stream: false,
            broker: None,
            fault: None,
            schema: None,
            is_unkeyed: false,
        }
    }
}

impl Address {
    /// Finds the broker for `destination`, preferring `home`.
    pub fn find(
        destination: &Destination,
        brokers: &[ProducerHandle],
        home: usize,
    ) -> Result<Self, BrokerError> {
        if let Some(fault) = &destination.fault {
            return Err(BrokerError::invalid(fault));
        }
        let is_exact =
            |it: &ProducerHandle| destination.protocol.is_none_or(|its| its == it.protocol);
        let serves = |it: &ProducerHandle| is_exact(it) || it.serves_any_protocol;
        let mut exact = (0..brokers.len()).filter(|index| is_exact(&brokers[*index]));
        let broker = match &destination.broker {
            Some(name) => {
                let is_it = |it: &ProducerHandle| it.name.as_ref() == Some(name) && serves(it);
                (brokers.iter().position(is_it))
                    .ok_or_else(|| format!("the app has no broker of that kind named {name:?}"))
            }
            None if brokers.get(home).is_some_and(is_exact) => Ok(home),
            None => match (exact.next(), exact.next()) {
                (Some(only), None) => Ok(only),
                (Some(_), Some(_)) => {
                    Err("the app has several brokers of that kind; name one with `.on(..)`".into())
                }
                (None, _) if brokers.get(home).is_some_and(serves) => Ok(home),
                (None, _) => {
                    Err("the app has no broker of that kind; add one with `with_broker`".into())
                }
            },
        };
        let broker = broker.map_err(BrokerError::invalid)?;
        Ok(Self {
            broker,
            schema: destination.schema.clone(),
            keeps_key: !destination.is_unkeyed && brokers[broker].carries_details(),
            name: destination.name.clone(),
            needs_stream: destination.needs_stream,
        })
    }
}

impl From<&str> for Destination {
    fn from(name: &str) -> Self {
        Self::new(name.into(), None)
    }
}

impl From<String> for Destination {
    fn from(name: String) -> Self {
        Self::new(name.into(), None)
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
