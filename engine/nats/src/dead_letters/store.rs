//! Where dead letters from NATS are stored.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    time::{Duration, UNIX_EPOCH},
};

use async_nats::{HeaderMap, client::traits::Publisher};
use bytes::Bytes;
use callboard_core::{
    BrokerError, DeadLetter, Headers, Message,
    broker::{AppInstance, BrokerFuture, DeadLetterStore, KnownBroker, LetterCursor, Lock, Plan},
};
use tokio::time::Instant;

use super::{
    cursor, lock,
    notes::NoteStream,
    stream::{LetterStream, letters_of, loses_letters},
};
use crate::{
    connection::{
        api::{Api, ApiError, MESSAGE_TOO_LARGE},
        servers::ServerWatch,
        wire,
    },
    source::copies,
    subject,
};

/// What a stream allows, less room for headers that the server adds.
const MAX_HEADER_BYTES: usize = 60 * 1024;
/// How long it is remembered whether a stream retains a subject.
const REMEMBER: Duration = Duration::from_secs(2);

/// On an oversize letter: the sequences of its parts in the default stream.
pub(crate) const PAYLOAD_AT: &str = "x-callboard-payload-at";
pub(crate) const HEADERS_AT: &str = "x-callboard-headers-at";

/// The app's letters on one connection.
pub(crate) struct AppLetters {
    pub(crate) api: Api,
    /// The default store.
    pub(crate) stream: Rc<LetterStream>,
    pub(crate) notes: Rc<NoteStream>,
    pub(crate) instance: Rc<AppInstance>,
    pub(crate) servers: ServerWatch,
    retained: RefCell<HashMap<String, (Instant, bool)>>,
    /// The sequences of the stored parts of letters that are not yet stored themselves.
    parts: RefCell<HashMap<(String, &'static str), String>>,
}

/// One mount's part of them.
pub(crate) struct MountLetters {
    pub(crate) app: Rc<AppLetters>,
    pub(crate) plan: Plan,
}

impl DeadLetterStore for MountLetters {
    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()> {
        let destination = self.plan.dead_letter.as_deref();
        match self.plan.source.capabilities().keeps {
            true => Box::pin(self.app.store(letter, destination)),
            false => Box::pin(self.app.store_anywhere(letter, destination)),
        }
    }

    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        Box::pin(async {
            let Self { app, plan } = self;
            let explain = |error| BrokerError::from(error).context("cannot look for dead letters");
            let mut cursors = cursor::open(app, plan).await.map_err(explain)?;
            if !plan.source.capabilities().keeps {
                let broker = app.servers.broker().clone();
                cursors.push(
                    app.instance
                        .state
                        .letters(&plan.name, broker, copies::unstamp),
                );
            }
            Ok(cursors)
        })
    }

    fn lock(&self) -> BrokerFuture<'_, Option<Lock>> {
        let [app, name] = [&*self.app.instance.app, &self.plan.name].map(subject::token);
        let subject = format!("_CALLBOARD.replay.{app}.{name}");
        Box::pin(async move { lock::take(&self.app.api.link, &subject).await })
    }
}

/// What came of a mount's own destination.
enum Named<'a> {
    Stored,
    /// The default store is needed. The subject is where listeners have yet to hear of the letter.
    NotStored {
        listeners: Option<&'a str>,
    },
}

impl AppLetters {
    pub(crate) fn new(stream: LetterStream) -> Self {
        let stream = Rc::new(stream);
        Self {
            notes: Rc::new(NoteStream::new(stream.clone())),
            servers: ServerWatch::new(stream.api.link.clone()),
            api: stream.api.clone(),
            instance: stream.api.instance.clone(),
            stream,
            retained: RefCell::default(),
            parts: RefCell::default(),
        }
    }

    /// Stores a letter in the stream that retains `destination`, or else in the default one.
    async fn store(
        &self,
        letter: &DeadLetter,
        destination: Option<&str>,
    ) -> Result<(), BrokerError> {
        if let Named::NotStored { listeners } = self.store_if_retained(letter, destination).await? {
            self.store_by_default(letter).await?;
            self.tell_listeners(letter, listeners).await;
        }
        self.forget_parts(letter);
        Ok(())
    }

    /// Like [`store`](Self::store), for a message that no broker keeps meanwhile: the state folder
    /// stands in for a default stream that cannot be had.
    async fn store_anywhere(
        &self,
        letter: &DeadLetter,
        destination: Option<&str>,
    ) -> Result<(), BrokerError> {
        let Named::NotStored { listeners } = self.store_if_retained(letter, destination).await?
        else {
            self.forget_parts(letter);
            return Ok(());
        };
        if let Err(no_stream) = self.store_by_default(letter).await {
            let time = letter
                .time
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_millis();
            let name = format!("{time}-{}", letter.id);
            let message = copies::letter_message(letter);
            let broker = self.servers.broker().origin();
            let stored = self
                .instance
                .state
                .store_letter(name, message, broker)
                .await;
            stored.map_err(|no_file| {
                BrokerError::new(no_file.kind(), format!("{no_stream}; {no_file}"))
            })?;
        }
        self.tell_listeners(letter, listeners).await;
        self.forget_parts(letter);
        Ok(())
    }

