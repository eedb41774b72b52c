//! What a subscription reads. It builds without the client.

#[cfg(feature = "client")]
mod pattern;
pub(crate) mod topic;

use std::{fmt, time::Duration};

use callboard_core::{
    MAX_DELAY,
    broker::{BrokerSource, Plan, Source, mistake},
    settle::Capabilities,
};

pub(crate) const PROTOCOL: &str = "pulsar";

/// On the letter of an unreadable entry: its `MessageMetadata` in base64, less the properties. It
/// says how the bytes were compressed, batched, chunked or encrypted.
pub const METADATA_HEADER: &str = "x-callboard-pulsar-metadata";

/// A named subscription to Pulsar topics.
///
/// A topic is named in full, as `persistent://tenant/namespace/orders`, or as just `orders` in
/// `public/default`. All partitions of a partitioned topic are read.
#[derive(Clone, Debug)]
pub struct PulsarSubscription {
    pub(crate) topics: Topics,
    pub(crate) name: String,
    pub(crate) ack_timeout: Option<Duration>,
    subscription_type: Option<SubscriptionType>,
    pub(crate) starts_at_latest: bool,
    pub(crate) max_message_bytes: usize,
    #[cfg(feature = "client")]
    pub(crate) key_hash: crate::KeyHash,
}

#[derive(Clone, Debug)]
pub(crate) enum Topics {
    Named(Vec<String>),
    #[cfg(feature = "client")]
    Matching(pattern::Pattern),
}

/// How a Pulsar subscription spreads messages over its consumers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SubscriptionType {
    /// Any consumer gets any message.
    #[default]
    Shared,
    /// One consumer gets all messages of a key, unless a producer batches across keys.
    KeyShared,
    /// One consumer gets everything, and the others stand by.
    Failover,
    /// One consumer gets everything, and the others are refused.
    Exclusive,
}

impl PulsarSubscription {
    /// The subscription that is made on every dead-letter topic, so that the broker keeps the
    /// letters until someone acknowledges them there.
    pub const DEAD_LETTERS: &str = "callboard-dead-letters";

    /// Reads `topic` as the subscription `name`. A new one starts at the earliest message.
    pub fn new(topic: impl Into<String>, name: impl Into<String>) -> Self {
        Self::topics([topic], name)
    }

    /// Reads each of `topics` as the subscription `name`.
    pub fn topics(
        topics: impl IntoIterator<Item = impl Into<String>>,
        name: impl Into<String>,
    ) -> Self {
        let topics = topics.into_iter().map(Into::into).collect();
        Self::of(Topics::Named(topics), name.into())
    }

    /// Reads every topic of one namespace whose whole name matches a regular expression, as in
    /// `orders-.*` or `persistent://shop/eu/orders-.*`. Later topics are read from their start.
    ///
    /// It skips names that end in `-DLQ`, unless the pattern has `DLQ` in it, and likewise those
    /// of the form `<topic>-<subscription>-RETRY`. It never reads its own letters or any notes.
    #[cfg(feature = "client")]
    pub fn pattern(pattern: impl Into<String>, name: impl Into<String>) -> Self {
        let pattern = pattern::Pattern::new(pattern.into());
        Self::of(Topics::Matching(pattern), name.into())
    }

    fn of(topics: Topics, name: String) -> Self {
        Self {
            topics,
            name,
            ack_timeout: None,
            subscription_type: None,
            starts_at_latest: false,
            max_message_bytes: 64 << 20,
            #[cfg(feature = "client")]
            key_hash: crate::KeyHash::default(),
        }
    }

