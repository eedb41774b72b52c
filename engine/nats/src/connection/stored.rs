//! Reading a stream's messages by sequence. It makes no consumer, and works on any kind of stream.

use std::{collections::VecDeque, ops::RangeInclusive};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use callboard_core::{BrokerError, Headers};
use futures_util::future::try_join_all;
use serde_json::Value;

use super::api::Api;

/// The most requests that are on their way at once, and roughly the most bytes.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 8 << 20;

pub(crate) struct Stored {
    pub(crate) sequence: u64,
    pub(crate) subject: String,
    /// As the publisher sent them.
    pub(crate) headers: Vec<u8>,
    pub(crate) payload: Bytes,
    /// In nanoseconds since the Unix epoch.
    pub(crate) time: u64,
}

impl Stored {
    /// The first message on `subject` from `sequence` on.
    pub(crate) async fn get(
        api: &Api,
        stream: &str,
        subject: &str,
        sequence: u64,
    ) -> Result<Option<Self>, BrokerError> {
        let explain = |error: BrokerError| error.context(format!("cannot read stream {stream}"));
        let answer = api.message(stream, subject, sequence).await;
        let answer = answer.map_err(|error| explain(error.into()))?;
        let malformed = || explain(BrokerError::refused("its answer is malformed"));
        let found = answer.map(|it| Self::read(&it["message"]).ok_or_else(malformed));
        found.transpose()
    }

    fn read(stored: &Value) -> Option<Self> {
        let bytes = |field: &str| {
            BASE64_STANDARD
                .decode(stored[field].as_str().unwrap_or_default())
                .ok()
        };
        let time: jiff::Timestamp = stored["time"].as_str()?.parse().ok()?;
        Some(Self {
            sequence: stored["seq"].as_u64()?,
            subject: stored["subject"].as_str()?.to_owned(),
            headers: bytes("hdrs")?,
            payload: bytes("data")?.into(),
            time: time.as_nanosecond().try_into().ok()?,
        })
    }
}

/// Adds the lines of `block` that have a name and a value.
pub(crate) fn add_headers(headers: &mut Headers, block: &[u8]) {
    let text = String::from_utf8_lossy(block);
    for (name, value) in text.lines().filter_map(|it| it.split_once(':')) {
        headers.append(name.to_owned(), value.trim_start());
    }
}

/// The messages on one subject or pattern, in order.
pub(crate) struct Scan {
    pub(crate) api: Api,
    pub(crate) stream: String,
    subject: String,
    /// The first sequence that has not been asked for.
    pub(crate) next: u64,
    last: u64,
    window: usize,
    fetched: VecDeque<Stored>,
}

impl Scan {
    pub(crate) fn new(
        api: &Api,
        stream: &str,
        subject: &str,
        sequences: RangeInclusive<u64>,
    ) -> Self {
        Self {
            api: api.clone(),
            stream: stream.to_owned(),
            subject: subject.to_owned(),
            next: *sequences.start(),
            last: *sequences.end(),
            window: 1,
            fetched: VecDeque::new(),
        }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Stored>, BrokerError> {
        while self.fetched.is_empty() && self.next <= self.last {
            self.fetch().await?;
        }
        Ok(self.fetched.pop_front())
    }

    /// Asks from several sequences at once: many where messages are close, few where they are not.
    async fn fetch(&mut self) -> Result<(), BrokerError> {
        let starts = (self.next..=self.last).take(self.window);
        let get = |start| Stored::get(&self.api, &self.stream, &self.subject, start);
        for answer in try_join_all(starts.map(get)).await? {
            match answer.filter(|it| it.sequence <= self.last) {
                Some(found) if found.sequence < self.next => {}
                Some(found) => {
                    self.next = found.sequence + 1;
                    self.fetched.push_back(found);
                }
                None => self.next = u64::MAX,
            }
        }
        let largest = self.fetched.iter().map(|it| it.payload.len()).max();
        let affordable = WINDOW_BYTES / largest.unwrap_or(0).max(1);
        self.window = (self.fetched.len() * 2).min(affordable).clamp(1, WINDOW);
        Ok(())
    }
}
