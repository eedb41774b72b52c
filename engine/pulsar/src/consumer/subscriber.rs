//! Making a subscription's consumers.

use pulsar::proto::{
    CommandSubscribe,
    command_subscribe::{InitialPosition, SubType},
};

use crate::{
    PulsarSubscription, SubscriptionType,
    client::PulsarConnection,
    connection::{link::Attachment, pool::Pool},
    protocol::fault::Fault,
    retention::Content,
    source::{Topics, topic},
};

pub(super) struct Subscriber {
    pub(super) connection: PulsarConnection,
    /// Links of the subscription's own, since it stops reading them when its mailbox is full.
    pub(super) pool: Pool,
    pub(super) source: PulsarSubscription,
    pub(super) kind: SubscriptionType,
}

impl Subscriber {
    /// `start` matters only if the subscription does not exist.
    pub(super) async fn subscribe(
        &self,
        topic: &str,
        start: InitialPosition,
    ) -> Result<Attachment, Fault> {
        let sub_type = match self.kind {
            SubscriptionType::Shared => SubType::Shared,
            SubscriptionType::KeyShared => SubType::KeyShared,
            SubscriptionType::Failover => SubType::Failover,
            SubscriptionType::Exclusive => SubType::Exclusive,
        };
        self.send(CommandSubscribe {
            topic: topic.to_owned(),
            subscription: self.source.name.clone(),
            sub_type: sub_type.into(),
            initial_position: Some(start.into()),
            // A pattern must not bring a deleted topic back.
            force_topic_creation: Some(matches!(self.source.topics, Topics::Named(_))),
            key_shared_meta: (sub_type == SubType::KeyShared).then(Default::default),
            ..Default::default()
        })
        .await
    }

    pub(super) async fn subscribe_to_retries(&self, topic: &str) -> Result<Attachment, Fault> {
        self.send(Content::Retries.subscription(topic, &self.source.name))
            .await
    }

    async fn send(&self, command: CommandSubscribe) -> Result<Attachment, Fault> {
        let consumer = self.connection.read(&self.pool, &command).await;
        consumer.map_err(|fault| about(&command.topic, fault))
    }
}

pub(super) fn about(topic: &str, fault: Fault) -> Fault {
    fault.during(format_args!("read {:?}", topic::short(topic)))
}
