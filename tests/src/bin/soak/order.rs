//! Whether each key's messages were first handled in the order that the broker has them.

use std::{collections::HashSet, time::Duration};

use callboard::{Message, Position};

/// Few enough that most retries have messages parked behind them.
pub const KEYS: u64 = 2048;

/// What a service notes of a handled message: its place at the broker, and its number. A JetStream
/// publish that is sent again can be stored after later ones, and a Pulsar one cannot.
pub fn entry(message: &Message, number: u64) -> u64 {
    match message.position {
        Position::Stream { sequence, .. } => sequence << 32 | number,
        _ => number << 32 | number,
    }
}

/// The entries of all replicas, with their times.
#[derive(Default)]
pub struct Order(pub Vec<(u64, Duration)>);

impl Order {
    /// Returns how many it checked. One of the `letters` may also have been handled, as a repeat.
    pub fn check(mut self, letters: HashSet<u64>) -> Result<u64, String> {
        self.0.sort_by_key(|(_, time)| *time);
        let (mut seen, mut last, mut checked) = (letters, vec![0; KEYS as usize], 0);
        for (entry, _) in self.0 {
            let (number, last) = (
                entry as u32,
                &mut last[(u64::from(entry as u32) % KEYS) as usize],
            );
            if !seen.insert(number.into()) {
                continue;
            }
            if entry < *last {
                return Err(format!(
                    "{number} was handled after {}, a later one of its key",
                    *last as u32
                ));
            }
            (*last, checked) = (entry, checked + 1);
        }
        Ok(checked)
    }
}

#[test]
fn a_repeat_is_in_order_and_a_late_first_run_is_not() {
    let check = |numbers: &[u64]| {
        let entries = numbers.iter().map(|it| (it << 32 | it, Duration::ZERO));
        Order(entries.collect()).check(HashSet::new())
    };
    assert_eq!(check(&[1, KEYS + 1, 1, 0]), Ok(3));
    assert!(
        check(&[KEYS + 1, 1])
            .unwrap_err()
            .starts_with("1 was handled after")
    );
}
