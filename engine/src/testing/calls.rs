//! What a test can learn of the calls that were made.

use std::{collections::HashMap, fmt, ops::Deref, sync::Arc, time::Duration};

use callboard_actors::Observer;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Codec, Message, Outcome, Payload};

#[derive(Clone, Default)]
pub(super) struct Record(Arc<Mutex<HashMap<String, Vec<Call>>>>);

impl Record {
    pub(super) fn observer(&self) -> Observer {
        let (record, start) = (self.clone(), Instant::now());
        Arc::new(move |name, delivery, outcome, action| {
            let call = Call {
                message: delivery.message.clone(),
                attempt: delivery.attempt,
                outcome: outcome.clone(),
                refusal: action.refusal(),
                at: start.elapsed(),
            };
            record
                .0
                .lock()
                .entry(name.to_owned())
                .or_default()
                .push(call);
        })
    }

    pub(super) fn calls(&self, name: &str) -> Calls {
        Calls {
            name: name.to_owned(),
            calls: self.0.lock().get(name).cloned().unwrap_or_default(),
        }
    }
}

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
    /// When it ended, since the app started.
    pub at: Duration,
}

/// A subscription's finished attempts, oldest first. It derefs to a slice of them.
#[derive(Clone, Debug)]
pub struct Calls {
    name: String,
    calls: Vec<Call>,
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

    /// Each call's payload, read as JSON.
    ///
    /// # Panics
    /// If one is not a `T`.
    #[track_caller]
    pub fn payloads<T: Payload>(&self) -> Vec<T> {
        let payloads: Result<_, _> = self
            .iter()
            .map(|call| T::decode(&call.message, &Codec::Json))
            .collect();
        match payloads {
            Ok(payloads) => payloads,
            Err(error) => panic!("{error}; {self}"),
        }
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
        self.iter().try_for_each(
            |Call {
                 message,
                 attempt,
                 outcome,
                 at,
                 ..
             }| {
                write!(
                    f,
                    "\n  at {at:?}: {}, attempt {attempt}: {outcome:?}",
                    message.label()
                )
            },
        )
    }
}
