//! A loop on the `pulsar` crate's consumer.

use anyhow::Result;
use common::{Usage, job};
use futures_util::TryStreamExt;
use pulsar::{Consumer, Pulsar, SubType, TokioExecutor};

use crate::{decode, during};

pub async fn drain() -> Result<Usage> {
    let client = Pulsar::builder(&job().url, TokioExecutor).build().await?;
    let mut consumer: Consumer<Vec<u8>, _> = client
        .consumer()
        .with_topic(&job().subject)
        .with_subscription(&job().subscription)
        .with_subscription_type(SubType::Shared)
        // The default window of 1,000 permits leaves the consumer idle most of the time.
        .with_batch_size(10_000)
        .build()
        .await?;
    during(common::measure(), async move {
        while let Some(message) = consumer.try_next().await? {
            common::handle(&decode(&message.payload.data)).await;
            // An ack settles a producer's whole batch, so only its last member sends one.
            let size = message.message_id.batch_size.unwrap_or(1);
            let index = message.message_id.id.batch_index.unwrap_or(0).max(0);
            if index + 1 >= size {
                consumer.ack(&message).await?;
            }
        }
        Ok(())
    })
    .await
}
