//! Samples a subscription for the [progress rule](crate::progress), and tells health the result.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use callboard_core::{
    MAX_DELAY, after,
    pace::Trend,
    settle::Action,
    transport::{Concern, Delivery},
};
use tokio::time::{Instant, sleep};

use crate::{
    progress::{Findings, Limit, Progress, Sample},
    subscription::Subscription,
    summary::Summary,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// How long after the last change virtual time is still sampled every second.
const CLOSELY: Duration = Duration::from_secs(70);
/// From this attempt on, a message whose retries come within `SOON` counts as work that waits.
const REPEATING: u32 = 10;
const SOON: Duration = Duration::from_secs(60);

/// Runs until shutdown begins.
pub(crate) async fn sample(subscription: Arc<Subscription>) {
    let mut changed_at = Instant::now();
    let (mut progress, mut summary) = (Progress::new(changed_at), Summary::new(changed_at));
    let mut last = None;
    while !subscription.is_stopping() {
        let now = Instant::now();
        let sample = subscription.sample(now);
        let state = (
            *subscription.counts.lock(),
            sample.waiting,
            sample.is_halted,
        );
        if last.replace(state) != Some(state) {
            changed_at = now;
        }
        let is_idle = !sample.has_work() && sample.in_mailbox == 0;
        subscription.report(progress.judge(sample, now));
        summary.update(&subscription, now);

        // A test may skip a year, which must not take a sample for each second of it.
        let quiet = now - changed_at;
        if subscription.is_virtual
            && (quiet > CLOSELY || is_idle && summary.is_empty(&subscription))
        {
            tokio::select! {
                biased;
                () = subscription.changed.notified() => {}
                () = subscription.progress.notified() => {}
                () = sleep(quiet / 8), if quiet > CLOSELY && quiet < MAX_DELAY => {}
            }
            // Nothing has changed until now.
            progress.skip_to(Instant::now());
        }
        sleep(INTERVAL).await;
    }
}

impl Subscription {
    /// Notes a message that is to come again.
    pub(crate) fn note_retry(&self, delivery: &Delivery, action: Action) {
        if delivery.attempt >= REPEATING
            && let Some(wait) = action.returns_within().filter(|wait| *wait <= SOON)
        {
            let mut until = self.repeats_until.lock();
            *until = (*until).max(Some(after(Instant::now(), wait + INTERVAL * 5)));
        }
    }

    fn sample(&self, now: Instant) -> Sample {
        use Concern::{Budget, Connection, Copies, DeadLetters, Failures, Flow, Permission};

        let at_broker = self.backlog().map_or(0, |it| it.available);
        let (mut sample, parked, max_queued) = self.with_mailbox(|mailbox| {
            let sample = mailbox.sample(now);
            (sample, mailbox.parked(), mailbox.gate.max_queued)
        });
        let counts = *self.counts.lock();
        sample.finished = counts.acked + counts.dead_lettered + counts.discarded;
        (sample.retried, sample.timeouts) = (counts.retried, counts.timeouts);
        sample.waiting += at_broker;
        let in_hand = self.unsettled.load(Relaxed) as u64;
        sample.unconfirmed = in_hand.saturating_sub(sample.in_mailbox);
        sample.repeats = *self.repeats_until.lock() > Some(now);
        sample.has_timeout = self.time_limit.is_some();
        if sample.limit == Limit::Broker {
            let is_full = max_queued.is_some_and(|it| parked + 1 >= it);
            sample.limit = match () {
                () if parked > 0 && (at_broker == 0 || !is_full) => Limit::Keys,
                () if sample.unconfirmed > sample.calls.len() as u64 => Limit::Confirmations,
                () if parked > 0 || self.settings.mailbox_bytes.is_some() => Limit::Mailbox,
                () if max_queued.is_some() => Limit::Mailbox,
                () => Limit::Broker,
            };
        }
        let troubles = self.troubles.lock();
        let has = |concerns: &[Concern]| concerns.iter().any(|it| troubles.contains_key(it));
        sample.is_halted |= has(&[Connection, Concern::Subscription, Permission, Budget]);
        sample.is_explained = has(&[Flow, Failures, DeadLetters, Copies])
            || has(&[Concern::Stall, Concern::Target, Concern::Replies]);
        sample
    }

    fn report(&self, findings: Findings) {
        // It names the same call, and knows more about it.
        let is_stalled = self.troubles.lock().contains_key(&Concern::Stall);
        self.set_trouble(Concern::Hung, findings.hung.filter(|_| !is_stalled));
        self.set_trouble(Concern::HeldKey, findings.held_key);
        self.set_trouble(Concern::Standstill, findings.standstill);
        self.set_trouble(Concern::Behind, findings.behind);
        let before = std::mem::replace(&mut *self.trend.lock(), findings.trend);
        let subscription = &*self.name;
        match (news(before), news(findings.trend)) {
            (None, Some(news)) => tracing::info!(subscription, "{news}"),
            (Some(_), None) => tracing::info!(subscription, "over: catching up"),
            _ => {}
        }
    }
}

/// What is worth knowing of a trend that is no trouble.
pub(crate) fn news(trend: Option<Trend>) -> Option<String> {
    let Trend::CatchingUp(left) = trend? else {
        return None;
    };
    let seconds = left.as_secs();
    Some(format!(
        "catching up: the backlog should be gone in about {seconds} s"
    ))
}
