//! The replicas of one app, which find each other through its broker.
//!
//! Each reports on one channel. What operators override is in one log, which is the only truth:
//! the channel just says when to read it again, so a replica that misses something still converges.
#![cfg_attr(
    not(all(feature = "admin", feature = "macros")),
    allow(
        dead_code,
        unused_imports,
        reason = "for the subcommands and the console"
    )
)]

mod member;
mod messages;
mod overrides;
mod replica;
mod roster;
mod steering;
mod store;

use callboard_core::{
    BrokerError,
    broker::{Broker, Problem},
};

pub(crate) use self::{
    member::{Fleet, Known},
    messages::{Report, Summary},
    overrides::{Change, Override, Overrides, Setting, Value},
    replica::Replica,
    roster::{Peer, SILENT_AFTER},
    store::check,
};

/// The place of the broker that the fleet meets at: the first that is not in memory.
pub(crate) fn home<T>(brokers: &[(Broker, T)]) -> usize {
    let is_shared = |(broker, _): &(Broker, T)| !broker.0.serves_any_protocol();
    brokers.iter().position(is_shared).unwrap_or(0)
}

pub(crate) fn problem(error: BrokerError) -> Problem {
    Problem::general(error.context("`fleet()` cannot use the broker"))
}
