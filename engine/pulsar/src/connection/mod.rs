//! Connections to brokers, and finding the one that serves a topic.

pub(crate) mod admin;
pub(crate) mod dial;
pub(crate) mod link;
pub(crate) mod lookup;
pub(crate) mod pool;
pub(crate) mod schemas;
pub(crate) mod socket;