    /// Cancels a handler that has held a message this long, and has the broker deliver it again.
    /// A `retry_after` must be shorter. There is no default.
    #[must_use]
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.ack_timeout = Some(timeout.min(MAX_DELAY));
        self
    }

    /// Unless set, it is [`Failover`](SubscriptionType::Failover) on a mount that keeps keys in order,
    /// and otherwise [`Shared`](SubscriptionType::Shared).
    #[must_use]
    pub fn subscription_type(mut self, subscription_type: SubscriptionType) -> Self {
        self.subscription_type = Some(subscription_type);
        self
    }

    /// Its type on the mount of `plan`.
    pub fn type_for(&self, plan: &Plan) -> SubscriptionType {
        self.subscription_type.unwrap_or(match plan.is_keyed {
            true => SubscriptionType::Failover,
            false => SubscriptionType::Shared,
        })
    }

    /// Skips what the topics already hold, if start-up has to make the subscription. One that
    /// exists goes on where it was.
    #[must_use]
    pub fn start_at_latest(mut self) -> Self {
        self.starts_at_latest = true;
        self
    }

    /// How large a message or a producer's batch may be once it is decompressed or put together
    /// from chunks. A larger one becomes a dead letter as it came. The default is 64 MiB.
    #[must_use]
    pub fn max_message_bytes(mut self, bytes: usize) -> Self {
        self.max_message_bytes = bytes;
        self
    }

    /// Declares the hash by which the topic's producers pick a key's partition, for a mount with
    /// partitions or entities. It is Java's unless set, and the app's own messages follow it.
    #[cfg(feature = "client")]
    #[must_use]
    pub fn key_hash(mut self, hash: crate::KeyHash) -> Self {
        self.key_hash = hash;
        self
    }

    /// The topic of a mount with partitions or entities, or why it has none.
    pub(crate) fn only_topic(&self) -> Result<&str, String> {
        let has = match &self.topics {
            Topics::Named(topics) => match &topics[..] {
                [one] if topic::split(one).1.is_none() => return Ok(one),
                [_] => "a single partition",
                _ => "several topics",
            },
            #[cfg(feature = "client")]
            Topics::Matching(_) => "a pattern",
        };
        Err(format!(
            "partitions and entities need one whole topic, in which each key has its partition, and this \
             source is {has}; use `PulsarSubscription::new(topic, name)`"
        ))
    }

    /// What follows a topic's name in the name of its default dead-letter topic.
    #[cfg(feature = "client")]
    pub(crate) fn letter_suffix(&self) -> String {
        // A subscription's name may have slashes, and a topic's may not.
        format!("-{}-DLQ", self.name.replace('/', "-"))
    }

    /// The same for its retry topic.
    #[cfg(feature = "client")]
    pub(crate) fn retry_suffix(&self) -> String {
        format!("-{}-RETRY", self.name.replace('/', "-"))
    }

    /// The full name of the retry topic for a topic, or for a partition that it reads by itself.
    #[cfg(feature = "client")]
    pub(crate) fn retry_topic(&self, name: &str) -> String {
        let (whole, partition) = topic::split(name);
        let partition = partition.map(|it| format!("-p{it}")).unwrap_or_default();
        format!("{}{partition}{}", topic::full(whole), self.retry_suffix())
    }

    /// The full name of the topic that holds its notes.
    #[cfg(feature = "client")]
    pub(crate) fn notes_topic(&self) -> String {
        let lead = match &self.topics {
            Topics::Matching(pattern) => topic::full(&format!("{}/", pattern.namespace)),
            Topics::Named(topics) => {
                let wholes = topics.iter().map(|it| topic::full(topic::split(it).0));
                let mut wholes = std::collections::BTreeSet::from_iter(wholes);
                let first = wholes.pop_first().unwrap_or_default();
                match first.rsplit_once('/').filter(|_| !wholes.is_empty()) {
                    // A list that changes keeps its notes.
                    Some((namespace, _)) => format!("{namespace}/"),
                    None => format!("{first}-"),
                }
            }
        };
        format!("{lead}{}{}", self.name.replace('/', "-"), topic::NOTES)
    }

    /// A topic that both read as the same subscription. Two patterns name none.
    fn shared_topic<'a>(&'a self, other: &'a Self) -> Option<&'a str> {
        let named_by = |one: &'a Self, other: &Self| match &one.topics {
            Topics::Named(topics) => topics.iter().find(|it| other.reads(it)),
            #[cfg(feature = "client")]
            Topics::Matching(_) => None,
        };
        if self.name != other.name {
            return None;
        }
        let name = named_by(self, other).or_else(|| named_by(other, self))?;
        Some(topic::short(name))
    }
}

