//! Making a subscription's consumers, and asking about them.

use std::sync::Arc;

use pulsar::proto::{
    self,
    command_subscribe::{InitialPosition, SubType},
};

use crate::{
    PulsarSubscription, SubscriptionType,
    connection::{
        link::{Attachment, Role},
        lookup::Lookup,
        pool::Pool,
        schemas::TopicSchemas,
    },
    protocol::{fault::Fault, frame::command},
    source::topic,
};

/// Makes the consumers of one subscription.
pub(crate) struct Subscriber {
    pub(crate) lookup: Arc<Lookup>,
    /// Links of the subscription's own, since it stops reading them when its mailbox is full.
    pub(crate) pool: Pool,
    pub(crate) source: PulsarSubscription,
    pub(crate) consumer_name: String,
    /// Whether subscribing may make a topic that does not exist.
    pub(crate) makes_topics: bool,
}

impl Subscriber {
    /// `start` matters only if the subscription does not exist.
    pub(crate) async fn subscribe(
        &self,
        topic: &str,
        start: InitialPosition,
    ) -> Result<Attachment, Fault> {
        let sub_type = match self.source.subscription_type {
            SubscriptionType::Shared => SubType::Shared,
            SubscriptionType::KeyShared => SubType::KeyShared,
            SubscriptionType::Failover => SubType::Failover,
            SubscriptionType::Exclusive => SubType::Exclusive,
        };
        let subscribing = async {
            let link = self.pool.link(&self.lookup.owner(topic).await?).await?;
            let consumer = Attachment::new(link, Role::Consumer);
            consumer.read_with(TopicSchemas::open(&self.lookup, topic).await?);
            let answer = consumer.link.request(|request_id| {
                command!(Subscribe, subscribe: proto::CommandSubscribe {
                    topic: topic.to_owned(),
                    subscription: self.source.name.clone(),
                    sub_type: sub_type.into(),
                    consumer_id: consumer.id,
                    request_id,
                    consumer_name: Some(self.consumer_name.clone()),
                    initial_position: Some(start.into()),
                    force_topic_creation: Some(self.makes_topics),
                    key_shared_meta: (sub_type == SubType::KeyShared).then(Default::default),
                    ..Default::default()
                })
            });
            answer.await?;
            Ok(consumer)
        };
        subscribing.await.map_err(|fault| about(topic, fault))
    }
}

pub(crate) fn about(topic: &str, fault: Fault) -> Fault {
    fault.during(format_args!("read {:?}", topic::short(topic)))
}

/// What the broker knows of a consumer, if it will say.
pub(crate) fn stats(
    consumer: &Attachment,
) -> impl Future<Output = Option<proto::CommandConsumerStatsResponse>> + use<> {
    let consumer_id = consumer.id;
    let answer = consumer.link.request(move |request_id| {
        command!(ConsumerStats, consumer_stats: proto::CommandConsumerStats {
            request_id,
            consumer_id,
        })
    });
    async { answer.await.ok()?.consumer_stats_response }
}
