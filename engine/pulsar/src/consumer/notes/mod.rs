//! Gives each delivery the history of its message, by whatever path that has come back.
//!
//! The histories are in a table. With `max_failures`, a store at the broker keeps the tables of all
//! replicas alike.

mod store;
mod table;

use std::{cell::RefCell, rc::Rc, time::Duration};

use callboard_core::broker::{Delivery, Plan, Settlement, Verdict};
use futures_util::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinHandle, spawn_local},
    time::{Instant, timeout},
};

use self::{
    store::{PATIENCE, Question, Store, silence},
    table::{Key, Table},
};
use crate::{PulsarSubscription, client::PulsarConnection};

/// How long closing waits for notes. The consumers must be closed in the time that is left.
const CLOSE_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Notes {
    table: Rc<RefCell<Table>>,
    remote: Option<Remote>,
    waits: FuturesUnordered<LocalBoxFuture<'static, Done>>,
    is_behind: bool,
}

struct Remote {
    store: Rc<Store>,
    questions: mpsc::UnboundedSender<Question>,
    task: JoinHandle<()>,
}

enum Done {
    CaughtUp,
    Written(Option<Settlement>),
}

impl Notes {
    pub(super) fn new(
        connection: &PulsarConnection,
        plan: &Plan,
        source: &PulsarSubscription,
    ) -> Self {
        let mut notes = Self::default();
        if plan.policy.max_failures.is_some() {
            let store = Rc::new(Store {
                lookup: connection.lookup.clone(),
                producer: connection.producer.clone(),
                topic: source.notes_topic(),
                subscription: source.name.clone(),
                consumer_name: connection.consumer_name.clone(),
                table: notes.table.clone(),
                partition: RefCell::default(),
                fault: RefCell::default(),
            });
            let (questions, asked) = mpsc::unbounded_channel();
            notes.remote = Some(Remote {
                task: spawn_local(store.clone().run(asked)),
                store,
                questions,
            });
        }
        notes
    }

    /// Why the store cannot be used, for health.
    pub(super) fn fault(&self) -> Option<String> {
        self.remote.as_ref()?.store.fault.borrow().clone()
    }

    /// Call it when entries have come. Another replica may just have noted a failure of one, and
    /// nothing on an entry says whether it was delivered before.
    pub(super) fn catch_up(&mut self) {
        let Some(remote) = self.remote.as_ref().filter(|it| it.is_usable()) else {
            return;
        };
        if std::mem::replace(&mut self.is_behind, true) {
            return;
        }
        let ((question, answer), store) = (oneshot::channel(), remote.store.clone());
        let _ = remote.questions.send(question);
        self.waits.push(Box::pin(async move {
            if timeout(PATIENCE, answer).await.is_err() {
                store.set_fault(&silence());
            }
            Done::CaughtUp
        }));
    }

    /// Whether those entries must still wait.
    pub(super) fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Gives each delivery what is known of its message.
    pub(super) fn recall(&self, deliveries: &mut [Delivery]) {
        let table = self.table.borrow();
        if table.len() == 0 {
            return;
        }
        for delivery in deliveries {
            let known = table.get(Key::of(&delivery.message));
            if let Some(history) = known.filter(|it| it.failures > delivery.failures()) {
                delivery.history = Some(Box::new(history.clone()));
            }
        }
    }

    /// Notes what has become of deliveries. A retry whose note is being written is kept, and comes
    /// from [`next`](Self::next).
    pub(super) fn record(&mut self, settlements: Vec<Settlement>) -> Vec<Settlement> {
        let has_history = |it: &Settlement| it.delivery.history.is_some();
        if self.table.borrow().len() == 0 && !settlements.iter().any(has_history) {
            return settlements;
        }
        let passed = settlements.into_iter().filter_map(|it| self.record_one(it));
        passed.collect()
    }

    fn record_one(&mut self, mut settlement: Settlement) -> Option<Settlement> {
        let (key, mut table) = (
            Key::of(&settlement.delivery.message),
            self.table.borrow_mut(),
        );
        let has_changed = match (settlement.verdict, &settlement.delivery.history) {
            (Verdict::Ack | Verdict::Terminate, _) => table.remove(key),
            (_, history) => history.as_ref().is_some_and(|it| table.raise(key, it)),
        };
        let Some(remote) = self.remote.as_ref().filter(|_| has_changed) else {
            return Some(settlement);
        };
        if !remote.is_usable() {
            table.mark_unsaved(key);
            return Some(settlement);
        }
        drop(table);
        let (written, began) = (remote.store.write(key), Instant::now());
        if !matches!(
            settlement.verdict,
            Verdict::Retry(_) | Verdict::Redeliver(_)
        ) {
            self.waits.push(Box::pin(async {
                let _ = written.await;
                Done::Written(None)
            }));
            return Some(settlement);
        }
        self.waits.push(Box::pin(async move {
            let _ = written.await;
            if let Verdict::Retry(delay) | Verdict::Redeliver(delay) = &mut settlement.verdict {
                *delay = delay.saturating_sub(began.elapsed());
            }
            Done::Written(Some(settlement))
        }));
        None
    }

    /// Waits until the table has caught up or notes are written, and returns the retries that can
    /// now go on. `None` if there is nothing to wait for. Safe to cancel.
    pub(super) async fn next(&mut self) -> Option<Vec<Settlement>> {
        let mut retries = Vec::new();
        for done in (&mut self.waits).ready_chunks(1024).next().await? {
            match done {
                Done::CaughtUp => self.is_behind = false,
                Done::Written(retry) => retries.extend(retry),
            }
        }
        Some(retries)
    }

    /// Waits for the notes on their way, which whoever gets their messages next must find.
    pub(super) async fn flush(&mut self) {
        let _ = timeout(CLOSE_PATIENCE, (&mut self.waits).count()).await;
    }
}

impl Remote {
    fn is_usable(&self) -> bool {
        self.store.fault.borrow().is_none()
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.task.abort();
    }
}
