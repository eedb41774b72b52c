//! The topics in which the engine keeps something, and what keeps it there.
//!
//! | What removes messages | Against it |
//! |---|---|
//! | Retention, and the deletion of inactive topics | A durable subscription with a backlog |
//! | The expiry of idle subscriptions | That subscription is marked as replicated, which exempts it |
//! | A message TTL, a backlog quota that evicts | [`policies`], with the admin API |

pub(crate) mod policies;

use std::time::Duration;

use futures_util::future::join_all;
use pulsar::proto::{
    CommandConsumerStatsResponse, CommandSubscribe, KeyValue,
    command_subscribe::{InitialPosition, SubType},
};

use crate::{
    client::PulsarConnection,
    protocol::fault::{Fault, patiently},
};

/// A property of the subscription with which the engine has made a topic.
const MADE_TOPIC: &str = "callboard-made-topic";
/// How long health mentions that the broker has removed something.
pub(crate) const LOSS_SHOWS: Duration = Duration::from_secs(3600);

/// What the engine keeps in a topic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Letters,
    Retries,
    Notes,
    Log,
}

impl Content {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Letters => "dead letters",
            Self::Retries => "waiting retries",
            Self::Notes => "notes",
            Self::Log => "committed records",
        }
    }

    /// How to join the durable subscription that keeps it. This makes no topic.
    pub(crate) fn subscription(self, partition: &str, name: &str) -> CommandSubscribe {
        let sub_type = match self {
            // This keeps the letters' order, and a second replay away.
            Self::Letters => SubType::Exclusive,
            // The broker delays messages only there.
            Self::Retries => SubType::Shared,
            // Each replica may then join it and acknowledge cumulatively.
            Self::Notes | Self::Log => SubType::Failover,
        };
        CommandSubscribe {
            topic: partition.to_owned(),
            subscription: name.to_owned(),
            sub_type: sub_type.into(),
            initial_position: Some(InitialPosition::Earliest.into()),
            replicate_subscription_state: Some(true),
            force_topic_creation: Some(false),
            subscription_properties: self.marks(false),
            ..Default::default()
        }
    }

    /// The properties of that subscription. A log's topic can only be the engine's, and of two
    /// replicas that make it at once, the one that found it made may subscribe first.
    fn marks(self, makes_topic: bool) -> Vec<KeyValue> {
        let mark = (makes_topic || self == Self::Log).then(|| KeyValue {
            key: MADE_TOPIC.into(),
            value: "true".into(),
        });
        Vec::from_iter(mark)
    }
}

/// A topic that exists, with its subscription.
pub(crate) struct Provided {
    pub(crate) partitions: Vec<String>,
    pub(crate) is_new: bool,
    pub(crate) max_message_bytes: usize,
}

/// Makes a topic and its durable subscription, as far as they do not exist.
pub(crate) async fn provide(
    connection: &PulsarConnection,
    topic: &str,
    subscription: &str,
    content: Content,
) -> Result<Provided, Fault> {
    let lookup = &connection.lookup;
    let mut partitions = patiently(|| lookup.existing_partitions(topic)).await?;
    let is_new = partitions.is_empty();
    if is_new {
        partitions = patiently(|| lookup.partitions(topic)).await?;
    }
    let each = partitions.iter().map(async |partition| {
        let command = CommandSubscribe {
            force_topic_creation: Some(true),
            subscription_properties: content.marks(is_new),
            ..content.subscription(partition, subscription)
        };
        let consumer = connection.subscribe_durably(&command).await?;
        if let Some(closed) = consumer.close() {
            closed.await?;
        }
        Ok::<_, Fault>(consumer.link.max_message_bytes)
    });
    let limits: Result<Vec<_>, _> = join_all(each).await.into_iter().collect();
    let max_message_bytes = limits?.into_iter().min().unwrap_or_default();
    Ok(Provided {
        partitions,
        is_new,
        max_message_bytes,
    })
}

/// Notices when a message TTL has removed entries of one subscription.
#[derive(Default)]
pub(crate) struct Expiry {
    last_rate: f64,
}

impl Expiry {
    /// The broker works the rate out once a minute, so only a change is news.
    pub(crate) fn has_struck(&mut self, stats: &CommandConsumerStatsResponse) -> bool {
        let rate = stats.msg_rate_expired();
        std::mem::replace(&mut self.last_rate, rate) != rate && rate > 0.0
    }
}
