//! Apache Pulsar for Callboard.
//!
//! Applications import the `callboard` crate, which re-exports what they need from here.
//!
//! The `pulsar` crate supplies the protocol's types. The conversation is ours, since that crate's
//! consumer acknowledges a whole batch with its first member and hides redelivery counts, and its
//! connections cannot refresh credentials.
//!
//! Each module imports only those before it: `source`, `protocol`, `auth`, `connection`, `producer`,
//! `client`, `position`, `retention`, `consumer`, `dead_letters`, `logs`, `seekable`, `review`, `broker`.

#[cfg(feature = "client")]
mod auth;
#[cfg(feature = "client")]
mod broker;
#[cfg(feature = "client")]
mod client;
#[cfg(feature = "client")]
mod connection;
#[cfg(feature = "client")]
mod consumer;
#[cfg(feature = "client")]
mod dead_letters;
#[cfg(feature = "client")]
mod logs;
#[cfg(feature = "client")]
mod position;
#[cfg(feature = "client")]
mod producer;
#[cfg(feature = "client")]
mod protocol;
#[cfg(feature = "client")]
mod retention;
#[cfg(feature = "client")]
mod review;
#[cfg(feature = "client")]
mod seekable;
mod source;
#[cfg(all(test, feature = "client"))]
mod tests;

#[cfg(feature = "oauth2")]
pub use self::auth::oauth2::OAuth2;
pub use self::source::{METADATA_HEADER, PulsarSubscription, SubscriptionType};
#[cfg(feature = "client")]
pub use self::{
    broker::PulsarBroker,
    producer::{
        routing::KeyHash,
        settings::{Batching, ProducerSettings},
    },
    protocol::compression::Compression,
};
