use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use crate::{Outcome, after};

/// Stops calls while they mostly fail, so that a dependency that is down does not use up the
/// attempts of a whole backlog.
///
/// An error, `retry()`, a panic and a timeout are failures. An acknowledgement is a success.
/// Undecodable input, `reject`, `drop` and `retry_after` say nothing of a dependency, and do not count.
/// Nor does a message that fails again, if a call has succeeded since any message last failed for the
/// first time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CircuitBreaker {
    /// How many failures open it.
    pub failures: usize,
    /// How long it then stays open.
    pub cool_down: Duration,
}

impl CircuitBreaker {
    /// Opens when `failures` of the last `2 * failures` calls failed. After each `cool_down` it lets
    /// one call through, and closes if that succeeds.
    pub const fn new(failures: usize, cool_down: Duration) -> Self {
        Self {
            failures,
            cool_down,
        }
    }
}

/// The state of a [`CircuitBreaker`].
#[derive(Debug)]
pub struct Breaker {
    settings: CircuitBreaker,
    recent: VecDeque<bool>,
    failures: usize,
    open_until: Option<Instant>,
    probe: Option<u64>,
    /// Whether a call has succeeded since a message last failed for the first time.
    has_succeeded: bool,
}

impl Breaker {
    /// A closed one.
    pub fn new(settings: CircuitBreaker) -> Self {
        Self {
            settings,
            recent: VecDeque::new(),
            failures: 0,
            open_until: None,
            probe: None,
            has_succeeded: false,
        }
    }

    /// While it is open, when it allows the next probe.
    pub fn open_until(&self) -> Option<Instant> {
        self.open_until
    }

    /// Whether it waits for a probe to end.
    pub fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    /// Notes the start of the call with this number.
    pub fn started(&mut self, call: u64) {
        self.probe = self.open_until.map(|_| call);
    }

    /// Notes the end of a call: with `None`, one that was abandoned.
    pub fn ended(
        &mut self,
        call: u64,
        outcome: Option<&Outcome>,
        failed_before: bool,
        now: Instant,
    ) {
        let has_failed = outcome.and_then(Outcome::has_failed);
        match has_failed {
            Some(true) if failed_before && self.has_succeeded && self.open_until.is_none() => {
                return;
            }
            Some(true) if failed_before => {}
            Some(has_failed) => self.has_succeeded = !has_failed,
            None => {}
        }
        if self.open_until.is_some() {
            // Calls from before it opened say nothing of the present.
            if self.probe.take_if(|probe| *probe == call).is_some()
                && let Some(has_failed) = has_failed
            {
                self.open_until = has_failed.then(|| after(now, self.settings.cool_down));
            }
            return;
        }
        let Some(has_failed) = has_failed else {
            return;
        };
        self.recent.push_back(has_failed);
        self.failures += usize::from(has_failed);
        if self.recent.len() > self.settings.failures.saturating_mul(2) {
            self.failures -= usize::from(self.recent.pop_front() == Some(true));
        }
        if self.failures >= self.settings.failures {
            *self = Self {
                open_until: Some(after(now, self.settings.cool_down)),
                ..Self::new(self.settings)
            };
        }
    }
}
