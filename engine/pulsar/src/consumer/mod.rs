//! One subscription: its consumers, and what they owe the broker.

pub(crate) mod discovery;
pub(crate) mod feed;
mod key_order;
mod notes;
mod owner;
mod progress;
pub(crate) mod reader;
mod retry_copy;
mod retry_topics;
pub(crate) mod session;
mod subscriber;

pub(crate) use self::{notes::is_needed as needs_notes, retry_copy::origin_properties};
