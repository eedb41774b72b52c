//! Stores one subscription's dead letters, and only then lets their sources be settled.

use std::{
    collections::VecDeque,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use callboard_core::{
    Backoff, DeadLetter,
    transport::{Concern, Delivery, Outlet},
};
use futures_util::future::join_all;
use tokio::sync::mpsc;

use crate::subscription::Subscription;

const AT_ONCE: usize = 64;
const PACE: Backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(2));

pub(crate) struct Letter {
    pub(crate) delivery: Delivery,
    pub(crate) letter: DeadLetter,
}

pub(crate) struct Letters {
    subscription: Arc<Subscription>,
    outlet: Rc<dyn Outlet>,
    incoming: mpsc::UnboundedReceiver<Letter>,
    waiting: VecDeque<Letter>,
}

impl Letters {
    pub(crate) fn new(
        subscription: Arc<Subscription>,
        outlet: Rc<dyn Outlet>,
        incoming: mpsc::UnboundedReceiver<Letter>,
    ) -> Self {
        Self {
            subscription,
            outlet,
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
                self.subscription.set_trouble(Concern::DeadLetters, cause);
            }
            failed_rounds = if stored > 0 { 0 } else { failed_rounds + 1 };
            if failed_rounds > 0 {
                tokio::time::sleep(PACE.delay(failed_rounds, fastrand::f64())).await;
            }
        }
    }

    /// Tries the first few. Those that fail go to the back, so that none blocks the others.
    async fn store_some(&mut self) -> (usize, Option<String>) {
        let attempts = self.waiting.iter().take(AT_ONCE);
        let results = join_all(attempts.map(|it| self.outlet.store_letter(&it.letter))).await;
        let tried: Vec<_> = self.waiting.drain(..results.len()).collect();
        let (mut stored, mut refusal) = (0, None);
        for (letter, result) in tried.into_iter().zip(results) {
            match result {
                Ok(()) => {
                    stored += 1;
                    self.subscription.letters_waiting.fetch_sub(1, Relaxed);
                    self.subscription
                        .letter_bytes
                        .fetch_sub(letter.letter.message.weight(), Relaxed);
                    self.subscription.letter_stored(letter);
                }
                Err(cause) => {
                    refusal = Some(cause);
                    self.waiting.push_back(letter);
                }
            }
        }
        (stored, refusal)
    }

    fn take_incoming(&mut self) {
        while let Ok(letter) = self.incoming.try_recv() {
            self.waiting.push_back(letter);
        }
    }

    /// The sources of the letters that were never stored.
    pub(crate) fn into_unstored(mut self) -> Vec<Delivery> {
        self.take_incoming();
        self.subscription.letters_waiting.store(0, Relaxed);
        self.waiting
            .into_iter()
            .map(|letter| letter.delivery)
            .collect()
    }
}
