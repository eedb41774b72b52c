//! How far a replica is in owning a topic that only one may work on.
//!
//! The broker makes another consumer active without waiting for the last one's calls. So an owner
//! also holds a lock, until its calls have ended and all that it finished is stored.

use tokio::time::Instant;

use crate::{connection::link::Attachment, protocol::fault::Fault};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Stage {
    /// Another consumer is active.
    #[default]
    Standby,
    /// This one has been since then, and waits for the lock.
    Waiting(Instant),
    Working,
    /// It starts no call, and keeps the lock for those that run.
    Leaving,
}

#[derive(Default)]
pub(crate) struct Owner {
    pub(super) stage: Stage,
    pub(super) lock: Option<Attachment>,
    pub(super) is_locking: bool,
    /// Attempts in a row that did not get the lock.
    pub(super) refusals: u32,
    /// Why it works without the lock.
    pub(super) fault: Option<Fault>,
    /// Whether the consumer is to be closed once it has left, since permits cannot be taken back.
    pub(super) closes: bool,
    pub(super) save_due: Option<Instant>,
    /// The size of the latest note.
    pub(super) note_bytes: usize,
    pub(super) writes: usize,
    pub(super) is_confirming: bool,
    /// Whether the broker did not confirm the latest acknowledgements. It is asked again after the next.
    pub(super) is_unanswered: bool,
}

impl Owner {
    /// Whether an answer is still to come for it.
    pub(super) fn is_busy(&self) -> bool {
        self.is_locking || self.writes > 0 || self.is_confirming
    }
}
