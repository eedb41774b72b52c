//! What the log, health and the crash budget hear of an attempt that did not succeed.

use std::time::Duration;

use callboard_core::{
    Escalation, Outcome, after,
    broker::{Concern, Delivery},
    one_line,
    pace::CircuitBreaker,
    settle::Action,
};
use tokio::time::Instant;

use super::{Subscription, sampler::SAMPLE_EVERY};
use crate::health::{Counts, EventKind};

/// The failure from which health names a message that keeps failing.
const PERSISTENT: u32 = 5;
/// From this attempt on, a message whose retries come within `SOON` counts as work that waits.
const REPEATING: u32 = 10;
const SOON: Duration = Duration::from_secs(60);

pub(super) fn report_attempt(
    subscription: &Subscription,
    delivery: &Delivery,
    outcome: &Outcome,
    action: Action,
    counts: &mut Counts,
) {
    let (monitor, name, attempt) = (&subscription.monitor, subscription.name(), delivery.attempt);
    if let Some(refusal) = action.refusal().filter(|_| monitor.may_log()) {
        tracing::error!(
            subscription = name,
            "{}: {refusal}",
            delivery.message.label()
        );
    }
    if let Some(wait) = action
        .returns_within()
        .filter(|wait| attempt >= REPEATING && *wait <= SOON)
    {
        let until = &mut monitor.stats.lock().repeats_until;
        *until = (*until).max(Some(after(Instant::now(), wait + SAMPLE_EVERY * 5)));
    }
    if !matches!(outcome, Outcome::Failed(_)) && !outcome.is_crash() {
        return;
    }
    let message = delivery.message.label();
    let cause = one_line(&outcome.error().unwrap_or_default(), 512);
    counts.failures += 1;
    // A panic was logged where it was caught, with its place.
    if !matches!(outcome, Outcome::Panicked(_)) && monitor.may_log() {
        tracing::warn!(subscription = name, attempt, "{message} failed: {cause}");
    }
    let failures = delivery.failures();
    if failures >= PERSISTENT && !matches!(action, Action::DeadLetter(_)) {
        // Past the next attempt, which renews it if it fails too.
        let wait = subscription.settings.policy.backoff.delay(failures, 0.0);
        let until = after(Instant::now(), wait.saturating_add(Duration::from_secs(30)));
        monitor.stats.lock().failing_until = Some(until);
        let cause = format!("{message} keeps failing ({failures} attempts): {cause}");
        monitor.report(Concern::Failures, Some(cause));
    }
    if outcome.is_crash() {
        counts.crashes += 1;
        counts.timeouts += u64::from(matches!(outcome, Outcome::TimedOut(_)));
        monitor.announce(EventKind::Crashed {
            cause: cause.clone(),
            message,
        });
        spend_budget(subscription, delivery, &cause);
    }
}

fn spend_budget(subscription: &Subscription, delivery: &Delivery, cause: &str) {
    // A handler that needs the broker crashes through no fault of its own while that is down.
    if subscription.monitor.has(Concern::Connection) {
        return;
    }
    let Some(escalation) = subscription
        .budget
        .lock()
        .spend(&delivery.message, Instant::now())
    else {
        return;
    };
    let name = subscription.name();
    let cause = format!("`{name}` has spent its crash budget; the last crash: {cause}");
    subscription
        .monitor
        .report(Concern::Budget, Some(cause.clone()));
    subscription.set_paused(true);
    if escalation == Escalation::StopApp {
        subscription.stop_app(cause);
    }
}

pub(super) fn report_breaker(subscription: &Subscription) {
    let Some(CircuitBreaker {
        failures,
        cool_down,
        ..
    }) = subscription.settings.breaker
    else {
        return;
    };
    let is_open = subscription.mailbox.with(|it| it.gate.breaker_is_open());
    let cause = is_open.then(|| {
        format!(
            "the circuit breaker is open after {failures} failures; one message is tried every \
             {cool_down:?}"
        )
    });
    subscription.monitor.report(Concern::Breaker, cause);
}
