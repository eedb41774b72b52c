use std::{fmt::Display, time::Duration};

/// What a handler wants done with its message.
// It must never implement `Display`: that is how `Err(HandlerOutcome)` differs from other errors.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "return the outcome from the handler"]
pub struct HandlerOutcome(Outcome);

impl HandlerOutcome {
    /// The message is done.
    pub const fn ack() -> Self {
        Self(Outcome::Ack)
    }

    /// Handle the message again, no earlier than `delay` from now. Delays stop at ten years.
    pub const fn retry_after(delay: Duration) -> Self {
        Self(Outcome::RetryAfter(delay))
    }

    /// Handle the message again after the mount's backoff.
    pub const fn retry() -> Self {
        Self(Outcome::Retry)
    }

    /// Log `error`, then do as [`retry`](Self::retry).
    pub fn fail(error: impl Display) -> Self {
        // The alternate form is how error libraries show the chain of causes.
        Self(Outcome::Failed(format!("{error:#}")))
    }

    /// No attempt can succeed: make the message a dead letter now.
    pub fn reject(reason: impl Display) -> Self {
        Self(Outcome::Rejected(format!("{reason:#}")))
    }

    /// Discard the message on purpose. It is counted, and not kept.
    pub const fn drop() -> Self {
        Self(Outcome::Dropped)
    }
}

/// How one attempt at a message ended: as the handler asked, or in a way that it did not choose.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// [`HandlerOutcome::ack`].
    Ack,
    /// [`HandlerOutcome::retry_after`].
    RetryAfter(Duration),
    /// [`HandlerOutcome::retry`].
    Retry,
    /// [`HandlerOutcome::fail`], or an `Err`.
    Failed(String),
    /// [`HandlerOutcome::reject`].
    Rejected(String),
    /// [`HandlerOutcome::drop`].
    Dropped,
    /// The call panicked with this text.
    Panicked(String),
    /// The call was cancelled at this time limit.
    TimedOut(Duration),
    /// The payload could not be read, for this reason. The handler was not called.
    Undecodable(String),
    /// The process died during each of this many runs of the message alone. The handler was not
    /// called again.
    KilledProcess(u32),
}

impl Outcome {
    /// What went wrong, if anything did.
    pub fn error(&self) -> Option<String> {
        match self {
            Self::Ack | Self::RetryAfter(_) | Self::Retry | Self::Dropped => None,
            Self::Failed(text) | Self::Rejected(text) | Self::Undecodable(text) => {
                Some(text.clone())
            }
            Self::Panicked(text) => Some(format!("the handler panicked: {text}")),
            Self::TimedOut(limit) => Some(format!("the handler timed out after {limit:?}")),
            Self::KilledProcess(runs) => Some(format!(
                "the process died during each of {runs} runs of this message alone"
            )),
        }
    }

    /// Whether the call was cut short, which may have left the handler's own state half changed.
    pub fn is_crash(&self) -> bool {
        matches!(self, Self::Panicked(_) | Self::TimedOut(_))
    }
}

impl From<HandlerOutcome> for Outcome {
    fn from(outcome: HandlerOutcome) -> Self {
        outcome.0
    }
}

/// What a `#[subscriber]` function may return.
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    note = "return `()`, `HandlerOutcome`, or a `Result` of one of them"
)]
pub trait IntoOutcome {
    /// The result that the same handler, written as a [`Handle`](crate::Handle), would return.
    fn into_outcome(self) -> Result<(), HandlerOutcome>;
}

impl IntoOutcome for () {
    #[inline]
    fn into_outcome(self) -> Result<(), HandlerOutcome> {
        Ok(())
    }
}

impl IntoOutcome for HandlerOutcome {
    #[inline]
    fn into_outcome(self) -> Result<(), HandlerOutcome> {
        Err(self)
    }
}

impl<T: IntoOutcome> IntoOutcome for Result<T, HandlerOutcome> {
    fn into_outcome(self) -> Result<(), HandlerOutcome> {
        self?.into_outcome()
    }
}

impl<T: IntoOutcome, E: Display> IntoOutcome for Result<T, E> {
    fn into_outcome(self) -> Result<(), HandlerOutcome> {
        self.map_err(HandlerOutcome::fail)?.into_outcome()
    }
}
