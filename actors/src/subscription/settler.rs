//! Carries out what `decide` says of each outcome. Any thread may do it.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use callboard_core::{
    Cause, Outcome, Packed, after,
    broker::{Deliveries, Delivery, Settlement, Verdict},
    settle::{Action, decide},
};
use foldhash::HashSet;
use tokio::time::Instant;

use super::{
    Subscription,
    dead_letters::dead_letter,
    failures::{report_attempt, report_breaker},
    history::record_attempt,
    replies::send_replies,
};
use crate::{health::Counts, mailbox::Finished};

/// How long a message waits that its feed leaves to other replicas. Each return counts as a delivery.
const LEFT_TO_OTHERS: Duration = Duration::from_secs(5);

/// Settles finished deliveries in order. One with a reply comes here again once that is confirmed.
pub(crate) fn settle(subscription: &Arc<Subscription>, finished: Vec<Finished>) {
    let mut settler = Settler::new(subscription);
    if subscription.feed.capabilities.keeps {
        settler.settlements.reserve(finished.len());
    }
    let (mut inputs, mut replies) = (Vec::new(), Vec::new());
    for mut finished in finished {
        match finished.reply.take() {
            Some(reply) => {
                inputs.push(finished.delivery);
                replies.push(*reply);
            }
            None => settler.decide(finished),
        }
    }
    if !replies.is_empty() {
        send_replies(subscription, inputs, replies);
    }
    settler.commit();
    report_breaker(subscription);
}

/// Lets go of deliveries that no handler finished with, so that they run later or elsewhere.
pub(crate) fn hand_back(subscription: &Subscription, deliveries: Vec<Delivery>) {
    let mut settler = Settler::new(subscription);
    for mut delivery in deliveries {
        // It holds no key up any more.
        delivery.key = None;
        match subscription.feed.why_last(&delivery) {
            Some(cause) => dead_letter(subscription, delivery, cause, None),
            None if subscription.feed.capabilities.keeps => {
                settler.counts.handed_back += 1;
                settler.settle(delivery, Verdict::HandBack);
            }
            None => settler.postpone(delivery, Duration::ZERO),
        }
    }
    settler.commit();
}

/// Hands back the queued messages that the broker would deliver again. Unless it `keeps_order`
/// among them, those stay that share a key with another one here.
pub(crate) fn hand_back_queued(subscription: &Subscription, keeps_order: bool) {
    let can_go = |it: &Delivery| subscription.feed.can_hand_back(it);
    let queued = subscription.mailbox.with(|mailbox| match keeps_order {
        // The next owner's work would make any that stayed stale.
        _ if mailbox.gate.stands_by => mailbox.take_queued(|_| true),
        true => mailbox.take_queued(can_go),
        false => mailbox.take_unordered(can_go),
    });
    hand_back(subscription, queued);
}

/// Lets keys go on that wait for these deliveries, which will not enter the mailbox.
pub(super) fn forget_retries<'a>(
    subscription: &Subscription,
    deliveries: impl IntoIterator<Item = &'a Delivery>,
) {
    if subscription.settings.key.is_some() {
        let gone = HashSet::from_iter(deliveries.into_iter().map(|it| it.message.identity()));
        (subscription.mailbox).with(|it| it.forget_retries(|it| gone.contains(&it.identity)));
    }
}

/// Deals with what a full Core mailbox refused.
pub(super) fn settle_refused(subscription: &Subscription, refused: Vec<Delivery>) {
    let mut settler = Settler::new(subscription);
    for delivery in refused {
        if !delivery.is_copy {
            settler.counts.dropped += 1;
            settler.settle(delivery, Verdict::Terminate);
        } else if settler.has_room_for_copies() {
            settler.postpone(delivery, Duration::from_millis(fastrand::u64(100..1000)));
        } else {
            forget_retries(subscription, [&delivery]);
            dead_letter(subscription, delivery, Cause::RetriesFull, None);
        }
    }
    settler.commit();
}

/// Settles the source of a dead letter that is now stored. Only now is its key done with it.
pub(super) fn settle_stored(subscription: &Subscription, mut delivery: Delivery) {
    let (mut settler, key) = (Settler::new(subscription), delivery.key.take());
    let behind = key.map(|key| subscription.mailbox.with(|it| it.end_key(key, None)));
    settler.counts.dead_lettered += 1;
    settler.settle(delivery, Verdict::Terminate);
    settler.commit();
    hand_back(subscription, behind.unwrap_or_default());
}

/// Gathers settlements, so that they take each lock and wake the feed once. Every delivery ends in
/// [`settle`](Self::settle), which consumes it.
struct Settler<'a> {
    subscription: &'a Subscription,
    settled: usize,
    settlements: Vec<Settlement>,
    copies: Vec<(Duration, Packed)>,
    copy_bytes: usize,
    /// Those whose replies are confirmed.
    keys: Vec<NonZeroU64>,
    counts: Counts,
}

impl<'a> Settler<'a> {
    fn new(subscription: &'a Subscription) -> Self {
        Self {
            subscription,
            settled: 0,
            settlements: Vec::new(),
            copies: Vec::new(),
            copy_bytes: 0,
            keys: Vec::new(),
            counts: Counts::default(),
        }
    }

