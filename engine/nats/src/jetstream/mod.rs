//! Reading a JetStream stream.

mod consumer;
mod delays;
mod feed;
mod histories;
mod inquiry;
mod leases;
mod pull;
mod retention;
mod settlements;
mod unparsable;

pub(super) use self::{
    consumer::{check, review},
    delays::DelayingProducer,
    feed::StreamFeed,
};
