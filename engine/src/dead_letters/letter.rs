use std::time::SystemTime;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard_core::{Position, key_hash};
use callboard_pulsar::METADATA_HEADER;
use jiff::Timestamp;
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::{Message, RETRY_COUNT_HEADER, mount::kinds::KIND_HEADER, words::timestamp};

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
        fact("app");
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

    /// Its error without what tells one message from the next: `#` stands for each number or id, and
    /// `"#"` for quoted text.
    pub fn error_pattern(&self) -> String {
        pattern(&self.error)
    }

    /// Gives its message a position if it has none, by which an inbox and a reply's id know a second
    /// replay. The time tells it from a letter of a store that was made again.
    pub(super) fn give_position(&mut self) {
        if self.message.position == Position::Nowhere {
            let time = self
                .time
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default();
            let mut position = [0; 32];
            position[..8].copy_from_slice(&(time.as_millis() as u64).to_be_bytes());
            position[8..16].copy_from_slice(&key_hash(self.id.as_bytes()).get().to_be_bytes());
            self.message.position = Position::Opaque(position);
            // With such a position, this header would make it a reminder.
            self.message.headers.remove(KIND_HEADER);
        }
    }

    /// Why no handler may be given it, if its payload is not a message's.
    pub(super) fn defect(&self) -> Option<String> {
        self.message.headers.get_str(METADATA_HEADER)?;
        Some(format!(
            "it holds a raw Pulsar entry, which can only be exported or purged ({})",
            self.error
        ))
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
            "time": timestamp(self.time),
            "position": self.position,
            "bytes": self.message.payload.len(),
        })
    }
}

impl Serialize for StoredLetter {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut letter, message) = (self.outline(), &self.message);
        letter["headers"] = json!(message.headers.iter().collect::<Vec<_>>());
        if let Some(details) = &message.details {
            if let Some(key) = &details.key {
                letter["key"] = key.as_str().into();
                letter["key_is_base64"] = details.key_is_base64.into();
            }
            if let Some(key) = &details.ordering_key {
                put_bytes(&mut letter, "ordering_key", key);
            }
            if let Some(time) = details.event_time {
                letter["event_time"] = time.into();
            }
            if let Some(version) = details.schema_version {
                letter["schema_version"] = version.into();
            }
            if !details.binary_properties.is_empty() {
                let pairs = details.binary_properties.iter();
                let pairs =
                    pairs.map(|(name, value)| [name, value].map(|it| BASE64_STANDARD.encode(it)));
                letter["binary_properties"] = json!(Vec::from_iter(pairs));
            }
            if details.null_value {
                letter["null_value"] = true.into();
            }
        }
        put_bytes(&mut letter, "payload", &message.payload);
        letter.serialize(serializer)
    }
}

fn put_bytes(letter: &mut serde_json::Value, name: &str, bytes: &[u8]) {
    match str::from_utf8(bytes) {
        Ok(text) => letter[name] = text.into(),
        Err(_) => letter[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into(),
    }
}

fn pattern(error: &str) -> String {
    let is_in_word = |it: char| it.is_alphanumeric() || matches!(it, '-' | '_');
    let (mut pattern, mut rest) = (String::new(), error);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' => quoted_length(rest).unwrap_or(1),
            _ if is_in_word(first) => rest.find(|it| !is_in_word(it)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let (part, after) = rest.split_at(length);
        // A short word that begins with a letter, as `u64` does, is a name.
        let is_name = first.is_alphabetic() && length <= 4;
        pattern += match part {
            _ if first == '"' && length > 1 => "\"#\"",
            _ if !is_name && part.contains(|it: char| it.is_ascii_digit()) => "#",
            _ => part,
        };
        rest = after;
    }
    pattern
}

/// With both quotes, if `text` has the closing one.
fn quoted_length(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate().skip(1);
    loop {
        match bytes.next()? {
            (place, b'"') => return Some(place + 1),
            (_, b'\\') => drop(bytes.next()),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::pattern;

    #[test]
    fn a_pattern_keeps_what_errors_have_in_common() {
        for (error, expected) in [
            ("order 17 is -3.5 € short", "order # is #.# € short"),
            ("no user f47ac10b-58cc-4372", "no user #"),
            (
                r#"string "é\"x", expected u64"#,
                r##"string "#", expected u64"##,
            ),
            (
                r#"missing field `id`, cut "of\"#,
                r#"missing field `id`, cut "of\"#,
            ),
        ] {
            assert_eq!(pattern(error), expected);
            assert_eq!(pattern(expected), expected);
        }
    }
}
