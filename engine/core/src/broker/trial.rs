//! Finding the message that kills the process.
//!
//! A delivery count also rises with hand-backs, and with each death of the process for all that it
//! held. So a message that is well over its cap only has its runs noted at the broker. A note that
//! was never cleared is a run that the process did not survive, and makes the message a suspect.
//!
//! A suspect starts while no other call of the app runs, and is alone for a second. Only a death in
//! that time counts against it. Each death outside it makes the next such time four times as long.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Intake, Isolation};
use crate::History;

/// How many deaths while it ran alone make a message a dead letter.
/// More than one, since a single death could be an operator's doing.
pub const FATAL_RUNS: u32 = 2;

pub(super) const POLL: Duration = Duration::from_millis(5);

pub(super) async fn quiet(isolation: &dyn Isolation) {
    while !isolation.is_quiet() {
        sleep(POLL).await;
    }
}

/// A suspect's run, from when it may start. Its feed keeps the notes, and holds its other
/// deliveries back while it has this.
pub struct Trial {
    /// The note that must be durable before the suspect starts.
    pub note: History,
    /// The note that must be durable before other calls run beside it.
    pub shared: History,
    /// How long it may be alone.
    pub limit: Duration,
    /// While the app's other subscriptions wait. `None` if their calls did not end in time.
    pub isolation: Option<Box<dyn Isolation>>,
}

impl Trial {
    /// How long the other messages then get: as long as it `took`, unless that was for an outage.
    pub fn rest(&self, took: Duration) -> Duration {
        took.min(self.limit * 2)
    }

    /// Waits for the other calls to end, but not past `give_up`. `history` is the suspect's.
    pub async fn begin(history: History, intake: Arc<dyn Intake>, give_up: impl Future) -> Self {
        let mut shared = history;
        let inconclusive = shared.deaths.saturating_sub(shared.deaths_alone + 1);
        let limit = Duration::from_secs(4_u64.pow(inconclusive.min(4)));
        shared.deaths = shared.deaths.saturating_add(1);
        let isolate = async {
            let isolation = intake.isolate().await?;
            let waited = timeout(limit, quiet(&*isolation)).await;
            waited.ok().map(|()| isolation)
        };
        let isolation = tokio::select! {
            biased;
            isolation = isolate => isolation,
            _ = give_up => None,
        };
        let mut note = shared.clone();
        note.deaths_alone += u32::from(isolation.is_some());
        Self {
            note,
            shared,
            limit,
            isolation,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_during_a_trial_does_not_lengthen_the_rest() {
        let trial = Trial {
            note: History::default(),
            shared: History::default(),
            limit: Duration::from_secs(1),
            isolation: None,
        };
        let rests = [POLL, Duration::from_secs(130)].map(|it| trial.rest(it));
        assert_eq!(rests, [POLL, Duration::from_secs(2)]);
    }
}
