//! A consumer's time slice, which lasts from one settling of outcomes to the next.

use std::{cell::Cell, time::Duration};

use tokio::time::Instant;

/// Outcomes are settled in groups, since each group wakes another thread.
const MAX_FINISHED: usize = 2048;

pub(super) struct TimeSlice {
    pub(super) length: Duration,
    began: Cell<Instant>,
    finished: Cell<usize>,
    read_clock_at: Cell<usize>,
    is_over: Cell<bool>,
}

impl TimeSlice {
    pub(super) fn new(length: Duration) -> Self {
        Self {
            length,
            began: Cell::new(Instant::now()),
            finished: Cell::new(0),
            read_clock_at: Cell::new(0),
            is_over: Cell::new(false),
        }
    }

    pub(super) fn restart(&self) {
        self.began.set(Instant::now());
        self.finished.set(0);
        self.read_clock_at.set(0);
        self.is_over.set(false);
    }

    /// Counts the messages of a call that has ended.
    #[inline]
    pub(super) fn count(&self, messages: usize) {
        let finished = self.finished.get() + messages;
        self.finished.set(finished);
        // Reading the clock costs as much as a small decode, so fast handlers do it ever more rarely.
        if finished >= self.read_clock_at.get() {
            self.read_clock_at.set((finished * 2).min(MAX_FINISHED));
            self.is_over
                .set(finished >= MAX_FINISHED || self.elapsed() >= self.length);
        }
    }

    /// How many messages' calls have ended in it.
    #[inline]
    pub(super) fn finished(&self) -> usize {
        self.finished.get()
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.began.get().elapsed()
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.is_over.get()
    }
}
