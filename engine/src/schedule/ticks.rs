//! A schedule as a source with one partition, whose offsets are due times.

use std::{rc::Rc, time::Duration};

use callboard_core::{
    BrokerError, Message,
    broker::{Batch, BrokerFuture, Delivery, Offset, Reader, Resume, Seekable},
    since_epoch,
};
use jiff::Timestamp;
use tokio::time::sleep;

use super::{Missed, Schedule, Tick, times::Times};

/// A tick that is read later than this was missed, as in a pause or an outage. A new owner needs less.
const GRACE: u64 = 60_000;
/// The time of day may jump while it sleeps.
const MAX_SLEEP: Duration = Duration::from_secs(600);
const MAX_BATCH: usize = 256;

/// In milliseconds since the Unix epoch.
pub(super) fn now() -> u64 {
    since_epoch().as_millis() as u64
}

#[derive(Clone)]
struct Ticks {
    name: String,
    times: Rc<Times>,
    missed: Missed,
    /// When this replica mounted it.
    started: u64,
}

impl Schedule {
    /// Its ticks, for the subscription with this name.
    pub(crate) fn open(&self, name: &str) -> Result<Rc<dyn Seekable>, BrokerError> {
        Ok(Rc::new(Ticks {
            name: format!("schedule {name}"),
            times: Rc::new(Times::of(self).map_err(BrokerError::invalid)?),
            missed: self.missed,
            started: now(),
        }))
    }
}

impl Seekable for Ticks {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn partitions(&self) -> Option<u32> {
        Some(1)
    }

    fn resume(&self, _: u32, offset: Option<Offset>) -> BrokerFuture<'_, Resume> {
        Box::pin(async move { Ok(Resume::After(offset.unwrap_or(self.started.into()))) })
    }

    /// A tick that waits for its retry may be of an earlier expression.
    fn make(&self, offset: Offset) -> Option<Message> {
        Some(Tick::message(
            Timestamp::from_millisecond(offset.try_into().ok()?).ok()?,
        ))
    }

    /// Whether a tick was missed is judged as it is read.
    fn is_read_ahead(&self) -> bool {
        false
    }

    fn reader(&self, _: Option<u32>, after: Offset, is_again: bool) -> Box<dyn Reader> {
        let mut ticks = self.clone();
        if is_again {
            // It looks for a tick that had begun.
            ticks.missed = Missed::All;
        }
        Box::new(TickReader {
            ticks,
            reached: after as u64,
            has_answered: false,
        })
    }
}

struct TickReader {
    ticks: Ticks,
    reached: u64,
    has_answered: bool,
}

impl TickReader {
    /// Moves past the missed ticks that are not to run.
    fn skip_missed(&mut self, now: u64) {
        let Ticks {
            times,
            missed,
            started,
            ..
        } = &self.ticks;
        let Some(first) = times.after(self.reached).filter(|_| *missed != Missed::All) else {
            return;
        };
        let through = match first + GRACE < now {
            true if *missed == Missed::Latest => now,
            true => (now - GRACE).max(*started),
            false => *started,
        };
        if first <= through {
            self.reached = times.last(first, through) - u64::from(*missed == Missed::Latest);
        }
    }

    fn read(&mut self, room: usize) -> Batch {
        let (now, mut batch) = (now(), Batch::default());
        self.skip_missed(now);
        loop {
            let due = self.ticks.times.after(self.reached).filter(|it| *it <= now);
            let Some((due, Ok(time))) = due.map(|it| (it, Timestamp::from_millisecond(it as i64)))
            else {
                self.reached = self.reached.max(now);
                break;
            };
            if batch.deliveries.len() >= room.clamp(1, MAX_BATCH) {
                let next = self.ticks.times.after(due).unwrap_or(u64::MAX);
                batch.backlog = 1 + (now - due) / (next - due);
                break;
            }
            let delivery = Delivery::new(Tick::message(time), 0, 1);
            batch.deliveries.push((due.into(), delivery));
            self.reached = due;
        }
        batch.reached = self.reached.into();
        batch
    }
}

impl Reader for TickReader {
    fn next(&mut self, room: usize) -> BrokerFuture<'_, Batch> {
        Box::pin(async move {
            let due = self.ticks.times.after(self.reached).unwrap_or(u64::MAX);
            while self.has_answered && now() < due {
                let left = Duration::from_millis(due).saturating_sub(since_epoch());
                sleep(left.min(MAX_SLEEP)).await;
            }
            self.has_answered = true;
            Ok(self.read(room))
        })
    }
}
