//! The workloads on Callboard, with no setting but those that a workload names.

mod alone;
mod handlers;
mod logs;

use std::time::Instant;

use anyhow::Result;
use callboard::prelude::*;
use callboard::{Broker, actor_pool};
use common::{BATCH, Body, REPLIES, Source, Task, Usage, job};

use crate::handlers::{
    Clerk, Counting, Manual, answer, each, each_proto, retry_once, slice, source, source_at,
};

fn main() -> Result<()> {
    let usage = match job().task {
        #[cfg(feature = "testing")]
        Task::Test => test()?,
        _ => serve()?,
    };
    common::report(usage);
    Ok(())
}

#[tokio::main]
async fn serve() -> Result<Usage> {
    let (job, launched, memory) = (job(), Instant::now(), MemoryBroker::new());
    if job.task == Task::Replicas {
        return alone::replicas(|| app(&memory)).await;
    }
    if job.task.has_log() {
        return logs::run(|| app(&memory)).await;
    }
    let running = app(&memory).start().await?;
    let usage = match job.task {
        Task::Idle => common::measure_idling(launched).await,
        Task::Publish => publish(running.publisher()).await,
        Task::Replay => alone::replay(&running).await?,
        _ if job.source == Source::Memory => drain(memory).await,
        _ => common::measure().await,
    };
    running.shutdown().await?;
    Ok(usage)
}

#[cfg(feature = "testing")]
#[tokio::main(flavor = "current_thread")]
async fn test() -> Result<Usage> {
    let app = callboard::testing::TestApp::start(app(&MemoryBroker::new())).await?;
    Ok(common::measure_test(async |order| app.publish(&job().subject, &order).await).await)
}

fn app(memory: &MemoryBroker) -> Engine {
    let url = job().url.as_str();
    let broker: Broker = match job().source {
        Source::Memory => memory.clone().into(),
        Source::Core | Source::CoreRetries | Source::JetStream => NatsBroker::new(url).into(),
        #[cfg(feature = "pulsar")]
        Source::Pulsar { .. } => PulsarBroker::new(url).into(),
        #[cfg(not(feature = "pulsar"))]
        Source::Pulsar { .. } => panic!("built without the pulsar feature"),
    };
    Engine::new(AppInfo::new("bench", "0.0.0")).with_broker(broker, mount)
}

fn mount(b: &mut Mounts) {
    let job = job();
    let mount = match job.task {
        Task::Consume if job.source == Source::CoreRetries => b.include(retry_once),
        Task::Jitter => b.include(retry_once),
        Task::Consume => match job.body {
            Body::MessagePack => b.include(each).codec(Codec::MessagePack),
            Body::Cbor => b.include(each).codec(Codec::Cbor),
            Body::Protobuf => b.include(each_proto),
            _ => b.include(each),
        },
        Task::Test | Task::Replicas => b.include(each),
        // A name of its own keeps each run's letters apart.
        Task::Reject => b.include(alone::reject).name(&job.subscription),
        Task::Replay => b
            .include(alone::reject_until_mended)
            .name(&job.subscription),
        Task::Manual => b.include(subscriber(source(), Manual).build()),
        Task::Actor => b.include(actor_pool(source(), job.workers, |()| Clerk).build()),
        Task::Layer => b.include(each).layer(Counting),
        Task::Keyed if matches!(job.source, Source::Pulsar { .. }) => b.include(each).by_key(),
        Task::Keyed => b.include(each).by_header(job.key_header()),
        Task::Batch => b.include(slice).batch(BATCH),
        Task::Reply if job.source == Source::Core => b.include(answer),
        Task::Reply => b.include(answer).reply_to(destination(REPLIES)),
        Task::Idle => {
            for (subject, name) in job.subscriptions() {
                b.include(
                    subscriber(source_at(&subject, &name), Manual)
                        .name(name)
                        .build(),
                );
            }
            return;
        }
        Task::Partitions | Task::Ledger => logs::mount(b),
        Task::Publish => return,
    };
    mount.workers(job.workers);
}

async fn drain(memory: MemoryBroker) -> Usage {
    common::measure_backlogs(move |key, payload| {
        let mut headers = Headers::new();
        if let Some(key) = key {
            headers.insert(job().key_header(), key);
        }
        // Each message owns its bytes, as it does for the other contestants.
        let sent = memory.publish_with_headers(&job().subject, headers, payload.to_vec());
        sent.expect("the broker is open");
    })
    .await
}

fn destination(name: &str) -> Destination {
    match job().source {
        Source::JetStream => Destination::stream(name),
        Source::Pulsar { .. } => Destination::topic(name),
        _ => Destination::subject(name),
    }
}

async fn publish(publisher: Publisher) -> Usage {
    let to = destination(&job().subject);
    common::measure_publishing(async |order| publisher.publish(&to, &order).await).await
}
