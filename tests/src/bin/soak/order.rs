//! Whether each key's messages were first handled in the order that the broker has them.

use std::{collections::HashSet, fmt, time::Duration};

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

/// What the check found.
#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    in_order: u64,
    /// How often a key went on to a new message while the last that it had handled was a repeat of
    /// an earlier one than its latest.
    stale: u64,
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { in_order, stale } = self;
        write!(
            f,
            "{in_order} were handled in their keys' order, and none out of it; {stale} repeats ended short of their key's latest"
        )
    }
}

impl Order {
    /// One of the `letters` may also have been handled, as a repeat.
    pub fn check(mut self, letters: HashSet<u64>) -> Result<Findings, String> {
        self.0.sort_by_key(|(_, time)| *time);
        let (mut seen, mut findings) = (letters, Findings::default());
        let mut keys = vec![(0, 0); KEYS as usize];
        for (entry, _) in self.0 {
            let number = entry & u64::from(u32::MAX);
            let (latest, last) = &mut keys[(number % KEYS) as usize];
            let is_stale = std::mem::replace(last, entry) < *latest;
            if !seen.insert(number) {
                continue;
            }
            if entry < *latest {
                let later = *latest as u32;
                return Err(format!(
                    "{number} was handled after {later}, a later one of its key"
                ));
            }
            *latest = entry;
            findings.in_order += 1;
            findings.stale += u64::from(is_stale);
        }
        Ok(findings)
    }
}

#[test]
fn a_repeat_is_in_order_and_a_late_first_run_is_not() {
    let check = |numbers: &[u64]| {
        let entries = numbers.iter().map(|it| (it << 32 | it, Duration::ZERO));
        Order(entries.collect()).check(HashSet::new())
    };
    let found = |in_order, stale| Ok(Findings { in_order, stale });
    assert_eq!(
        check(&[1, KEYS + 1, 1, KEYS + 1, 2 * KEYS + 1, 0]),
        found(4, 0)
    );
    assert_eq!(check(&[1, KEYS + 1, 1, 2 * KEYS + 1]), found(3, 1));
    assert!(
        check(&[KEYS + 1, 1])
            .unwrap_err()
            .starts_with("1 was handled after")
    );
}
