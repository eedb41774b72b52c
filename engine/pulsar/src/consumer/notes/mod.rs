//! What must be known of an unfinished message after a restart, or on another replica: its failures,
//! the deaths of the process while it ran, and under key order its attempts and due time.
//!
//! Each replica has all notes in a table, and a topic keeps the tables alike.

mod follower;
mod owners;
mod store;
mod table;
mod watch;

use std::{future::pending, rc::Rc, sync::Arc, time::Duration};

use callboard_core::broker::{
    Admission, Delivery, Intake, NoteUse, Notes, Plan, Settlement, Verdict,
};
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinHandle, spawn_local},
    time::{Instant, sleep_until, timeout},
};

use self::{
    follower::Question,
    store::{PATIENCE, SharedStore, Store, silence},
    table::Key,
    watch::Watch,
};
use crate::{PulsarSubscription, client::PulsarConnection, connection::link::Incoming};

/// How long a table that has caught up counts as current. A replica that stops keeps its messages
/// this long after its last note, so whoever gets them next has that note.
const CURRENT_FOR: Duration = Duration::from_millis(100);

/// Whether a mount has notes.
pub(crate) fn is_needed(plan: &Plan) -> bool {
    plan.policy.cap().is_some() || plan.is_keyed
}

pub(super) struct SubscriptionNotes {
    admission: Admission,
    store: Rc<Store>,
    follower: JoinHandle<()>,
    questions: mpsc::UnboundedSender<Question>,
    /// Requests to make sure that the broker has every acknowledgement.
    flushes: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
    catching_up: Option<LocalBoxFuture<'static, ()>>,
    /// When the latest catching up began, unless this replica has taken a topic over since.
    asked_at: Option<Instant>,
    removals: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    watch: Watch,
    is_keyed: bool,
    /// Whether no other replica gets a topic's messages while this one does.
    reads_alone: bool,
}

#[derive(Default)]
pub(super) struct Events {
    /// Each is to run now.
    pub(super) suspects: Vec<Delivery>,
    /// Their notes are written.
    pub(super) settlements: Vec<Settlement>,
    /// To be dropped once the broker has every acknowledgement.
    pub(super) flush: Option<oneshot::Sender<()>>,
}

