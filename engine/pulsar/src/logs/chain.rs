//! The entries of a log's topic, and which of them count.
//!
//! Each names the entry before it. So a reader can tell a gap, and an entry that an earlier writer
//! added after a claim. The broker's own fence lets that happen when two claim at the same moment.

use bytes::Bytes;
use callboard_core::{Message, broker::Concern};

use crate::{
    protocol::{entry::Entry, fault::Fault, place::Place},
    retention::policies,
};

/// The property that has the format's version and an entry's kind.
const KIND: &str = "callboard-log";
const PREVIOUS: &str = "previous";
const TRIMMED: &str = "trimmed";

pub(super) enum Step {
    Claim,
    Record(Bytes),
    /// What is before this place is no longer needed.
    Trim(Place),
}

impl Step {
    pub(super) fn message(self, previous: Place) -> Message {
        let mut message = Message::new("", Bytes::new());
        let kind = match self {
            Self::Claim => "1 claim",
            Self::Record(record) => {
                message.payload = record;
                "1 record"
            }
            Self::Trim(place) => {
                message.headers.insert(TRIMMED, place.to_string());
                "1 trim"
            }
        };
        message.headers.insert(KIND, kind);
        message.headers.insert(PREVIOUS, previous.to_string());
        message
    }

    /// The step in an entry, and the entry that its writer knew to be the last.
    fn parse(entry: Entry) -> Option<(Self, Place)> {
        let get = |name: &str| {
            let found = entry.metadata.properties.iter().find(|it| it.key == name);
            found.map(|it| &*it.value)
        };
        let step = match get(KIND).filter(|_| entry.defect.is_none())? {
            "1 claim" => Self::Claim,
            "1 record" => Self::Record(entry.payload.clone()),
            "1 trim" => Self::Trim(Place::parse(get(TRIMMED)?)?),
            _ => return None,
        };
        Some((step, Place::parse(get(PREVIOUS)?)?))
    }
}

/// Follows a topic's entries from the first that is kept.
#[derive(Default)]
pub(super) struct Chain {
    /// What the first entry follows.
    start: Option<Place>,
    seen: Place,
    /// The last entry that counts.
    head: Place,
    trimmed: Place,
}

impl Chain {
    /// The entry's record, if it has one that counts.
    pub(super) fn add(&mut self, entry: Entry) -> Result<Option<Bytes>, Fault> {
        let place = Place::from(entry.id);
        let (step, previous) = Step::parse(entry).ok_or_else(|| {
            let text =
                format!("entry {place} is damaged, or of another program or a later release");
            Fault::new(Concern::Log, text)
        })?;
        if self.start.is_none() {
            (self.start, self.seen, self.head) = (Some(previous), previous, previous);
        }
        if previous > std::mem::replace(&mut self.seen, place) {
            return Err(Fault::connection("it was trimmed while it was being read"));
        }
        if previous != self.head && !matches!(step, Step::Claim) {
            return Ok(None);
        }
        self.head = place;
        Ok(match step {
            Step::Claim => None,
            Step::Record(record) => Some(record),
            Step::Trim(place) => {
                self.trimmed = self.trimmed.max(place);
                None
            }
        })
    }

    /// Whether all that is gone before the first entry was trimmed by a writer.
    pub(super) fn is_whole(&self) -> bool {
        self.start.is_some_and(|start| start <= self.trimmed)
    }
}

pub(super) fn loss(topic: &str) -> Fault {
    let text = format!(
        "the broker has removed records that were still needed, as a message TTL or a backlog quota \
         that evicts does. Give the engine `admin_url`, or run {}. If the topic's retention has kept \
         them, reset its subscription to the earliest",
        policies::ttl_command(topic),
    );
    Fault::new(Concern::Log, text)
}
