use std::time::Duration;

/// How one attempt at a message ended: as the handler asked, or in a way that it did not choose.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// [`HandlerOutcome::ack`](crate::HandlerOutcome::ack).
    Ack,
    /// [`HandlerOutcome::retry_after`](crate::HandlerOutcome::retry_after).
    RetryAfter(Duration),
    /// [`HandlerOutcome::retry`](crate::HandlerOutcome::retry).
    Retry,
    /// [`HandlerOutcome::fail`](crate::HandlerOutcome::fail), or an `Err`.
    Failed(String),
    /// [`HandlerOutcome::unavailable`](crate::HandlerOutcome::unavailable).
    Unavailable(String),
    /// [`HandlerOutcome::reject`](crate::HandlerOutcome::reject).
    Rejected(String),
    /// [`HandlerOutcome::drop`](crate::HandlerOutcome::drop).
    Dropped,
    /// The call panicked with this text.
    Panicked(String),
    /// The call was cancelled at this time limit.
    TimedOut(Duration),
    /// The payload could not be read, for this reason. The handler was not called.
    Undecodable(String),
    /// The process died during each of this many runs of the message. The handler was not
    /// called again.
    KilledProcess(u32),
    /// Its stream dropped it while it waited for a retry. The handler was not called again.
    Expired,
    /// Its entity's stored state could not be read, for this reason. The handler was not called, and
    /// no cap ends the wait for a type that can read it.
    UnreadableState(String),
}

impl Outcome {
    /// What went wrong, if anything did.
    pub fn error(&self) -> Option<String> {
        match self {
            Self::Ack | Self::RetryAfter(_) | Self::Retry | Self::Dropped => None,
            Self::UnreadableState(text) => {
                Some(format!("its entity's state cannot be read: {text}"))
            }
            Self::Failed(text)
            | Self::Unavailable(text)
            | Self::Rejected(text)
            | Self::Undecodable(text) => Some(text.clone()),
            Self::Panicked(text) => Some(format!("the handler panicked: {text}")),
            Self::TimedOut(limit) => Some(format!("the handler timed out after {limit:?}")),
            Self::KilledProcess(runs) => Some(format!(
                "the process died during each of {runs} runs of this message"
            )),
            Self::Expired => Some("the stream dropped it while it waited for a retry".to_owned()),
        }
    }

    /// What it says of the handler's dependencies: that they fail, that they work, or nothing.
    pub fn has_failed(&self) -> Option<bool> {
        match self {
            Self::Ack => Some(false),
            Self::Retry | Self::Failed(_) | Self::Panicked(_) | Self::TimedOut(_) => Some(true),
            _ => None,
        }
    }

    /// Whether the call was cut short, which may have left the handler's own state half changed.
    pub fn is_crash(&self) -> bool {
        matches!(self, Self::Panicked(_) | Self::TimedOut(_))
    }
}
