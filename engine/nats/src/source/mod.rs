//! What a subscription reads. It builds without the client.

pub mod copies;
mod core;
mod jetstream;
mod stream;

#[cfg(feature = "client")]
pub(crate) use self::jetstream::Start;
pub use self::{
    copies::Route,
    core::{Core, CoreSubject, CoreWildcard},
    jetstream::JetStreamSubject,
    stream::{Retention, Storage, StreamSettings},
};

pub(crate) const PROTOCOL: &str = "nats";
