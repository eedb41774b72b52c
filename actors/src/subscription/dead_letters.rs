//! Stores one subscription's dead letters, and only then lets their sources be settled.

use std::{
    collections::VecDeque,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use callboard_core::{
    Backoff, BrokerError, Cause, DeadLetter, Outcome,
    broker::{Concern, DeadLetterStore, Delivery, Instruction},
    one_line,
};
use futures_util::future::join_all;
use tokio::sync::mpsc;

use super::{Subscription, history::letter_error, settler::settle_stored};
use crate::health::EventKind;

const AT_ONCE: usize = 64;
const PACE: Backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(2));

pub(crate) struct Letter {
    delivery: Delivery,
    letter: DeadLetter,
}

/// The dead letters that are not stored yet. Their deliveries are still unsettled.
pub(crate) struct LetterQueue {
    writer: mpsc::UnboundedSender<Letter>,
    count: AtomicUsize,
    bytes: AtomicUsize,
}

impl LetterQueue {
    pub(crate) fn new(writer: mpsc::UnboundedSender<Letter>) -> Self {
        Self {
            writer,
            count: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
        }
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    fn add(&self, letter: Letter) {
        self.count.fetch_add(1, Relaxed);
        self.bytes
            .fetch_add(letter.letter.message.weight(), Relaxed);
        // The writer outlives everything that settles.
        let _ = self.writer.send(letter);
    }

    fn remove(&self, Letter { delivery, letter }: Letter) -> Delivery {
        self.count.fetch_sub(1, Relaxed);
        self.bytes.fetch_sub(letter.message.weight(), Relaxed);
        delivery
    }
}

/// Gives up on a message whose last attempt ended in `outcome`, or had none.
pub(super) fn dead_letter(
    subscription: &Subscription,
    delivery: Delivery,
    cause: Cause,
    outcome: Option<&Outcome>,
) {
    let id = delivery.message.position.id();
    let error = letter_error(&delivery, outcome);
    let letter = DeadLetter {
        message: delivery.message.clone(),
        cause,
        error: one_line(&error, DeadLetter::MAX_ERROR_BYTES),
        app: subscription.app.name.clone(),
        handler: subscription.info.name.clone(),
        source: subscription.source.clone(),
        attempts: delivery.attempt,
        time: callboard_core::now(),
        id: id.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..))),
    };
    subscription.letters.add(Letter { delivery, letter });
    subscription.feed.instruct(Instruction::Recheck);
}

pub(crate) struct LetterWriter {
    subscription: Arc<Subscription>,
    store: Rc<dyn DeadLetterStore>,
    incoming: mpsc::UnboundedReceiver<Letter>,
    waiting: VecDeque<Letter>,
}

impl LetterWriter {
    pub(crate) fn new(
        subscription: Arc<Subscription>,
        store: Rc<dyn DeadLetterStore>,
        incoming: mpsc::UnboundedReceiver<Letter>,
    ) -> Self {
        Self {
            subscription,
            store,
            incoming,
            waiting: VecDeque::new(),
        }
    }

    /// Never returns. Cancelling it loses no letter.
    pub(crate) async fn store_all(&mut self) {
        let mut failed_rounds = 0;
        loop {
            if self.waiting.is_empty() {
                self.waiting.extend(self.incoming.recv().await);
            }
            self.take_incoming();
            let (stored, refusal) = self.store_some().await;
            if refusal.is_some() || self.waiting.is_empty() {
                let waiting = self.waiting.len();
                let cause = refusal.map(|cause| {
                    format!("dead letters cannot be stored, so their messages are kept ({waiting}): {cause}")
                });
                self.subscription
                    .monitor
                    .report(Concern::DeadLetters, cause);
            }
            failed_rounds = if stored > 0 { 0 } else { failed_rounds + 1 };
            if failed_rounds > 0 {
                tokio::time::sleep(PACE.delay(failed_rounds, fastrand::f64())).await;
            }
        }
    }

    /// Tries the first few. Those that fail go to the back, so that none blocks the others.
    async fn store_some(&mut self) -> (usize, Option<BrokerError>) {
        let attempts = self.waiting.iter().take(AT_ONCE);
        let results = join_all(attempts.map(|it| self.store.store(&it.letter))).await;
        let tried: Vec<_> = self.waiting.drain(..results.len()).collect();
        let (mut stored, mut refusal) = (0, None);
        for (letter, result) in tried.into_iter().zip(results) {
            match result {
                Ok(()) => {
                    stored += 1;
                    self.settle(letter);
                }
                Err(cause) => {
                    refusal = Some(cause);
                    self.waiting.push_back(letter);
                }
            }
        }
        (stored, refusal)
    }

    fn settle(&self, stored: Letter) {
        let Subscription {
            monitor, letters, ..
        } = &*self.subscription;
        let (cause, message) = (stored.letter.cause, stored.letter.message.label());
        if monitor.may_log() {
            // Not the error: a decoder's can quote the payload.
            tracing::error!(subscription = &*monitor.name, %cause, "{message} is now a dead letter");
        }
        *monitor.stats.lock().dead_letters.entry(cause).or_default() += 1;
        settle_stored(&self.subscription, letters.remove(stored));
        monitor.announce(EventKind::DeadLettered { cause, message });
    }

    fn take_incoming(&mut self) {
        while let Ok(letter) = self.incoming.try_recv() {
            self.waiting.push_back(letter);
        }
    }

    /// The sources of the letters that were never stored.
    pub(crate) fn into_unstored(mut self) -> Vec<Delivery> {
        self.take_incoming();
        let letters = &self.subscription.letters;
        self.waiting
            .into_iter()
            .map(|it| letters.remove(it))
            .collect()
    }
}
