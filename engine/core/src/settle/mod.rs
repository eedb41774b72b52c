//! The one place that turns an outcome into what is done with the message.

mod backoff;
mod budget;
mod outcome;

use std::time::Duration;

pub use self::{
    backoff::Backoff,
    budget::{CrashBudget, Escalation, Supervision},
    outcome::Outcome,
};
use crate::{Cause, MAX_DELAY};

/// How long a handler may run when neither the mount nor the broker's own rules say otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a call waits before it is made again, after [`Outcome::Unavailable`].
pub const UNAVAILABLE_PAUSE: Duration = Duration::from_millis(250);

/// What a broker can do for one subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The broker keeps a message until it is settled, so it can be delayed or handed back.
    /// Otherwise a retry is a copy, and what the mailbox cannot hold is dropped.
    pub keeps: bool,
    /// How long the broker waits for a sign of life before it gives a message to someone else.
    pub lease: Option<Duration>,
    /// How many times the broker will deliver one message.
    pub max_deliveries: Option<u32>,
    /// Pulsar's `ack_timeout`, which every retry delay must stay below.
    pub ack_timeout: Option<Duration>,
    /// Where a call is cancelled if the mount sets no `timeout`.
    pub default_timeout: Option<Duration>,
    /// How long its feed may take to close, if that can be more than a round trip or two.
    pub closing_time: Option<Duration>,
    /// Keys keep their order only if one replica reads, and the broker does not choose it. The
    /// engine then does, and the others' feeds are [paused](crate::broker::Intake::is_paused).
    pub needs_owner: bool,
}

impl Capabilities {
    /// A broker that forgets a message once it has sent it.
    pub const FORGETS: Self = Self {
        keeps: false,
        lease: None,
        max_deliveries: None,
        ack_timeout: None,
        default_timeout: Some(DEFAULT_TIMEOUT),
        closing_time: None,
        needs_owner: false,
    };

    /// A broker that keeps a message until it is settled.
    pub const KEEPS: Self = Self {
        keeps: true,
        ..Self::FORGETS
    };

    /// Whether a message on this delivery would come again if it were handed back.
    pub fn can_hand_back(&self, attempt: u32) -> bool {
        self.keeps && self.max_deliveries.is_none_or(|max| attempt < max)
    }

    /// Where a call is cancelled, given the mount's `timeout`.
    pub fn time_limit(&self, timeout: Option<Duration>) -> Option<Duration> {
        match timeout {
            Some(timeout) => Some(timeout.min(self.ack_timeout.unwrap_or(MAX_DELAY))),
            None => self.default_timeout,
        }
    }
}

/// The mount's rules for retries.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// Deliveries of one message, the first included.
    pub max_attempts: Option<u32>,
    /// Attempts of one message that fail.
    pub max_failures: Option<u32>,
    /// The age past which a message is not retried.
    pub give_up_after: Option<Duration>,
    /// The wait when the handler names none.
    pub backoff: Backoff,
}

impl Policy {
    /// The lower of `max_attempts` and `max_failures`, if either is set.
    pub fn cap(&self) -> Option<u32> {
        self.max_attempts.into_iter().chain(self.max_failures).min()
    }
}

/// How a message stands after an attempt that did not finish it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Standing {
    /// Its deliveries, this one included.
    pub attempts: u32,
    /// Its failures, this one included.
    pub failures: u32,
    /// The time since it was published.
    pub age: Duration,
    /// How much longer the broker keeps it, if that is limited.
    pub time_left: Option<Duration>,
}

/// What is done with a message after an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It is done.
    Ack,
    /// It is thrown away on purpose.
    Discard,
    /// The broker delivers it again after this delay.
    Delay(Duration),
    /// The timer publishes a copy after this delay.
    Copy(Duration),
    /// Its `ack_timeout` ran out: the broker is asked for it again.
    Expire,
    /// The delay that it asked for is too long, so it waits unsettled for its `ack_timeout`.
    Refuse {
        /// What the handler asked for.
        delay: Duration,
        /// The limit.
        ack_timeout: Duration,
    },
    /// It is stored as a dead letter, and settled after that.
    DeadLetter(Cause),
}

impl Action {
    /// If the message is to come again, how long that should take.
    pub fn returns_within(&self) -> Option<Duration> {
        match *self {
            Self::Delay(wait)
            | Self::Copy(wait)
            | Self::Refuse {
                ack_timeout: wait, ..
            } => Some(wait),
            Self::Expire => Some(Duration::ZERO),
            Self::Ack | Self::Discard | Self::DeadLetter(_) => None,
        }
    }

    /// The error that goes with [`Refuse`](Self::Refuse).
    pub fn refusal(&self) -> Option<String> {
        let Self::Refuse { delay, ack_timeout } = self else {
            return None;
        };
        Some(format!(
            "retry_after({delay:?}) is refused: it is not shorter than the subscription's \
             ack_timeout({ack_timeout:?}), which brings the message back first"
        ))
    }
}

