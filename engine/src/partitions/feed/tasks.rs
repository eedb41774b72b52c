//! What wakes the loop: its tasks, and its next time.

use std::time::Duration;

use callboard_core::after;
use futures_util::{
    FutureExt,
    future::{AbortHandle, Abortable, LocalBoxFuture, abortable},
    stream::FuturesUnordered,
};
use tokio::time::Instant;

use super::Event;
use crate::partitions::entries;

#[derive(Default)]
pub(super) struct Tasks(pub(super) FuturesUnordered<Abortable<LocalBoxFuture<'static, Event>>>);

/// Dropping it cancels its task, so no event outlives what it is for.
pub(super) struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Tasks {
    pub(super) fn start(&self, task: impl Future<Output = Event> + 'static) -> Task {
        Task(self.detach(task))
    }

    pub(super) fn detach(&self, task: impl Future<Output = Event> + 'static) -> AbortHandle {
        let (task, handle) = abortable(task.boxed_local());
        self.0.push(task);
        handle
    }
}

/// Gives a thing to the task that `start` makes, unless one has it.
pub(super) fn lend<T>(place: &mut Result<T, Task>, start: impl FnOnce(T) -> Task) {
    if place.is_ok()
        && let Ok(thing) = std::mem::replace(place, Err(Task(AbortHandle::new_pair().0)))
    {
        *place = Err(start(thing));
    }
}

/// The earliest of the times at which the loop has something to do.
pub(super) struct Alarm {
    pub(super) now: Instant,
    pub(super) next: Option<Instant>,
}

impl Alarm {
    /// Whether `time` has come. If not, the loop wakes then.
    pub(super) fn has_come(&mut self, time: Option<Instant>) -> bool {
        let later = time.filter(|it| *it > self.now);
        self.next = self.next.into_iter().chain(later).min();
        time.is_some() && later.is_none()
    }

    /// The same for a time of day.
    pub(super) fn is_due(&mut self, due: Option<u64>) -> bool {
        let wait = due.map(|due| Duration::from_nanos(due.saturating_sub(entries::now())));
        self.has_come(wait.map(|it| after(self.now, it)))
    }
}
