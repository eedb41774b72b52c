//! Gives a keyed Core mount's saved copies their places again, ahead of new messages.

use std::{sync::Arc, time::Duration};

use callboard_core::{Packed, broker::Delivery};
use tokio::time::timeout;

use super::Subscription;

/// How long new messages wait for a slow disk.
const PATIENCE: Duration = Duration::from_secs(2);

/// Runs `feed` once the store has looked for what earlier runs left.
pub(crate) async fn run_after_restore(
    subscription: Arc<Subscription>,
    feed: impl Future<Output = ()>,
) {
    // The store looks after its first write, which may be what answers the first of these.
    for _ in 0..2 {
        let flushed = subscription.retries.lock().flush();
        let _ = timeout(PATIENCE, flushed).await;
    }
    feed.await;
}

/// Moves copies into the mailbox at once. Those that have run before go first, and only to hold
/// their keys until they are due, since the others were parked behind them.
pub(super) fn restore(subscription: &Subscription, copies: &mut Vec<(Duration, Packed)>) {
    let (mut retried, mut parked) = (Vec::new(), Vec::new());
    copies.retain(|(delay, copy)| {
        let mut delivery = Delivery::of_copy(copy, 0);
        // A suspect's run must be noted on disk first, which the timer does.
        if delivery.is_suspect() {
            return true;
        }
        match copy
            .retries()
            .max(delivery.history.as_ref().map_or(0, |it| it.attempts))
        {
            0 => parked.push(delivery),
            attempts => {
                delivery.attempt = attempts;
                delivery.note_wait(*delay);
                retried.push(delivery);
            }
        }
        false
    });
    retried.append(&mut parked);
    subscription.monitor.stats.lock().counts.received += retried.len() as u64;
    subscription.feed.received(retried.len());
    subscription.retries.lock().keep(retried.iter_mut());
    subscription.mailbox.with(|it| it.break_order(copies.len()));
    subscription.mailbox.restore(retried.into());
    subscription.monitor.changed.notify_one();
}
