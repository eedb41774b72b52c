use std::time::SystemTime;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::{Message, RETRY_COUNT_HEADER};

/// A dead letter as its store has it. It serializes to the form of `dead export`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredLetter {
    /// Its subscription, its store and its place there, as in `billing/stream/17`.
    pub id: String,
    /// The subscription that gave up.
    pub subscription: String,
    /// What that subscription read.
    pub source: String,
    /// Why, as [`Cause`](crate::Cause) displays it.
    pub cause: String,
    /// The last error.
    pub error: String,
    /// How many times it was delivered.
    pub attempts: u32,
    /// When it was given up on.
    pub time: SystemTime,
    /// Where the source's broker had the message, if it kept it.
    pub position: Option<String>,
    /// The message as the handler saw it, less its retry count and reply subject.
    pub message: Message,
}

impl StoredLetter {
    /// Takes off `message` what [`DeadLetter::describe`](crate::DeadLetter::describe) put on it.
    pub(super) fn read(id: String, subscription: &str, mut message: Message) -> Self {
        message.headers.remove(RETRY_COUNT_HEADER);
        let mut fact = |name| message.headers.remove(&format!("x-callboard-{name}"));
        fact("handler");
        let subject = fact("original-subject");
        let time = fact("time").and_then(|time| time.parse::<Timestamp>().ok());
        Self {
            id,
            subscription: subscription.to_owned(),
            source: fact("source").unwrap_or_default(),
            cause: fact("cause").unwrap_or_default(),
            error: fact("error").unwrap_or_default(),
            attempts: fact("attempts").and_then(|it| it.parse().ok()).unwrap_or(0),
            time: time
                .and_then(|it| it.try_into().ok())
                .unwrap_or(SystemTime::UNIX_EPOCH),
            position: fact("position"),
            message: Message {
                subject: subject.map_or(message.subject, Into::into),
                ..message
            },
        }
    }

    /// Everything but the headers and the payload.
    pub(crate) fn outline(&self) -> serde_json::Value {
        json!({
            "id": self.id,
            "subscription": self.subscription,
            "source": self.source,
            "subject": &*self.message.subject,
            "cause": self.cause,
            "error": self.error,
            "attempts": self.attempts,
            "time": crate::status::timestamp(self.time),
            "position": self.position,
            "bytes": self.message.payload.len(),
        })
    }
}

impl Serialize for StoredLetter {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut letter, message) = (self.outline(), &self.message);
        letter["headers"] = json!(message.headers.iter().collect::<Vec<_>>());
        if let Some(key) = message.details.as_ref().and_then(|it| it.key.as_deref()) {
            letter["key"] = key.into();
        }
        match str::from_utf8(&message.payload) {
            Ok(text) => letter["payload"] = text.into(),
            Err(_) => letter["payload_base64"] = BASE64_STANDARD.encode(&message.payload).into(),
        }
        letter.serialize(serializer)
    }
}
