//! The supervisor's regular check of a subscription, from a thread that no handler can block.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use callboard_core::broker::{Concern, Instruction};
use tokio::time::Instant;

use super::handle::ConsumerHandle;
use crate::{
    consumer::ErasedHandler,
    subscription::{Subscription, hand_back_queued, settle},
};

pub(super) const TICK: Duration = Duration::from_millis(100);
/// How often consumers that work are pinged, since a task of theirs may block with no call to show it.
const PING_EVERY: Duration = Duration::from_secs(1);
/// How long a subscription with no messages goes without a check.
const REST: Duration = Duration::from_secs(2);

pub(super) struct Watchdog {
    started: u64,
    /// When a worker was last seen free, or starting a call.
    moved_at: Instant,
    /// When the consumers were last pinged, and how many calls had started by then.
    pinged: (Instant, u64),
    rests_until: Instant,
}

impl Watchdog {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            started: 0,
            moved_at: now,
            pinged: (now, 0),
            rests_until: now,
        }
    }

    pub(super) fn check(
        &mut self,
        subscription: &Arc<Subscription>,
        handler: &dyn ErasedHandler,
        consumers: &mut BTreeMap<usize, ConsumerHandle>,
        blocked: Option<String>,
        now: Instant,
    ) {
        let is_idle = subscription.feed.unsettled() == 0;
        if is_idle && blocked.is_none() && self.rests_until > now {
            return;
        }
        self.rests_until = self.rests_until.min(now);
        settle_for_blocked_threads(subscription, handler, now);
        let (started, is_waiting, may_be_blocked) = subscription.mailbox.with(|mailbox| {
            let (gate, has_queue) = (&mailbox.gate, mailbox.queued() > 0);
            let is_waiting =
                mailbox.running() >= gate.workers() || (has_queue && !gate.is_holding_back(now));
            let may_be_blocked = match mailbox.oldest_call() {
                Some((since, _)) => since < now,
                None => has_queue && mailbox.started() == self.started,
            };
            (mailbox.started(), is_waiting, may_be_blocked)
        });
        let has_moved = mem::replace(&mut self.started, started) != started;
        let is_silent = |it: &mut ConsumerHandle| it.is_closed || it.silence(now).is_some();
        let is_stuck = !has_moved && (is_waiting || consumers.values_mut().all(is_silent));
        if may_be_blocked || (self.pinged.1 != self.started && now - self.pinged.0 >= PING_EVERY) {
            self.pinged = (now, self.started);
            consumers.values_mut().for_each(|it| it.ping(now));
        }
        if self.rests_until > self.moved_at {
            // It was idle until now, and so has not been stuck for any time yet.
            self.moved_at = now;
            self.rests_until = now;
        }
        if is_stuck {
            self.stall(subscription, now);
        } else {
            self.moved_at = now;
            if subscription
                .mailbox
                .with(|it| mem::take(&mut it.gate.is_stalled))
            {
                subscription.feed.instruct(Instruction::Recheck);
            }
        }
        let may_rest = is_idle && blocked.is_none();
        subscription.monitor.report(Concern::Stall, blocked);
        subscription
            .monitor
            .report(Concern::Target, handler.trouble());
        if may_rest && consumers.values_mut().all(|it| it.silence(now).is_none()) {
            self.rests_until = now + REST;
        }
    }

    /// After a whole lease with no worker free, other replicas are a better place for the queue.
    fn stall(&mut self, subscription: &Subscription, now: Instant) {
        let lease = subscription.feed.capabilities.lease;
        if lease.is_some_and(|lease| now - self.moved_at >= lease) {
            self.moved_at = now;
            subscription.mailbox.with(|it| it.gate.is_stalled = true);
            // The feed may still deliver, so messages with keys could come back in another order.
            if subscription.settings.key.is_none() {
                hand_back_queued(subscription, false);
            }
        }
    }
}

/// A call on a blocked thread cannot time itself out, nor can its consumer settle what it finished
/// before.
fn settle_for_blocked_threads(
    subscription: &Arc<Subscription>,
    handler: &dyn ErasedHandler,
    now: Instant,
) {
    let in_order = subscription.settling.try_lock();
    let outcomes = subscription.mailbox.with(|mailbox| {
        if mailbox.age_calls(now, subscription.time_limit(), TICK * 2) {
            handler.discard();
        }
        in_order.is_some().then(|| mailbox.take_finished())
    });
    if let Some(outcomes) = outcomes.filter(|it| !it.is_empty()) {
        settle(subscription, outcomes);
    }
}
