//! Which messages have been handled.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

/// A bit per message. Progress is counted in full words, so a call costs one atomic operation.
pub(crate) struct Tally {
    messages: usize,
    words: Vec<Word>,
    full_words: AtomicUsize,
    repeats: AtomicUsize,
    awaited_words: AtomicUsize,
    waiter: Mutex<()>,
    arrived: Condvar,
}

/// On a cache line of its own, so that threads at neighbouring messages do not fight over one.
#[repr(align(64))]
struct Word(AtomicU64);

impl Tally {
    pub(crate) fn new(messages: usize) -> Self {
        // Bits past the last message start set, so that the last word can fill.
        let word = |first: usize| match messages - first {
            left @ ..64 => AtomicU64::new(u64::MAX << left),
            _ => AtomicU64::new(0),
        };
        Self {
            messages,
            words: (0..messages).step_by(64).map(word).map(Word).collect(),
            full_words: AtomicUsize::new(0),
            repeats: AtomicUsize::new(0),
            awaited_words: AtomicUsize::new(0),
            waiter: Mutex::new(()),
            arrived: Condvar::new(),
        }
    }

    #[inline]
    pub(crate) fn mark(&self, number: usize) {
        let bit = 1 << (number % 64);
        let before = self.words[number / 64].0.fetch_or(bit, Relaxed);
        if before & bit != 0 {
            self.repeats.fetch_add(1, Relaxed);
        } else if before | bit == u64::MAX
            && self.full_words.fetch_add(1, SeqCst) + 1 == self.awaited_words.load(SeqCst)
        {
            let _waiter = self.waiter.lock().unwrap();
            self.arrived.notify_one();
        }
    }

    /// Blocks until `count` messages are handled: a multiple of 64, or all of them.
    ///
    /// Returns false if `patience` passes without progress.
    pub(crate) fn wait_for(&self, count: usize, patience: Duration) -> bool {
        let awaited = count.div_ceil(64);
        self.awaited_words.store(awaited, SeqCst);
        let mut waiter = self.waiter.lock().unwrap();
        loop {
            let full = self.full_words.load(SeqCst);
            if full >= awaited {
                return true;
            }
            let (guard, wait) = self.arrived.wait_timeout(waiter, patience).unwrap();
            if wait.timed_out() && self.full_words.load(SeqCst) == full {
                return false;
            }
            waiter = guard;
        }
    }

    /// Says what is wrong, unless each message was handled exactly once.
    pub(crate) fn check(&self) -> Result<(), String> {
        let unset = |word: &Word| word.0.load(Relaxed).count_zeros() as usize;
        match (
            self.words.iter().map(unset).sum(),
            self.repeats.load(Relaxed),
        ) {
            (0, 0) => Ok(()),
            (missing, repeats) => Err(format!(
                "of {} messages, {missing} were never handled and {repeats} were handled again",
                self.messages
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_repeated_message_fails_the_check() {
        let tally = Tally::new(130);
        (1..130).for_each(|number| tally.mark(number));
        assert!(!tally.wait_for(130, Duration::ZERO));
        assert!(tally.check().unwrap_err().contains("1 were never handled"));

        tally.mark(0);
        assert!(tally.wait_for(130, Duration::ZERO));
        assert_eq!(tally.check(), Ok(()));

        tally.mark(77);
        assert!(tally.check().unwrap_err().contains("1 were handled again"));
    }
}
