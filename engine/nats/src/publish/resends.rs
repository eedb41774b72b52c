//! Keeps batches to one subject in order while they wait for its stream to have a leader again.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use async_nats::Subject;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Resends {
    batches: Cell<u64>,
    /// By their numbers.
    waiting: RefCell<BTreeMap<u64, Subject>>,
    has_moved: Notify,
}

/// A batch's place among those that wait. It leaves when this is dropped.
pub(crate) struct Waiting(Rc<Resends>, u64, Subject);

impl Resends {
    /// The number of a new batch.
    pub(crate) fn number(&self) -> u64 {
        self.batches.replace(self.batches.get() + 1)
    }

    /// Whether a batch before `number` waits to be sent to `subject`.
    pub(crate) fn is_behind(&self, number: u64, subject: &str) -> bool {
        let waiting = self.waiting.borrow();
        waiting.range(..number).any(|(_, it)| **it == *subject)
    }

    pub(crate) fn wait(self: &Rc<Self>, number: u64, subject: Subject) -> Waiting {
        self.waiting.borrow_mut().insert(number, subject.clone());
        Waiting(self.clone(), number, subject)
    }
}

impl Waiting {
    /// Returns once no earlier batch waits, and says whether one did.
    pub(crate) async fn first(&self) -> bool {
        let mut was_behind = false;
        while self.0.is_behind(self.1, &self.2) {
            was_behind = true;
            self.0.has_moved.notified().await;
        }
        was_behind
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.waiting.borrow_mut().remove(&self.1);
        self.0.has_moved.notify_waiters();
    }
}
