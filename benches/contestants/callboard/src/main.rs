//! The workloads on Callboard, with no setting but the number of workers.

use anyhow::Result;
use callboard::prelude::*;
use common::{Order, STREAM, Source, job};

#[subscriber(job().subject.as_str())]
async fn on_subject(order: &Order) {
    common::handle(order).await;
}

#[subscriber(job().subject.as_str())]
async fn retry_once(order: &Order) -> HandlerOutcome {
    common::handle_retry(order).map_or_else(HandlerOutcome::ack, HandlerOutcome::retry_after)
}

#[subscriber(JetStreamSubject::new(job().subject.as_str(), STREAM).durable(job().subscription.as_str()))]
async fn on_stream(order: &Order) {
    common::handle(order).await;
}

#[cfg(feature = "pulsar")]
#[subscriber(PulsarSubscription::new(job().subject.as_str(), job().subscription.as_str()))]
async fn on_topic(order: &Order) {
    common::handle(order).await;
}

#[tokio::main]
async fn main() -> Result<()> {
    let job = job();
    let (url, workers) = (job.url.as_str(), job.workers);
    let memory = MemoryBroker::new();
    let engine = Engine::new(AppInfo::new("bench", "0.0.0"));
    let app = match job.source {
        Source::Memory => engine.with_broker(memory.clone(), |b| {
            b.include(on_subject).workers(workers);
        }),
        Source::Core => engine.with_broker(NatsBroker::new(url), |b| {
            b.include(on_subject).workers(workers);
        }),
        Source::CoreRetries => engine.with_broker(NatsBroker::new(url), |b| {
            b.include(retry_once).workers(workers);
        }),
        Source::JetStream => engine.with_broker(NatsBroker::new(url), |b| {
            b.include(on_stream).workers(workers);
        }),
        #[cfg(feature = "pulsar")]
        Source::Pulsar { .. } => engine.with_broker(PulsarBroker::new(url), |b| {
            b.include(on_topic).workers(workers);
        }),
        #[cfg(not(feature = "pulsar"))]
        Source::Pulsar { .. } => anyhow::bail!("built without the pulsar feature"),
    };

    let running = app.start().await?;
    let usage = if job.source == Source::Memory {
        common::measure_backlogs(move |payload| {
            // Each message owns its bytes, as it does for the other contestants.
            let sent = memory.publish(&job.subject, payload.to_vec());
            sent.expect("the broker is open");
        })
        .await
    } else {
        common::measure().await
    };
    running.shutdown().await?;
    common::report(usage);
    Ok(())
}
