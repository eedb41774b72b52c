//! The workloads on RustStream, at its defaults or with the job's tuning.

mod handlers;

use std::num::NonZeroUsize;

use anyhow::Result;
use common::{STREAM, Source, job};
use ruststream::OutgoingMessage;
use ruststream::memory::{MemoryBroker, MemorySource};
use ruststream_nats::prelude::*;
use tokio::runtime::{Builder, Handle};

use crate::handlers::{Each, RetryEach, RetrySlice, Slice};

/// Starts an app with one subscription. A macro, because each setting changes the mount's type.
macro_rules! start {
    ($broker:expr, $source:expr, $each:expr, $slice:expr) => {
        RustStream::new(AppInfo::new("bench", "0.0.0"))
            .with_broker($broker, |b| {
                let tuning = job().tuning;
                let size = tuning.slice.and_then(NonZeroUsize::new);
                let pool = NonZeroUsize::new(job().workers).filter(|workers| workers.get() > 1);
                let (each, slice) = (subscriber($source, $each), subscriber($source, $slice));
                match (size, pool) {
                    (None, None) if tuning.own_thread => {
                        _ = b.include(each.threads(nonzero!(1)).build())
                    }
                    (None, None) => _ = b.include(each.build()),
                    (None, Some(n)) => _ = b.include(each.workers(n).build()),
                    (Some(size), None) => _ = b.include(slice.batch(size).build()),
                    (Some(size), Some(n)) => _ = b.include(slice.batch(size).workers(n).build()),
                }
            })
            .start()
            .await?
    };
}

fn main() -> Result<()> {
    let mut runtime = if job().tuning.current_thread {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    runtime.enable_all().build()?.block_on(run())
}

async fn run() -> Result<()> {
    let job = job();
    let memory = MemoryBroker::new();
    let nats = NatsBroker::new(&job.url);
    let running = match job.source {
        Source::Memory => start!(memory.clone(), MemorySource::new(&job.subject), Each, Slice),
        Source::Core => start!(nats, CoreSubject::new(&job.subject), Each, Slice),
        Source::CoreRetries => start!(nats, CoreSubject::new(&job.subject), RetryEach, RetrySlice),
        Source::JetStream => start!(nats, jetstream(), Each, Slice),
        #[cfg(feature = "pulsar")]
        Source::Pulsar { .. } => start!(
            ruststream_pulsar::PulsarBroker::new(&job.url),
            pulsar(),
            Each,
            Slice
        ),
        #[cfg(not(feature = "pulsar"))]
        Source::Pulsar { .. } => anyhow::bail!("built without the pulsar feature"),
    };
    let usage = if job.source == Source::Memory {
        let (publisher, runtime) = (memory.publisher(), Handle::current());
        common::measure_backlogs(move |payload| {
            let message = OutgoingMessage::new(&job.subject, payload);
            let sent = runtime.block_on(publisher.publish(message, None));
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

fn jetstream() -> JetStreamSubject {
    let source = JetStreamSubject::new(&job().subject, STREAM).durable(&job().subscription);
    match job().tuning.max_ack_pending {
        Some(limit) => source.max_ack_pending(limit),
        None => source,
    }
}

#[cfg(feature = "pulsar")]
fn pulsar() -> ruststream_pulsar::PulsarSubscription {
    let source = ruststream_pulsar::PulsarSubscription::new(&job().subject, &job().subscription)
        .subscription_type(ruststream_pulsar::SubscriptionType::Shared);
    match job().tuning.batch_wait {
        Some(wait) => source.batch_wait(wait),
        None => source,
    }
}