impl BrokerSource for PulsarSubscription {
    fn protocol(&self) -> &'static str {
        PROTOCOL
    }

    fn addresses(&self) -> Vec<&str> {
        match &self.topics {
            Topics::Named(topics) => topics.iter().map(String::as_str).collect(),
            #[cfg(feature = "client")]
            Topics::Matching(pattern) => vec![&pattern.text],
        }
    }

    fn reads(&self, name: &str) -> bool {
        match &self.topics {
            Topics::Named(topics) => topics.iter().any(|it| topic::overlap(it, name)),
            #[cfg(feature = "client")]
            Topics::Matching(pattern) => {
                let whole = topic::split(name).0;
                pattern.matches(name)
                    && !whole.ends_with(&self.letter_suffix())
                    && !whole.ends_with(&self.retry_suffix())
            }
        }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            ack_timeout: self.ack_timeout,
            default_timeout: self.ack_timeout,
            ..Capabilities::KEEPS
        }
    }

    fn durable(&self) -> Option<String> {
        Some(self.to_string())
    }

    fn shared_durable(&self, other: &Source) -> Option<String> {
        match self.shared_topic(other.get()?) {
            Some(topic) => Some(format!("subscription {} of {topic}", self.name)),
            None => self
                .durable()
                .filter(|it| other.durable().as_ref() == Some(it)),
        }
    }

    fn plan_mistakes(&self, plan: &Plan, _: &[Plan]) -> Vec<String> {
        let spread = self.only_topic().err().filter(|_| plan.has_log);
        Vec::from_iter(
            plan.dead_letter_mistake(topic::check)
                .into_iter()
                .chain(spread),
        )
    }

    fn mistakes(&self) -> Vec<String> {
        let mut mistakes = match &self.topics {
            Topics::Named(topics) => list_mistakes(topics),
            #[cfg(feature = "client")]
            Topics::Matching(pattern) => Vec::from_iter(pattern.mistake()),
        };
        mistakes.extend(mistake("subscription name", &self.name, topic::check_name));
        if self.ack_timeout.is_some_and(|timeout| timeout.is_zero()) {
            mistakes.push("ack_timeout(0) cancels every call; use a longer one, or none".into());
        }
        if self.max_message_bytes == 0 {
            mistakes.push("max_message_bytes(0) lets no message in; use a larger one".into());
        }
        mistakes
    }
}

fn check_source_topic(name: &str) -> Result<(), &'static str> {
    match name.contains('{') && name.contains('}') {
        true => {
            Err("has a parameter, as only NATS subjects can; use `PulsarSubscription::pattern`")
        }
        false => topic::check(name),
    }
}

fn list_mistakes(topics: &[String]) -> Vec<String> {
    if topics.is_empty() {
        return vec!["the list of topics is empty".into()];
    }
    let mistakes = topics.iter().enumerate().filter_map(|(index, name)| {
        mistake("topic", name, check_source_topic).or_else(|| {
            let earlier = topics[..index].iter().find(|it| topic::overlap(it, name))?;
            Some(format!("the topic {name:?} repeats {earlier:?}"))
        })
    });
    mistakes.collect()
}

impl fmt::Display for PulsarSubscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "subscription {} of ", self.name)?;
        match &self.topics {
            Topics::Named(topics) => {
                let names: Vec<_> = topics.iter().map(|it| topic::short(it)).collect();
                f.write_str(&names.join(", "))
            }
            #[cfg(feature = "client")]
            Topics::Matching(pattern) => write!(f, "topics like {}", topic::short(&pattern.text)),
        }
    }
}
