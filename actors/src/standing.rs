//! What a message's attempts have come to so far.

use std::time::Duration;

use callboard_core::{
    History, Outcome, Position, one_line, settle::Standing, since_epoch, transport::Delivery,
};

use crate::subscription::Subscription;

impl Subscription {
    /// Adds an attempt that did not finish `delivery` to its history.
    pub(crate) fn record_attempt(&self, delivery: &mut Delivery, outcome: &Outcome) -> Standing {
        if outcome.has_failed() == Some(true) {
            let history = delivery.history.get_or_insert_default();
            history.failures = history.failures.saturating_add(1);
            if let Some(error) = outcome.error() {
                history.last_error = one_line(&error, History::MAX_ERROR_BYTES);
            }
        }
        // The process has survived this run.
        if let Some(history) = &mut delivery.history {
            (history.deaths, history.deaths_alone) = (0, 0);
        }
        let needs_age = self.settings.policy.give_up_after.is_some();
        Standing {
            attempts: delivery.attempt,
            failures: delivery.failures(),
            age: if needs_age {
                age(delivery)
            } else {
                Duration::ZERO
            },
            time_left: self.time_left(delivery),
        }
    }

    pub(crate) fn time_left(&self, delivery: &Delivery) -> Option<Duration> {
        self.time_left.lock().as_ref()?(&delivery.message)
    }

    /// Whether the broker would deliver it again if it were handed back.
    pub(crate) fn can_hand_back(&self, delivery: &Delivery) -> bool {
        self.abilities.can_hand_back(delivery.attempt)
            && self.time_left(delivery) != Some(Duration::ZERO)
    }
}

fn age(delivery: &mut Delivery) -> Duration {
    let now = since_epoch();
    now.saturating_sub(match delivery.message.position {
        Position::Stream { stored_at, .. } => Duration::from_nanos(stored_at),
        Position::Entry { published_at, .. } => Duration::from_millis(published_at),
        Position::Nowhere => {
            let since = &mut delivery.history.get_or_insert_default().since;
            Duration::from_millis(*since.get_or_insert(now.as_millis() as u64))
        }
    })
}

/// The error for the letter of a message whose last attempt ended in `outcome`, or had none.
pub(crate) fn letter_error(delivery: &Delivery, outcome: Option<&Outcome>) -> String {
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
