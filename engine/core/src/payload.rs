use std::ops::Deref;

use bytes::Bytes;

use crate::Message;

/// A type that a handler can take as its message: any serde type, read from JSON, or [`Raw`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be read from a message",
    note = "add `#[derive(serde::Deserialize)]` to it, or take `&Raw` for the bytes"
)]
pub trait Payload: Sized {
    /// Reads the message's body. The error goes into the dead letter.
    fn decode(message: &Message) -> Result<Self, String>;
}

/// A message's body, undecoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Raw(pub Bytes);

impl Deref for Raw {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Payload for Raw {
    fn decode(message: &Message) -> Result<Self, String> {
        Ok(Self(message.payload.clone()))
    }
}

#[cfg(feature = "json")]
mod json {
    use serde::de::DeserializeOwned;

    use super::{Message, Payload};

    impl<T: DeserializeOwned> Payload for T {
        #[inline]
        fn decode(message: &Message) -> Result<Self, String> {
            // Checking UTF-8 once is faster than letting the parser check each string.
            let text = str::from_utf8(&message.payload)
                .map_err(|error| format!("the body is not UTF-8, so not JSON: {error}"))?;
            let text = match &message.details {
                Some(details) if details.null_value => "null",
                _ => text.strip_prefix('\u{feff}').unwrap_or(text),
            };
            serde_json::from_str(text).map_err(|error| explain::<T>(text, &error))
        }
    }

    /// Tracking the path costs time, so only a payload that has already failed pays for it.
    #[cold]
    fn explain<T: DeserializeOwned>(text: &str, error: &serde_json::Error) -> String {
        if text.trim().is_empty() {
            return "the body is empty, and JSON was expected".to_owned();
        }
        let mut parser = serde_json::Deserializer::from_str(text);
        match serde_path_to_error::deserialize::<_, T>(&mut parser) {
            Err(located) if located.path().iter().next().is_some() => {
                let path = crate::one_line(&located.path().to_string(), 256);
                format!("invalid JSON in field `{path}`: {error}")
            }
            _ => format!("invalid JSON: {error}"),
        }
    }
}
