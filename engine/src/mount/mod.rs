//! Subscriptions: what users declare, how it is checked, and how they are added and removed.

pub(crate) mod actor;
pub(crate) mod brokers;
#[cfg(feature = "macros")]
pub(crate) mod diagnostics;
pub(crate) mod kinds;
pub(crate) mod mistakes;
pub(crate) mod mounts;
mod options;
mod partitioned;
pub(crate) mod registry;
pub(crate) mod remote;
#[cfg_attr(not(feature = "macros"), allow(dead_code))]
pub(crate) mod schema;
pub(crate) mod subscriber;
pub(crate) mod trace;

pub(crate) use self::options::MountPlan;
pub use self::{mounts::Mounts, options::Mount};
