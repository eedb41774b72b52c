//! The time up to which a lane's reminders may fire: all that was published before it has been passed on.
//!
//! A reader that is given nothing cannot tell an idle source from a dead link. So where no later
//! message moves the time, the broker is asked where its source ends.

use std::{rc::Rc, time::Duration};

use callboard_core::broker::{Concern, Offset};
use tokio::time::Instant;

use super::{Alarm, Event, TICK, Task, Tasks};
use crate::partitions::{entries, shared::Shared};

/// The least time between two questions, so that each serves many reminders.
const PACE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Clock {
    /// In nanoseconds since the Unix epoch.
    pub(super) time: u64,
    /// Whether a reminder waits for it.
    pub(super) is_awaited: bool,
    /// The broker's answer, until the lane has come that far.
    end: Option<End>,
    asking: Option<Task>,
    /// When it last asked, or the lane last moved towards the end.
    since: Option<Instant>,
    position: Offset,
}

/// All that was stored by `time` is at or before `offset`.
pub(super) struct End {
    time: u64,
    offset: Offset,
}

impl Clock {
    /// Takes the time at which the next or the last message was published. A producer may have set it.
    pub(super) fn pass(&mut self, published: Option<u64>) {
        if let Some(published) = published.filter(|it| *it > self.time) {
            self.time = published.min(entries::now());
        }
    }

    pub(super) fn answered(&mut self, end: End) {
        (self.end, self.asking) = (Some(end), None);
    }

    /// The lane has passed on everything through `position`.
    pub(super) fn reach(&mut self, position: Offset, now: Instant) {
        if std::mem::replace(&mut self.position, position) != position && self.end.is_some() {
            self.since = Some(now);
        }
        if let Some(end) = self.end.take_if(|it| it.offset <= position) {
            self.time = self.time.max(end.time);
        }
    }

    /// Asks if a reminder waits. It asks again if the lane `is_idle` short of the end, where the broker
    /// may have only what it does not deliver.
    pub(super) fn ask(
        &mut self,
        (lane, partition): (usize, Option<u32>),
        is_idle: bool,
        shared: &Rc<Shared>,
        tasks: &Tasks,
        alarm: &mut Alarm,
    ) {
        let pause = match self.end {
            _ if !std::mem::take(&mut self.is_awaited) || self.asking.is_some() => return,
            Some(_) if !is_idle => return,
            Some(_) => TICK,
            None if shared.setup.is_virtual => Duration::ZERO,
            None => PACE,
        };
        if !alarm.has_come(Some(self.since.map_or(alarm.now, |it| it + pause))) {
            return;
        }
        let (shared, after) = (shared.clone(), self.position);
        self.since = Some(alarm.now);
        self.asking = Some(tasks.start(async move {
            let (trouble, mut failures) = ((Concern::Subscription, partition.unwrap_or(0)), 0);
            let end = loop {
                let time = entries::now();
                match shared.setup.layout.source.end(partition, after).await {
                    Ok(offset) => break End { time, offset },
                    Err(cause) => shared.failed(&mut failures, trouble, cause).await,
                }
            };
            if failures > 0 {
                shared.report(trouble.0, trouble.1, None);
            }
            Event::Ended(lane, end)
        }));
    }
}
