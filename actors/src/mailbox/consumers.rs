//! The consumers that work from one mailbox, each on a thread of its own.
//!
//! Most subscriptions have one. `threads(n)` has n, and calls that are heavy on the CPU bring in
//! helpers for as long as they are. Each has a number that no living one shares, so a consumer that
//! was replaced can start nothing more.

use std::task::Waker;

use tokio::time::Instant;

use super::calls::CallId;

pub(crate) struct Consumers {
    all: Vec<ConsumerState>,
    active: usize,
    /// How many may be active once helpers have joined.
    max_active: usize,
    /// The one that is working out keys. Another would call the key function on the same messages.
    key_finder: Option<usize>,
}

/// How a consumer spent a time slice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Load {
    /// It ran out of messages, or its calls are too cheap to be worth a second thread.
    Light,
    /// Between the two, or not measured.
    Moderate,
    /// Heavy calls kept its thread busy.
    Saturated,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ConsumerKind {
    /// One that the subscription always has.
    #[default]
    Regular,
    /// Active only while calls are heavy.
    Helper,
    /// It runs only the calls that are assigned to it.
    Dedicated,
    /// Its actor is to end.
    Closed,
    /// Its actor has ended, and its number is free.
    Vacant,
}

#[derive(Default)]
struct ConsumerState {
    kind: ConsumerKind,
    assigned: Vec<CallId>,
    is_active: bool,
    running: usize,
    waits: bool,
    waker: Option<Waker>,
    alarm: Option<Instant>,
}

impl ConsumerState {
    /// Each active consumer has an equal share of the workers.
    #[inline]
    fn has_room(&self, active: usize, workers: usize) -> bool {
        self.is_active && self.running * active < workers
    }
}

impl Consumers {
    pub(crate) fn new(count: usize, max_active: usize) -> Self {
        let all = (0..count).map(|_| ConsumerState {
            is_active: true,
            ..ConsumerState::default()
        });
        Self {
            all: all.collect(),
            active: count,
            max_active,
            key_finder: None,
        }
    }

    #[inline]
    pub(super) fn has_room(&self, number: usize, workers: usize) -> bool {
        self.all[number].has_room(self.active, workers)
    }

    #[inline]
    pub(crate) fn is_active(&self, number: usize) -> bool {
        self.all[number].is_active
    }

    pub(crate) fn kind(&self, number: usize) -> ConsumerKind {
        self.all[number].kind
    }

    pub(crate) fn running(&self, number: usize) -> usize {
        self.all[number].running
    }

    pub(super) fn is_finding_keys(&self) -> bool {
        self.key_finder.is_some()
    }

    pub(super) fn begin_keys(&mut self, number: usize) {
        self.key_finder = Some(number);
    }

    pub(super) fn end_keys(&mut self, number: usize) {
        self.key_finder.take_if(|it| *it == number);
    }

    #[inline]
    pub(super) fn took(&mut self, number: usize) {
        self.all[number].running += 1;
    }

    #[inline]
    pub(super) fn freed(&mut self, number: usize) {
        self.all[number].running -= 1;
    }

    pub(super) fn busy(&mut self, number: usize) {
        self.all[number].waits = false;
    }

    pub(super) fn wait(&mut self, number: usize, waker: &Waker, alarm: Option<Instant>) {
        let it = &mut self.all[number];
        (it.waits, it.alarm) = (true, alarm);
        match &mut it.waker {
            Some(known) => known.clone_from(waker),
            None => it.waker = Some(waker.clone()),
        }
    }

    pub(super) fn any_waits(&self) -> bool {
        self.all.iter().any(|it| it.waits && it.is_active)
    }

    /// Those that could start a call, or find keys, or must set an earlier alarm. One that waits
    /// may be blocked all the same, so none is left to stand for the others.
    pub(super) fn wake(
        &mut self,
        may_start: bool,
        workers: usize,
        has_unkeyed: bool,
        alarm: Option<Instant>,
    ) -> Vec<Waker> {
        let (active, has_unkeyed) = (self.active, has_unkeyed && !self.is_finding_keys());
        let has_work = |it: &&mut ConsumerState| {
            let is_earlier = alarm.is_some_and(|alarm| it.alarm.is_none_or(|set| alarm < set));
            has_unkeyed || is_earlier || (may_start && it.has_room(active, workers))
        };
        let waiting = self.all.iter_mut().filter(|it| it.waits && it.is_active);
        let woken = waiting.filter(has_work).filter_map(|it| {
            it.waits = false;
            it.waker.clone()
        });
        woken.collect()
    }

    pub(super) fn max_active(&self, workers: usize) -> usize {
        self.max_active.min(workers)
    }

    /// Lets a helper go that is not needed, or brings in one more. Returns the number of one that
    /// needs an actor.
    pub(super) fn balance(
        &mut self,
        number: usize,
        load: Load,
        workers: usize,
        has_backlog: bool,
    ) -> Option<usize> {
        let max_active = self.max_active(workers);
        if self.kind(number) == ConsumerKind::Helper && (load == Load::Light || max_active == 1) {
            self.deactivate(number);
            return None;
        }
        if load != Load::Saturated || !has_backlog || self.active >= max_active {
            return None;
        }
        let mut all = self.all.iter_mut();
        let Some(inactive) = all.find(|it| it.kind == ConsumerKind::Helper && !it.is_active) else {
            return Some(self.open(ConsumerKind::Helper));
        };
        inactive.is_active = true;
        self.active += 1;
        None
    }

    /// Adds one, which needs an actor.
    pub(super) fn open(&mut self, kind: ConsumerKind) -> usize {
        let vacant = self
            .all
            .iter()
            .position(|it| it.kind == ConsumerKind::Vacant);
        let number = vacant.unwrap_or_else(|| {
            self.all.push(ConsumerState::default());
            self.all.len() - 1
        });
        let is_active = kind != ConsumerKind::Dedicated;
        self.active += usize::from(is_active);
        self.all[number] = ConsumerState {
            kind,
            is_active,
            ..ConsumerState::default()
        };
        number
    }

    /// Gives a dedicated consumer a call that is already running.
    pub(super) fn assign(&mut self, number: usize, call: CallId) {
        self.took(number);
        self.all[number].assigned.insert(0, call);
    }

    pub(super) fn next_assigned(&mut self, number: usize) -> Option<CallId> {
        self.all[number].assigned.pop()
    }

    /// Whether it has no call, and will take none.
    pub(crate) fn is_idle(&self, number: usize) -> bool {
        !self.is_active(number) && self.running(number) == 0
    }

    pub(crate) fn close(&mut self, number: usize) {
        self.deactivate(number);
        self.end_keys(number);
        self.all[number].kind = ConsumerKind::Closed;
    }

    /// Closes a consumer. Returns the one that takes its place, if the subscription needs one.
    pub(crate) fn replace(&mut self, number: usize) -> Option<usize> {
        let is_regular = self.kind(number) == ConsumerKind::Regular;
        self.close(number);
        is_regular.then(|| self.open(ConsumerKind::Regular))
    }

    pub(crate) fn vacate(&mut self, number: usize) {
        self.all[number].kind = ConsumerKind::Vacant;
    }

    /// It finishes its calls, and starts no more.
    fn deactivate(&mut self, number: usize) {
        self.active -= usize::from(std::mem::take(&mut self.all[number].is_active));
    }
}
