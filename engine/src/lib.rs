//! Message handlers as supervised actors on NATS Core, JetStream and Apache Pulsar.
//!
//! A handler may crash, hang or fall behind, and no message is lost or silently stuck.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use callboard::prelude::*;
//!
//! #[derive(serde::Deserialize)]
//! struct Payment {
//!     settled: bool,
//! }
//!
//! #[subscriber(JetStreamSubject::new("payments.stored", "PAYMENTS").durable("reconciler"))]
//! async fn reconcile(payment: &Payment) -> HandlerOutcome {
//!     if payment.settled {
//!         HandlerOutcome::ack()
//!     } else {
//!         HandlerOutcome::retry_after(Duration::from_secs(30))
//!     }
//! }
//!
//! #[callboard::app]
//! fn app() -> impl App {
//!     Engine::new(AppInfo::new("payments", "0.1.0"))
//!         .with_broker(NatsBroker::new("nats://localhost:4222"), |b| {
//!             b.include(reconcile).workers(16).max_attempts(5);
//!         })
//! }
//! ```
//!
//! Start with [`Engine`] for the app, [`Mount`] for a subscription's settings, and
//! [`HandlerOutcome`] for what a handler can ask for.
//!
//! | Feature | Adds |
//! |---|---|
//! | `nats`, `json`, `macros` | On by default. `macros` includes `settings`: a TOML file and the environment |
//! | `pulsar`, `pulsar-oauth2` | `PulsarBroker`, which needs `protoc` to build |
//! | `postgres` | `Tx`: write to PostgreSQL and publish, exactly once |
//! | `testing` | `testing::TestApp`: the real actors with no server, on virtual time |
//! | `msgpack`, `cbor`, `protobuf`, `avro` | More payload formats |
//! | `admin`, `otel`, `asyncapi` | The HTTP API and console, trace propagation, an AsyncAPI document |

// Each folder imports only those before it: `state`, `fleet`, `schedule`, `partitions`, `mount`,
// `entity`, `dead_letters`, `app`, `memory`, `testing`, `ops`.

mod app;
mod dead_letters;
mod entity;
mod environment;
mod error;
mod fleet;
mod memory;
mod mount;
mod ops;
mod partitions;
mod schedule;
mod state;
#[cfg(feature = "testing")]
pub mod testing;
mod words;

/// The actor library that the engine runs on, for actors that are [handlers](actor()).
pub use actix;
pub use callboard_actors::{
    Counts, Event, EventKind, Events, Health, Histogram, KindHealth, Status, SubscriptionHealth,
    TuneError, Tuner,
};
#[cfg(feature = "avro")]
pub use callboard_core::Avro;
#[cfg(feature = "json")]
pub use callboard_core::Format;
#[cfg(feature = "protobuf")]
pub use callboard_core::Proto;
pub use callboard_core::{
    Answer, Backoff, BrokerError, Cause, Codec, Context, DeadLetter, Dedupe, Details, Encode,
    Envelope, ErrorKind, Extract, FromRef, Handle, HandlerOutcome, Headers, Input, IntoOutcome,
    Key, KeyValue, MESSAGE_ID_HEADER, Message, Metric, Middleware, Needs, Next, Outcome, Path,
    Payload, Position, RETRY_COUNT_HEADER, Raw, Reply, Response, Schema, SchemaKind, State,
    Supervision, Task, TaskHealth, Transaction, Transactions, TypedHeaders,
    broker::{Broker, CheckReport, Delivery, Depth, PartitionHealth, Problem, Source},
    pace::{CircuitBreaker, Rate},
    publish::{Destination, Outgoing, Publish, PublishError, Publisher, Receipt},
    untimed,
};
#[cfg(feature = "macros")]
pub use callboard_macros::{FromRef, app, subscriber};
#[cfg(feature = "nats")]
pub use callboard_nats::NatsBroker;
/// The NATS client that [`NatsBroker`] is built on, for its `ConnectOptions` and `Client`.
#[cfg(feature = "nats")]
pub use callboard_nats::async_nats;
pub use callboard_nats::{
    CoreSubject, CoreWildcard, JetStreamSubject, Retention, Storage, StreamSettings,
};
/// A transactional inbox and outbox on PostgreSQL.
#[cfg(feature = "postgres")]
pub use callboard_postgres as postgres;
#[cfg(feature = "pulsar-oauth2")]
pub use callboard_pulsar::OAuth2;
#[cfg(feature = "pulsar")]
pub use callboard_pulsar::{Batching, Compression, KeyHash, ProducerSettings, PulsarBroker};
pub use callboard_pulsar::{PulsarSubscription, SubscriptionType};

pub use self::{
    app::{App, AppInfo, Engine, RunningApp},
    dead_letters::{
        DeadLetters, LetterCount, LetterError, Letters, Replay, ReplayOptions, ReplayReport,
        Selection, StoredLetter,
    },
    entity::{Entities, Entity, Output, StoredEntity, StoredReminder},
    error::Error,
    memory::MemoryBroker,
    mount::{
        Mount, Mounts,
        actor::{Incoming, actor, actor_pool, recipient},
        kinds::{Kind, Kinds},
        subscriber::{IntoSubscriber, Subscriber, SubscriberBuilder, subscriber, subscriber_from},
    },
    schedule::{Missed, Schedule, Tick},
};

/// What the macros expand to.
#[cfg(feature = "macros")]
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        mount::{
            diagnostics::{end_its_scope_before_the_await_or_use_a_send_type, readable},
            schema::{Known, Probe, Unknown},
        },
        ops::entry::main,
    };
}

/// What most services import.
pub mod prelude {
    #[cfg(feature = "nats")]
    pub use crate::NatsBroker;
    #[cfg(feature = "protobuf")]
    pub use crate::Proto;
    #[cfg(feature = "pulsar")]
    pub use crate::PulsarBroker;
    #[cfg(feature = "postgres")]
    pub use crate::postgres::{Database, Tx};
    pub use crate::{
        App, AppInfo, Backoff, CircuitBreaker, Codec, Context, CoreSubject, CoreWildcard, Dedupe,
        Destination, Engine, Entity, FromRef, Handle, HandlerOutcome, Headers, Incoming,
        JetStreamSubject, Kinds, MemoryBroker, Middleware, Mounts, Next, Path, Publisher,
        PulsarSubscription, RETRY_COUNT_HEADER, Raw, Reply, Response, RunningApp, Schedule, State,
        StreamSettings, SubscriptionType, Supervision, Tick, TypedHeaders, subscriber,
        subscriber_from,
    };
}
