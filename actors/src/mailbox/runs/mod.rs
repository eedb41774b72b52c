//! Runs: several quick calls that a worker takes from the mailbox at once.
//!
//! Taking a call from the mailbox costs as much as decoding a small message. So while calls are
//! quick, succeed, and have a backlog behind them, a worker takes a run of them and only notes how
//! far it has got. Whoever holds the mailbox can cut a run at any moment: the calls before that point
//! are finished, those after it queued again, and the one in progress goes on as any other.
//!
//! Measured without them: on `core-128`, 8% less throughput and 11% more CPU; with 64 workers, 11%
//! less and 17% more.

mod cursor;
#[cfg(test)]
mod model;

use std::{
    mem,
    ops::Range,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use callboard_core::{Outcome, broker::Delivery};
use tokio::time::Instant;

use self::cursor::Cursor;
use super::{Mailbox, calls::CallId, gate::has_lapsed, outcomes::Finished};

/// A shorter run saves less than timing it costs.
const SHORTEST: usize = 4;
const LONGEST: usize = 128;
/// The runs of all workers hold this many messages at most, so that all stay in the cache.
const TOGETHER: usize = 2048;
/// How long a run is meant to take.
const DURATION: Duration = Duration::from_micros(500);
/// A run's messages no longer count as queued, so they must not take much memory.
pub(super) const MAX_RUN_BYTES: usize = 256 << 10;

/// The deliveries that a worker has, shared with its slot in the mailbox.
#[derive(Clone, Default)]
pub(super) struct Assignment {
    pub(super) deliveries: Vec<Delivery>,
    cursor: Cursor,
}

impl Assignment {
    /// The deliveries to change. A worker that still reads them is left with the originals.
    #[inline]
    pub(super) fn edit(assignment: &mut Arc<Self>) -> &mut Vec<Delivery> {
        let assignment = Arc::make_mut(assignment);
        assignment.cursor = Cursor::default();
        &mut assignment.deliveries
    }
}

/// What a worker needs to make a call, and the rest of its run.
pub struct Call {
    id: CallId,
    assignment: Option<Arc<Assignment>>,
    current: Range<usize>,
    lease: Option<Instant>,
}

impl Call {
    pub(super) fn new(
        id: CallId,
        assignment: Arc<Assignment>,
        messages: usize,
        lease: Option<Instant>,
    ) -> Self {
        Self {
            id,
            assignment: Some(assignment),
            current: 0..messages,
            lease,
        }
    }

    #[inline]
    pub(crate) fn id(&self) -> CallId {
        self.id
    }

    #[inline]
    fn all(&self) -> &[Delivery] {
        self.assignment.as_ref().map_or(&[], |it| &it.deliveries)
    }

    #[inline]
    pub(crate) fn deliveries(&self) -> &[Delivery] {
        &self.all()[self.current.clone()]
    }

    /// Whether more calls of its run follow.
    #[inline]
    pub(crate) fn has_more(&self) -> bool {
        self.current.end < self.all().len()
    }

    /// Acknowledges this call and makes it the next of its run, unless that is over or cut.
    #[inline]
    pub(super) fn advance(&mut self) -> bool {
        let (at, next) = (self.current.start, self.current.end);
        let has_moved = self.has_more()
            && !has_lapsed(self.lease)
            && self.assignment.iter().any(|it| it.cursor.advance(at));
        if has_moved {
            self.current = next..next + 1;
        }
        has_moved
    }

    /// Lets go of the deliveries, so that the mailbox can take them without a copy.
    #[inline]
    pub(super) fn end(&mut self) -> CallId {
        self.assignment = None;
        self.id
    }
}

/// What decides the length of runs.
pub(super) struct Runs {
    length: usize,
    /// How many workers have one.
    pub(super) open: usize,
}

impl Runs {
    pub(super) fn new() -> Self {
        Self { length: 1, open: 0 }
    }

    /// How many calls a worker takes. It leaves as many to each of the others.
    #[inline]
    pub(super) fn length(&self, startable: usize, workers: usize) -> usize {
        if self.length < SHORTEST || startable / SHORTEST < workers {
            return 1;
        }
        let most = (TOGETHER / workers).max(SHORTEST);
        self.length.min(most).min(startable / workers)
    }

    /// Learns from a call that was timed.
    pub(super) fn took(&mut self, time: Duration) {
        let fitting = DURATION.as_nanos() as u64 / (time.as_nanos() as u64).max(1);
        self.length = fitting.clamp(1, LONGEST.min(self.length * 2) as u64) as usize;
    }

    /// Learns from a call that had more to say than an acknowledgement, and so ended its run.
    #[inline]
    pub(super) fn broke(&mut self) {
        self.length = 1;
    }
}

impl Mailbox {
    /// Leaves a slot with nothing but its call in progress.
    #[inline]
    pub(super) fn cut(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if !mem::take(&mut slot.is_run) {
            return;
        }
        self.runs.open -= 1;
        let done = slot.assignment.cursor.cut();
        self.started += done as u64;
        if let Some(timing) = &mut slot.timing {
            self.timings.passed(timing, done as u32);
        }
        let mut deliveries = mem::take(Assignment::edit(&mut slot.assignment));
        self.requeue(deliveries.drain(done + 1..));
        for delivery in deliveries.drain(..done) {
            self.push_finished(Finished::new(delivery, Outcome::Ack));
        }
        *Assignment::edit(&mut self.slots[index].assignment) = deliveries;
    }

    /// Makes the mailbox's counts exact, and lets no call start without passing its gate.
    pub(super) fn cut_runs(&mut self) {
        self.cut_runs_older_than(Duration::ZERO);
    }

    /// Frees the messages that wait behind a call which turned out slow. Says whether runs remain.
    pub(super) fn cut_runs_older_than(&mut self, age: Duration) -> bool {
        if self.runs.open == 0 {
            return false;
        }
        let now = self.timings.now();
        let calls =
            self.calls(|slot| slot.is_run && slot.timing.is_none_or(|it| it.age(now) >= age));
        for index in calls.into_iter().rev() {
            self.cut(index);
        }
        self.runs.open > 0
    }
}
