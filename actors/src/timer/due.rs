//! Copies that are due, from the queue to the mailbox.

use std::sync::Arc;

use callboard_core::{
    Outcome,
    broker::{Delivery, Intake},
};
use tokio::{task::spawn_local, time::Instant};

use crate::subscription::{PendingCopy, Subscription, SubscriptionIntake};

/// The first of these only makes a copy a suspect, and other calls may have caused any of them.
const FATAL_DEATHS: u32 = 4;

/// Copies on their way to the broker. Unless it confirms them they go back to the queue, also when
/// the actor dies.
pub(super) struct DueCopies {
    pub(super) subscription: Arc<Subscription>,
    pub(super) copies: Vec<(Instant, PendingCopy)>,
}

impl DueCopies {
    pub(super) fn deliver(&mut self, retry_handler: Option<Arc<Subscription>>) {
        let (holder, copies) = (&self.subscription, &mut self.copies);
        if let Some(other) = retry_handler {
            // It saves them as they arrive, and so before they are released here.
            let deliveries = copies
                .iter()
                .map(|(_, it)| Delivery::of_copy(&it.packed, 0));
            SubscriptionIntake(other).deliver(Vec::from_iter(deliveries).into());
            return (holder.retries.lock()).release(copies.drain(..).map(|(_, copy)| copy));
        }
        let mut pending = holder.retries.lock();
        let mut deliveries = Vec::from_iter(copies.drain(..).map(|(_, copy)| pending.start(copy)));
        drop(pending);
        for suspect in deliveries.extract_if(.., |it| it.is_suspect()) {
            spawn_local(run_suspect(holder.clone(), suspect));
        }
        SubscriptionIntake(holder.clone()).deliver(deliveries.into());
    }
}

/// Runs a copy that may have killed the process, once that call is noted on disk. With a cap, one that
/// has done so too often is given up on.
async fn run_suspect(holder: Arc<Subscription>, mut suspect: Delivery) {
    let policy = &holder.settings.policy;
    let history = suspect.history.get_or_insert_default();
    if history.deaths >= FATAL_DEATHS && policy.cap().is_some() {
        suspect.defect = Some(Box::new(Outcome::KilledProcess(history.deaths)));
    } else {
        history.deaths = history.deaths.saturating_add(1);
        let flushed = {
            let (mut pending, earlier) = (holder.retries.lock(), suspect.receipt);
            pending.keep([&mut suspect].into_iter());
            pending.finish([earlier].into_iter());
            pending.flush()
        };
        let _ = flushed.await;
        // Whatever is made of it from here on shows that the process has survived.
        suspect.history.get_or_insert_default().deaths = 0;
    }
    if !holder.is_stopping() {
        SubscriptionIntake(holder).deliver(vec![suspect].into());
    }
}

impl Drop for DueCopies {
    fn drop(&mut self) {
        let mut pending = self.subscription.retries.lock();
        for (due, copy) in self.copies.drain(..) {
            pending.queue.push(due, copy);
        }
        self.subscription.progress.notify_waiters();
    }
}
