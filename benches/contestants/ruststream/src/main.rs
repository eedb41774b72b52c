//! The workloads on RustStream, at its defaults or with the job's tuning.

mod apps;
mod handlers;
mod ledger;
mod messages;
mod middleware;

use std::time::Instant;

use anyhow::Result;
use common::{Source, Task, Usage, job};
use ruststream::OutgoingMessage;
use ruststream::memory::MemoryBroker;
use ruststream_nats::prelude::*;
use tokio::runtime::{Builder, Handle};

use crate::messages::Sent;

fn main() -> Result<()> {
    let mut runtime = if job().tuning.current_thread || job().task == Task::Test {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    let runtime = runtime.enable_all().build()?;
    common::report(match job().task {
        #[cfg(feature = "pulsar")]
        Task::Publish if matches!(job().source, Source::Pulsar { .. }) => {
            runtime.block_on(publish_on_pulsar())?
        }
        Task::Publish => runtime.block_on(publish())?,
        #[cfg(feature = "testing")]
        Task::Test => runtime.block_on(test())?,
        Task::Ledger => runtime.block_on(book())?,
        _ => runtime.block_on(consume())?,
    });
    Ok(())
}

async fn consume() -> Result<Usage> {
    let launched = Instant::now();
    let memory = MemoryBroker::new();
    let running = apps::start(memory.clone()).await?;
    let usage = match (job().task, job().source) {
        (Task::Idle, _) => common::measure_idling(launched).await,
        (_, Source::Memory) => drain(memory).await,
        _ => common::measure().await,
    };
    running.shutdown().await?;
    Ok(usage)
}

async fn book() -> Result<Usage> {
    let book = ledger::Book::open().await?;
    let source = apps::jetstream(&job().filter(), &job().subscription);
    let mount = subscriber(source, book.clone()).workers_by_key(job().workers.try_into()?);
    let app = apps::app().with_broker(NatsBroker::new(&job().url), |b| {
        _ = b.include(mount.build())
    });
    let running = app.start().await?;
    let usage = common::measure().await;
    running.shutdown().await?;
    common::note_peak_memory();
    book.check().await?;
    Ok(usage)
}

#[cfg(feature = "testing")]
async fn test() -> Result<Usage> {
    let source = ruststream::memory::MemorySource::new(&job().subject);
    let mount = subscriber(source, handlers::Each).build();
    let app = apps::app().with_broker(MemoryBroker::new(), |b| _ = b.include(mount));
    let app = ruststream::testing::TestApp::start(app).await?;
    let publish = async |order| {
        let sent = app
            .message(&Sent(order))
            .to(job().subject.as_str())
            .publish()
            .await;
        sent.expect("the broker is open");
    };
    Ok(common::measure_test(publish).await)
}

async fn drain(memory: MemoryBroker) -> Usage {
    let (publisher, runtime) = (memory.publisher(), Handle::current());
    common::measure_backlogs(move |key, payload| {
        let mut headers = HeaderMap::new();
        if let Some(key) = key {
            headers.insert(job().key_header(), key);
        }
        let message = OutgoingMessage::new(&job().subject, payload).with_headers(headers);
        let sent = runtime.block_on(publisher.publish(message, None));
        sent.expect("the broker is open");
    })
    .await
}

async fn publish() -> Result<Usage> {
    let broker = NatsBroker::new(&job().url).bindable();
    let (core, stream) = (
        broker.bind(Publish),
        broker.bind(JetStreamPublish::default()),
    );
    let running = apps::app().with_broker(broker, |_| {}).start().await?;
    let usage = match job().source {
        Source::JetStream => send_with(running.publisher(stream).await?).await,
        _ => send_with(running.publisher(core).await?).await,
    };
    running.shutdown().await?;
    Ok(usage)
}

#[cfg(feature = "pulsar")]
async fn publish_on_pulsar() -> Result<Usage> {
    let broker = ruststream_pulsar::PulsarBroker::new(&job().url).bindable();
    let topic = broker.bind(ruststream_pulsar::PulsarPublish);
    let running = apps::app().with_broker(broker, |_| {}).start().await?;
    let usage = send_with(running.publisher(topic).await?).await;
    running.shutdown().await?;
    Ok(usage)
}

async fn send_with(publisher: impl Publisher) -> Usage {
    let to = job().subject.as_str();
    common::measure_publishing(async |order| publisher.message(&Sent(order)).to(to).publish().await)
        .await
}
