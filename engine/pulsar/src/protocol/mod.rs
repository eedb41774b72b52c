//! Frames, entries and errors, without I/O.

pub(crate) mod chunks;
pub(crate) mod compression;
pub(crate) mod entry;
pub(crate) mod fault;
pub(crate) mod fields;
pub(crate) mod frame;
pub(crate) mod outgoing;
pub(crate) mod place;
pub(crate) mod schema;
