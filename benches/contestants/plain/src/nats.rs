//! Loops on `async-nats`.

use anyhow::{Result, anyhow};
use async_nats::jetstream::consumer::pull;
use bytes::Bytes;
use common::{STREAM, Usage, job};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::{decode, during};

pub async fn core() -> Result<Usage> {
    let client = async_nats::connect(&job().url).await?;
    let mut messages = client.subscribe(job().subject.clone()).await?;
    during(common::measure(), async move {
        while let Some(message) = messages.next().await {
            common::handle(&decode(&message.payload)).await;
        }
        Ok(())
    })
    .await
}

/// Every delay is the same, so a queue in order of arrival is all the timer that this needs.
pub async fn retries() -> Result<Usage> {
    let client = async_nats::connect(&job().url).await?;
    let mut messages = client.subscribe(job().subject.clone()).await?;
    let (park, mut parked) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some((due, payload)) = parked.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let sent = client.publish(job().subject.as_str(), payload).await;
            sent.expect("the connection is open");
        }
    });
    during(common::measure(), async move {
        while let Some(message) = messages.next().await {
            if let Some(delay) = common::handle_retry(&decode(&message.payload)) {
                // Copied, because the original would pin the client's read buffer.
                let payload = Bytes::copy_from_slice(&message.payload);
                park.send((Instant::now() + delay, payload))?;
            }
        }
        Ok(())
    })
    .await
}

pub async fn jetstream() -> Result<Usage> {
    let context = async_nats::jetstream::new(async_nats::connect(&job().url).await?);
    let config = pull::Config {
        durable_name: Some(job().subscription.clone()),
        max_ack_pending: -1,
        ..pull::Config::default()
    };
    let consumer = context.create_consumer_on_stream(config, STREAM).await?;
    let pulls = consumer.stream().max_messages_per_batch(2_000);
    let mut messages = pulls.messages().await?;
    during(common::measure(), async move {
        while let Some(message) = messages.try_next().await? {
            common::handle(&decode(&message.payload)).await;
            message.ack().await.map_err(|error| anyhow!(error))?;
        }
        Ok(())
    })
    .await
}
