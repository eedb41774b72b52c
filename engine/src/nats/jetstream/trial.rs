//! Finding the message that kills the process.
//!
//! A delivery count also rises while a message only waits in a mailbox, or runs beside the one that
//! kills the process. So a message that arrives over its cap is run alone, and each such run is
//! noted at the server first. Notes that were never cleared are runs that the process did not survive.

use std::{collections::VecDeque, rc::Rc};

use async_nats::HeaderMap;
use bytes::Bytes;
use callboard_core::{Outcome, Position, transport::Delivery};
use serde_json::{Value, json};

use crate::nats::{
    api::ApiError,
    letter_stream::{LetterStream, pattern},
};

/// More than one, since a single death could be another subscription's doing, or an operator's.
const FATAL_RUNS: u64 = 2;

pub(super) struct Trials {
    store: Rc<LetterStream>,
    consumer: String,
    pub(super) waiting: VecDeque<Delivery>,
    /// What came after them, which waits so as to keep its order.
    pub(super) bystanders: Vec<Delivery>,
    /// The message that is running alone, and how the subject of its notes ends.
    current: Option<(Position, String)>,
    /// Whether that message has reached the mailbox.
    pub(super) is_delivered: bool,
}

impl Trials {
    pub(super) fn new(store: Rc<LetterStream>, consumer: String) -> Self {
        Self {
            store,
            consumer,
            waiting: VecDeque::new(),
            bystanders: Vec::new(),
            current: None,
            is_delivered: false,
        }
    }

    /// Whether other messages must stay away.
    pub(super) fn is_busy(&self) -> bool {
        self.current.is_some() || !self.waiting.is_empty()
    }

    /// The next message to run alone, with a defect if it has had its runs.
    pub(super) fn begin(&mut self) -> Option<impl Future<Output = Delivery> + use<>> {
        if self.current.is_some() {
            return None;
        }
        let mut delivery = self.waiting.pop_front()?;
        let position = delivery.message.position;
        let id = position
            .id()
            .expect("every JetStream message has a position");
        let subject = format!("trial.{}.{id}", self.consumer);
        self.current = Some((position, subject.clone()));
        let store = self.store.clone();
        Some(async move {
            match note(&store, &subject).await {
                Ok(deaths) if deaths >= FATAL_RUNS => {
                    delivery.defect = Some(Box::new(Outcome::KilledProcess(deaths as u32)))
                }
                Ok(_) => {}
                // With no evidence against it, it runs.
                Err(cause) => tracing::warn!(
                    "cannot note the run of {}: {cause}",
                    delivery.message.label()
                ),
            }
            delivery
        })
    }

    /// Ends the current trial if it is of this message, or with `None` of any. The future clears
    /// its notes.
    pub(super) fn end(
        &mut self,
        message: Option<Position>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let (_, subject) = self
            .current
            .take_if(|(current, _)| message.is_none_or(|it| it == *current))?;
        self.is_delivered = false;
        let store = self.store.clone();
        Some(async move {
            let _ = store
                .api
                .call(
                    &format!("STREAM.PURGE.{}", store.name),
                    &json!({ "filter": pattern(&subject) }),
                )
                .await;
        })
    }
}

/// Notes one more run, and returns how many were noted before.
async fn note(store: &LetterStream, subject: &str) -> Result<u64, ApiError> {
    store.keep(subject, HeaderMap::new(), Bytes::new()).await?;
    let counts = store.api.counts(&store.name, &pattern(subject)).await?;
    Ok(counts
        .values()
        .filter_map(Value::as_u64)
        .sum::<u64>()
        .saturating_sub(1))
}
