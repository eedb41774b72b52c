//! The order in which subscriptions stop, at shutdown or when one is removed.

use std::{rc::Rc, sync::Arc, time::Duration};

use actix::Addr;
use callboard_core::{
    MAX_DELAY, after,
    broker::{CopyPublisher, Instruction, Taken},
};
use futures_util::future::join_all;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, timeout, timeout_at},
};

use super::{StopActors, Supervisor, child::Tasks, control::StopError};
use crate::{
    health::EventKind,
    messages::{ChildId, Stop},
    subscription::{Subscription, hand_back, settle},
};

/// How long a step that needs the broker may take. It matters only when the broker is away.
const GRACE: Duration = Duration::from_millis(1500);
/// How long cancelled calls get to drop their values. It matters only on a blocked thread.
const CANCEL: Duration = Duration::from_millis(200);
/// Each offer waits for the other replica's disk, so it is as large as a usual message may be.
const OFFER_BYTES: usize = 1 << 20;

pub(super) struct Parts {
    pub(super) id: ChildId,
    pub(super) supervisor: Addr<Supervisor>,
    pub(super) subscription: Arc<Subscription>,
    pub(super) copies: Option<Rc<dyn CopyPublisher>>,
    pub(super) tasks: Tasks,
    pub(super) stopping: watch::Sender<bool>,
}

pub(super) fn stop_subscriptions(
    parts: Vec<Parts>,
    limit: Duration,
    hurry: watch::Receiver<bool>,
) -> impl Future<Output = Result<(), StopError>> {
    let deadline = after(Instant::now(), limit);
    // No call starts that could as well be handed back, even if `stopping` ends the running ones.
    let were_paused: Vec<_> = parts.iter().map(|it| hold(&it.subscription)).collect();
    parts
        .iter()
        .for_each(|it| _ = it.stopping.send_replace(true));
    async move {
        // One subscription's copies may be for another, so all are in before any stops listening.
        let confirmed = parts.iter().map(|it| copies_confirmed(&it.subscription));
        let _ = timeout(GRACE, join_all(confirmed)).await;
        let each = parts.into_iter().zip(were_paused);
        let each = each.map(|(parts, was_paused)| stop(parts, was_paused, deadline, hurry.clone()));
        join_all(each).await.into_iter().collect()
    }
}

fn hold(subscription: &Subscription) -> bool {
    subscription.change_gate(|gate| {
        let was_paused = gate.is_paused || gate.breaker_is_open();
        (gate.is_paused, gate.is_closing) =
            (was_paused || subscription.feed.capabilities.keeps, true);
        was_paused
    })
}

async fn copies_confirmed(subscription: &Subscription) {
    let all_queued = || {
        let pending = subscription.retries.lock();
        pending.count() == pending.queue.len()
    };
    subscription.until(all_queued).await;
}

