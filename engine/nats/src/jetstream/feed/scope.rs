//! Which subjects a feed handles, whatever another replica or an operator makes of its durable's filter.

use std::time::Duration;

use callboard_core::{Outcome, broker::BrokerSource};
use tokio::time::Instant;

use crate::{
    JetStreamSubject,
    jetstream::consumer::{Consumer, filters, stored_subjects},
    subject,
};

/// How long health tells of a message that was sent back.
const SHOWN: Duration = Duration::from_secs(15);

pub(super) struct Scope {
    /// The durable's filter at start-up.
    filters: Vec<String>,
    /// The source, if that filter may let through more than it names.
    narrower: Option<JetStreamSubject>,
    /// When a message from beyond that filter last came.
    stranger_at: Option<Instant>,
    /// The filter as a review has found it since such a message.
    reviewed: Option<Vec<String>>,
}

impl Scope {
    pub(super) fn new(consumer: &Consumer, source: &JetStreamSubject) -> Self {
        let filters = filters::of(consumer.config());
        Self {
            narrower: (consumer.stream_info.is_null() && filters == [">"]).then(|| source.clone()),
            filters: filters.into_iter().map(str::to_owned).collect(),
            stranger_at: None,
            reviewed: None,
        }
    }

    /// What becomes of a message on `subject` instead of a call, if it is not for the handler.
    #[inline]
    pub(super) fn defect(&mut self, subject: &str, is_repeat: bool) -> Option<Outcome> {
        let is_covered = |it: &String| it == subject || subject::covers(it, subject);
        if !self.filters.iter().any(is_covered) {
            self.stranger_at = Some(Instant::now());
            // The server delivers again what is pending, whatever has become of the filter.
            if is_repeat
                && self
                    .reviewed
                    .as_ref()
                    .is_some_and(|it| !it.iter().any(is_covered))
            {
                let reason = "its subject was removed from the durable while it was unfinished";
                return Some(Outcome::Undecodable(reason.to_owned()));
            }
            let reason = "its subject was added to the durable since this replica started";
            return Some(Outcome::Unavailable(reason.into()));
        }
        let reason = "the durable has no filter, and the source does not name this subject";
        (self.narrower.as_ref().filter(|it| !it.reads(subject)))
            .map(|_| Outcome::Undecodable(reason.to_owned()))
    }

    /// For health: what a change of the filter does to this replica.
    pub(super) fn review(&mut self, consumer: &Consumer) -> Option<String> {
        let now = filters::of(consumer.config());
        let before = Vec::from_iter(self.filters.iter().map(String::as_str));
        let mut stored = stored_subjects(&consumer.stream_info);
        stored.extend(stored.is_empty().then_some(">"));
        let missed = filters::beyond(&before, &now, &stored);
        self.reviewed = (self.stranger_at).map(|_| now.iter().map(|it| (*it).to_owned()).collect());
        let effect = match self.stranger_at.is_some_and(|it| it.elapsed() < SHOWN) && now != before
        {
            _ if !missed.is_empty() => format!("misses what is stored on {missed:?}"),
            true => "sends back the messages that it does not read".to_owned(),
            false => return None,
        };
        Some(format!(
            "the filter of consumer {:?} was changed to {now:?}, as by a replica of another release, \
             so this one {effect}",
            consumer.name
        ))
    }
}
