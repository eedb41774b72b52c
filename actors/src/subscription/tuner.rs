//! Steering one subscription while it runs.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use callboard_core::pace::Rate;

use super::{Subscription, snapshot::snapshot};
use crate::{
    health::SubscriptionHealth,
    mailbox::Gate,
    settings::{Limit, Workers},
};

/// Reads and changes one running subscription. No change loses, repeats or reorders a message.
#[derive(Clone)]
pub struct Tuner(pub(crate) Arc<Subscription>);

/// Why a subscription was not changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TuneError {
    /// No subscription has this name.
    #[error("the app has no subscription {name:?}; it has {known:?}")]
    Unknown {
        /// The name that was asked for.
        name: String,
        /// The names that there are.
        known: Vec<String>,
    },
    /// The value would let nothing run, or is past its limit.
    #[error("{0}")]
    Value(String),
}

impl Tuner {
    /// How it is doing.
    pub fn snapshot(&self) -> SubscriptionHealth {
        snapshot(&self.0)
    }

    /// Starts no more calls, and fetches nothing. Running calls finish, and queued messages go
    /// back to the broker unless that would break key order. Core messages go on arriving, up to
    /// the mailbox's limit.
    pub fn pause(&self) {
        self.0.set_paused(true);
    }

    /// Undoes [`pause`](Self::pause), or the pause that a spent crash budget caused.
    pub fn resume(&self) {
        self.0.set_paused(false);
    }

    /// Sets how many calls run at once. When lowering it, running calls finish first.
    pub fn set_workers(&self, workers: usize) -> Result<(), TuneError> {
        let workers = Workers::Fixed(workers);
        self.change(workers.mistake(), |gate| gate.set_workers(workers))
    }

    /// Lets the number of workers find itself within `range`.
    pub fn set_workers_auto(&self, range: RangeInclusive<usize>) -> Result<(), TuneError> {
        let workers = Workers::Auto(range);
        self.change(workers.mistake(), |gate| gate.set_workers(workers))
    }

    /// Sets how many messages may wait. When lowering it, those that wait already stay.
    pub fn set_mailbox(&self, messages: usize) -> Result<(), TuneError> {
        self.change(Limit::MAILBOX.mistake(messages), |gate| {
            gate.max_queued = Some(messages)
        })
    }

    /// Gives the mailbox the size that it has if none is set.
    pub fn set_mailbox_auto(&self) {
        self.0.change_gate(|gate| gate.max_queued = None);
    }

    /// Starts calls for at most `messages` in each `per`.
    pub fn set_rate_limit(&self, messages: u32, per: Duration) -> Result<(), TuneError> {
        self.change(Limit::rate_mistake(Rate { messages, per }), |gate| {
            gate.set_rate(Some(Rate { messages, per }))
        })
    }

    /// Lifts the rate limit.
    pub fn remove_rate_limit(&self) {
        self.0.change_gate(|gate| gate.set_rate(None));
    }

    fn change(
        &self,
        mistake: Option<String>,
        change: impl FnOnce(&mut Gate),
    ) -> Result<(), TuneError> {
        if let Some(mistake) = mistake {
            return Err(TuneError::Value(mistake));
        }
        self.0.change_gate(change);
        Ok(())
    }
}
