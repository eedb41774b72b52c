//! Reading a JetStream stream.

mod consumer;
mod feed;
mod inquiry;
mod leases;
mod pull;
mod retention;
mod settlements;
mod trial;
mod unparsable;

pub(super) use self::{
    consumer::{check, review},
    feed::StreamFeed,
};
