//! Which key a message has, and whether each key's messages were handled in order.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// The keys of a run's messages.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Keys {
    pub count: usize,
    pub spread: Spread,
    /// Whether a NATS message has its key as the subject's last token, and not in a header.
    pub is_in_subject: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Spread {
    /// Scattered, so that no pattern suits a scheduler.
    Even,
    /// The same, but key 0 has a tenth of the messages.
    Skewed,
    /// One after another, so that every key is used.
    InTurn,
}

impl Keys {
    /// Those of [`Task::Keyed`](crate::Task::Keyed).
    pub const HOT: Self = Self {
        count: 10_000,
        spread: Spread::Skewed,
        is_in_subject: false,
    };

    /// The key of the message with this number.
    #[inline]
    pub fn of(self, number: usize) -> usize {
        let draw = scatter(number) as usize;
        match self.spread {
            Spread::Even => draw % self.count,
            Spread::Skewed if draw.is_multiple_of(10) => 0,
            Spread::Skewed => 1 + draw / 10 % (self.count - 1),
            Spread::InTurn => number % self.count,
        }
    }
}

/// 32 bits with no pattern, the same for each contestant.
#[inline]
pub(crate) fn scatter(number: usize) -> u64 {
    let stir = |bits: u64| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    stir(stir(number as u64)) >> 32
}

pub(crate) struct KeyOrder {
    keys: Keys,
    /// For each key, the lowest number that may start next: none while a call is running.
    next: Vec<AtomicUsize>,
    breaks: AtomicUsize,
}

impl KeyOrder {
    pub(crate) fn new(keys: Keys) -> Self {
        Self {
            keys,
            next: (0..keys.count).map(|_| AtomicUsize::new(0)).collect(),
            breaks: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub(crate) fn start(&self, number: usize) {
        if self.next[self.keys.of(number)].swap(usize::MAX, Relaxed) > number {
            self.breaks.fetch_add(1, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn finish(&self, number: usize) {
        self.next[self.keys.of(number)].store(number + 1, Relaxed);
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match self.breaks.load(Relaxed) {
            0 => Ok(()),
            breaks => Err(format!("{breaks} calls broke the order of their key")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_key_is_used_and_one_is_hot() {
        let keys: Vec<usize> = (0..300_000).map(|it| Keys::HOT.of(it)).collect();
        let hot = keys.iter().filter(|&&key| key == 0).count();
        assert!((29_000..31_000).contains(&hot), "{hot}");
        assert_eq!(HashSet::<usize>::from_iter(keys).len(), Keys::HOT.count);
    }

    #[test]
    fn an_overlapping_or_overtaken_call_fails_the_check() {
        let hot: Vec<usize> = (0..200)
            .filter(|&number| Keys::HOT.of(number) == 0)
            .collect();
        let order = KeyOrder::new(Keys::HOT);
        for number in [hot[0], hot[2]] {
            order.start(number);
            order.finish(number);
        }
        assert_eq!(order.check(), Ok(()));

        order.start(hot[1]);
        assert!(order.check().unwrap_err().starts_with("1 calls"));
        order.start(hot[3]);
        assert!(order.check().unwrap_err().starts_with("2 calls"));
    }
}
