//! The futures that one consumer polls, each only when it has been woken.
//!
//! A general set of futures spends a dozen atomic operations on each wake. Here a wake sets one bit,
//! and a lone worker that yields is polled again at once.
//!
//! Measured on `core-128` with a handler that yields: without polling again, 41% less throughput and
//! 118% more CPU; with `FuturesUnordered` as well, another 5% less and 9% more.

#[cfg(test)]
mod model;
mod signals;

use std::{
    sync::{Arc, atomic::AtomicU64},
    task::{Context, Waker},
};

use futures_util::future::LocalBoxFuture;

use self::signals::Signals;
use super::slice::TimeSlice;

pub(super) struct WorkerSet {
    task: Waker,
    /// For the mailbox and the timers, so that a wake for a worker need not look at them.
    own: (Arc<Signals>, Waker),
    /// One for every 64 places.
    signals: Vec<Arc<Signals>>,
    places: Vec<(Waker, Option<LocalBoxFuture<'static, ()>>)>,
    free: Vec<usize>,
    polled_last: usize,
    resumes_to_skip: u8,
}

impl WorkerSet {
    /// `task` must wake the task that polls them, for as long as they live.
    pub(super) fn new(task: Waker) -> Self {
        let own = Signals::new(task.clone());
        let waker = own.waker(0);
        waker.wake_by_ref();
        Self {
            task,
            own: (own, waker),
            signals: Vec::new(),
            places: Vec::new(),
            free: Vec::new(),
            polled_last: 0,
            resumes_to_skip: 0,
        }
    }

    /// Wakes the task, and no worker.
    pub(super) fn own_waker(&self) -> &Waker {
        &self.own.1
    }

    /// Adds a worker and runs it until it first waits.
    pub(super) fn start(&mut self, worker: LocalBoxFuture<'static, ()>) {
        let index = self.free.pop().unwrap_or_else(|| {
            let index = self.places.len();
            if index.is_multiple_of(64) {
                self.signals.push(Signals::new(self.task.clone()));
            }
            self.places
                .push((self.signals[index / 64].waker(index % 64), None));
            index
        });
        self.places[index].1 = Some(worker);
        self.poll(index);
    }

    /// Polls each woken worker once. Says whether any ended, or the task's own waker was woken.
    #[inline]
    pub(super) fn poll_woken(&mut self) -> bool {
        let (is_woken, free) = (self.own.0.take() != 0, self.free.len());
        for group in 0..self.signals.len() {
            let mut woken = self.signals[group].take();
            while woken != 0 {
                self.poll(group * 64 + woken.trailing_zeros() as usize);
                woken &= woken - 1;
            }
        }
        is_woken || self.free.len() > free
    }

    pub(super) fn wake_all(&self) {
        self.places
            .iter()
            .for_each(|(waker, _)| waker.wake_by_ref());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.places.len() == self.free.len()
    }

    /// tokio resumes a call that only yields after a system call, which costs more than a small
    /// message. With no other call to yield to, it is polled again at once, for the rest of the slice
    /// and as long as that ends calls. Says whether its worker ended.
    #[inline]
    pub(super) fn resume_yielded(&mut self, slice: &TimeSlice) -> bool {
        let worker = self.polled_last;
        if self.places.len() - self.free.len() != 1 || self.places[worker].1.is_none() {
            return false;
        }
        if self.resumes_to_skip > 0 {
            self.resumes_to_skip -= 1;
            return false;
        }
        while !slice.is_over() {
            let finished = slice.finished();
            if self.poll(worker) {
                return true;
            }
            if slice.finished() == finished {
                // It really waits, as this handler's calls probably all do.
                self.resumes_to_skip = 64;
                break;
            }
        }
        false
    }

    /// Polls one worker, woken or not. Says whether it ended.
    #[inline]
    fn poll(&mut self, index: usize) -> bool {
        self.polled_last = index;
        let (waker, place) = &mut self.places[index];
        let cx = &mut Context::from_waker(waker);
        let has_ended = place
            .take_if(|it| it.as_mut().poll(cx).is_ready())
            .is_some();
        if has_ended {
            self.free.push(index);
        }
        has_ended
    }
}
