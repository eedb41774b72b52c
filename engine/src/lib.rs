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
//! | `testing` | `testing::TestApp`: the real actors with no server, on virtual time |
//! | `msgpack`, `cbor`, `protobuf` | More payload formats |
//! | `admin`, `otel`, `asyncapi` | The HTTP API and console, trace propagation, an AsyncAPI document |

mod actor;
#[cfg(feature = "admin")]
mod admin;
mod app;
#[cfg(feature = "asyncapi")]
mod asyncapi;
mod boot;
mod broker;
mod broker_wait;
mod check;
#[cfg(feature = "macros")]
mod cli;
mod copies;
mod dead;
#[cfg(feature = "macros")]
mod diagnostics;
#[cfg(feature = "macros")]
mod entry;
mod error;
mod handler;
mod hooks;
#[cfg(any(feature = "admin", feature = "settings"))]
mod human;
mod memory;
mod metrics;
mod mistakes;
mod mount;
mod mounts;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "pulsar")]
mod pulsar;
#[cfg(any(feature = "admin", feature = "macros"))]
mod requests;
mod running;
#[doc(hidden)]
pub mod schema;
#[cfg(feature = "settings")]
mod settings;
mod signals;
mod source;
mod state;
mod status;
mod subject;
mod survey;
#[cfg(feature = "testing")]
pub mod testing;
mod trace;

/// The actor library that the engine runs on, for actors that are [handlers](actor()).
pub use actix;
/// The NATS client that [`NatsBroker`] is built on, for its `ConnectOptions` and `Client`.
#[cfg(feature = "nats")]
pub use async_nats;
pub use callboard_actors::{
    Counts, Event, EventKind, Events, Health, Histogram, Status, SubscriptionHealth, TuneError,
    Tuner,
};
#[cfg(feature = "json")]
pub use callboard_core::Format;
#[cfg(feature = "protobuf")]
pub use callboard_core::Proto;
pub use callboard_core::{
    Answer, Backoff, Cause, Codec, Context, DeadLetter, Dedupe, Details, Encode, Extract, FromRef,
    Handle, HandlerOutcome, Headers, Input, IntoOutcome, MESSAGE_ID_HEADER, Message, Middleware,
    Next, Outcome, Payload, Position, RETRY_COUNT_HEADER, Raw, Reply, State, Supervision,
    TypedHeaders,
    pace::{CircuitBreaker, Rate},
    publish::{Destination, Publish, PublishError, Publisher, Receipt},
    transport::Delivery,
};
#[cfg(feature = "macros")]
pub use callboard_macros::{FromRef, app, subscriber};

#[cfg(feature = "macros")]
#[doc(hidden)]
pub use self::diagnostics::{end_its_scope_before_the_await_or_use_a_send_type, readable};
#[cfg(feature = "macros")]
#[doc(hidden)]
pub use self::entry::main;
#[cfg(feature = "nats")]
pub use self::nats::NatsBroker;
#[cfg(feature = "pulsar-oauth2")]
pub use self::pulsar::OAuth2;
#[cfg(feature = "pulsar")]
pub use self::pulsar::PulsarBroker;
pub use self::{
    actor::{Incoming, actor, actor_pool, recipient},
    app::{App, AppInfo, Engine},
    broker::Broker,
    check::CheckReport,
    dead::{
        DeadLetters, LetterCount, LetterError, Letters, Replay, ReplayOptions, ReplayReport,
        Selection, StoredLetter,
    },
    error::{Error, Problem},
    handler::{IntoSubscriber, Subscriber, SubscriberBuilder, subscriber, subscriber_from},
    memory::MemoryBroker,
    mount::Mount,
    mounts::Mounts,
    running::RunningApp,
    source::{
        CoreSubject, CoreWildcard, JetStreamSubject, PulsarSubscription, Retention, Source,
        Storage, StreamSettings, SubscriptionType,
    },
};

/// What most services import.
pub mod prelude {
    #[cfg(feature = "nats")]
    pub use crate::NatsBroker;
    #[cfg(feature = "protobuf")]
    pub use crate::Proto;
    #[cfg(feature = "pulsar")]
    pub use crate::PulsarBroker;
    pub use crate::{
        App, AppInfo, Backoff, CircuitBreaker, Codec, Context, CoreSubject, CoreWildcard, Dedupe,
        Destination, Engine, FromRef, Handle, HandlerOutcome, Headers, Incoming, JetStreamSubject,
        MemoryBroker, Middleware, Mounts, Next, Publisher, PulsarSubscription, RETRY_COUNT_HEADER,
        Raw, Reply, RunningApp, State, StreamSettings, SubscriptionType, Supervision, TypedHeaders,
        subscriber, subscriber_from,
    };
}