/// Decides what follows `outcome`. `chance` gives a random number in `0.0..1.0`.
#[inline]
pub fn decide(
    outcome: &Outcome,
    standing: impl FnOnce() -> Standing,
    policy: &Policy,
    capabilities: &Capabilities,
    chance: impl FnOnce() -> f64,
) -> Action {
    let asked = match outcome {
        Outcome::Ack => return Action::Ack,
        Outcome::Dropped => return Action::Discard,
        Outcome::Rejected(_) => return Action::DeadLetter(Cause::Rejected),
        Outcome::Undecodable(_) => return Action::DeadLetter(Cause::Undecodable),
        Outcome::KilledProcess(_) => return Action::DeadLetter(Cause::KilledProcess),
        Outcome::Expired => return Action::DeadLetter(Cause::Expired),
        Outcome::UnreadableState(_) => return Action::Delay(Duration::from_secs(30)),
        Outcome::RetryAfter(delay) => Some(*delay),
        Outcome::Unavailable(_) => Some(UNAVAILABLE_PAUSE),
        Outcome::Retry | Outcome::Failed(_) | Outcome::Panicked(_) | Outcome::TimedOut(_) => None,
    };
    let standing = standing();
    let is_spent = !matches!(outcome, Outcome::Unavailable(_));
    let caps = [
        policy.max_attempts.filter(|_| is_spent),
        capabilities.max_deliveries,
    ];
    if caps
        .into_iter()
        .flatten()
        .any(|cap| standing.attempts >= cap)
    {
        return Action::DeadLetter(Cause::MaxAttempts);
    }
    if asked.is_none()
        && policy
            .max_failures
            .is_some_and(|cap| standing.failures >= cap)
    {
        return Action::DeadLetter(Cause::MaxFailures);
    }
    let mut delay = asked.unwrap_or_else(|| policy.backoff.delay(standing.failures, chance()));
    if let Some(left) = policy
        .give_up_after
        .map(|age| age.saturating_sub(standing.age))
    {
        // A backoff may be cut short for a last attempt, and a delay that was asked for may not.
        // Clocks are read to the millisecond, which must not make room for one more.
        if left < Duration::from_millis(2) || asked > Some(left) {
            return Action::DeadLetter(Cause::TooOld);
        }
        delay = delay.min(left);
    }
    if let Some(ack_timeout) = capabilities.ack_timeout {
        match outcome {
            Outcome::TimedOut(limit) if *limit >= ack_timeout => return Action::Expire,
            _ if delay < ack_timeout => {}
            Outcome::RetryAfter(_) => return Action::Refuse { delay, ack_timeout },
            _ => delay = ack_timeout - ack_timeout / 10 - Duration::from_nanos(1).min(ack_timeout),
        }
    }
    let delay = delay.min(MAX_DELAY);
    if standing.time_left.is_some_and(|left| delay >= left) {
        Action::DeadLetter(Cause::Expired)
    } else if capabilities.keeps {
        Action::Delay(delay)
    } else {
        Action::Copy(delay)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn after(attempts: u32, failures: u32) -> Standing {
        Standing {
            attempts,
            failures,
            ..Standing::default()
        }
    }

    fn duration() -> impl Strategy<Value = Duration> {
        prop_oneof![
            (1..120_000_u64).prop_map(Duration::from_millis),
            Just(MINUTE),
            Just(Duration::MAX)
        ]
    }

    fn unfinished() -> impl Strategy<Value = Outcome> {
        prop_oneof![
            duration().prop_map(Outcome::RetryAfter),
            duration().prop_map(Outcome::TimedOut),
            Just(Outcome::Retry),
            Just(Outcome::Failed(String::new())),
            Just(Outcome::Panicked(String::new())),
        ]
    }

    fn capabilities() -> impl Strategy<Value = Capabilities> {
        prop_oneof![
            Just(Capabilities::FORGETS),
            option::of(1..6_u32).prop_map(|max_deliveries| Capabilities {
                max_deliveries,
                ..Capabilities::KEEPS
            }),
            option::of(duration()).prop_map(|ack_timeout| Capabilities {
                ack_timeout,
                ..Capabilities::KEEPS
            }),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_unfinished_message_returns_until_its_cap_and_is_then_kept(
            outcome in unfinished(),
            attempt in prop_oneof![1..12_u32, Just(u32::MAX)],
            max_attempts in option::of(1..6_u32),
            capabilities in capabilities(),
            chance in 0.0..1.0,
        ) {
            let policy = Policy { max_attempts, ..Policy::default() };
            let cap = max_attempts.into_iter().chain(capabilities.max_deliveries).min();
            let action = decide(&outcome, || after(attempt, 1), &policy, &capabilities, || chance);
            let is_capped = cap.is_some_and(|cap| attempt >= cap);
            prop_assert_eq!(action == Action::DeadLetter(Cause::MaxAttempts), is_capped);
            match action {
                Action::Delay(delay) | Action::Copy(delay) => {
                    prop_assert_eq!(matches!(action, Action::Delay(_)), capabilities.keeps);
                    prop_assert!(delay <= MAX_DELAY);
                    prop_assert!(capabilities.ack_timeout.is_none_or(|limit| delay < limit));
                    if let Outcome::RetryAfter(asked) = outcome {
                        prop_assert_eq!(delay, asked.min(MAX_DELAY));
                    }
                }
                Action::Refuse { delay, ack_timeout } => {
                    prop_assert_eq!(outcome, Outcome::RetryAfter(delay));
                    prop_assert!(delay >= ack_timeout);
                }
                Action::Expire => prop_assert!(matches!(outcome, Outcome::TimedOut(_))),
                Action::DeadLetter(_) => {}
                Action::Ack | Action::Discard => prop_assert!(false, "the message was lost"),
            }
        }

        #[test]
        fn a_final_outcome_ignores_the_attempt(attempt in 1..12_u32, capabilities in capabilities()) {
            let policy = Policy { max_attempts: Some(3), ..Policy::default() };
            let action = |outcome| decide(&outcome, || after(attempt, 1), &policy, &capabilities, || 0.0);
            prop_assert_eq!(action(Outcome::Ack), Action::Ack);
            prop_assert_eq!(action(Outcome::Dropped), Action::Discard);
            prop_assert_eq!(action(Outcome::Rejected("no".into())), Action::DeadLetter(Cause::Rejected));
        }
    }

    #[test]
    fn a_retry_that_the_broker_would_not_keep_is_a_dead_letter() {
        let (policy, outcome) = (Policy::default(), Outcome::RetryAfter(MINUTE));
        let action = |left| {
            decide(
                &outcome,
                || Standing {
                    time_left: Some(left),
                    ..after(1, 0)
                },
                &policy,
                &Capabilities::KEEPS,
                || 0.0,
            )
        };
        assert_eq!(action(MINUTE), Action::DeadLetter(Cause::Expired));
        assert_eq!(action(MINUTE * 2), Action::Delay(MINUTE));
    }

    #[test]
    fn waiting_counts_toward_neither_the_backoff_nor_max_failures() {
        let policy = Policy {
            max_failures: Some(2),
            ..Policy::default()
        };
        let action = |outcome, standing| {
            decide(&outcome, || standing, &policy, &Capabilities::KEEPS, || 0.0)
        };
        assert_eq!(
            action(Outcome::Retry, after(12, 1)),
            action(Outcome::Retry, after(1, 1))
        );
        assert_eq!(
            action(Outcome::RetryAfter(MINUTE), after(99, 5)),
            Action::Delay(MINUTE)
        );
        assert_eq!(
            action(Outcome::Retry, after(13, 2)),
            Action::DeadLetter(Cause::MaxFailures)
        );
    }

    #[test]
    fn no_retry_is_due_after_give_up_after() {
        let policy = Policy {
            give_up_after: Some(MINUTE * 3),
            backoff: (MINUTE * 2).into(),
            ..Policy::default()
        };
        let action = |outcome, minutes| {
            let standing = Standing {
                age: MINUTE * minutes,
                ..after(1, 1)
            };
            decide(&outcome, || standing, &policy, &Capabilities::KEEPS, || 0.0)
        };
        let too_old = Action::DeadLetter(Cause::TooOld);
        assert_eq!(action(Outcome::Retry, 0), Action::Delay(MINUTE * 2));
        assert_eq!(action(Outcome::Retry, 2), Action::Delay(MINUTE));
        assert_eq!(action(Outcome::Retry, 3), too_old);
        assert_eq!(
            action(Outcome::RetryAfter(MINUTE), 2),
            Action::Delay(MINUTE)
        );
        assert_eq!(action(Outcome::RetryAfter(MINUTE * 2), 2), too_old);
        assert_eq!(action(Outcome::Ack, 9), Action::Ack);
    }

    #[test]
    fn the_shorter_of_timeout_and_ack_timeout_is_the_limit() {
        let pulsar = |ack_timeout| Capabilities {
            ack_timeout,
            default_timeout: ack_timeout,
            ..Capabilities::KEEPS
        };
        assert_eq!(pulsar(None).time_limit(None), None);
        assert_eq!(
            pulsar(Some(MINUTE)).time_limit(Some(MINUTE * 2)),
            Some(MINUTE)
        );
        assert_eq!(
            pulsar(Some(MINUTE)).time_limit(Some(MINUTE / 2)),
            Some(MINUTE / 2)
        );
        assert_eq!(
            Capabilities::FORGETS.time_limit(None),
            Some(DEFAULT_TIMEOUT)
        );
    }
}
