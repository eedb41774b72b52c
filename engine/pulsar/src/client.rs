//! What an app's consumers and producers share.

use std::{rc::Rc, sync::Arc};

use pulsar::proto::{self, CommandSubscribe, ServerError, command_subscribe::SubType};

use crate::{
    connection::{
        admin::Admin,
        link::{Attachment, Role},
        lookup::Lookup,
        pool::Pool,
        schemas::TopicSchemas,
    },
    producer::Producer,
    protocol::{
        fault::{Fault, patiently, pause},
        frame::command,
    },
};

#[derive(Clone)]
pub(crate) struct PulsarConnection {
    pub(crate) lookup: Arc<Lookup>,
    pub(crate) producer: Producer,
    /// For replies and published messages.
    pub(crate) publisher: Producer,
    pub(crate) admin: Option<Rc<Admin>>,
    pub(crate) consumer_name: String,
    pub(crate) logs: Rc<LogSettings>,
}

/// What is known of logs when the app connects.
pub(crate) struct LogSettings {
    pub(crate) app: String,
    /// `tenant/namespace`, for those that belong to no source.
    pub(crate) namespace: String,
    pub(crate) max_message_bytes: usize,
}

impl PulsarConnection {
    /// Makes a consumer on a link of `pool`. It fills in the command's ids and the consumer's name.
    pub(crate) async fn subscribe(
        &self,
        pool: &Pool,
        command: &CommandSubscribe,
    ) -> Result<Attachment, Fault> {
        self.attach(pool, command, false).await
    }

    /// The same, and its entries come with their schemas.
    pub(crate) async fn read(
        &self,
        pool: &Pool,
        command: &CommandSubscribe,
    ) -> Result<Attachment, Fault> {
        self.attach(pool, command, true).await
    }

    async fn attach(
        &self,
        pool: &Pool,
        command: &CommandSubscribe,
        has_schemas: bool,
    ) -> Result<Attachment, Fault> {
        let link = pool.link(&self.lookup.owner(&command.topic).await?).await?;
        let consumer = Attachment::new(link, Role::Consumer);
        if has_schemas {
            consumer.read_with(TopicSchemas::open(&self.lookup, &command.topic).await?);
        }
        let answer = consumer.link.request(|request_id| {
            command!(Subscribe, subscribe: CommandSubscribe {
                consumer_id: consumer.id,
                request_id,
                consumer_name: Some(self.consumer_name.clone()),
                ..command.clone()
            })
        });
        answer.await?;
        Ok(consumer)
    }

    /// Holds a subscription's name until it is dropped, and leaves nothing behind. The broker refuses
    /// if the role may not have it, or if it is in use.
    pub(crate) async fn take_name(
        &self,
        partition: &str,
        subscription: &str,
    ) -> Result<Attachment, Fault> {
        let command = CommandSubscribe {
            topic: partition.to_owned(),
            subscription: subscription.to_owned(),
            sub_type: SubType::Exclusive.into(),
            durable: Some(false),
            force_topic_creation: Some(false),
            ..Default::default()
        };
        patiently(|| self.subscribe(&self.lookup.pool, &command)).await
    }

    /// The same for a moment.
    pub(crate) async fn try_name(&self, partition: &str, subscription: &str) -> Result<(), Fault> {
        if let Some(closed) = self.take_name(partition, subscription).await?.close() {
            closed.await?;
        }
        Ok(())
    }

    /// Whether a durable subscription of this name exists.
    pub(crate) async fn has_subscription(&self, partition: &str, subscription: &str) -> bool {
        let refusal = self.try_name(partition, subscription).await.err();
        refusal.is_some_and(|it| it.is_name_of_durable())
    }

    /// Joins or makes a durable subscription, whose name another replica may be trying just now.
    pub(crate) async fn subscribe_durably(
        &self,
        command: &CommandSubscribe,
    ) -> Result<Attachment, Fault> {
        let mut failures = 0;
        loop {
            match patiently(|| self.subscribe(&self.lookup.pool, command)).await {
                Err(fault) if fault.text.contains("NonDurable") && failures < TRIES => {
                    failures += 1
                }
                consumer => return consumer,
            }
            tokio::time::sleep(pause(failures)).await;
        }
    }
}

/// How often it tries a name that another replica has taken for a moment.
const TRIES: u32 = 5;

impl Fault {
    /// Whether [`try_name`](PulsarConnection::try_name) has met a durable subscription.
    pub(crate) fn is_name_of_durable(&self) -> bool {
        self.code == Some(ServerError::NotAllowedError) && self.text.contains("Durable")
    }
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