    fn id(&self, letter: &DeadLetter) -> String {
        format!(
            "{} {} {} {}",
            self.instance.app, letter.handler, letter.source, letter.id
        )
    }

    fn forget_parts(&self, letter: &DeadLetter) {
        let id = self.id(letter);
        self.parts.borrow_mut().retain(|(its, _), _| *its != id);
    }

    async fn store_if_retained<'a>(
        &self,
        letter: &DeadLetter,
        destination: Option<&'a str>,
    ) -> Result<Named<'a>, BrokerError> {
        const NOT_STORED: Named = Named::NotStored { listeners: None };
        let Some(destination) = destination else {
            return Ok(NOT_STORED);
        };
        let is_known = match self.is_retained(destination).await {
            Ok(true) => true,
            Ok(false) => {
                let listeners = Some(destination);
                return Ok(Named::NotStored { listeners });
            }
            // For a user who may not look, a receipt has to do.
            Err(error) if error.is_denied() => false,
            Err(_) => return Ok(NOT_STORED),
        };
        let (headers, payload) = self.fit(letter).await?;
        match self.api.request(destination, headers, payload).await {
            Ok(receipt) if receipt["seq"].is_u64() => Ok(Named::Stored),
            Err(error) if error.is(MESSAGE_TOO_LARGE) => Ok(NOT_STORED),
            Err(ApiError::Unserved) => Ok(NOT_STORED),
            Err(error @ ApiError::Refused(..)) => {
                Err(BrokerError::from(error).context(format!("{destination:?}")))
            }
            Err(error) if is_known => {
                Err(BrokerError::from(error).context(format!("{destination:?}")))
            }
            // No stream was known to be there, and none has confirmed.
            Ok(_) | Err(_) => Ok(NOT_STORED),
        }
    }

    async fn is_retained(&self, subject: &str) -> Result<bool, ApiError> {
        let known = self.retained.borrow().get(subject).copied();
        if let Some((_, is_retained)) = known.filter(|(since, _)| since.elapsed() < REMEMBER) {
            return Ok(is_retained);
        }
        let stream = self.api.stream_for(subject).await?;
        let is_retained = stream.is_some_and(|(_, it)| loses_letters(&it["config"]).is_none());
        self.retained
            .borrow_mut()
            .insert(subject.to_owned(), (Instant::now(), is_retained));
        Ok(is_retained)
    }

    async fn store_by_default(&self, letter: &DeadLetter) -> Result<(), BrokerError> {
        let (headers, payload) = self.fit(letter).await?;
        self.keep(&letters_of(&letter.handler), headers, payload)
            .await
            .map(drop)
    }

    /// Best effort, as the letter is safe already.
    async fn tell_listeners(&self, letter: &DeadLetter, destination: Option<&str>) {
        let Some(destination) = destination.filter(|_| self.api.link.is_up()) else {
            return;
        };
        let mut message = copies::letter_message(letter);
        message.subject = destination.into();
        if wire::size(&message) > self.api.link.client.max_payload() {
            message.headers = Headers::new();
        }
        if let Ok(message) = wire::Writer::default().write(message) {
            let _ = self.api.link.client.publish_message(message).await;
        }
    }

    /// The letter as one message. If it is too large for that, its payload and original headers
    /// are first stored apart in the default stream, and the message gives their sequences.
    async fn fit(&self, letter: &DeadLetter) -> Result<(HeaderMap, Bytes), BrokerError> {
        let max_payload = self.api.link.client.max_payload();
        let id = self.id(letter);
        let mut message = copies::letter_message(letter);
        message.headers.insert("Nats-Msg-Id", id.clone());
        // A sender's own would point at the parts of another letter.
        message.headers.remove(PAYLOAD_AT);
        message.headers.remove(HEADERS_AT);
        if wire::size(&message) > max_payload
            || wire::header_bytes(&message.headers) > MAX_HEADER_BYTES
        {
            let original = &letter.message;
            let lines: String = original
                .headers
                .iter()
                .map(|(name, value)| format!("{name}:{value}\n"))
                .collect();
            message = Message::new("", Bytes::new());
            letter.describe(&mut message.headers);
            message.headers.insert("Nats-Msg-Id", id.clone());
            for (header, part) in [
                (PAYLOAD_AT, original.payload.clone()),
                (HEADERS_AT, lines.into()),
            ] {
                // A letter that is refused is tried again and again, and must not fill the stream.
                let key = (id.clone(), header);
                if !self.parts.borrow().contains_key(&key) {
                    let sequence = self.keep("part", HeaderMap::new(), part).await?.to_string();
                    self.parts.borrow_mut().insert(key.clone(), sequence);
                }
                message
                    .headers
                    .insert(header, self.parts.borrow()[&key].clone());
            }
        }
        Ok((wire::header_map(message.headers)?, message.payload))
    }

    async fn keep(
        &self,
        rest: &str,
        headers: HeaderMap,
        payload: Bytes,
    ) -> Result<u64, BrokerError> {
        let stored = self.stream.keep(rest, headers, payload).await;
        if matches!(stored, Err(ApiError::Unserved | ApiError::Failed(_))) {
            // The stream may have been deleted.
            self.parts.borrow_mut().clear();
        }
        stored.map_err(|error| BrokerError::new(error.kind(), self.stream.explain(&error)))
    }
}
