//! A connection, and JetStream's request API through it.

pub(crate) mod account;
pub(crate) mod answers;
pub(crate) mod api;
pub(crate) mod link;
pub(crate) mod monitor;
pub(crate) mod origin;
pub(crate) mod refusals;
pub(crate) mod round_trips;
pub(crate) mod servers;
pub(crate) mod stored;
pub(crate) mod streams;
pub(crate) mod wire;
