//! Samples a subscription for the rule of [`Progress`], and tells health the result.

use std::{mem, sync::Arc, time::Duration};

use callboard_core::{
    MAX_DELAY,
    broker::{Concern, Instruction},
};
use tokio::time::{Instant, sleep};

use super::Subscription;
use crate::health::{Bottleneck, Findings, Monitor, Progress, Sample, Summary, news};

pub(super) const SAMPLE_EVERY: Duration = Duration::from_secs(1);
/// How long after the last change virtual time is still sampled every second.
const CLOSELY: Duration = Duration::from_secs(70);

/// Runs until shutdown begins.
pub(crate) async fn run_sampler(subscription: Arc<Subscription>) {
    let mut changed_at = Instant::now();
    let (mut progress, mut summary) = (Progress::new(changed_at), Summary::new(changed_at));
    let (monitor, mut last) = (&subscription.monitor, None);
    while !subscription.is_stopping() {
        let now = Instant::now();
        if subscription.mailbox.with(|it| it.put_long_calls_aside(now)) {
            subscription.feed.instruct(Instruction::Recheck);
        }
        let sample = sample(&subscription, now);
        let state = (monitor.counts(), sample.waiting, sample.is_halted);
        if last.replace(state) != Some(state) {
            changed_at = now;
        }
        let is_idle = !sample.has_work() && sample.in_mailbox == 0;
        report(monitor, progress.judge(sample, now));
        summary.update(monitor, now);

        // A test may skip a year, which must not take a sample for each second of it.
        let quiet = now - changed_at;
        if subscription.is_virtual && (quiet > CLOSELY || is_idle && summary.is_empty(monitor)) {
            tokio::select! {
                biased;
                () = monitor.changed.notified() => {}
                () = subscription.progress.notified() => {}
                () = sleep(quiet / 8), if quiet > CLOSELY && quiet < MAX_DELAY => {}
            }
            // Nothing has changed until now.
            progress.skip_to(Instant::now());
        }
        sleep(SAMPLE_EVERY).await;
    }
}

fn sample(subscription: &Subscription, now: Instant) -> Sample {
    use Concern::{Budget, Copies, DeadLetters, Failures, Flow, Replies, Stall, Target};

    let monitor = &subscription.monitor;
    monitor.report(Concern::BackPressure, subscription.replies.hindrance());
    let at_broker = monitor.backlog().map_or(0, |it| it.available);
    let (mut sample, parked, max_queued) = subscription.mailbox.with(|mailbox| {
        let sample = mailbox.sample(at_broker > 0, now);
        (sample, mailbox.parked(), mailbox.gate.max_queued)
    });
    let counts = monitor.counts();
    sample.finished = counts.acked + counts.dead_lettered + counts.discarded;
    (sample.retried, sample.timeouts) = (counts.retried, counts.timeouts);
    sample.waiting += at_broker;
    let in_hand = subscription.feed.unsettled() as u64;
    sample.unconfirmed = in_hand.saturating_sub(sample.in_mailbox);
    sample.repeats = monitor.stats.lock().repeats_until > Some(now);
    sample.has_timeout = subscription.time_limit().is_some();
    if sample.limit == Bottleneck::Broker {
        let is_full = max_queued.is_some_and(|it| parked + 1 >= it);
        sample.limit = match () {
            () if parked > 0 && (at_broker == 0 || !is_full) => Bottleneck::Keys,
            () if sample.unconfirmed > sample.calls.len() as u64 => Bottleneck::Confirmations,
            () if parked > 0 || subscription.settings.mailbox_bytes.is_some() => {
                Bottleneck::Mailbox
            }
            () if max_queued.is_some() => Bottleneck::Mailbox,
            () => Bottleneck::Broker,
        };
    }
    let causes = monitor.causes();
    sample.is_halted |= !causes.is_served() || causes.has_any(&[Budget, Concern::Lease]);
    sample.is_explained =
        causes.has_any(&[Flow, Failures, DeadLetters, Copies, Stall, Target, Replies])
            || causes.has_any(&[
                Concern::BackPressure,
                Concern::Lease,
                Concern::Log,
                Concern::Outputs,
            ]);
    sample
}

fn report(monitor: &Monitor, findings: Findings) {
    // A blocked thread's cause names the same call, and knows more about it.
    monitor.report(
        Concern::Hung,
        findings.hung.filter(|_| !monitor.has(Concern::Stall)),
    );
    monitor.report(Concern::HeldKey, findings.held_key);
    monitor.report(Concern::Standstill, findings.standstill);
    monitor.report(Concern::Behind, findings.behind);
    let before = mem::replace(&mut monitor.stats.lock().trend, findings.trend);
    let subscription = &*monitor.name;
    match (news(before, false), news(findings.trend, false)) {
        (None, Some(news)) => tracing::info!(subscription, "{news}"),
        (Some(_), None) => tracing::info!(subscription, "over: catching up"),
        _ => {}
    }
}
