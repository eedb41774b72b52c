//! One replica's table of notes, and its writing to the topic that all replicas share.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use callboard_core::{
    BrokerError, History, Position,
    broker::{BrokerFuture, NoteStore},
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::time::{Instant, timeout};

use super::table::{Key, Table};
use crate::{PulsarSubscription, client::PulsarConnection, source::topic};

/// How long a message or a retry waits for the store before it goes on without.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// A property of each entry, by which a process knows its own.
pub(super) const WRITER: &str = "writer";

pub(super) struct Store {
    pub(super) connection: PulsarConnection,
    pub(super) topic: String,
    /// The name of the durable subscription.
    pub(super) subscription: String,
    pub(super) writer: String,
    pub(super) table: RefCell<Table>,
    /// The topic, or its first partition if it has any. `None` while it is not being followed.
    pub(super) partition: RefCell<Option<String>>,
    /// Why it cannot be used.
    pub(super) fault: RefCell<Option<BrokerError>>,
    /// Whether each run of a replica is noted, so that its death shows.
    pub(super) notes_runs: bool,
    pub(super) run: Cell<Option<Key>>,
    /// The runs of others that were found dead at start-up. `None` before that has been looked into.
    pub(super) dead_runs: RefCell<Option<Vec<Key>>>,
    /// When any were, in milliseconds since the Unix epoch.
    pub(super) death_found_at: Cell<Option<u64>>,
    /// When the broker last confirmed a note on a message.
    pub(super) noted_at: Cell<Option<Instant>>,
}

pub(super) fn silence() -> BrokerError {
    BrokerError::unavailable(format!("no answer came in {PATIENCE:?}"))
}

impl Store {
    pub(super) fn new(
        connection: &PulsarConnection,
        source: &PulsarSubscription,
        notes_runs: bool,
    ) -> Self {
        Self {
            connection: connection.clone(),
            topic: source.notes_topic(),
            subscription: source.name.clone(),
            writer: format!("{:016x}", fastrand::u64(..)),
            table: RefCell::default(),
            partition: RefCell::default(),
            fault: RefCell::default(),
            notes_runs,
            run: Cell::default(),
            dead_runs: RefCell::default(),
            death_found_at: Cell::default(),
            noted_at: Cell::default(),
        }
    }

    pub(super) fn is_usable(&self) -> bool {
        self.fault.borrow().is_none()
    }

    pub(super) fn set_fault(&self, error: &BrokerError) {
        *self.fault.borrow_mut() = Some(error.clone().context(format_args!(
            "attempts, failures and deaths are counted in this process alone, until the app can produce \
             to and consume from {:?}",
            topic::short(&self.topic),
        )));
    }

    /// Changes a note in the table, and saves it.
    pub(super) fn set(
        self: &Rc<Self>,
        key: Key,
        note: Option<&History>,
    ) -> BrokerFuture<'static, ()> {
        self.table.borrow_mut().set(key, note);
        self.save(key)
    }

    /// Sends what the table has for `key` if the topic can be used, or else once it can.
    pub(super) fn save(self: &Rc<Self>, key: Key) -> BrokerFuture<'static, ()> {
        let Some(error) = self.fault.borrow().clone() else {
            return self.send(key);
        };
        self.table.borrow_mut().mark_unsaved(key);
        Box::pin(async { Err(error) })
    }

    /// Sends what the table has for `key` at once. If that fails, the follower tries again.
    pub(super) fn send(self: &Rc<Self>, key: Key) -> BrokerFuture<'static, ()> {
        let mut message = self.table.borrow().message(key);
        message.headers.insert(WRITER, &*self.writer);
        let (partition, producer) = (self.partition.borrow(), &self.connection.producer);
        let receipt = partition
            .as_ref()
            .map(|it| timeout(PATIENCE, producer.send(it, message, None)));
        let store = self.clone();
        Box::pin(async move {
            let result = match receipt {
                Some(receipt) => receipt
                    .await
                    .map_or_else(|_| Err(silence()), |it| it.map(drop)),
                None => Err(BrokerError::unavailable("it is not connected")),
            };
            match result {
                Ok(()) if key.is_message() => store.noted_at.set(Some(Instant::now())),
                Ok(()) => {}
                Err(_) => store.table.borrow_mut().mark_unsaved(key),
            }
            result
        })
    }

    /// Removes the runs that were found dead, since this process has outlived what killed them.
    pub(super) fn clear_dead_runs(self: &Rc<Self>) -> Vec<LocalBoxFuture<'static, ()>> {
        let dead = self.dead_runs.borrow_mut().as_mut().map(std::mem::take);
        dead.into_iter()
            .flatten()
            .map(|key| self.set(key, None).map(drop).boxed_local())
            .collect()
    }

    /// Removes those, and its own.
    pub(super) fn end_runs(self: &Rc<Self>) -> Vec<LocalBoxFuture<'static, ()>> {
        self.dead_runs
            .borrow_mut()
            .get_or_insert_default()
            .extend(self.run.take());
        self.clear_dead_runs()
    }
}

pub(super) struct SharedStore(pub(super) Rc<Store>);

impl NoteStore for SharedStore {
    fn read(&self, position: Position) -> BrokerFuture<'_, Option<History>> {
        let note = self.0.table.borrow().get(Key::of(position)).cloned();
        Box::pin(async { Ok(note) })
    }

    fn write<'a>(&'a self, position: Position, note: Option<&'a History>) -> BrokerFuture<'a, ()> {
        self.0.set(Key::of(position), note)
    }
}
