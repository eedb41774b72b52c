use std::{fmt::Display, time::Duration};

use super::Response;
use crate::{Outcome, Reply};

/// What a handler wants done with its message.
// It must never implement `Display`: that is how `Err(HandlerOutcome)` differs from other errors.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "return the outcome from the handler"]
pub struct HandlerOutcome(
    /// `None` for a plain acknowledgement, which so fits a register.
    Option<Box<Scope>>,
);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Scope {
    All(Outcome),
    Each(Vec<Outcome>),
}

impl HandlerOutcome {
    /// The message is done.
    pub const fn ack() -> Self {
        Self(None)
    }

    /// Handle the message again, no earlier than `delay` from now. Delays stop at ten years.
    pub fn retry_after(delay: Duration) -> Self {
        Outcome::RetryAfter(delay).into()
    }

    /// Handle the message again after the mount's backoff.
    pub fn retry() -> Self {
        Outcome::Retry.into()
    }

    /// Log `error`, then do as [`retry`](Self::retry).
    pub fn fail(error: impl Display) -> Self {
        // The alternate form is how error libraries show the chain of causes.
        Outcome::Failed(format!("{error:#}")).into()
    }

    /// Something that every message needs is away. The call is made again in a moment, for as long
    /// as that lasts. The message stays with its worker, and spends no attempt.
    pub fn unavailable(cause: impl Display) -> Self {
        Outcome::Unavailable(format!("{cause:#}")).into()
    }

    /// No attempt can succeed: make the message a dead letter now.
    pub fn reject(reason: impl Display) -> Self {
        Outcome::Rejected(format!("{reason:#}")).into()
    }

    /// Discard the message on purpose. It is counted, and not kept.
    pub fn drop() -> Self {
        Outcome::Dropped.into()
    }

    /// Like [`reject`](Self::reject), for an extractor that cannot read the message.
    pub fn undecodable(reason: impl Display) -> Self {
        Outcome::Undecodable(reason.to_string()).into()
    }

    /// One outcome for each element of a batch, in order. With any other number, all fail.
    pub fn each(outcomes: impl IntoIterator<Item = Self>) -> Self {
        let outcomes = outcomes
            .into_iter()
            .map(|it| it.outcomes().first().cloned().unwrap_or(Outcome::Ack));
        Self(Some(Box::new(Scope::Each(outcomes.collect()))))
    }

    /// The one outcome of the whole call, or one for each element of its batch.
    #[inline]
    pub fn outcomes(&self) -> &[Outcome] {
        match self.0.as_deref() {
            None => &[Outcome::Ack],
            Some(Scope::All(outcome)) => std::slice::from_ref(outcome),
            Some(Scope::Each(outcomes)) => outcomes,
        }
    }

    /// Whether every message of the call is acknowledged.
    #[inline]
    pub fn is_ack(&self) -> bool {
        self.outcomes()
            .iter()
            .all(|outcome| matches!(outcome, Outcome::Ack))
    }

    /// Turns the wrong number of outcomes for a call of `messages` into a failure.
    #[doc(hidden)]
    #[inline]
    pub fn checked(self, messages: usize) -> Self {
        match self.0.as_deref() {
            Some(Scope::Each(outcomes)) if outcomes.len() != messages => Self::fail(format!(
                "the handler gave {} outcomes for {messages} messages",
                outcomes.len()
            )),
            _ => self,
        }
    }

    /// For a batch whose transaction has aborted: what was acknowledged has not taken effect, and
    /// so runs again.
    pub(super) fn without_acks(mut self) -> Self {
        if let Some(Scope::Each(outcomes)) = self.0.as_deref_mut() {
            let acks = outcomes.iter_mut().filter(|it| **it == Outcome::Ack);
            acks.for_each(|it| *it = Outcome::RetryAfter(Duration::ZERO));
        }
        self
    }

    /// The outcome of one message of a [`checked`](Self::checked) call.
    #[doc(hidden)]
    #[inline]
    pub fn of(&self, index: usize) -> &Outcome {
        match self.outcomes() {
            [outcome] => outcome,
            outcomes => &outcomes[index],
        }
    }
}

impl From<Outcome> for HandlerOutcome {
    fn from(outcome: Outcome) -> Self {
        Self((outcome != Outcome::Ack).then(|| Box::new(Scope::All(outcome))))
    }
}

/// So `?` on any error [fails](HandlerOutcome::fail) the attempt.
impl<E: Display> From<E> for HandlerOutcome {
    fn from(error: E) -> Self {
        Self::fail(error)
    }
}

/// What a `#[subscriber]` function may return.
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    note = "return `()`, `HandlerOutcome`, `Reply(value)`, a `Response`, an `Option` of either, a `Vec<HandlerOutcome>` for a batch, or a `Result` of one of them"
)]
pub trait IntoOutcome {
    /// What it gives on success.
    type Answer;

    /// The result that the same handler, written as a [`Handle`](crate::Handle), would return.
    fn into_outcome(self) -> Result<Self::Answer, HandlerOutcome>;
}

impl IntoOutcome for () {
    type Answer = ();

    #[inline]
    fn into_outcome(self) -> Result<(), HandlerOutcome> {
        Ok(())
    }
}

impl IntoOutcome for HandlerOutcome {
    type Answer = ();

    #[inline]
    fn into_outcome(self) -> Result<(), HandlerOutcome> {
        Err(self)
    }
}

impl IntoOutcome for Vec<HandlerOutcome> {
    type Answer = ();

    fn into_outcome(self) -> Result<(), HandlerOutcome> {
        Err(HandlerOutcome::each(self))
    }
}

macro_rules! answers {
    ($($answer:ty),*) => {$(
        impl<T> IntoOutcome for $answer {
            type Answer = Self;

            fn into_outcome(self) -> Result<Self, HandlerOutcome> {
                Ok(self)
            }
        }
    )*};
}

answers!(Reply<T>, Response<T>, Option<Reply<T>>, Option<Response<T>>);

impl<T: IntoOutcome> IntoOutcome for Result<T, HandlerOutcome> {
    type Answer = T::Answer;

    fn into_outcome(self) -> Result<T::Answer, HandlerOutcome> {
        self?.into_outcome()
    }
}

impl<T: IntoOutcome, E: Display> IntoOutcome for Result<T, E> {
    type Answer = T::Answer;

    fn into_outcome(self) -> Result<T::Answer, HandlerOutcome> {
        self.map_err(HandlerOutcome::fail)?.into_outcome()
    }
}
