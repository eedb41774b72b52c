//! Finding stored messages that the client cannot parse.
//!
//! The server passes on any header, and the client drops its connection at one that it cannot
//! parse, without saying so. The API gives a message as JSON, which always parses.

use std::ops::RangeInclusive;

use async_nats::{HeaderName, StatusCode};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard_core::{BrokerError, Message, Outcome, Position, broker::Delivery};

use super::consumer::{Consumer, filters};
use crate::connection::{
    api::Api,
    stored::{Scan, Stored, add_headers},
};

/// On the letter of such a message: its headers as they were sent, in base64.
const RAW_HEADERS: &str = "x-callboard-raw-headers";
/// What one search reads at most, in bytes, of which each message counts for `OVERHEAD` more.
const BUDGET: usize = 64 << 20;
const OVERHEAD: usize = 4 << 10;

/// Where to search after a connection has ended with no reason given.
#[derive(Default)]
pub(super) struct Suspicion {
    /// The last message that had been received for the first time when that happened.
    received: Option<u64>,
    /// Where the search among earlier messages goes on.
    resume_at: u64,
    is_searching: bool,
}

pub(super) struct Findings {
    pub(super) found: Result<Vec<Delivery>, BrokerError>,
    resume_at: u64,
}

impl Suspicion {
    pub(super) fn raise(&mut self, received: u64) {
        self.received.get_or_insert(received);
    }

    /// A search, if one is called for. `held` is how many messages the feed has.
    pub(super) fn begin(
        &mut self,
        api: &Api,
        consumer: &Consumer,
        held: usize,
    ) -> Option<impl Future<Output = Findings> + use<>> {
        let received = self.received.take_if(|_| !self.is_searching)?;
        if consumer.unacknowledged() <= held as u64 {
            return None;
        }
        self.is_searching = true;
        let (floor, delivered, resume_at) =
            (consumer.ack_floor, consumer.delivered(), self.resume_at);
        let received = received.clamp(floor, delivered.max(floor));
        let filters = filters::of(consumer.config())
            .into_iter()
            .map(str::to_owned)
            .collect();
        let search = Search {
            api: api.clone(),
            stream: consumer.stream.clone(),
            filters,
        };
        Some(async move {
            // Most likely it was next in line. Otherwise it was a redelivery.
            let findings = search.within(received + 1..=delivered).await;
            match &findings.found {
                Ok(found) if found.is_empty() => {
                    search.within(resume_at.max(floor + 1)..=received).await
                }
                _ => Findings {
                    resume_at,
                    ..findings
                },
            }
        })
    }

    pub(super) fn end(&mut self, findings: &Findings) {
        (self.is_searching, self.resume_at) = (false, findings.resume_at);
    }
}

struct Search {
    api: Api,
    stream: String,
    filters: Vec<String>,
}

impl Search {
    async fn within(&self, sequences: RangeInclusive<u64>) -> Findings {
        let (mut found, mut unread) = (Vec::new(), None);
        let search = async {
            for filter in &self.filters {
                let mut scan = Scan::new(&self.api, &self.stream, filter, sequences.clone());
                let mut budget = BUDGET;
                while let Some(stored) = scan.next().await? {
                    let (next, cost) = (stored.sequence + 1, stored.payload.len() + OVERHEAD);
                    found.extend(examine(&self.api, &self.stream, stored).await?);
                    budget = budget.saturating_sub(cost);
                    if budget == 0 {
                        unread = Some(next.min(unread.unwrap_or(next)));
                        break;
                    }
                }
            }
            Ok(())
        };
        let result = search.await;
        Findings {
            found: result.map(|()| found),
            resume_at: unread.unwrap_or(0),
        }
    }
}

/// The delivery of a message that the client cannot parse, or `None` for any other.
pub(super) async fn examine(
    api: &Api,
    stream: &str,
    stored: Stored,
) -> Result<Option<Delivery>, BrokerError> {
    // JSON has no way to give other bytes, so ask whether the subject really is this text.
    if stored.subject.contains(char::REPLACEMENT_CHARACTER) {
        let same = Stored::get(api, stream, &stored.subject, stored.sequence).await?;
        if same.is_none_or(|it| it.sequence != stored.sequence) {
            return Ok(Some(delivery(stored, "its subject is not UTF-8")));
        }
    }
    Ok(header_fault(&stored).map(|fault| delivery(stored, fault)))
}

/// What the client's `try_read_op` would fail on. The words quote nothing of the message.
fn header_fault(stored: &Stored) -> Option<&'static str> {
    if stored.headers.is_empty() {
        return None;
    }
    if stored.subject.contains(char::is_whitespace) {
        return Some("its subject has white space");
    }
    let Ok(text) = str::from_utf8(&stored.headers) else {
        return Some("its headers are not UTF-8");
    };
    let mut lines = text.lines().peekable();
    let Some(status) = lines.next().and_then(|it| it.strip_prefix("NATS/1.0")) else {
        return Some("its headers do not begin with NATS/1.0");
    };
    let code = status.trim().split(' ').next().unwrap_or_default().trim();
    if !code.is_empty() && code.parse::<StatusCode>().is_err() {
        return Some("its headers begin with a status that is no number");
    }
    while let Some(line) = lines.next() {
        match line.split_once(':') {
            None if line.is_empty() => continue,
            None => return Some("a header has no colon"),
            Some((name, _)) if !is_name(name) => {
                return Some(
                    "a header's name has a space, or a character that is not visible ASCII",
                );
            }
            Some(_) => {
                while lines
                    .next_if(|it| it.starts_with(char::is_whitespace))
                    .is_some()
                {}
            }
        }
    }
    None
}

fn is_name(name: &str) -> bool {
    name.parse::<HeaderName>().is_ok()
}

fn delivery(stored: Stored, fault: &str) -> Delivery {
    let mut message = Message::new(stored.subject, stored.payload);
    add_headers(&mut message.headers, &stored.headers);
    let all = std::mem::take(&mut message.headers).into_iter();
    message.headers = all.filter(|(name, _)| is_name(name)).collect();
    (message.headers).insert(RAW_HEADERS, BASE64_STANDARD.encode(&stored.headers));
    message.position = Position::Stream {
        sequence: stored.sequence,
        stored_at: stored.time,
        consumer_sequence: 0,
        pending: 0,
    };
    let mut delivery = Delivery::new(message, 0, 1);
    let reason = format!("the NATS client cannot parse it, since {fault}");
    delivery.defect = Some(Box::new(Outcome::Undecodable(reason)));
    delivery
}
