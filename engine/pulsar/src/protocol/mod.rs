//! Frames, entries and errors, without I/O.

pub(crate) mod chunks;
pub(crate) mod entry;
pub(crate) mod expand;
pub(crate) mod fault;
pub(crate) mod frame;
pub(crate) mod outgoing;
