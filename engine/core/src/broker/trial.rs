//! Finding the message that kills the process.
//!
//! A delivery count also rises with hand-backs, and with each death of the process for all that it
//! held. So a message that is well over its cap only has its runs noted at the broker. A note that
//! was never cleared is a run that the process did not survive, and makes the message a suspect.
//!
//! A suspect starts while no other call of the app runs, and is alone for a second. Only a death in
//! that time counts against it. Each death outside it makes the next such time four times as long.

use std::{rc::Rc, sync::Arc, time::Duration};

use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};

use super::{Delivery, Intake, Isolation, Notes};
use crate::{History, Position};

/// How many deaths while it ran alone make a message a dead letter.
/// More than one, since a single death could be an operator's doing.
pub const FATAL_RUNS: u32 = 2;

/// A suspect's run, from when it may start.
pub struct Trial {
    /// The suspect's.
    pub position: Position,
    /// The note for a death that does not count against it.
    shared: History,
    /// While the other calls wait.
    isolation: Option<Box<dyn Isolation>>,
    limit: Duration,
    notes: Rc<Notes>,
}

impl Trial {
    /// Waits for the other calls to end, and notes the run.
    pub async fn begin(
        suspect: &Delivery,
        notes: Rc<Notes>,
        intake: Arc<dyn Intake>,
        mut is_stopping: watch::Receiver<bool>,
    ) -> Self {
        let mut shared = suspect.history.as_deref().cloned().unwrap_or_default();
        let inconclusive = shared.deaths.saturating_sub(shared.deaths_alone + 1);
        let limit = Duration::from_secs(4_u64.pow(inconclusive.min(4)));
        shared.deaths = shared.deaths.saturating_add(1);
        let isolate = async {
            let isolation = intake.isolate().await?;
            let quiet = async {
                while !isolation.is_quiet() {
                    sleep(Duration::from_millis(5)).await;
                }
            };
            timeout(limit, quiet).await.ok().map(|()| isolation)
        };
        let isolation = tokio::select! {
            isolation = isolate => isolation,
            _ = is_stopping.wait_for(|it| *it) => None,
        };
        let mut note = shared.clone();
        note.deaths_alone += u32::from(isolation.is_some());
        let position = suspect.message.position;
        let is_noted = notes.write(position, note).await;
        Self {
            position,
            shared,
            isolation: isolation.filter(|_| is_noted),
            limit,
            notes,
        }
    }

    /// Lets the other calls go on, once `settled` closes or the time is up. The note must have
    /// changed by then, or their deaths would count against the suspect.
    pub async fn run(self, mut settled: oneshot::Receiver<()>) {
        if self.isolation.is_none() || timeout(self.limit, &mut settled).await.is_ok() {
            return;
        }
        match self.notes.is_open(self.position) {
            true => _ = self.notes.write(self.position, self.shared).await,
            false => _ = settled.await,
        }
    }
}
