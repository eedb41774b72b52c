use std::{fmt, time::Duration};

use callboard_core::{MAX_DELAY, settle::Abilities};

use super::{Kind, Source, mistake};

/// A named subscription to a Pulsar topic.
#[derive(Clone, Debug)]
pub struct PulsarSubscription {
    pub(crate) topic: String,
    pub(crate) name: String,
    pub(crate) ack_timeout: Option<Duration>,
    pub(crate) subscription_type: SubscriptionType,
}

/// How a Pulsar subscription spreads messages over its consumers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SubscriptionType {
    /// Any consumer gets any message.
    #[default]
    Shared,
    /// One consumer gets all messages of a key.
    KeyShared,
    /// One consumer gets everything, and the others stand by.
    Failover,
    /// One consumer gets everything, and the others are refused.
    Exclusive,
}

impl PulsarSubscription {
    /// Reads `topic` as the subscription `name`. A new one starts at the earliest message.
    pub fn new(topic: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            topic: topic.into(),
            name: name.into(),
            ack_timeout: None,
            subscription_type: SubscriptionType::default(),
        }
    }

    /// Cancels a handler that has held a message this long, and has the broker deliver it again.
    /// A `retry_after` must be shorter. There is no default.
    #[must_use]
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.ack_timeout = Some(timeout.min(MAX_DELAY));
        self
    }

    /// [`Shared`](SubscriptionType::Shared) unless set.
    #[must_use]
    pub fn subscription_type(mut self, subscription_type: SubscriptionType) -> Self {
        self.subscription_type = subscription_type;
        self
    }

    pub(crate) fn abilities(&self) -> Abilities {
        Abilities {
            ack_timeout: self.ack_timeout,
            default_timeout: self.ack_timeout,
            ..Abilities::KEEPS
        }
    }

    pub(super) fn reads(&self, topic: &str) -> bool {
        self.topic == topic
    }

    pub(super) fn mistakes(&self) -> Vec<String> {
        let is_zero = self.ack_timeout.is_some_and(|timeout| timeout.is_zero());
        let mistakes = [
            mistake("topic", &self.topic, check_topic),
            mistake("subscription name", &self.name, check_topic),
            is_zero.then(|| "ack_timeout(0) cancels every call; use a longer one, or none".into()),
        ];
        mistakes.into_iter().flatten().collect()
    }
}

pub(super) fn check_topic(topic: &str) -> Result<(), &'static str> {
    if topic.is_empty() {
        Err("is empty")
    } else {
        Ok(())
    }
}

impl fmt::Display for PulsarSubscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "subscription {} of {}", self.name, self.topic)
    }
}

impl From<PulsarSubscription> for Source {
    fn from(source: PulsarSubscription) -> Self {
        Self(Kind::Pulsar(source))
    }
}
