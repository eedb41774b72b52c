//! Dead letters, and notes on single messages, in streams.

pub(crate) mod cursor;
pub(crate) mod lock;
pub(crate) mod notes;
pub(crate) mod store;
pub(crate) mod stream;
