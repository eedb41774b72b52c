//! Gives each redelivery its message's history: from memory, and where it must outlive this process,
//! from a note at the server.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    History, after,
    transport::{Concern, Delivery, Intake, Verdict},
};
use tokio::time::{Instant, sleep};

use super::leases::{Place, place};
use crate::nats::{api::ApiError, notes::NoteStore, receipts::ELECTION};

/// How long past its due time a retry is expected here. Another replica may have finished it.
const GRACE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Histories(BTreeMap<Place, (Instant, Box<History>)>);

impl Histories {
    /// Keeps the history of a delivery that is to come again.
    pub(super) fn keep(&mut self, delivery: &Delivery, verdict: Verdict) {
        let delay = match verdict {
            Verdict::Ack | Verdict::Terminate => return,
            Verdict::Retry(delay) | Verdict::Redeliver(delay) => delay,
            Verdict::HandBack => Duration::ZERO,
        };
        if let Some(history) = delivery.history.clone() {
            let until = after(Instant::now(), delay.saturating_add(GRACE));
            self.0
                .insert(place(delivery.message.position), (until, history));
        }
    }

    pub(super) fn take(&mut self, place: Place) -> Option<Box<History>> {
        Some(self.0.remove(&place)?.1)
    }

    pub(super) fn trim(&mut self, ack_floor: u64) {
        let now = Instant::now();
        self.0
            .retain(|(sequence, _), (until, _)| *sequence > ack_floor && *until > now);
    }
}

/// One consumer's notes. One that cannot be read or written holds no message up for long: health
/// says so, and the message goes on with what this process knows.
pub(super) struct Notes {
    store: Rc<NoteStore>,
    /// The stream and the consumer.
    prefix: String,
    /// Whether failures are counted there.
    pub(super) has_failures: bool,
    /// What the server has, for the messages that the feed holds.
    stored: RefCell<BTreeMap<Place, History>>,
    pub(super) intake: RefCell<Option<Arc<dyn Intake>>>,
}

impl Notes {
    pub(super) fn new(
        store: Rc<NoteStore>,
        stream: &str,
        consumer: &str,
        has_failures: bool,
    ) -> Self {
        Self {
            store,
            prefix: format!("{stream}.{consumer}"),
            has_failures,
            stored: RefCell::default(),
            intake: RefCell::default(),
        }
    }

    fn key(&self, (sequence, time): Place) -> String {
        format!("{}.{sequence}-{time}", self.prefix)
    }

    /// Adds the note to the delivery's history.
    pub(super) async fn load(&self, delivery: &mut Delivery) {
        let place = place(delivery.message.position);
        let key = self.key(place);
        let Some(mut note) = self
            .patiently(async || self.store.read(&key).await)
            .await
            .flatten()
        else {
            return;
        };
        self.stored.borrow_mut().insert(place, note.clone());
        if let Some(known) = delivery
            .history
            .take()
            .filter(|it| it.failures > note.failures)
        {
            (note.failures, note.last_error) = (known.failures, known.last_error);
        }
        delivery.history = Some(note.into());
    }

    /// Whether the message has a note and is not yet settled.
    pub(super) fn is_open(&self, place: Place) -> bool {
        self.stored.borrow().contains_key(&place)
    }

    /// Says whether the server has it.
    pub(super) async fn write(&self, place: Place, note: History) -> bool {
        let key = self.key(place);
        self.stored.borrow_mut().insert(place, note.clone());
        self.patiently(async || self.store.write(&key, Some(&note)).await)
            .await
            .is_some()
    }

    /// What brings the note up to date as `delivery` is settled, unless it is.
    pub(super) fn settle(
        self: &Rc<Self>,
        delivery: &Delivery,
        verdict: Verdict,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let place = place(delivery.message.position);
        let stored = self.stored.borrow_mut().remove(&place);
        let history = delivery
            .history
            .as_deref()
            .filter(|_| !matches!(verdict, Verdict::Ack | Verdict::Terminate));
        let note = history.filter(|it| it.deaths > 0 || (self.has_failures && it.failures > 0));
        let (notes, note) = (note != stored.as_ref()).then(|| (self.clone(), note.cloned()))?;
        Some(async move {
            let key = notes.key(place);
            notes
                .patiently(async || notes.store.write(&key, note.as_ref()).await)
                .await;
        })
    }

    async fn patiently<T>(&self, attempt: impl AsyncFn() -> Result<T, ApiError>) -> Option<T> {
        let start = Instant::now();
        let result = loop {
            match attempt().await {
                Err(error)
                    if !error.is_lasting()
                        && !matches!(error, ApiError::Unserved if !self.store.has_peers())
                        && start.elapsed() < ELECTION =>
                {
                    sleep(Duration::from_millis(250)).await;
                }
                result => break result,
            }
        };
        let cause = result.as_ref().err().map(|error| {
            format!("failures and deaths of the process are not counted across restarts, as notes cannot be kept: {error}")
        });
        if let Some(intake) = &*self.intake.borrow() {
            intake.report(Concern::Notes, cause);
        }
        result.ok()
    }
}
