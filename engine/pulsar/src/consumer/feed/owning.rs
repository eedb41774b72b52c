//! Taking and leaving the topics of a keyed `Failover` or `Exclusive` subscription.

use std::time::Duration;

use callboard_core::broker::{Dispatcher, Intake};
use pulsar::proto::ServerError;
use tokio::time::{Instant, sleep};

use super::{Done, PulsarFeed};
use crate::{
    connection::link::Attachment,
    consumer::{owner::Stage, progress::Rewind, session::session_in},
    protocol::fault::{Fault, pause},
    source::topic,
};

/// How long the lock is asked for often, and health says nothing of the wait.
const HANDOVER: Duration = Duration::from_secs(5);
const ASK_EVERY: Duration = Duration::from_millis(100);

impl PulsarFeed {
    /// Moves each owner to its next stage, if it can.
    pub(super) fn advance_owners(&mut self, dispatcher: &Dispatcher, now: Instant) {
        if !self.rules.has_owner {
            return;
        }
        let (intake, is_paused) = (&**dispatcher.intake(), dispatcher.is_paused());
        if is_paused {
            let connected = self.readers.iter().filter(|(_, it)| it.consumer.is_some());
            let numbers = Vec::from_iter(connected.map(|(number, _)| number));
            self.leave_and_close(numbers, intake);
        }
        let mut has_closed = false;
        for (number, reader) in &mut self.readers {
            let is_active = reader.is_active();
            let has_left = (reader.owner.as_ref()).is_some_and(|it| it.stage == Stage::Leaving)
                && reader.is_saved()
                && reader.session.is_empty()
                && !intake.is_blocked(&|it| session_in(it) == number);
            let Some(owner) = &mut reader.owner else {
                continue;
            };
            if has_left {
                (owner.lock, owner.fault, owner.refusals) = (None, None, 0);
                (owner.stage, reader.session.progress) = (Stage::Standby, None);
            }
            // What the broker sends on the permits of an earlier turn, the last owner may yet finish.
            owner.closes |=
                owner.stage == Stage::Standby && is_active && reader.session.has_permits();
            owner.stage = match (owner.stage, is_active && !owner.closes) {
                (Stage::Standby, true) => Stage::Waiting(now),
                (Stage::Waiting(_), false) => Stage::Standby,
                (stage, _) => stage,
            };
            if owner.stage == Stage::Standby {
                if std::mem::take(&mut owner.closes)
                    && let Some(id) = reader.release(now)
                {
                    self.by_consumer.remove(&id);
                    has_closed = true;
                }
            } else if owner.lock.is_none()
                && !owner.is_locking
                && let Some(notes) = &self.notes
            {
                let wait = match owner.stage {
                    Stage::Waiting(since) if now - since < HANDOVER => {
                        ASK_EVERY * owner.refusals.min(1)
                    }
                    _ => pause(owner.refusals),
                };
                owner.is_locking = true;
                let lock = notes.lock(&reader.topic);
                self.tasks.push(Box::pin(async move {
                    sleep(wait).await;
                    Done::Locked(number, lock.await)
                }));
            }
        }
        if has_closed {
            self.review(dispatcher);
        }
    }

    pub(super) fn locked(&mut self, number: usize, lock: Result<Attachment, Fault>) {
        let is_active = self.readers[number].is_active();
        let Some(owner) = &mut self.readers[number].owner else {
            return;
        };
        owner.is_locking = false;
        if owner.stage == Stage::Standby {
            return;
        }
        let is_busy = |it: &Fault| it.code == Some(ServerError::ConsumerBusy);
        let must_wait = lock.as_ref().is_err_and(is_busy);
        (owner.lock, owner.fault, owner.refusals) = match lock {
            Ok(lock) => (Some(lock), None, 0),
            // An outage has a cause of its own in health.
            Err(fault) => (
                None,
                Some(fault).filter(|it| !must_wait && !it.is_away),
                owner.refusals.saturating_add(1),
            ),
        };
        if matches!(owner.stage, Stage::Waiting(_)) && !must_wait {
            owner.stage = match is_active && !owner.closes {
                true => Stage::Working,
                false => Stage::Leaving,
            };
            self.notes.iter_mut().for_each(|it| it.take_over());
        }
    }

    /// An owner that has lost its lock leaves, since another may have taken it. That is also how one
    /// whose own link waits for memory learns that the broker is silent.
    pub(super) fn check_locks(&mut self, intake: &dyn Intake) {
        let mut unlocked = Vec::new();
        for (number, reader) in &mut self.readers {
            if let Some(owner) = &mut reader.owner
                && owner.lock.take_if(|it| it.end().is_some()).is_some()
                && owner.stage == Stage::Working
            {
                unlocked.push(number);
            }
        }
        self.leave_and_close(unlocked, intake);
    }

    /// Has these owners finish their running calls, and read again with a new consumer.
    pub(super) fn leave_and_close(&mut self, mut numbers: Vec<usize>, intake: &dyn Intake) {
        numbers.retain(|number| {
            self.readers[*number].owner.as_mut().is_some_and(|owner| {
                owner.closes = true;
                owner.stage == Stage::Working
            })
        });
        self.disown(&numbers, intake);
    }

    pub(super) fn rewound(&mut self, number: usize, rewind: Rewind, intake: &dyn Intake) {
        if rewind == Rewind::Reset {
            self.readers[number].session.void();
            self.write_note(number, Some(None));
        }
        self.leave_and_close(vec![number], intake);
    }

    /// For health: a topic that waits for its last owner.
    pub(super) fn awaited_owner(&self) -> Option<String> {
        let is_long = |stage| matches!(stage, Stage::Waiting(since) if since.elapsed() >= HANDOVER);
        let mut readers = self.readers.iter().map(|(_, reader)| reader);
        let reader = readers.find(|it| it.owner.as_ref().is_some_and(|it| is_long(it.stage)))?;
        Some(format!(
            "{:?} has moved to this replica, which begins once the calls of its last owner have ended",
            topic::short(&reader.topic)
        ))
    }

    /// For health: why an owner works without its lock.
    pub(super) fn lock_fault(&self) -> Option<String> {
        let mut owners = self.readers.iter().flat_map(|(_, it)| &it.owner);
        let fault = owners.find_map(|it| it.fault.as_ref())?;
        Some(format!(
            "calls of two replicas can overlap when a topic changes its owner: {}",
            fault.text
        ))
    }
}