    #[inline]
    fn decide(&mut self, mut finished: Finished) {
        let (
            subscription,
            Finished {
                delivery, outcome, ..
            },
        ) = (self.subscription, &mut finished);
        let mut action = decide(
            outcome,
            || record_attempt(subscription, delivery, outcome),
            &subscription.settings.policy,
            &subscription.feed.capabilities_now(),
            fastrand::f64,
        );
        if let Action::Delay(delay) = &mut action
            && matches!(delivery.defect.as_deref(), Some(Outcome::Unavailable(_)))
        {
            *delay = LEFT_TO_OTHERS;
        }
        if matches!(action, Action::Copy(_)) && !self.has_room_for_copies() {
            action = Action::DeadLetter(Cause::RetriesFull);
        }
        if let Some(observer) = &subscription.app.observer {
            observer(&subscription.info.name, delivery, outcome, action);
        }
        if action == Action::Ack {
            // `dedupe` heard of it as its call ended, and so did its key unless it had a reply.
            self.keys.extend(delivery.key.take());
            return self.act(finished, action);
        }
        if let Some(handled) = &subscription.dedupe {
            handled.lock().end(&delivery.message, false);
        }
        report_attempt(subscription, delivery, outcome, action, &mut self.counts);
        // Before the retry is asked for, so that it cannot come back unexpected.
        let key = delivery
            .key
            .filter(|_| !matches!(action, Action::DeadLetter(_)));
        let behind = key.map(|key| {
            let due = action
                .returns_within()
                .map(|wait| after(Instant::now(), wait));
            let retry = due.map(|due| (&*delivery, due));
            subscription.mailbox.with(|mailbox| {
                let is_lost = retry.is_some() && subscription.retries_elsewhere;
                mailbox.break_order(is_lost.into());
                mailbox.end_key(key, retry.filter(|_| !is_lost))
            })
        });
        self.act(finished, action);
        hand_back(subscription, behind.unwrap_or_default());
    }

    #[inline(always)]
    fn act(
        &mut self,
        Finished {
            delivery,
            outcome,
            since,
            ..
        }: Finished,
        action: Action,
    ) {
        let verdict = match action {
            Action::Ack => Verdict::Ack,
            Action::Discard => Verdict::Terminate,
            Action::Delay(delay) => Verdict::Retry(delay),
            Action::Expire => Verdict::Redeliver(Duration::ZERO),
            Action::Refuse { ack_timeout, .. } => {
                let held = since.map_or(Duration::ZERO, |since| since.elapsed());
                Verdict::Redeliver(ack_timeout.saturating_sub(held))
            }
            Action::Copy(delay) => {
                self.counts.retried += 1;
                let retries = delivery.attempt;
                return self.copy(delivery, retries, delay);
            }
            Action::DeadLetter(cause) => {
                return dead_letter(self.subscription, delivery, cause, Some(&outcome));
            }
        };
        match verdict {
            Verdict::Ack => self.counts.acked += 1,
            Verdict::Terminate => self.counts.discarded += 1,
            _ => self.counts.retried += 1,
        }
        self.settle(delivery, verdict);
    }

    #[inline]
    fn settle(&mut self, delivery: Delivery, verdict: Verdict) {
        self.settled += 1;
        if let Some(delivery) = Deliveries::recycle(delivery) {
            self.settlements.push(Settlement { delivery, verdict });
        }
    }

    fn has_room_for_copies(&self) -> bool {
        self.subscription.retries.has_room(self.copy_bytes)
    }

    fn copy(&mut self, delivery: Delivery, retries: u32, delay: Duration) {
        let copy = Packed::with_history(&delivery.message, retries, delivery.history.as_deref());
        self.copy_bytes += copy.as_bytes().len();
        self.copies.push((delay, copy));
        self.settle(delivery, Verdict::Ack);
    }

    /// A copy that stands for the same attempt, since no handler finished with it.
    fn postpone(&mut self, delivery: Delivery, delay: Duration) {
        self.counts.handed_back += 1;
        let retries = delivery.attempt.saturating_sub(1);
        self.copy(delivery, retries, delay);
    }

    fn commit(self) {
        // A failure that becomes a dead letter is counted here, and settled later.
        if self.settled == 0 && self.counts.failures == 0 {
            return;
        }
        let Subscription {
            retries,
            monitor,
            feed,
            progress,
            ..
        } = self.subscription;
        retries.schedule(self.copies);
        monitor.stats.lock().counts.add(&self.counts);
        if !feed.capabilities.keeps {
            // After their own retries are scheduled, so that the store never lacks both.
            let copies = self.settlements.iter().filter(|it| it.delivery.is_copy);
            retries.lock().finish(copies.map(|it| it.delivery.receipt));
        }
        feed.settle(self.settlements, self.settled);
        if !self.keys.is_empty() {
            self.subscription
                .mailbox
                .with(|it| it.release_keys(&self.keys));
        }
        progress.notify_waiters();
    }
}
