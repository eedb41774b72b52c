//! Keeps the engine's thread awake for the answer to a lone request.
//!
//! Putting it to sleep and waking it again takes longer, and more CPU, than a quick handler does.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// About what it takes to wake the handler's thread and hear back.
const LONGEST: Duration = Duration::from_micros(80);
const MOST_SKIPPED: u32 = 1023;

#[derive(Default)]
pub(crate) struct Vigil {
    answers: AtomicUsize,
    luck: Mutex<Luck>,
}

/// A slow handler or a busy machine makes waiting a waste, so each miss doubles the requests that
/// go without.
#[derive(Default)]
struct Luck {
    skipped_after_miss: u32,
    to_skip: u32,
}

impl Luck {
    fn is_worth_a_try(&mut self) -> bool {
        let left = self.to_skip;
        self.to_skip = left.saturating_sub(1);
        left == 0
    }

    fn note(&mut self, was_in_time: bool) {
        if was_in_time {
            self.skipped_after_miss /= 2;
        } else {
            self.to_skip = self.skipped_after_miss;
            self.skipped_after_miss = (self.skipped_after_miss * 2 + 1).min(MOST_SKIPPED);
        }
    }
}

impl Vigil {
    /// Call it on the engine's thread, before the request goes into the mailbox. That thread's
    /// other work goes on meanwhile.
    pub(crate) fn begin(self: &Arc<Self>) {
        if !self.luck.lock().is_worth_a_try() {
            return;
        }
        let (vigil, answers, began) = (self.clone(), self.answers.load(Relaxed), Instant::now());
        tokio::task::spawn_local(async move {
            while vigil.answers.load(Relaxed) == answers && began.elapsed() < LONGEST {
                // The handler's thread may be waiting for this very core.
                std::thread::yield_now();
                tokio::task::yield_now().await;
            }
            vigil.luck.lock().note(began.elapsed() < LONGEST);
        });
    }

    /// The consumer has passed its outcomes on.
    pub(crate) fn end(&self) {
        self.answers.fetch_add(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tries(luck: &mut Luck, is_in_time: impl Fn(u32) -> bool) -> usize {
        let tried = (0..100_000).filter(|request| {
            let tries = luck.is_worth_a_try();
            if tries {
                luck.note(is_in_time(*request));
            }
            tries
        });
        tried.count()
    }

    #[test]
    fn a_slow_handler_is_seldom_waited_for_until_it_is_quick_again() {
        let mut luck = Luck::default();
        assert!(tries(&mut luck, |_| false) < 120);
        assert!(tries(&mut luck, |request| request % 20 != 0) > 97_000);
    }
}
