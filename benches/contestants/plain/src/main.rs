//! The workloads as bare loops on one thread: what a careful programmer gets from the clients alone,
//! with no supervision, timeouts or leases.

mod memory;
mod nats;
#[cfg(feature = "pulsar")]
mod pulsar;

use anyhow::{Result, bail};
use bytes::Bytes;
use common::{Order, Source, Task, Usage, job};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let usage = match job().source {
        Source::Memory => memory::drain().await,
        _ if job().task == Task::Publish => nats::publish().await,
        Source::Core if job().task == Task::Reply => nats::requests().await,
        Source::Core => nats::core().await,
        Source::CoreRetries => nats::retries().await,
        Source::JetStream if job().task == Task::Reply => nats::replies().await,
        Source::JetStream => nats::jetstream().await,
        #[cfg(feature = "pulsar")]
        Source::Pulsar { .. } => pulsar::drain().await,
        #[cfg(not(feature = "pulsar"))]
        Source::Pulsar { .. } => bail!("built without the pulsar feature"),
    };
    common::report(usage?);
    Ok(())
}

fn decode(payload: &[u8]) -> Order {
    serde_json::from_slice(payload).expect("an order")
}

fn encode(order: &Order) -> Bytes {
    serde_json::to_vec(order).expect("plain data").into()
}

/// Runs a consumer's loop for as long as the measuring lasts.
async fn during(
    measuring: impl Future<Output = Usage>,
    consuming: impl Future<Output = Result<()>> + Send + 'static,
) -> Result<Usage> {
    tokio::select! {
        usage = measuring => Ok(usage),
        ended = tokio::spawn(consuming) => bail!("the consumer ended early: {ended:?}"),
    }
}
