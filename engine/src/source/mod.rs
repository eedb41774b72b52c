//! What a subscription reads.

mod nats;
#[cfg(feature = "pulsar")]
mod pattern;
mod pulsar;
mod stream;
pub(crate) mod topic;

use std::fmt;

pub(crate) use self::nats::Core;
#[cfg(feature = "nats")]
pub(crate) use self::nats::Start;
#[cfg(any(feature = "asyncapi", feature = "pulsar"))]
pub(crate) use self::pulsar::Topics;
pub use self::{
    nats::{CoreSubject, CoreWildcard, JetStreamSubject},
    pulsar::{PulsarSubscription, SubscriptionType},
    stream::{Retention, Storage, StreamSettings},
};
use crate::subject;

/// What a subscription reads: a [`CoreSubject`], [`CoreWildcard`], [`JetStreamSubject`],
/// [`PulsarSubscription`] or a bare string.
///
/// A bare string is a Core subject on NATS, a topic on Pulsar (read by a subscription named after
/// the app), and a subject with acknowledgements on [`MemoryBroker`](crate::MemoryBroker).
#[derive(Clone, Debug)]
pub struct Source(pub(crate) Kind);

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Bare(String),
    Core(Core),
    JetStream(JetStreamSubject),
    Pulsar(PulsarSubscription),
}

impl Default for Kind {
    fn default() -> Self {
        Self::Bare(String::new())
    }
}

impl Kind {
    /// Whether a message published to `destination` comes to this source.
    pub(crate) fn reads(&self, destination: &str) -> bool {
        match self {
            Self::Bare(pattern) => subject::covers(pattern, destination),
            Self::Core(core) => subject::covers(&core.subject, destination),
            Self::JetStream(source) => source.reads(destination),
            Self::Pulsar(source) => source.reads(destination),
        }
    }

    /// Names what the broker remembers of this source between runs, if it remembers anything.
    pub(crate) fn durable(&self) -> Option<String> {
        match self {
            Self::Bare(_) | Self::Core(_) => None,
            Self::JetStream(source) => Some(format!(
                "durable {:?} of stream {:?}",
                source.durable.as_ref()?,
                source.stream
            )),
            Self::Pulsar(source) => Some(source.to_string()),
        }
    }

    /// Names a durable whose messages the broker would divide between the two sources.
    pub(crate) fn shared_durable(&self, other: &Self) -> Option<String> {
        if let (Self::Pulsar(one), Self::Pulsar(other)) = (self, other)
            && let Some(topic) = one.shared_topic(other)
        {
            return Some(format!("subscription {} of {topic}", one.name));
        }
        self.durable()
            .filter(|it| other.durable().as_ref() == Some(it))
    }

    /// What is wrong with the source itself.
    pub(crate) fn mistakes(&self) -> Vec<String> {
        match self {
            Self::Bare(pattern) => {
                Vec::from_iter(mistake("subject", pattern, subject::check_pattern))
            }
            Self::Core(source) => source.mistakes(),
            Self::JetStream(source) => source.mistakes(),
            Self::Pulsar(source) => source.mistakes(),
        }
    }

    /// What is wrong with `destination` as a place to publish on this source's broker.
    pub(crate) fn destination_mistake(&self, setting: &str, destination: &str) -> Option<String> {
        match self {
            Self::Pulsar(_) => mistake(setting, destination, topic::check),
            _ => mistake(setting, destination, subject::check_literal),
        }
    }
}

fn mistake(what: &str, value: &str, check: fn(&str) -> Result<(), &'static str>) -> Option<String> {
    let fault = check(value).err()?;
    Some(format!(
        "the {what} {:?} {fault}",
        callboard_core::one_line(value, 120)
    ))
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bare(subject) | Self::Core(Core { subject, .. }) => f.write_str(subject),
            Self::JetStream(source) => write!(
                f,
                "{} in stream {}",
                source.subjects.join(", "),
                source.stream
            ),
            Self::Pulsar(source) => source.fmt(f),
        }
    }
}

impl From<&str> for Source {
    fn from(name: &str) -> Self {
        name.to_owned().into()
    }
}

impl From<String> for Source {
    fn from(name: String) -> Self {
        Self(Kind::Bare(name))
    }
}
