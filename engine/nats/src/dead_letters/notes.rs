//! The app's store for notes on single messages: a [`History`] as JSON, on a subject for each.
//!
//! They have a stream of their own, so that a full letter stream does not stop them. An account
//! that allows no such stream keeps them among its letters.

use std::{cell::Cell, collections::BTreeSet, rc::Rc, time::Duration};

use async_nats::HeaderMap;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard_core::{
    BrokerError, ErrorKind, History, Position,
    broker::{BrokerFuture, NoteStore},
};
use serde_json::json;
use tokio::sync::Mutex;

use super::stream::{LetterStream, pattern};
use crate::{
    StreamSettings,
    connection::{
        api::{ApiError, STREAM_NOT_FOUND},
        streams,
        streams::Content,
    },
    subject,
};

/// For a note whose message the stream has dropped, and which so is never cleared.
const MAX_AGE: Duration = Duration::from_secs(90 * 24 * 3600);
/// The server lists no more subjects in one answer.
const MAX_LISTED: usize = 100_000;

pub(crate) struct NoteStream {
    letters: Rc<LetterStream>,
    name: String,
    prefix: String,
    making: Mutex<()>,
    /// Whether the stream exists, once that is settled.
    has_stream: Cell<Option<bool>>,
}

impl NoteStream {
    pub(crate) fn new(letters: Rc<LetterStream>) -> Self {
        Self {
            name: format!(
                "CALLBOARD_NOTES_{}",
                subject::token(&letters.api.instance.app)
            ),
            prefix: letters.sibling_prefix("notes"),
            making: Mutex::new(()),
            has_stream: Cell::new(None),
            letters,
        }
    }

    /// Where a note may be: each stream, and the subject there.
    fn places(&self, key: &str) -> [(&str, String); 2] {
        let own = format!("{}.{key}", self.prefix);
        [
            (&self.name, own),
            (&self.letters.name, pattern(&format!("note.{key}"))),
        ]
    }

    /// It makes no stream.
    async fn read(&self, key: &str) -> Result<Option<History>, ApiError> {
        for (stream, subject) in self.places(key) {
            match self.letters.api.last_message(stream, &subject).await {
                Err(error) if error.is(STREAM_NOT_FOUND) => {}
                found => {
                    let json = found?.and_then(|it| {
                        BASE64_STANDARD.decode(it["message"]["data"].as_str()?).ok()
                    });
                    return Ok(json.and_then(|it| History::from_json(&it)));
                }
            }
        }
        Ok(None)
    }

    /// `None` clears the note.
    async fn write(&self, key: &str, note: Option<&History>) -> Result<(), ApiError> {
        let (api, has_stream) = (&self.letters.api, self.provide().await?);
        let (stream, subject) = &self.places(key)[usize::from(!has_stream)];
        let json = note.map(|it| it.to_json().into());
        let written = match json {
            None => api
                .call(
                    &format!("STREAM.PURGE.{stream}"),
                    &json!({ "filter": subject }),
                )
                .await
                .map(drop),
            Some(json) if has_stream => {
                api.request(subject, HeaderMap::new(), json).await.map(drop)
            }
            Some(json) => self
                .letters
                .keep(&format!("note.{key}"), HeaderMap::new(), json)
                .await
                .map(drop),
        };
        // It may have been deleted, or made by another replica.
        written.inspect_err(|_| self.has_stream.set(None))
    }

    async fn provide(&self) -> Result<bool, ApiError> {
        let _alone = self.making.lock().await;
        if let Some(has_stream) = self.has_stream.get() {
            return Ok(has_stream);
        }
        let api = &self.letters.api.awaiting_elections();
        let find_or_make = async {
            if api.stream(&self.name).await?.is_some() {
                return Ok(());
            }
            // First, so that notes never take the account's last stream from the letters.
            self.letters.provide().await?;
            let settings = StreamSettings {
                replicas: self.letters.settings.replicas,
                storage: self.letters.settings.storage,
                ..StreamSettings::new().max_age(MAX_AGE)
            };
            let subjects = format!("{}.>", self.prefix);
            streams::create(api, &self.name, &[&subjects], &settings, Content::Notes).await
        };
        let has_stream = match find_or_make.await {
            Ok(()) => true,
            Err(error) if error.is_lasting() => false,
            Err(error) => return Err(error),
        };
        self.has_stream.set(Some(has_stream));
        Ok(has_stream)
    }
}

/// One consumer's part of the app's notes.
#[derive(Clone)]
pub(crate) struct ConsumerNotes {
    stream: Rc<NoteStream>,
    /// The stream that it reads, and its own name.
    prefix: String,
}

impl ConsumerNotes {
    pub(crate) fn new(notes: &Rc<NoteStream>, stream: &str, consumer: &str) -> Self {
        Self {
            stream: notes.clone(),
            prefix: format!("{stream}.{consumer}"),
        }
    }

    /// Leaves an empty note under sequence 0, and says whether there was none: no mount that takes a
    /// lease has read the consumer before. It fails if this user may not keep notes.
    pub(crate) async fn mark_as_keyed(&self) -> Result<bool, BrokerError> {
        let at = |stored_at| Position::Stream {
            sequence: 0,
            stored_at,
            consumer_sequence: 0,
            pending: 0,
        };
        let mark = async {
            let is_new = self.read(at(0)).await?.is_none();
            self.write(at(0), Some(&History::default())).await?;
            self.write(at(1), None).await?;
            Ok::<_, BrokerError>(is_new)
        };
        match mark.await {
            Err(error) if error.kind() == ErrorKind::Denied => Err(error.context(format!(
                "a keyed mount keeps the due times of its retries in stream {}, on \"{}.>\"",
                self.stream.name, self.stream.prefix
            ))),
            // Health tells of other faults when a note is needed.
            marked => Ok(marked.unwrap_or(true)),
        }
    }

    /// The stream sequences of the messages that have notes, if all can be listed.
    pub(crate) async fn sequences(self) -> Option<BTreeSet<u64>> {
        for (stream, filter) in self.stream.places(&format!("{}.*", self.prefix)) {
            match self.stream.letters.api.counts(stream, &filter).await {
                Err(error) if error.is(STREAM_NOT_FOUND) => {}
                counts => {
                    let counts = counts.ok().filter(|it| it.len() < MAX_LISTED)?;
                    let ids = counts
                        .keys()
                        .filter_map(|it| it.rsplit('.').next()?.split_once('-'));
                    return Some(
                        ids.filter_map(|(sequence, _)| sequence.parse().ok())
                            .collect(),
                    );
                }
            }
        }
        Some(BTreeSet::new())
    }

    /// Tries `attempt` on the note's key for as long as an election may take.
    async fn patiently<T>(
        &self,
        position: Position,
        attempt: impl AsyncFn(&str) -> Result<T, ApiError>,
    ) -> Result<T, BrokerError> {
        let key = format!("{}.{}", self.prefix, position.id().unwrap_or_default());
        let api = &self.stream.letters.api;
        Ok(api.outlast_election(async || attempt(&key).await).await?)
    }
}

impl NoteStore for ConsumerNotes {
    fn read(&self, position: Position) -> BrokerFuture<'_, Option<History>> {
        Box::pin(self.patiently(position, async |key| self.stream.read(key).await))
    }

    fn write<'a>(&'a self, position: Position, note: Option<&'a History>) -> BrokerFuture<'a, ()> {
        Box::pin(self.patiently(position, async move |key| {
            self.stream.write(key, note).await
        }))
    }
}
