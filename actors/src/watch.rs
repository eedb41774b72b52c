//! The supervisor's regular look at a subscription, from a thread that no handler can block.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use callboard_core::{
    Message,
    transport::{Concern, Order},
};
use tokio::time::Instant;

use crate::{handle::ConsumerHandle, subscription::Subscription};

pub(crate) const TICK: Duration = Duration::from_millis(100);
/// How often consumers that work are pinged, since a task of theirs may block with no call to show it.
const PING_EVERY: Duration = Duration::from_secs(1);
/// How long all workers may be busy with the same calls before health mentions it.
const SLOW_AFTER: Duration = Duration::from_secs(60);
/// How long a subscription with no messages goes without a look.
const REST: Duration = Duration::from_secs(2);

pub(crate) struct Watch {
    started: u64,
    /// When a worker was last seen free, or starting a call.
    moved_at: Instant,
    /// When the consumers were last pinged, and how many calls had started by then.
    pinged: (Instant, u64),
    rests_until: Instant,
}

impl Watch {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        Self {
            started: 0,
            moved_at: now,
            pinged: (now, 0),
            rests_until: now,
        }
    }

    pub(crate) fn look(
        &mut self,
        subscription: &Arc<Subscription>,
        consumers: &mut BTreeMap<usize, ConsumerHandle>,
        blocked: Option<String>,
        now: Instant,
    ) {
        let is_idle = subscription.unsettled.load(Relaxed) == 0;
        if is_idle && blocked.is_none() && self.rests_until > now {
            return;
        }
        self.rests_until = self.rests_until.min(now);
        subscription.free_spent();
        settle_for_blocked_threads(subscription, now);
        let mailbox = subscription.mailbox.lock();
        let (running, queued, oldest) =
            (mailbox.running(), mailbox.queued(), mailbox.oldest_call());
        let has_moved = std::mem::replace(&mut self.started, mailbox.started()) != self.started;
        let is_waiting =
            running >= mailbox.gate.workers() || (queued > 0 && !mailbox.gate.is_holding_back(now));
        drop(mailbox);

        let is_suspect = oldest
            .as_ref()
            .map_or(queued > 0 && !has_moved, |(since, _)| *since < now);
        let is_silent = |it: &mut ConsumerHandle| it.is_closed || it.silence(now).is_some();
        let is_stuck = !has_moved && (is_waiting || consumers.values_mut().all(is_silent));
        if is_suspect || (self.pinged.1 != self.started && now - self.pinged.0 >= PING_EVERY) {
            self.pinged = (now, self.started);
            consumers.values_mut().for_each(|it| it.ping(now));
        }
        if self.rests_until > self.moved_at {
            // It was idle until now, and so has not been stuck for any time yet.
            self.moved_at = now;
            self.rests_until = now;
        }
        if is_stuck {
            self.hand_back(subscription, now);
        } else {
            self.moved_at = now;
            if std::mem::take(&mut subscription.mailbox.lock().gate.is_stalled) {
                subscription.order(Order::Recheck);
            }
        }
        let stall = blocked.or_else(|| slow(oldest.filter(|_| is_stuck), now));
        let may_rest = is_idle && stall.is_none();
        subscription.set_trouble(Concern::Stall, stall);
        subscription.set_trouble(Concern::Target, subscription.job.trouble());
        if may_rest && consumers.values_mut().all(|it| it.silence(now).is_none()) {
            self.rests_until = now + REST;
        }
    }

    /// After a whole lease with no worker free, other replicas are a better place for the queue.
    fn hand_back(&mut self, subscription: &Subscription, now: Instant) {
        let lease = subscription.abilities.lease;
        if lease.is_some_and(|lease| now - self.moved_at >= lease) {
            self.moved_at = now;
            subscription.mailbox.lock().gate.is_stalled = true;
            if subscription.settings.key.is_some() {
                // They would come back in another order.
                return;
            }
            let queued = subscription
                .mailbox
                .lock()
                .take_queued(|it| subscription.can_hand_back(it));
            subscription.give_back(queued);
        }
    }
}

fn slow(oldest: Option<(Instant, Arc<Message>)>, now: Instant) -> Option<String> {
    let (since, message) = oldest.filter(|(since, _)| now - *since >= SLOW_AFTER)?;
    let (seconds, message) = ((now - since).as_secs(), message.label());
    Some(format!(
        "every worker is busy, and one call has run for {seconds} s on {message}"
    ))
}

/// A call on a blocked thread cannot time itself out, nor can its consumer settle what it finished
/// before.
fn settle_for_blocked_threads(subscription: &Arc<Subscription>, now: Instant) {
    let in_order = subscription.settling.try_lock();
    let outcomes = subscription.with_mailbox(|mailbox| {
        if mailbox.age_calls(now, subscription.time_limit, TICK * 2) {
            subscription.job.discard();
        }
        in_order.is_some().then(|| mailbox.take_outcomes())
    });
    if let Some(outcomes) = outcomes.filter(|it| !it.is_empty()) {
        subscription.settle(outcomes);
    }
}
