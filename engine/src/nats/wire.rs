//! Messages to and from the client's types.

use std::sync::Arc;

use async_nats::{HeaderMap, HeaderName, HeaderValue, Subject, message::OutboundMessage};
use callboard_core::{Headers, Message};

/// Converts arriving messages. A run of messages on one subject shares its text.
#[derive(Default)]
pub(super) struct Reader {
    subject: Arc<str>,
}

impl Reader {
    /// The message, and apart from it its reply subject, whose meaning depends on the source.
    #[inline]
    pub(super) fn read(&mut self, message: async_nats::Message) -> (Message, Option<Subject>) {
        if *self.subject != *message.subject {
            self.subject = message.subject.as_str().into();
        }
        let mut read = Message::new(self.subject.clone(), message.payload);
        for (name, values) in message.headers.iter().flat_map(HeaderMap::iter) {
            for value in values {
                read.headers
                    .append(AsRef::<str>::as_ref(name).to_owned(), value.as_str());
            }
        }
        (read, message.reply)
    }
}

pub(super) fn outbound(message: Message) -> Result<OutboundMessage, String> {
    Ok(OutboundMessage {
        subject: Subject::from(&*message.subject),
        reply: message.reply().map(Subject::from),
        headers: Some(header_map(&message.headers)?),
        payload: message.payload,
    })
}

pub(super) fn header_map(headers: &Headers) -> Result<HeaderMap, String> {
    let mut map = HeaderMap::new();
    for (name, value) in headers.iter() {
        // The client's own conversion from text panics on a bad name.
        let name: HeaderName = name
            .parse()
            .map_err(|_| format!("{name:?} cannot be a NATS header's name"))?;
        map.append(name, HeaderValue::from_lossy(value));
    }
    Ok(map)
}

/// What the headers add to a message, as the server counts it.
pub(super) fn header_bytes(headers: &Headers) -> usize {
    let lines = headers
        .iter()
        .map(|(name, value)| name.len() + ": ".len() + value.len() + "\r\n".len());
    "NATS/1.0\r\n\r\n".len() + lines.sum::<usize>()
}

pub(super) fn size(message: &Message) -> usize {
    header_bytes(&message.headers) + message.payload.len()
}