async fn stop(
    parts: Parts,
    was_paused: bool,
    deadline: Instant,
    mut hurry: watch::Receiver<bool>,
) -> Result<(), StopError> {
    let Parts {
        id,
        supervisor,
        subscription,
        copies,
        tasks,
        ..
    } = parts;
    let all_settled = || subscription.until(|| subscription.feed.unsettled() == 0);

    // Intake stops first, or what is handed back would come straight here again.
    let (done, intake_stopped) = oneshot::channel();
    subscription.feed.instruct(Instruction::StopIntake(done));
    let _ = timeout(GRACE, intake_stopped).await;
    hand_back(
        &subscription,
        subscription.mailbox.with(|mailbox| {
            mailbox.gate.is_paused = was_paused;
            let mut left = mailbox.take_behind_retries();
            let can_go = |it: &_| was_paused || subscription.feed.can_hand_back(it);
            // One that stayed could run before an earlier one of its key that went.
            if subscription.settings.key.is_none()
                || !subscription.feed.capabilities.keeps
                || mailbox.all_queued(can_go)
            {
                left.extend(mailbox.take_queued(can_go));
            }
            left
        }),
    );

    tokio::select! {
        _ = timeout_at(deadline, all_settled()) => {}
        _ = hurry.wait_for(|hurry| *hurry) => {}
    }

    let (outcomes, left) = subscription.mailbox.with(|mailbox| {
        mailbox.gate.is_paused = true;
        let mut left = mailbox.take_running();
        left.extend(mailbox.take_queued(|_| true));
        (mailbox.take_finished(), left)
    });
    settle(&subscription, outcomes);
    let consumers = supervisor.send(StopActors(id)).await.unwrap_or_default();
    let _ = timeout(
        CANCEL,
        join_all(consumers.iter().map(|consumer| consumer.send(Stop))),
    )
    .await;
    if !left.is_empty() {
        let count = left.len();
        tracing::warn!(
            subscription = subscription.name(),
            "stopping with {count} messages unfinished; they will run again"
        );
        hand_back(&subscription, left);
    }

    let _ = timeout(GRACE, all_settled()).await;
    hand_back(&subscription, subscription.replies.take_unconfirmed());
    drop(tasks.stop_letters);
    let unstored = tasks
        .letters
        .await
        .map(|letters| letters.into_unstored())
        .unwrap_or_default();
    let is_stranded = |it: &_| subscription.feed.why_last(it).is_some();
    let (stranded, unstored): (Vec<_>, _) = unstored.into_iter().partition(is_stranded);
    hand_back(&subscription, unstored);

    if let Some(copies) = copies {
        offer_copies(&subscription, &*copies).await;
    }
    subscription.feed.instruct(Instruction::Close);
    let mut feed = tasks.feed;
    let closing_time = subscription
        .feed
        .capabilities
        .closing_time
        .filter(|_| !*hurry.borrow());
    let closing_time = closing_time
        .unwrap_or_default()
        .min(deadline - Instant::now());
    if timeout(GRACE.max(closing_time), &mut feed).await.is_err() {
        feed.abort();
        tracing::warn!(
            subscription = subscription.name(),
            "the broker did not confirm the last settlements"
        );
    }
    subscription.monitor.announce(EventKind::Stopped);
    match stranded.first() {
        None => Ok(()),
        Some(first) => Err(StopError(format!(
            "`{}` could not store {} dead letters that the broker will not deliver again, the first being {}",
            subscription.info.name,
            stranded.len(),
            first.message.label(),
        ))),
    }
}

/// Gives pending copies to a live replica if there is one, since this one's disk may not outlive it.
async fn offer_copies(subscription: &Subscription, publisher: &dyn CopyPublisher) {
    let (count, is_saved) = {
        let pending = subscription.retries.lock();
        (pending.count(), pending.is_saved())
    };
    if !is_saved {
        if count > 0 {
            tracing::warn!(
                subscription = subscription.name(),
                "{count} pending retries end with this process"
            );
        }
        return;
    }
    loop {
        let now = Instant::now();
        let batch = subscription
            .retries
            .lock()
            .take_batch(after(now, MAX_DELAY), OFFER_BYTES);
        let offer = batch
            .iter()
            .map(|(due, copy)| (due.saturating_duration_since(now), copy.packed.clone()));
        let offer: Vec<_> = offer.collect();
        let answers = publisher.offer(&offer).await;
        let is_last = offer.is_empty() || answers.len() < offer.len();
        // Another's memory is better than nothing, and worse than this one's disk.
        let accepts_memory = answers.contains(&Taken::InMemory) && {
            let flushed = subscription.retries.lock().flush();
            flushed.await.is_err()
        };
        // The others stay in the store.
        let gone = batch.into_iter().zip(answers).filter(|(_, it)| match it {
            Taken::No => false,
            Taken::InMemory => accepts_memory,
            Taken::Saved => true,
        });
        subscription
            .retries
            .lock()
            .release(gone.map(|((_, copy), _)| copy));
        if is_last {
            return;
        }
    }
}
