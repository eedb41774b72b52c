//! Runs: several quick calls that a worker takes from the mailbox at once.
//!
//! A visit to the mailbox costs as much as decoding a small message. So while calls are quick,
//! succeed, and have a backlog behind them, a worker takes a run of them and only notes how far it
//! has got. Whoever holds the mailbox can cut a run at any moment: the calls before that point are
//! acknowledged, those after it queued again, and the one in progress goes on as any other.

use std::{
    mem,
    ops::Range,
    sync::{
        Arc,
        atomic::{
            AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use callboard_core::transport::Delivery;

use super::{Mailbox, calls::Ticket};

/// A shorter run saves less than timing it costs.
const SHORTEST: usize = 4;
const LONGEST: usize = 128;
/// Runs that take turns hold this many messages at most, so that all stay in the cache.
const TOGETHER: usize = 2048;
/// How long a run is meant to take.
const DURATION: Duration = Duration::from_micros(500);
/// A run's messages no longer count as queued, so they must not take much memory.
pub(super) const MAX_BYTES: usize = 256 << 10;
const CUT: usize = usize::MAX;

/// The deliveries that a worker has, shared with its slot in the mailbox.
#[derive(Default)]
pub(super) struct Share {
    pub(super) deliveries: Vec<Delivery>,
    /// In a run, the place of the call in progress.
    at: AtomicUsize,
}

impl Clone for Share {
    fn clone(&self) -> Self {
        Self {
            deliveries: self.deliveries.clone(),
            at: AtomicUsize::new(0),
        }
    }
}

impl Share {
    /// The deliveries to change. A worker that still reads them is left with the originals.
    #[inline]
    pub(super) fn edit(share: &mut Arc<Self>) -> &mut Vec<Delivery> {
        let share = Arc::make_mut(share);
        *share.at.get_mut() = 0;
        &mut share.deliveries
    }
}

/// What a worker needs to make a call, and the rest of its run.
pub struct Call {
    ticket: Ticket,
    share: Option<Arc<Share>>,
    current: Range<usize>,
}

impl Call {
    pub(super) fn new(ticket: Ticket, share: Arc<Share>, messages: usize) -> Self {
        Self {
            ticket,
            share: Some(share),
            current: 0..messages,
        }
    }

    #[inline]
    pub(crate) fn ticket(&self) -> Ticket {
        self.ticket
    }

    #[inline]
    fn all(&self) -> &[Delivery] {
        self.share.as_ref().map_or(&[], |share| &share.deliveries)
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
    pub(crate) fn advance(&mut self) -> bool {
        let (at, next) = (self.current.start, self.current.end);
        let step = |share: &Arc<Share>| share.at.compare_exchange(at, next, Release, Relaxed);
        let has_moved = self.has_more() && self.share.as_ref().is_some_and(|it| step(it).is_ok());
        if has_moved {
            self.current = next..next + 1;
        }
        has_moved
    }

    /// Lets go of the deliveries, so that the mailbox can take them without a copy.
    #[inline]
    pub(crate) fn end(&mut self) -> Ticket {
        self.share = None;
        self.ticket
    }
}

/// What decides the length of runs.
pub(super) struct Runs {
    length: usize,
    /// How many workers have one.
    pub(super) open: usize,
    /// Whether the last call had to wait.
    pub(super) calls_wait: bool,
}

impl Runs {
    pub(super) fn new() -> Self {
        Self {
            length: 1,
            open: 0,
            calls_wait: true,
        }
    }

    /// How many calls a worker takes. It leaves as many to each that could work beside it: all
    /// the workers if calls wait, and otherwise one on each seat.
    #[inline]
    pub(super) fn length(&self, startable: usize, workers: usize, seats: usize) -> usize {
        let workers = if self.calls_wait { workers } else { seats };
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
        let done = slot.share.at.swap(CUT, Acquire);
        self.started += done as u64;
        if let Some(sample) = &mut slot.sample {
            self.timings.passed(sample, done as u32);
        }
        let mut deliveries = mem::take(Share::edit(&mut slot.share));
        self.requeue(deliveries.drain(done + 1..));
        (self.outcomes).acknowledge(deliveries.drain(..done), &mut self.keys, &mut self.ready);
        *Share::edit(&mut self.slots[index].share) = deliveries;
    }

    /// Makes the mailbox's counts exact, and lets no call start without passing its gate.
    pub(crate) fn cut_runs(&mut self) {
        self.cut_runs_older_than(Duration::ZERO);
    }

    /// Frees the messages that wait behind a call which turned out slow. Says whether runs remain.
    pub(crate) fn cut_runs_older_than(&mut self, age: Duration) -> bool {
        if self.runs.open == 0 {
            return false;
        }
        let now = self.timings.now();
        let calls =
            self.calls(|slot| slot.is_run && slot.sample.is_none_or(|it| it.age(now) >= age));
        for index in calls.into_iter().rev() {
            self.cut(index);
        }
        self.runs.open > 0
    }
}
