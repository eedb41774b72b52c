//! What a test can learn of the calls that were made.

use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use super::published::decode_all;
use crate::{Codec, Message, Outcome, Payload};

/// One finished attempt at a message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The message, as the handler saw it.
    pub message: Arc<Message>,
    /// Which delivery it was, from 1.
    pub attempt: u32,
    /// How it ended.
    pub outcome: Outcome,
    /// The error, if its `retry_after` was refused for not being shorter than `ack_timeout`.
    pub refusal: Option<String>,
    /// When it ended, since the test began.
    pub at: Duration,
    /// The [number](super::Replica::number) of the replica that made it.
    pub replica: usize,
}

/// A subscription's finished attempts, oldest first. It derefs to a slice of them.
#[derive(Clone, Debug)]
pub struct Calls {
    pub(super) name: String,
    pub(super) calls: Vec<Call>,
    pub(super) codec: Codec,
}

impl Calls {
    /// Asserts how many there were.
    #[track_caller]
    pub fn assert_called(&self, times: usize) -> &Self {
        assert!(self.len() == times, "expected {times} calls, but {self}");
        self
    }

    /// Asserts how each ended.
    #[track_caller]
    pub fn assert_outcomes(&self, outcomes: &[Outcome]) -> &Self {
        assert!(
            self.iter().map(|call| &call.outcome).eq(outcomes),
            "expected {outcomes:?}, but {self}"
        );
        self
    }

    /// Each call's payload, in the mount's format.
    ///
    /// # Panics
    /// If one is not a `T`.
    #[track_caller]
    pub fn payloads<T: Payload>(&self) -> Vec<T> {
        decode_all(self.iter().map(|call| (&call.message, &self.codec)), self)
    }
}

impl Deref for Calls {
    type Target = [Call];

    fn deref(&self) -> &[Call] {
        &self.calls
    }
}

impl fmt::Display for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` finished {} calls", self.name, self.len())?;
        self.iter()
            .try_for_each(|call| write!(f, "\n  at {:?}: {call}", call.at))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.message.label();
        write!(f, "{message}, attempt {}: {:?}", self.attempt, self.outcome)?;
        match self.replica {
            0 => Ok(()),
            replica => write!(f, ", on replica {replica}"),
        }
    }
}
