//! The futures that one consumer polls, each only when it has been woken.
//!
//! A general set of futures spends a dozen atomic operations on each wake, which is more than a
//! small message costs in all. Here a wake sets one bit.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{AcqRel, Relaxed},
        },
    },
    task::{Context, Wake, Waker},
};

use futures_util::future::LocalBoxFuture;

/// Up to 64 things that can be woken, and the task that looks after them.
pub(crate) struct Signals {
    raised: AtomicU64,
    task: Waker,
}

struct Signal(Arc<Signals>, u64);

impl Signals {
    pub(crate) fn new(task: Waker) -> Arc<Self> {
        Arc::new(Self {
            raised: AtomicU64::new(0),
            task,
        })
    }

    pub(crate) fn waker(self: &Arc<Self>, bit: usize) -> Waker {
        Arc::new(Signal(self.clone(), 1 << bit)).into()
    }

    /// The bits that were raised since the last call.
    #[inline]
    pub(crate) fn take(&self) -> u64 {
        // One that is raised just after this look wakes the task again.
        if self.raised.load(Relaxed) == 0 {
            0
        } else {
            self.raised.swap(0, AcqRel)
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.0.raised.fetch_or(self.1, AcqRel) == 0 {
            self.0.task.wake_by_ref();
        }
    }
}

pub(crate) struct Workers {
    task: Waker,
    /// One for every 64 places.
    signals: Vec<Arc<Signals>>,
    places: Vec<(Waker, Option<LocalBoxFuture<'static, ()>>)>,
    free: Vec<usize>,
    polled_last: usize,
}

impl Workers {
    /// `task` must wake the task that polls them, for as long as they live.
    pub(crate) fn new(task: Waker) -> Self {
        Self {
            task,
            signals: Vec::new(),
            places: Vec::new(),
            free: Vec::new(),
            polled_last: 0,
        }
    }

    /// Adds a worker and runs it until it first waits.
    pub(crate) fn start(&mut self, worker: LocalBoxFuture<'static, ()>) {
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

    /// Polls each woken worker once. Says whether any ended.
    #[inline]
    pub(crate) fn poll_woken(&mut self) -> bool {
        let free = self.free.len();
        for group in 0..self.signals.len() {
            let mut woken = self.signals[group].take();
            while woken != 0 {
                self.poll(group * 64 + woken.trailing_zeros() as usize);
                woken &= woken - 1;
            }
        }
        self.free.len() > free
    }

    pub(crate) fn wake_all(&self) {
        self.places
            .iter()
            .for_each(|(waker, _)| waker.wake_by_ref());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.places.len() == self.free.len()
    }

    /// The only worker, if there is just one.
    pub(crate) fn lone(&self) -> Option<usize> {
        let is_alone = self.places.len() - self.free.len() == 1;
        is_alone
            .then_some(self.polled_last)
            .filter(|index| self.places[*index].1.is_some())
    }

    /// Polls one worker, woken or not. Says whether it ended.
    #[inline]
    pub(crate) fn poll(&mut self, index: usize) -> bool {
        self.polled_last = index;
        let (waker, place) = &mut self.places[index];
        if place
            .take_if(|worker| {
                worker
                    .as_mut()
                    .poll(&mut Context::from_waker(waker))
                    .is_ready()
            })
            .is_some()
        {
            self.free.push(index);
            return true;
        }
        false
    }
}
