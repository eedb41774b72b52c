//! NATS Core and JetStream for Callboard, on the `async-nats` client.
//!
//! Applications import the `callboard` crate, which re-exports what they need from here.
//!
//! Each module imports only those before it: `subject`, `source`, `connection`, `publish`,
//! `dead_letters`, `core`, `jetstream`, `logs`, `broker`.

#[cfg(feature = "client")]
mod broker;
#[cfg(feature = "client")]
mod connection;
#[cfg(feature = "client")]
mod core;
#[cfg(feature = "client")]
mod dead_letters;
#[cfg(feature = "client")]
mod jetstream;
#[cfg(feature = "client")]
mod logs;
#[cfg(feature = "client")]
mod publish;
mod source;
pub mod subject;

#[cfg(feature = "client")]
pub use async_nats;

#[cfg(feature = "client")]
pub use self::broker::NatsBroker;
pub use self::source::{
    Core, CoreSubject, CoreWildcard, JetStreamSubject, Retention, Route, Storage, StreamSettings,
    copies,
};

/// Why a delayed message is refused where no stream is known for its subject.
pub const DELAY_NEEDS_STREAM: &str = "NATS cannot delay a message unless a stream stores its \
    subject; if one does, name it with `Destination::stream`";
