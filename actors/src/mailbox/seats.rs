//! The consumers that work from one mailbox, each on a thread of its own.
//!
//! Most subscriptions have one. `threads(n)` has n, and calls that are heavy on the CPU bring in
//! helpers for as long as they are. A seat serves one consumer, so one that was replaced can start
//! nothing more.

use std::task::Waker;

use tokio::time::Instant;

use super::calls::Ticket;

pub(crate) struct Seats {
    seats: Vec<Seat>,
    active: usize,
    /// The one that is working out keys. Another would call the key function on the same messages.
    sorter: Option<usize>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    /// One that the subscription always has.
    #[default]
    Regular,
    /// Active only while calls are heavy.
    Helper,
    /// It runs only the calls that are assigned to it.
    Isolated,
    /// Its consumer is to end.
    Closed,
    /// Its consumer has ended, and its number is free.
    Vacant,
}

#[derive(Default)]
struct Seat {
    kind: Kind,
    assigned: Vec<Ticket>,
    is_active: bool,
    running: usize,
    waits: bool,
    consumer: Option<Waker>,
    alarm: Option<Instant>,
}

impl Seat {
    /// Each active seat has an equal share of the workers.
    #[inline]
    fn has_room(&self, active: usize, workers: usize) -> bool {
        self.is_active && self.running * active < workers
    }
}

impl Seats {
    pub(super) fn new(count: usize) -> Self {
        let seats = (0..count).map(|_| Seat {
            is_active: true,
            ..Seat::default()
        });
        Self {
            seats: seats.collect(),
            active: count,
            sorter: None,
        }
    }

    #[inline]
    pub(super) fn has_room(&self, seat: usize, workers: usize) -> bool {
        self.seats[seat].has_room(self.active, workers)
    }

    pub(super) fn active(&self) -> usize {
        self.active
    }

    #[inline]
    pub(crate) fn is_active(&self, seat: usize) -> bool {
        self.seats[seat].is_active
    }

    pub(crate) fn kind(&self, seat: usize) -> Kind {
        self.seats[seat].kind
    }

    pub(crate) fn running(&self, seat: usize) -> usize {
        self.seats[seat].running
    }

    pub(super) fn is_sorting(&self) -> bool {
        self.sorter.is_some()
    }

    pub(super) fn begin_sorting(&mut self, seat: usize) {
        self.sorter = Some(seat);
    }

    pub(crate) fn end_sorting(&mut self, seat: usize) {
        self.sorter.take_if(|sorter| *sorter == seat);
    }

    #[inline]
    pub(super) fn took(&mut self, seat: usize) {
        self.seats[seat].running += 1;
    }

    #[inline]
    pub(super) fn freed(&mut self, seat: usize) {
        self.seats[seat].running -= 1;
    }

    pub(super) fn busy(&mut self, seat: usize) {
        self.seats[seat].waits = false;
    }

    pub(super) fn wait(&mut self, seat: usize, consumer: &Waker, alarm: Option<Instant>) {
        let seat = &mut self.seats[seat];
        (seat.waits, seat.alarm) = (true, alarm);
        match &mut seat.consumer {
            Some(known) => known.clone_from(consumer),
            None => seat.consumer = Some(consumer.clone()),
        }
    }

    pub(super) fn any_waits(&self) -> bool {
        self.seats.iter().any(|seat| seat.waits && seat.is_active)
    }

    /// Those that could start a call, or sort, or must set an earlier alarm. One that waits
    /// may be blocked all the same, so none is left to stand for the others.
    pub(super) fn wake(
        &mut self,
        may_start: bool,
        workers: usize,
        has_unsorted: bool,
        alarm: Option<Instant>,
    ) -> Vec<Waker> {
        let (active, has_unsorted) = (self.active, has_unsorted && !self.is_sorting());
        let has_news = |seat: &&mut Seat| {
            let is_earlier = alarm.is_some_and(|alarm| seat.alarm.is_none_or(|set| alarm < set));
            has_unsorted || is_earlier || (may_start && seat.has_room(active, workers))
        };
        let waiting = self
            .seats
            .iter_mut()
            .filter(|seat| seat.waits && seat.is_active);
        let woken = waiting.filter(has_news).filter_map(|seat| {
            seat.waits = false;
            seat.consumer.clone()
        });
        woken.collect()
    }

    /// Brings in one more helper, up to `most` seats. Returns its seat if it needs a consumer.
    pub(crate) fn call_helper(&mut self, most: usize) -> Option<usize> {
        if self.active >= most {
            return None;
        }
        let mut seats = self.seats.iter_mut();
        let Some(resting) = seats.find(|seat| seat.kind == Kind::Helper && !seat.is_active) else {
            return Some(self.open(Kind::Helper));
        };
        resting.is_active = true;
        self.active += 1;
        None
    }

    /// Makes a seat, which needs a consumer.
    pub(super) fn open(&mut self, kind: Kind) -> usize {
        let vacant = self.seats.iter().position(|seat| seat.kind == Kind::Vacant);
        let seat = vacant.unwrap_or_else(|| {
            self.seats.push(Seat::default());
            self.seats.len() - 1
        });
        let is_active = kind != Kind::Isolated;
        self.active += usize::from(is_active);
        self.seats[seat] = Seat {
            kind,
            is_active,
            ..Seat::default()
        };
        seat
    }

    /// Gives an isolated seat a call that is already running.
    pub(super) fn assign(&mut self, seat: usize, call: Ticket) {
        self.took(seat);
        self.seats[seat].assigned.insert(0, call);
    }

    pub(super) fn next_assigned(&mut self, seat: usize) -> Option<Ticket> {
        self.seats[seat].assigned.pop()
    }

    /// Whether it has no call, and will take none.
    pub(crate) fn is_idle(&self, seat: usize) -> bool {
        !self.is_active(seat) && self.running(seat) == 0
    }

    pub(crate) fn close(&mut self, seat: usize) {
        self.rest(seat);
        self.end_sorting(seat);
        self.seats[seat].kind = Kind::Closed;
    }

    /// Closes a seat. Returns the one that takes its place, if the subscription needs one.
    pub(crate) fn replace(&mut self, seat: usize) -> Option<usize> {
        let is_regular = self.kind(seat) == Kind::Regular;
        self.close(seat);
        is_regular.then(|| self.open(Kind::Regular))
    }

    pub(crate) fn vacate(&mut self, seat: usize) {
        self.seats[seat].kind = Kind::Vacant;
    }

    /// The helper finishes its calls, and starts no more until it is called again.
    pub(crate) fn rest(&mut self, seat: usize) {
        self.active -= usize::from(std::mem::take(&mut self.seats[seat].is_active));
    }
}
