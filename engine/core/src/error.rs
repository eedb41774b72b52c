//! What goes wrong between the engine and a broker.

use std::fmt::Display;

/// Something that a broker did not do. It displays as a sentence for health, a log or a report.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct BrokerError {
    kind: ErrorKind,
    text: String,
}

/// Why a broker did not do something, as far as that decides what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// It could not be reached, did not answer or was not ready. It may have done it all the same.
    Unavailable,
    /// The credentials or their permissions do not allow it.
    Denied,
    /// It said no, for a reason of its own such as a limit or a failed expectation.
    Refused,
    /// The request cannot work as it is, such as one with a malformed name.
    Invalid,
    /// Another process holds what was asked for.
    Busy,
}

impl BrokerError {
    /// `text` names the cause, and has no payload or credential in it.
    pub fn new(kind: ErrorKind, text: impl Display) -> Self {
        let text = text.to_string();
        Self { kind, text }
    }

    /// One of [`ErrorKind::Unavailable`].
    pub fn unavailable(text: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, text)
    }

    /// One of [`ErrorKind::Denied`].
    pub fn denied(text: impl Display) -> Self {
        Self::new(ErrorKind::Denied, text)
    }

    /// One of [`ErrorKind::Refused`].
    pub fn refused(text: impl Display) -> Self {
        Self::new(ErrorKind::Refused, text)
    }

    /// One of [`ErrorKind::Invalid`].
    pub fn invalid(text: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, text)
    }

    /// Which kind it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same kind, with `context` and a colon before its text.
    #[must_use]
    pub fn context(self, context: impl Display) -> Self {
        Self::new(self.kind, format_args!("{context}: {self}"))
    }
}
