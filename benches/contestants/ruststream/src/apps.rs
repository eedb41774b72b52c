//! The app that each job asks for.

use std::num::NonZeroUsize;

use anyhow::Result;
use common::{BATCH, Body, REPLIES, Source, Task, job};
use ruststream::codec::{CborCodec, MsgpackCodec};
use ruststream::memory::{MemoryBroker, MemorySource};
use ruststream::runtime::{Identity, PublishIdentity, Setup};
use ruststream_nats::prelude::*;

use crate::handlers::{AnswerEach, AnswerSlice, Each, EachProto, RetryEach, RetrySlice, Slice};
use crate::middleware::{Counting, ToRequester};

/// Starts an app with one subscription. A macro, because each setting changes the mount's type.
///
/// It takes a source and two handlers, or two subscribers and the calls that follow `include`.
macro_rules! tuned {
    ($broker:expr, $source:expr, $each:expr, $slice:expr) => {
        tuned!($broker; subscriber($source, $each); subscriber($source, $slice);)
    };
    ($broker:expr; $each:expr; $slice:expr; $($then:tt)*) => {
        app()
            .with_broker($broker, |b| {
                let threads = job().tuning.threads.and_then(NonZeroUsize::new);
                match (slice_size(), pool(), threads) {
                    (None, _, Some(n)) => _ = b.include($each.threads(n).build())$($then)*,
                    (None, None, _) => _ = b.include($each.build())$($then)*,
                    (None, Some(n), _) => _ = b.include($each.workers(n).build())$($then)*,
                    (Some(size), None, _) => _ = b.include($slice.batch(size).build())$($then)*,
                    (Some(size), Some(n), _) => {
                        _ = b.include($slice.batch(size).workers(n).build())$($then)*
                    }
                }
            })
            .start()
            .await?
    };
}

/// Starts an app that only consumes, through the interface and codec that the job names.
macro_rules! consuming {
    ($broker:expr, $source:expr) => {{
        let each = || subscriber($source, Each);
        match (job().task, job().body) {
            (Task::Keyed | Task::Partitions, _) if !job().tuning.ignores_keys => {
                let mount = each().workers_by_key(job().workers.try_into()?).build();
                app()
                    .with_broker($broker, |b| _ = b.include(mount))
                    .start()
                    .await?
            }
            (Task::Layer, _) => {
                let app = app().layer(Counting(()));
                app.with_broker($broker, |b| _ = b.include(each().build()))
                    .start()
                    .await?
            }
            (_, Body::MessagePack) => {
                let app = app()
                    .with_broker_codec($broker, MsgpackCodec, |b| _ = b.include(each().build()));
                app.start().await?
            }
            (_, Body::Cbor) => {
                let app =
                    app().with_broker_codec($broker, CborCodec, |b| _ = b.include(each().build()));
                app.start().await?
            }
            (_, Body::Protobuf) => {
                let mount = subscriber($source, EachProto).build();
                app()
                    .with_broker($broker, |b| _ = b.include(mount))
                    .start()
                    .await?
            }
            _ => tuned!($broker, $source, Each, Slice),
        }
    }};
}

pub fn app() -> RustStream<Identity, (), PublishIdentity, Setup> {
    RustStream::new(AppInfo::new("bench", "0.0.0"))
}

pub async fn start(memory: MemoryBroker) -> Result<RunningApp> {
    match job().source {
        Source::Memory => Ok(consuming!(memory, MemorySource::new(&job().subject))),
        Source::Core | Source::CoreRetries => on_core(NatsBroker::new(&job().url)).await,
        Source::JetStream => on_jetstream(NatsBroker::new(&job().url)).await,
        #[cfg(feature = "pulsar")]
        Source::Pulsar { .. } => on_pulsar(ruststream_pulsar::PulsarBroker::new(&job().url)).await,
        #[cfg(not(feature = "pulsar"))]
        Source::Pulsar { .. } => anyhow::bail!("built without the pulsar feature"),
    }
}

async fn on_core(broker: NatsBroker) -> Result<RunningApp> {
    let source = || CoreSubject::new(&job().subject);
    Ok(match job().task {
        Task::Reply => {
            let mount = subscriber(source(), AnswerEach).reply().to(REPLIES).build();
            let app = app().with_broker(broker, |b| {
                b.include(mount).out_reply(Publish).transform(ToRequester);
            });
            app.start().await?
        }
        Task::Idle => {
            let app = app().with_broker(broker, |b| {
                for (subject, _) in job().subscriptions() {
                    b.include(subscriber(CoreSubject::new(&subject), Each).build());
                }
            });
            app.start().await?
        }
        _ if job().source == Source::CoreRetries => tuned!(broker, source(), RetryEach, RetrySlice),
        _ => consuming!(broker, source()),
    })
}

async fn on_jetstream(broker: NatsBroker) -> Result<RunningApp> {
    let source = || jetstream(&job().filter(), &job().subscription);
    Ok(match job().task {
        Task::Partitions if job().sharing.replies => {
            let mount = subscriber(source(), AnswerEach).reply().to(REPLIES);
            let mount = mount.workers_by_key(job().workers.try_into()?).build();
            let app = app().with_broker(broker, |b| {
                b.include(mount).out_reply(JetStreamPublish::default());
            });
            app.start().await?
        }
        Task::Reply => tuned!(
            broker;
            subscriber(source(), AnswerEach).reply().to(REPLIES);
            subscriber(source(), AnswerSlice).reply().to(REPLIES);
            .out_reply(JetStreamPublish::default())
        ),
        Task::Idle => {
            let app = app().with_broker(broker, |b| {
                for (subject, name) in job().subscriptions() {
                    b.include(subscriber(jetstream(&subject, &name), Each).build());
                }
            });
            app.start().await?
        }
        _ => consuming!(broker, source()),
    })
}

#[cfg(feature = "pulsar")]
async fn on_pulsar(broker: ruststream_pulsar::PulsarBroker) -> Result<RunningApp> {
    Ok(match job().task {
        Task::Reply => tuned!(
            broker;
            subscriber(pulsar(), AnswerEach).reply().to(REPLIES);
            subscriber(pulsar(), AnswerSlice).reply().to(REPLIES);
            .out_reply(ruststream_pulsar::PulsarPublish)
        ),
        _ => consuming!(broker, pulsar()),
    })
}

fn slice_size() -> Option<NonZeroUsize> {
    let size = (job().task == Task::Batch).then_some(BATCH);
    size.or(job().tuning.slice).and_then(NonZeroUsize::new)
}

fn pool() -> Option<NonZeroUsize> {
    let workers = job().tuning.workers.unwrap_or(job().workers);
    NonZeroUsize::new(workers).filter(|workers| workers.get() > 1)
}

pub fn jetstream(subject: &str, durable: &str) -> JetStreamSubject {
    let source = JetStreamSubject::new(subject, &job().stream).durable(durable);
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
