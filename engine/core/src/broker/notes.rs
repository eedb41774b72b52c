//! Durable notes on single messages: what must be known of one after a restart, or on another replica.

use std::{cell::RefCell, collections::HashMap, rc::Rc, sync::Arc};

use super::{BrokerFuture, Concern, Delivery, Intake, Verdict};
use crate::{BrokerError, History, Position};

/// Keeps one subscription's notes at the broker. It rides out a short outage by itself.
pub trait NoteStore {
    /// The note on the message at `position`.
    fn read(&self, position: Position) -> BrokerFuture<'_, Option<History>>;

    /// Returns once the broker has the note. `None` clears it.
    fn write<'a>(&'a self, position: Position, note: Option<&'a History>) -> BrokerFuture<'a, ()>;
}

/// A feed's use of its [`NoteStore`]. A note that cannot be read or written holds no message up:
/// health says so, and the message goes on with what this process knows.
pub struct Notes {
    store: Box<dyn NoteStore>,
    /// Whether failures are counted there.
    pub has_failures: bool,
    /// What the broker has, for the messages that the feed holds.
    stored: RefCell<HashMap<Position, History>>,
    intake: RefCell<Option<Arc<dyn Intake>>>,
}

impl Notes {
    /// Without `has_failures`, only deaths of the process are noted.
    pub fn new(store: impl NoteStore + 'static, has_failures: bool) -> Self {
        Self {
            store: Box::new(store),
            has_failures,
            stored: RefCell::default(),
            intake: RefCell::default(),
        }
    }

    /// Says where trouble is reported.
    pub fn report_to(&self, intake: Arc<dyn Intake>) {
        self.intake.replace(Some(intake));
    }

    /// Adds the note to the delivery's history.
    pub async fn load(&self, delivery: &mut Delivery) {
        let position = delivery.message.position;
        let Some(mut note) = self.report(self.store.read(position).await).flatten() else {
            return;
        };
        self.stored.borrow_mut().insert(position, note.clone());
        if let Some(known) = delivery
            .history
            .take()
            .filter(|it| it.failures > note.failures)
        {
            (note.failures, note.last_error) = (known.failures, known.last_error);
        }
        delivery.history = Some(note.into());
    }

    /// Takes the delivery's history to be its note, as this process wrote it. That spares a read.
    pub fn assume(&self, delivery: &Delivery) {
        let note = delivery.history.as_deref().cloned();
        (self.stored.borrow_mut()).extend(note.map(|it| (delivery.message.position, it)));
    }

    /// Whether no unsettled message has a note.
    pub fn is_empty(&self) -> bool {
        self.stored.borrow().is_empty()
    }

    /// Whether the message has a note and is not yet settled.
    pub fn is_open(&self, position: Position) -> bool {
        self.stored.borrow().contains_key(&position)
    }

    /// Says whether the broker has it.
    pub async fn write(&self, position: Position, note: History) -> bool {
        self.stored.borrow_mut().insert(position, note.clone());
        self.report(self.store.write(position, Some(&note)).await)
            .is_some()
    }

    /// What brings the note up to date as `delivery` is settled, unless it is.
    pub fn settle(
        self: &Rc<Self>,
        delivery: &Delivery,
        verdict: Verdict,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let mut stored = self.stored.borrow_mut();
        if stored.is_empty() && delivery.history.is_none() {
            return None;
        }
        let position = delivery.message.position;
        let stored = stored.remove(&position);
        let is_done = matches!(verdict, Verdict::Ack | Verdict::Terminate);
        let history = delivery.history.as_deref().filter(|_| !is_done);
        let note = history.filter(|it| {
            it.deaths > 0 || it.attempts > 0 || (self.has_failures && it.failures > 0)
        });
        let (notes, note) = (note != stored.as_ref()).then(|| (self.clone(), note.cloned()))?;
        Some(async move {
            notes.report(notes.store.write(position, note.as_ref()).await);
        })
    }

    fn report<T>(&self, result: Result<T, BrokerError>) -> Option<T> {
        let cause = result.as_ref().err().map(|error| {
            format!("failures, deaths of the process and the delays of keyed retries are not known after a restart, as notes cannot be kept: {error}")
        });
        if let Some(intake) = &*self.intake.borrow() {
            intake.report(Concern::Notes, cause);
        }
        result.ok()
    }
}
