//! One subscription: its consumers, and what they owe the broker.

pub(crate) mod discovery;
pub(crate) mod feed;
mod key_order;
pub(crate) mod notes;
pub(crate) mod reader;
pub(crate) mod session;
pub(crate) mod subscriber;
