//! The retries that one Core subscription holds, from being asked for until their call is settled.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use actix::Recipient;
use callboard_core::{
    MAX_DELAY, Packed, TimerQueue, after,
    broker::{Delivery, Intake},
};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use crate::messages::Schedule;

/// Keeps pending copies across restarts.
pub trait CopyStore: Send + Sync {
    /// Names the subscription that takes what earlier runs have saved, before the first change.
    fn attach(&self, _intake: Arc<dyn Intake>) {}

    /// Notes changes, to be written soon. It must not block.
    fn record(&self, changes: Vec<Change>);

    /// Writes what has been recorded at once, and answers only if that is then on disk.
    fn flush(&self, done: oneshot::Sender<()>);
}

/// A change to the pending copies.
#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    /// A copy began to wait.
    Add {
        /// How many the subscription added before it.
        id: u64,
        /// When it falls due.
        due: SystemTime,
        /// The message.
        copy: Packed,
    },
    /// A copy's call is settled, or another subscription or replica has it.
    Remove {
        /// The number that it was added with.
        id: u64,
        /// Its size in bytes.
        length: usize,
    },
}

impl Change {
    /// Undoes the adding of `copy` as `id`.
    pub fn removal(id: u64, copy: &Packed) -> Self {
        let length = copy.as_bytes().len();
        Self::Remove { id, length }
    }
}

pub(crate) struct PendingCopy {
    id: u64,
    pub(crate) packed: Packed,
}

impl PendingCopy {
    fn weight(packed: &Packed) -> usize {
        packed.as_bytes().len() + 80
    }
}

pub(crate) struct PendingRetries {
    state: Mutex<PendingState>,
    max_bytes: usize,
    timer: Mutex<Option<Recipient<Schedule>>>,
}

impl PendingRetries {
    pub(crate) fn new(store: Option<Arc<dyn CopyStore>>, max_bytes: usize) -> Self {
        let state = PendingState {
            store,
            ..PendingState::default()
        };
        Self {
            state: Mutex::new(state),
            max_bytes,
            timer: Mutex::default(),
        }
    }

    pub(crate) fn lock(&self) -> parking_lot::MutexGuard<'_, PendingState> {
        self.state.lock()
    }

    pub(crate) fn set_timer(&self, timer: Recipient<Schedule>) {
        *self.timer.lock() = Some(timer);
    }

    /// Whether another copy may wait, once `coming` more bytes do.
    pub(super) fn has_room(&self, coming: usize) -> bool {
        self.lock().bytes + coming < self.max_bytes
    }

    /// Adds copies, each with its delay, and wakes the timer if it must fire sooner.
    pub(super) fn schedule(&self, copies: Vec<(Duration, Packed)>) {
        let is_sooner = !copies.is_empty() && self.lock().add(copies);
        if is_sooner && let Some(timer) = &*self.timer.lock() {
            timer.do_send(Schedule);
        }
    }
}

/// A copy counts as pending from [`add`](Self::add) until it is [started](Self::start) or
/// [released](Self::release), also while it is out of the queue to be published.
#[derive(Default)]
pub(crate) struct PendingState {
    pub(crate) queue: TimerQueue<PendingCopy>,
    /// The lengths of the saved copies that have entered the mailbox, by number. The receipt of
    /// each one's delivery is that number plus one.
    started: HashMap<u64, usize>,
    store: Option<Arc<dyn CopyStore>>,
    added: u64,
    count: usize,
    bytes: usize,
}

impl PendingState {
    /// Returns whether the earliest due time moved.
    fn add(&mut self, copies: Vec<(Duration, Packed)>) -> bool {
        let earliest = self.queue.next_due();
        let (now, today) = (Instant::now(), SystemTime::now());
        let mut changes = Vec::with_capacity(self.store.as_ref().map_or(0, |_| copies.len()));
        for (delay, packed) in copies {
            self.count += 1;
            self.bytes += PendingCopy::weight(&packed);
            let id = self.added;
            self.added += 1;
            if self.store.is_some() {
                let due = today + delay.min(MAX_DELAY);
                changes.push(Change::Add {
                    id,
                    due,
                    copy: packed.clone(),
                });
            }
            self.queue
                .push(after(now, delay), PendingCopy { id, packed });
        }
        self.record(changes);
        self.queue.next_due() != earliest
    }

    /// Makes the delivery of a copy that was taken from the queue. It stays saved until
    /// [`finish`](Self::finish).
    pub(crate) fn start(&mut self, PendingCopy { id, packed }: PendingCopy) -> Delivery {
        self.count -= 1;
        self.bytes -= PendingCopy::weight(&packed);
        if self.store.is_some() {
            self.started.insert(id, packed.as_bytes().len());
        }
        Delivery::of_copy(&packed, id + 1)
    }

    /// Saves, until [`finish`](Self::finish), copies that have come from elsewhere and are due.
    pub(crate) fn keep<'a>(&mut self, deliveries: impl Iterator<Item = &'a mut Delivery>) {
        if self.store.is_none() {
            return;
        }
        let due = SystemTime::now();
        let changes = deliveries.map(|delivery| {
            let (id, retries) = (self.added, delivery.attempt.saturating_sub(1));
            let copy =
                Packed::with_history(&delivery.message, retries, delivery.history.as_deref());
            self.added += 1;
            self.started.insert(id, copy.as_bytes().len());
            delivery.receipt = id + 1;
            Change::Add { id, due, copy }
        });
        let changes = changes.collect();
        self.record(changes);
    }

    /// Forgets the copies whose deliveries had these receipts.
    pub(crate) fn finish(&mut self, receipts: impl Iterator<Item = u64>) {
        let changes = receipts.filter_map(|receipt| {
            let (id, length) = self.started.remove_entry(&receipt.checked_sub(1)?)?;
            Some(Change::Remove { id, length })
        });
        let changes = changes.collect();
        self.record(changes);
        // A burst must not hold its memory for good.
        if self.started.capacity() > 4096.max(self.started.len() * 16) {
            self.started.shrink_to_fit();
        }
    }

    /// Forgets copies that were taken from the queue and have arrived elsewhere.
    pub(crate) fn release(&mut self, copies: impl IntoIterator<Item = PendingCopy>) {
        let changes = copies.into_iter().map(|copy| {
            self.count -= 1;
            self.bytes -= PendingCopy::weight(&copy.packed);
            Change::removal(copy.id, &copy.packed)
        });
        let changes = changes.collect();
        self.record(changes);
    }

    /// Takes the earliest copies that are due by `by`, until they make `max_bytes`.
    pub(crate) fn take_batch(
        &mut self,
        by: Instant,
        max_bytes: usize,
    ) -> Vec<(Instant, PendingCopy)> {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while bytes < max_bytes && self.queue.next_due().is_some_and(|due| due <= by) {
            batch.extend(
                self.queue
                    .pop()
                    .inspect(|(_, copy)| bytes += PendingCopy::weight(&copy.packed)),
            );
        }
        batch
    }

    fn record(&self, changes: Vec<Change>) {
        if let Some(store) = self.store.as_ref().filter(|_| !changes.is_empty()) {
            store.record(changes);
        }
    }

    /// See [`CopyStore::flush`]. With no store there is no answer.
    pub(crate) fn flush(&self) -> oneshot::Receiver<()> {
        let (done, flushed) = oneshot::channel();
        if let Some(store) = &self.store {
            store.flush(done);
        }
        flushed
    }

    pub(crate) fn is_saved(&self) -> bool {
        self.store.is_some()
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }
}
