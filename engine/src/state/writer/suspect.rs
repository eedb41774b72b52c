//! Keeps a saved retry that kills the process from doing so at once, at every start.
//!
//! Retries leave the file as they are settled, so the earliest overdue one of a killed instance is
//! the likeliest cause. From then on the timer notes each of its runs, and it waits longer after
//! each death, so that the others get past it.

use std::time::{Duration, SystemTime};

use callboard_core::Packed;

use crate::state::orphan::{Orphan, Result};

/// The suspect's number, if there is one.
pub(super) fn find(file: &dyn Orphan, section: u16) -> Result<Option<u64>> {
    let (mut earliest, mut place) = ((SystemTime::now(), None), 0);
    while file.was_killed()
        && let Some(copies) = file.read(section, &mut place)?
    {
        earliest = copies
            .iter()
            .map(|it| (it.due, Some(it.id)))
            .fold(earliest, Ord::min);
    }
    Ok(earliest.1)
}

/// The copy as a suspect, and how long it waits.
pub(super) fn mark(copy: &Packed, least: Duration) -> (Duration, Packed) {
    let (message, history) = copy.unpack_with_history();
    let mut history = history.unwrap_or_default();
    history.deaths = history.deaths.max(1);
    let wait = match history.deaths {
        1 => least,
        deaths => Duration::from_secs(2 * 4_u64.pow((deaths - 2).min(3))),
    };
    (
        wait,
        Packed::with_history(&message, copy.retries(), Some(&history)),
    )
}
