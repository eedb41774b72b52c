//! What a message's attempts have come to so far.

use std::time::Duration;

use callboard_core::{History, Outcome, broker::Delivery, one_line, settle::Standing, since_epoch};

use super::Subscription;

/// Adds an attempt that did not finish `delivery` to its history.
pub(super) fn record_attempt(
    subscription: &Subscription,
    delivery: &mut Delivery,
    outcome: &Outcome,
) -> Standing {
    if outcome.has_failed() == Some(true) {
        let history = delivery.history.get_or_insert_default();
        history.failures = history.failures.saturating_add(1);
        if let Some(error) = outcome.error() {
            history.last_error = one_line(&error, History::MAX_ERROR_BYTES);
        }
    }
    // The process has survived this call.
    if let Some(history) = &mut delivery.history {
        (history.deaths, history.deaths_alone) = (0, 0);
    }
    let needs_age = subscription.settings.policy.give_up_after.is_some();
    Standing {
        attempts: delivery.attempt,
        failures: delivery.failures(),
        age: if needs_age {
            age(delivery)
        } else {
            Duration::ZERO
        },
        time_left: subscription.feed.time_left(delivery),
    }
}

fn age(delivery: &mut Delivery) -> Duration {
    let now = since_epoch();
    now.saturating_sub(delivery.message.position.published_at().unwrap_or_else(|| {
        let since = &mut delivery.history.get_or_insert_default().since;
        Duration::from_millis(*since.get_or_insert(now.as_millis() as u64))
    }))
}

/// The error for the letter of a message whose last attempt ended in `outcome`, or had none.
pub(super) fn letter_error(delivery: &Delivery, outcome: Option<&Outcome>) -> String {
    let last = match outcome {
        Some(Outcome::RetryAfter(delay)) => {
            format!("the last attempt only asked for a retry after {delay:?}")
        }
        Some(Outcome::Retry) => "the last attempt only asked for a retry".to_owned(),
        Some(outcome @ (Outcome::Expired | Outcome::KilledProcess(_))) => {
            outcome.error().unwrap_or_default()
        }
        Some(outcome) => return outcome.error().unwrap_or_default(),
        None => "the last delivery was not handled".to_owned(),
    };
    match delivery
        .history
        .as_ref()
        .filter(|it| !it.last_error.is_empty())
    {
        Some(history) => format!("{last}; the last error was: {}", history.last_error),
        None => last,
    }
}
