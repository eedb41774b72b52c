//! The supervisor's regular look at a subscription, from a thread that no handler can block.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use actix::Addr;
use callboard_core::{
    Message,
    transport::{Concern, Order},
};
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::Instant,
};

use crate::{
    consumer::{Consumer, Ping},
    subscription::Subscription,
};

pub(crate) const TICK: Duration = Duration::from_millis(100);
/// How long a thread may go without answering before health calls it blocked.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);
/// How long all workers may be busy with the same calls before health mentions it.
const SLOW_AFTER: Duration = Duration::from_secs(60);
/// How long a subscription with no messages goes without a look.
const REST: Duration = Duration::from_secs(2);

pub(crate) struct Watch {
    started: u64,
    /// When a worker was last seen free, or starting a call.
    moved_at: Instant,
    pings: Vec<Option<(Instant, oneshot::Receiver<()>)>>,
    /// The oldest call, remembered past its timeout for as long as it may be blocking the thread.
    suspect: Option<Arc<Message>>,
    rests_until: Instant,
}

impl Watch {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        Self {
            started: 0,
            moved_at: now,
            pings: Vec::new(),
            suspect: None,
            rests_until: now,
        }
    }

    pub(crate) fn look(
        &mut self,
        subscription: &Arc<Subscription>,
        consumers: &[Addr<Consumer>],
        now: Instant,
    ) {
        let is_idle = subscription.unsettled.load(Relaxed) == 0;
        if is_idle && self.rests_until > now {
            return;
        }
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
        let silences = self.ping(consumers, now, is_suspect);
        let is_stuck = !has_moved && (is_waiting || silences.iter().all(Option::is_some));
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
        // On threads of its own a handler may block, until its timeout has taken the message away.
        let blocked_for = match subscription.settings.threads {
            Some(_) => silences
                .into_iter()
                .min()
                .flatten()
                .filter(|_| running == 0),
            None => silences.into_iter().max().flatten(),
        };
        let limit = subscription.time_limit.map(|limit| limit + BLOCKED_AFTER);
        subscription.is_wedged.store(
            blocked_for
                .zip(limit)
                .is_some_and(|(time, limit)| time > limit),
            Relaxed,
        );
        subscription.set_trouble(
            Concern::Stall,
            self.stall(blocked_for, oldest, is_stuck && running > 0, now),
        );
        subscription.set_trouble(Concern::Target, subscription.job.trouble());
        if is_idle && self.pings.iter().all(Option::is_none) {
            self.rests_until = now + REST;
        }
    }

    /// How long each consumer has left a ping unanswered, if it has.
    fn ping(
        &mut self,
        consumers: &[Addr<Consumer>],
        now: Instant,
        is_wanted: bool,
    ) -> Vec<Option<Duration>> {
        self.pings.resize_with(consumers.len(), || None);
        let silences = self
            .pings
            .iter_mut()
            .zip(consumers)
            .map(|(ping, consumer)| {
                if let Some((sent_at, answer)) = ping
                    && answer.try_recv() == Err(TryRecvError::Empty)
                {
                    return Some(now - *sent_at);
                }
                *ping = is_wanted.then(|| {
                    let (question, answer) = oneshot::channel();
                    consumer.do_send(Ping(question));
                    (now, answer)
                });
                None
            });
        silences.collect()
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

    fn stall(
        &mut self,
        blocked_for: Option<Duration>,
        oldest: Option<(Instant, Arc<Message>)>,
        is_stuck: bool,
        now: Instant,
    ) -> Option<String> {
        if oldest.is_some() || blocked_for.is_none() {
            self.suspect = oldest.as_ref().map(|(_, message)| message.clone());
        }
        if let Some(blocked_for) = blocked_for.filter(|time| *time >= BLOCKED_AFTER) {
            let culprit = match &self.suspect {
                Some(message) => format!("while it handles {}", message.label()),
                None => "by another handler, or by a task that one spawned".to_owned(),
            };
            let seconds = blocked_for.as_secs();
            return Some(format!(
                "the handler's thread has been blocked for {seconds} s {culprit}"
            ));
        }
        let (since, message) =
            oldest.filter(|(since, _)| is_stuck && now - *since >= SLOW_AFTER)?;
        let (seconds, message) = ((now - since).as_secs(), message.label());
        Some(format!(
            "every worker is busy, and one call has run for {seconds} s on {message}"
        ))
    }
}

/// A call on a blocked thread cannot time itself out, nor can its consumer settle what it finished
/// before.
fn settle_for_blocked_threads(subscription: &Arc<Subscription>, now: Instant) {
    let in_order = subscription.settling.try_lock();
    let outcomes = subscription.with_mailbox(|mailbox| {
        mailbox.age_calls(now, subscription.time_limit, TICK * 2);
        in_order.is_some().then(|| mailbox.take_outcomes())
    });
    if let Some(outcomes) = outcomes.filter(|it| !it.is_empty()) {
        subscription.settle(outcomes);
    }
}
