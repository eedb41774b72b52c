use std::{fmt, sync::Arc, time::SystemTime};

use crate::{Headers, Message, Position, one_line};

/// Why a message became a dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// Its payload could not be read.
    Undecodable,
    /// The handler rejected it.
    Rejected,
    /// It used up `max_attempts`.
    MaxAttempts,
    /// Handling it kills the process.
    KilledProcess,
    /// It asked for a Core retry when the pending ones had reached their memory limit.
    RetriesFull,
    /// The broker will never deliver it again, and it could not be handled here.
    LastDelivery,
    /// Its stream drops it, or has dropped it, before it could be delivered again.
    Expired,
    /// It used up `max_failures`.
    MaxFailures,
    /// It could not be retried within `give_up_after`.
    TooOld,
}

impl Cause {
    /// Every cause.
    pub const ALL: &[Self] = &[
        Self::Undecodable,
        Self::Rejected,
        Self::MaxAttempts,
        Self::KilledProcess,
        Self::RetriesFull,
        Self::LastDelivery,
        Self::Expired,
        Self::MaxFailures,
        Self::TooOld,
    ];
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Undecodable => "undecodable",
            Self::Rejected => "rejected",
            Self::MaxAttempts => "max-attempts",
            Self::KilledProcess => "killed-process",
            Self::RetriesFull => "retries-full",
            Self::LastDelivery => "last-delivery",
            Self::Expired => "expired",
            Self::MaxFailures => "max-failures",
            Self::TooOld => "too-old",
        })
    }
}

/// A message that was given up on, and why.
#[derive(Clone, Debug)]
pub struct DeadLetter {
    /// The message as the handler saw it.
    pub message: Arc<Message>,
    /// Why it was given up on.
    pub cause: Cause,
    /// The last error, on one line of at most [`MAX_ERROR_BYTES`](Self::MAX_ERROR_BYTES).
    pub error: String,
    /// The name of the app that gave up.
    pub app: Arc<str>,
    /// The name of the subscription that gave up.
    pub handler: Arc<str>,
    /// What that subscription reads.
    pub source: Arc<str>,
    /// How many times it was delivered.
    pub attempts: u32,
    /// When it was given up on.
    pub time: SystemTime,
    /// The same each time that this subscription gives up on this message, so that a store can
    /// tell a repeat.
    pub id: String,
}

impl DeadLetter {
    /// Where error text is cut.
    pub const MAX_ERROR_BYTES: usize = 2048;
    /// Where each of the other facts is cut, in a store's headers.
    pub const MAX_FACT_BYTES: usize = 4096;

    /// Adds everything but the message to `headers`, in the form that every store uses.
    pub fn describe(&self, headers: &mut Headers) {
        let mut set =
            |name, value: &str| headers.insert(name, one_line(value, Self::MAX_FACT_BYTES));
        set("x-callboard-cause", &self.cause.to_string());
        set("x-callboard-error", &self.error);
        set("x-callboard-app", &self.app);
        set("x-callboard-handler", &self.handler);
        set("x-callboard-source", &self.source);
        set("x-callboard-original-subject", &self.message.subject);
        set("x-callboard-attempts", &self.attempts.to_string());
        let time = jiff::Timestamp::try_from(self.time).unwrap_or_default();
        set("x-callboard-time", &format!("{time:.3}"));
        if self.message.position != Position::Nowhere {
            set("x-callboard-position", &self.message.position.to_string());
        }
    }
}
