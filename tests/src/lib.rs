//! What the tests share: brokers, processes, and the helpers of the conformance suite.

mod logs;
#[cfg(doctest)]
mod manual;
mod nats;
mod process;
mod pulsar;
pub mod ticks;

pub use callboard_conformance::{
    Job, Letter, PATIENCE, Scripted, Seen, Step, assert_mentions, cause, connect, eventually,
    health, healthy, ms,
};

pub use self::{
    logs::Logs,
    nats::Server,
    process::{Process, outlast, outlast_killer},
    pulsar::{Topic, Wire, batched},
};
