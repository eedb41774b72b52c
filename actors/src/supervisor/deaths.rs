//! How often each of a subscription's actors has died lately.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::messages::Role;

/// An actor's deaths are forgotten once it has gone this long without one.
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(30);
/// The death in a row from which health reports them.
const REPEATED: u32 = 3;

#[derive(Default)]
pub(super) struct Deaths(HashMap<Role, (u32, Instant)>);

impl Deaths {
    /// Returns which in a row this one is.
    pub(super) fn add(&mut self, role: Role, now: Instant) -> u32 {
        self.forget_old(now);
        let (count, last) = self.0.entry(role).or_insert((0, now));
        (*count, *last) = (count.saturating_add(1), now);
        *count
    }

    pub(super) fn cause(&mut self, now: Instant) -> Option<String> {
        self.forget_old(now);
        let (role, (count, _)) = self.0.iter().max_by_key(|(_, deaths)| **deaths)?;
        (*count >= REPEATED)
            .then(|| format!("the {} actor has died {count} times in a row", role.name()))
    }

    fn forget_old(&mut self, now: Instant) {
        self.0.retain(|_, (_, last)| now - *last < FORGET_AFTER);
    }
}
