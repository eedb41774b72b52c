//! What a subscription reads.

use std::{any::Any, fmt, ops::Deref, sync::Arc};

use super::Parameters;
use crate::{
    one_line,
    settle::{Capabilities, Policy},
};

/// What a subscription reads: a broker's own source type, such as `JetStreamSubject`, or a bare string.
///
/// A bare string is a Core subject on NATS, a topic on Pulsar (read by a subscription named after
/// the app), and a subject with acknowledgements on `MemoryBroker`.
#[derive(Clone, Debug)]
pub struct Source(Arc<dyn BrokerSource>);

/// A broker's own kind of [`Source`]. It displays as it is named in health and in dead letters.
pub trait BrokerSource: Any + fmt::Debug + fmt::Display + Send + Sync {
    /// The [protocol](super::Connect::protocol) of the brokers that can read it.
    fn protocol(&self) -> &'static str;

    /// The subjects, topics or patterns that it names.
    fn addresses(&self) -> Vec<&str>;

    /// Whether a message published to `destination` comes to it.
    fn reads(&self, destination: &str) -> bool;

    /// What the broker will do for it, as far as that is known before subscribing.
    fn capabilities(&self) -> Capabilities {
        Capabilities::KEEPS
    }

    /// Whether a message may have a requester, who gets a reply that has no other destination.
    fn has_requesters(&self) -> bool {
        false
    }

    /// Names what the broker remembers of it between runs, if it remembers anything.
    fn durable(&self) -> Option<String> {
        None
    }

    /// Names a durable whose messages the broker would divide between the two sources.
    fn shared_durable(&self, other: &Source) -> Option<String> {
        self.durable()
            .filter(|it| other.durable().as_ref() == Some(it))
    }

    /// The stream that it reads, for [`Context::stream`](crate::Context::stream).
    fn stream(&self) -> Option<&str> {
        None
    }

    /// The named tokens of its subjects, if it is of a kind that can have any.
    fn parameters(&self) -> Option<&Parameters> {
        None
    }

    /// What is wrong with the source itself, each with its fix.
    fn mistakes(&self) -> Vec<String>;

    /// What is wrong with the destinations that `plan` names, or with its place among its `siblings`.
    fn plan_mistakes(&self, plan: &Plan, siblings: &[Plan]) -> Vec<String>;
}

/// What a broker needs to know of a mount.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The subscription's name, unique within the app.
    pub name: Arc<str>,
    /// What it reads.
    pub source: Source,
    /// Where its dead letters go, instead of the default store.
    pub dead_letter: Option<String>,
    /// Where its retry copies go, instead of the subject that it reads.
    pub out_retry: Option<String>,
    /// Its rules for retries.
    pub policy: Policy,
    /// How much memory messages that wait for a retry may take.
    pub retry_bytes: usize,
    /// Whether it keeps the messages of one key in order.
    pub is_keyed: bool,
    /// Whether its position is in a log, as with `partitions`, an `Entity` or a `Schedule`.
    pub has_log: bool,
    /// The mount's `partitions`.
    pub partitions: Option<u32>,
}

impl Plan {
    /// One with no settings.
    pub fn new(name: Arc<str>, source: Source) -> Self {
        Self {
            name,
            source,
            dead_letter: None,
            out_retry: None,
            policy: Policy::default(),
            retry_bytes: usize::MAX,
            is_keyed: false,
            has_log: false,
            partitions: None,
        }
    }

    /// What `check` finds wrong with the name of its dead-letter destination.
    pub fn dead_letter_mistake(
        &self,
        check: fn(&str) -> Result<(), &'static str>,
    ) -> Option<String> {
        mistake("dead_letter destination", self.dead_letter.as_ref()?, check)
    }
}

/// Words what `check` finds wrong with a name. Its error continues "the `what` `value`".
pub fn mistake(
    what: &str,
    value: &str,
    check: fn(&str) -> Result<(), &'static str>,
) -> Option<String> {
    let fault = check(value).err()?;
    Some(format!("the {what} {:?} {fault}", one_line(value, 120)))
}

impl Source {
    /// The broker's own type, if it is a `T`.
    pub fn get<T: BrokerSource>(&self) -> Option<&T> {
        (&*self.0 as &dyn Any).downcast_ref()
    }

    /// The string, until a broker has [said](super::Connect::source) what it means.
    pub fn as_bare(&self) -> Option<&str> {
        self.get::<Bare>().map(|it| &*it.0)
    }
}

impl Deref for Source {
    type Target = dyn BrokerSource;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl<T: BrokerSource> From<T> for Source {
    fn from(source: T) -> Self {
        Self(Arc::new(source))
    }
}

impl From<&str> for Source {
    fn from(name: &str) -> Self {
        name.to_owned().into()
    }
}

impl From<String> for Source {
    fn from(name: String) -> Self {
        Bare(name).into()
    }
}

#[derive(Debug)]
struct Bare(String);

impl BrokerSource for Bare {
    fn protocol(&self) -> &'static str {
        ""
    }

    fn addresses(&self) -> Vec<&str> {
        vec![&self.0]
    }

    fn reads(&self, destination: &str) -> bool {
        self.0 == destination
    }

    fn mistakes(&self) -> Vec<String> {
        Vec::new()
    }

    fn plan_mistakes(&self, _: &Plan, _: &[Plan]) -> Vec<String> {
        Vec::new()
    }
}

impl fmt::Display for Bare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
