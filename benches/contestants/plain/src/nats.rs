//! Loops on `async-nats`.

use anyhow::{Context as _, Error, Result};
use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::{self, Context, Message};
use async_nats::{HeaderMap, Subject};
use bytes::Bytes;
use common::{Orders, REPLIES, Source, Usage, job};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::{decode, during, encode};

/// Replies whose receipts may be outstanding.
const REPLY_WINDOW: usize = 256;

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

pub async fn requests() -> Result<Usage> {
    let client = async_nats::connect(&job().url).await?;
    let mut requests = client.subscribe(job().subject.clone()).await?;
    during(common::measure(), async move {
        while let Some(request) = requests.next().await {
            let reply = encode(&common::answer(&decode(&request.payload)).await);
            client
                .publish(request.reply.context("no inbox")?, reply)
                .await?;
        }
        Ok(())
    })
    .await
}

/// Every delay is the same, so a queue in order of arrival is all the timer that this needs. A copy
/// has Callboard's two headers, for its attempt and its owner.
pub async fn retries() -> Result<Usage> {
    let client = async_nats::connect(&job().url).await?;
    let mut messages = client.subscribe(job().subject.clone()).await?;
    let (park, mut parked) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut headers = HeaderMap::new();
        headers.insert("x-callboard-retry-count", "1");
        headers.insert("x-callboard-owner", client.new_inbox());
        let subject = Subject::from(job().subject.as_str());
        while let Some((due, payload)) = parked.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let sent = client.publish_with_headers(subject.clone(), headers.clone(), payload);
            sent.await.expect("the connection is open");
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
    let (_, messages) = pull().await?;
    let messages = messages.err_into();
    let handle = |message: Message| async move {
        common::handle(&decode(&message.payload)).await;
        ack(message).await
    };
    during(common::measure(), async move {
        match job().workers {
            1 => messages.try_for_each(handle).await,
            workers => messages.try_for_each_concurrent(workers, handle).await,
        }
    })
    .await
}

/// Sends the replies in order, and acknowledges each message once its reply is stored.
pub async fn replies() -> Result<Usage> {
    let (context, mut messages) = pull().await?;
    let (sent, mut unconfirmed) = mpsc::channel(REPLY_WINDOW);
    let answering = async move {
        while let Some(message) = messages.try_next().await? {
            let reply = encode(&common::answer(&decode(&message.payload)).await);
            let receipt = context.publish(REPLIES, reply).await?;
            sent.send((message, receipt)).await?;
        }
        anyhow::Ok(())
    };
    let confirming = async move {
        while let Some((message, receipt)) = unconfirmed.recv().await {
            receipt.await?;
            ack(message).await?;
        }
        Ok(())
    };
    during(common::measure(), async {
        tokio::try_join!(answering, confirming).map(drop)
    })
    .await
}

pub async fn publish() -> Result<Usage> {
    let client = async_nats::connect(&job().url).await?;
    let context = jetstream::new(client.clone());
    let subject = job().subject.as_str();
    let send = async |order| {
        match job().source {
            Source::JetStream => _ = context.publish(subject, encode(&order)).await?.await?,
            _ => client.publish(subject, encode(&order)).await?,
        }
        anyhow::Ok(())
    };
    Ok(common::measure_publishing(send).await)
}

async fn pull() -> Result<(Context, pull::Stream)> {
    let context = jetstream::new(async_nats::connect(&job().url).await?);
    let config = pull::Config {
        durable_name: Some(job().subscription.clone()),
        max_ack_pending: -1,
        ..pull::Config::default()
    };
    let consumer = context
        .create_consumer_on_stream(config, &job().stream)
        .await?;
    // The server drops a client for which it has to buffer 64 MiB.
    let batch = 2_000.min((16 << 20) / Orders::new(job().body).size());
    let messages = consumer
        .stream()
        .max_messages_per_batch(batch)
        .messages()
        .await?;
    Ok((context, messages))
}

async fn ack(message: Message) -> Result<()> {
    message.ack().await.map_err(Error::from_boxed)
}
