//! Wakers that each set one bit.

use std::{
    sync::{
        Arc,
        atomic::Ordering::{AcqRel, Relaxed},
    },
    task::{Wake, Waker},
};

// The standard one, or the model checker's.
use super::AtomicU64;

/// Up to 64 things that can be woken, and the task that looks after them.
pub(super) struct Signals {
    raised: AtomicU64,
    task: Waker,
}

struct Signal(Arc<Signals>, u64);

impl Signals {
    pub(super) fn new(task: Waker) -> Arc<Self> {
        Arc::new(Self {
            raised: AtomicU64::new(0),
            task,
        })
    }

    pub(super) fn waker(self: &Arc<Self>, bit: usize) -> Waker {
        Arc::new(Signal(self.clone(), 1 << bit)).into()
    }

    /// The bits that were raised since the last call.
    #[inline]
    pub(super) fn take(&self) -> u64 {
        // One that is raised just after this look wakes the task again.
        if self.raised.load(Relaxed) == 0 {
            0
        } else {
            self.raised.swap(0, AcqRel)
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.0.raised.fetch_or(self.1, AcqRel) == 0 {
            self.0.task.wake_by_ref();
        }
    }
}
