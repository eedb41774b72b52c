//! Which key a message has, and whether each key's messages were handled in order.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const KEYS: u64 = 10_000;

/// Key 0 has a tenth of the messages. The rest are scattered, so that no pattern suits a scheduler.
#[inline]
pub(crate) fn key_of(number: usize) -> usize {
    let draw = scatter(number);
    match draw % 10 {
        0 => 0,
        _ => (1 + draw / 10 % (KEYS - 1)) as usize,
    }
}

/// 32 bits with no pattern, the same for each contestant.
#[inline]
pub(crate) fn scatter(number: usize) -> u64 {
    let stir = |bits: u64| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    stir(stir(number as u64)) >> 32
}

pub(crate) struct KeyOrder {
    /// For each key, the lowest number that may start next: none while a call is running.
    next: Vec<AtomicUsize>,
    breaks: AtomicUsize,
}

impl KeyOrder {
    pub(crate) fn new() -> Self {
        Self {
            next: (0..KEYS).map(|_| AtomicUsize::new(0)).collect(),
            breaks: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub(crate) fn start(&self, number: usize) {
        if self.next[key_of(number)].swap(usize::MAX, Relaxed) > number {
            self.breaks.fetch_add(1, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn finish(&self, number: usize) {
        self.next[key_of(number)].store(number + 1, Relaxed);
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
        let keys: Vec<usize> = (0..300_000).map(key_of).collect();
        let hot = keys.iter().filter(|&&key| key == 0).count();
        assert!((29_000..31_000).contains(&hot), "{hot}");
        assert_eq!(HashSet::<usize>::from_iter(keys).len(), KEYS as usize);
    }

    #[test]
    fn an_overlapping_or_overtaken_call_fails_the_check() {
        let hot: Vec<usize> = (0..200).filter(|&number| key_of(number) == 0).collect();
        let order = KeyOrder::new();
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
