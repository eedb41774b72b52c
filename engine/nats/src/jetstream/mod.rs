//! Reading a JetStream stream.

mod consumer;
mod delays;
mod feed;
mod histories;
mod inquiry;
mod leases;
mod order;
mod pull;
mod retention;
mod samples;
pub(crate) mod seek;
mod settlements;
mod unparsable;

pub(super) use self::{
    consumer::{check, review},
    delays::DelayingProducer,
    feed::StreamFeed,
};