impl SubscriptionNotes {
    pub(super) fn new(
        connection: &PulsarConnection,
        plan: &Plan,
        source: &PulsarSubscription,
        reads_alone: bool,
    ) -> Self {
        let store = Rc::new(Store::new(connection, source, plan.policy.cap().is_some()));
        let ((questions, asked), (flush, flushes)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let flush = move || {
            let (done, is_done) = oneshot::channel();
            let _ = flush.send(done);
            is_done.map(drop).boxed_local()
        };
        let notes = Notes::new(
            SharedStore(store.clone()),
            plan.policy.max_failures.is_some(),
        );
        Self {
            admission: Admission::new(notes, plan.is_keyed, flush),
            follower: spawn_local(follower::run(store.clone(), asked)),
            store,
            questions,
            flushes,
            catching_up: None,
            asked_at: None,
            removals: FuturesUnordered::new(),
            watch: Watch::default(),
            is_keyed: plan.is_keyed,
            reads_alone,
        }
    }

    /// Why the store cannot be used, for health.
    pub(super) fn fault(&self) -> Option<String> {
        self.store.fault.borrow().as_ref().map(ToString::to_string)
    }

    /// Call it when this replica may get messages that another has had.
    pub(super) fn take_over(&mut self) {
        self.asked_at = None;
    }

    /// Call it when entries have come. Another replica may just have noted something about one.
    pub(super) fn catch_up(&mut self, arrivals: &[Incoming]) {
        let is_redelivery =
            |it: &Incoming| matches!(it, Incoming::Entry(it) if it.command.redelivery_count() > 0);
        let is_current = self.asked_at.is_some_and(|at| {
            // The note of a death is older than the death, and so has long come by itself.
            let counts = !self.reads_alone && (self.is_keyed || self.admission.notes.has_failures);
            !counts || (at.elapsed() < CURRENT_FOR && !arrivals.iter().any(is_redelivery))
        });
        let has_entries = arrivals.iter().any(|it| matches!(it, Incoming::Entry(_)));
        if is_current || !has_entries || self.catching_up.is_some() || !self.store.is_usable() {
            return;
        }
        self.asked_at = Some(Instant::now());
        self.catching_up = Some(Box::pin(ask(self.store.clone(), &self.questions)));
    }

    /// Whether those entries must still wait.
    pub(super) fn is_behind(&self) -> bool {
        self.catching_up.is_some()
    }

    /// Whether deliveries wait here.
    pub(super) fn is_busy(&self) -> bool {
        self.admission.is_busy()
    }

    /// Leaves in `ready` the deliveries that may run now, with what is known of their messages.
    pub(super) fn admit(&mut self, ready: &mut Vec<Delivery>, intake: &Arc<dyn Intake>) {
        let (table, death) = (self.store.table.borrow(), self.store.death_found_at.get());
        if !ready.is_empty()
            && (death.is_some() || self.admission.is_busy() || table.has_messages())
        {
            for mut delivery in std::mem::take(ready) {
                let note = table.get(Key::of(delivery.message.position));
                if let Some(note) =
                    note.filter(|it| it.attempts >= delivery.attempt || !it.wait_left().is_zero())
                {
                    // Under its earlier number, it holds its key and waits out the rest of its delay.
                    delivery.attempt = note
                        .attempts
                        .saturating_add(note.wait_left().is_zero().into());
                }
                let is_suspect = note.is_some_and(|it| it.deaths > 0);
                let note_use =
                    match death.is_some_and(|at| !is_suspect && self.watch.covers(&delivery, at)) {
                        true => NoteUse::Watch,
                        false if note.is_some() => NoteUse::Read,
                        false => NoteUse::None,
                    };
                self.admission.add(delivery, note_use, ready);
            }
        }
        drop(table);
        ready.extend(self.admission.advance(intake));
    }

    /// Leaves in `settlements` those that the broker may be told of. The others come from
    /// [`next`](Self::next) once their notes are written.
    pub(super) fn settle(&mut self, settlements: &mut Vec<Settlement>) {
        let is_plain =
            |it: &Settlement| matches!(it.verdict, Verdict::Ack) && it.delivery.history.is_none();
        if !self.store.table.borrow().has_messages()
            && self.admission.notes.is_empty()
            && settlements.iter().all(is_plain)
        {
            return;
        }
        for mut settlement in std::mem::take(settlements) {
            let Settlement { delivery, verdict } = &mut settlement;
            match *verdict {
                Verdict::Retry(delay) | Verdict::Redeliver(delay) if self.is_keyed => {
                    delivery.note_wait(delay);
                }
                // Another replica may have written one meanwhile.
                Verdict::Ack | Verdict::Terminate
                    if !self.admission.notes.is_open(delivery.message.position) =>
                {
                    self.clear(delivery);
                }
                _ => {}
            }
            settlements.extend(self.admission.settle(settlement));
        }
    }

    /// Removes the note of a message that is no longer out.
    pub(super) fn clear(&mut self, delivery: &Delivery) {
        let key = Key::of(delivery.message.position);
        if self.store.table.borrow().get(key).is_some() {
            self.removals
                .push(self.store.set(key, None).map(drop).boxed_local());
        }
    }

    /// Waits until something has changed. Safe to cancel.
    pub(super) async fn next(&mut self) -> Events {
        let mut events = Events::default();
        let caught_up = async {
            match &mut self.catching_up {
                Some(answer) => answer.await,
                None => pending().await,
            }
        };
        let mut steps = (&mut self.admission.steps).ready_chunks(64);
        let mut removals = (&mut self.removals).ready_chunks(64);
        tokio::select! {
            () = caught_up => self.catching_up = None,
            Some(done) = self.flushes.recv() => events.flush = Some(done),
            Some(_) = removals.next() => {}
            Some(steps) = steps.next() => {
                for (suspect, settlement) in steps.into_iter().map(|it| self.admission.take_step(it)) {
                    events.suspects.extend(suspect);
                    events.settlements.extend(settlement);
                }
            }
        }
        events
    }

    /// See [`Admission::take_lost`].
    pub(super) fn take_lost(&mut self, is_lost: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        self.admission.take_lost(is_lost)
    }

    /// Returns the deliveries that wait here, for the engine to hand back.
    pub(super) fn stop(&mut self) -> Vec<Delivery> {
        self.admission.stop()
    }

    /// While closing, the next settlement whose note is written.
    pub(super) async fn next_last(&mut self) -> Option<Settlement> {
        self.flushes.close();
        while self.flushes.try_recv().is_ok() {}
        self.admission.next_last().await
    }

    /// Records a clean stop, and returns once other replicas may have the messages.
    pub(super) async fn close(&mut self) {
        self.follower.abort();
        self.removals.extend(self.store.end_runs());
        (&mut self.removals).count().await;
        if let Some(at) = self.store.noted_at.get() {
            sleep_until(at + CURRENT_FOR).await;
        }
    }
}

/// Asks the follower at once. It ends when the table has all that is stored, or cannot get it.
fn ask(
    store: Rc<Store>,
    questions: &mpsc::UnboundedSender<Question>,
) -> impl Future<Output = ()> + use<> {
    let (question, answer) = oneshot::channel();
    let _ = questions.send(question);
    async move {
        if timeout(PATIENCE, answer).await.is_err() {
            store.set_fault(&silence());
        }
    }
}

impl Drop for SubscriptionNotes {
    fn drop(&mut self) {
        self.follower.abort();
    }
}
