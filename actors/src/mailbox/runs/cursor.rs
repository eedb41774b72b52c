//! The only part of a run that changes without the mailbox's lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

// The standard one, or the model checker's.
use super::AtomicUsize;

const CUT: usize = usize::MAX;

/// The place in a run of the call in progress.
#[derive(Default)]
pub(super) struct Cursor(AtomicUsize);

/// A copy is for other calls, so it starts afresh.
impl Clone for Cursor {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Cursor {
    /// Moves on from the call at `place`, unless the run is cut.
    #[inline]
    pub(super) fn advance(&self, place: usize) -> bool {
        (self.0.compare_exchange(place, place + 1, Release, Relaxed)).is_ok()
    }

    /// Lets no more calls start, and returns how many have ended.
    #[inline]
    pub(super) fn cut(&self) -> usize {
        self.0.swap(CUT, Acquire)
    }
}
