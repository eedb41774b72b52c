//! Fills a job's Pulsar topic. A package apart, so that the other workloads need no `protoc`.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, bail};
use common::{KEEPER, Orders, Source, job};
use pulsar::{ProducerOptions, Pulsar, TokioExecutor};

/// How many messages may await their receipts.
const WINDOW: usize = 2_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let job = job();
    let Source::Pulsar { batch, is_cached } = job.source else {
        bail!("not a Pulsar job");
    };
    let options = ProducerOptions {
        batch_size: Some(batch),
        // Only for a last batch that is short.
        batch_timeout: (batch > 1).then_some(Duration::from_secs(1)),
        block_queue_if_full: true,
        ..ProducerOptions::default()
    };
    let client = Pulsar::builder(&job.url, TokioExecutor).build().await?;
    // The broker caches new entries only while a consumer is connected.
    let _reader = match is_cached {
        true => {
            let reader = client.consumer().with_topic(&job.subject);
            let reader = reader.with_subscription(KEEPER).with_batch_size(1);
            Some(reader.build::<Vec<u8>>().await?)
        }
        false => None,
    };
    let partitions = if job.task.has_log() {
        job.sharing.partitions
    } else {
        1
    };
    let mut producers = Vec::new();
    for partition in 0..partitions {
        let topic = match job.task.has_log() {
            true => format!("{}-partition-{partition}", job.subject),
            false => job.subject.clone(),
        };
        let producer = client.producer().with_topic(topic);
        producers.push(producer.with_options(options.clone()).build().await?);
    }

    let mut orders = Orders::new(job.body);
    let mut receipts = VecDeque::new();
    for number in 0..job.messages {
        let message = pulsar::producer::Message {
            payload: orders.payload(number).to_vec(),
            partition_key: job.key(number),
            ..Default::default()
        };
        let key = message.partition_key.as_deref().unwrap_or_default();
        let producer = &mut producers[(java_hash(key) % partitions) as usize];
        receipts.push_back(producer.send_non_blocking(message).await?);
        if receipts.len() > WINDOW * partitions as usize
            && let Some(oldest) = receipts.pop_front()
        {
            oldest.await?;
        }
    }
    for receipt in receipts {
        receipt.await?;
    }
    for producer in &mut producers {
        producer.close().await?;
    }
    Ok(())
}

/// How Java's producer hashes an ASCII key by default.
fn java_hash(key: &str) -> u32 {
    let step = |hash: u32, byte| hash.wrapping_mul(31).wrapping_add(u32::from(byte));
    key.bytes().fold(0, step) & 0x7fff_ffff
}
