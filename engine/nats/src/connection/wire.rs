//! Messages to and from the client's types.

use std::{
    borrow::Cow,
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
};

use async_nats::{Client, HeaderMap, HeaderName, Subject, Subscriber, message::OutboundMessage};
use bytes::Bytes;
use callboard_core::{
    BrokerError, Headers, MESSAGE_ID_HEADER, Message, Position, RETRY_COUNT_HEADER, spares,
};
use futures_util::{FutureExt, StreamExt};
use tokio::task::unconstrained;

use crate::source::copies::OWNER;

/// The client reads into buffers of this size, and a payload keeps all of its buffer alive.
const READ_BUFFER: usize = 64 * 1024;

/// Headers of this size cost too much to be held twice, or by many messages in the client.
pub(crate) const LARGE_HEADERS: usize = 1024;

/// Converts arriving messages. A run of messages on one subject shares its text.
#[derive(Default)]
pub(crate) struct Reader {
    subject: Arc<str>,
    /// The connection's count of bytes at the last burst, and this reader's share of them since.
    connection_bytes: u64,
    own_bytes: u64,
    shares_buffers: bool,
}

impl Reader {
    /// Call it after each burst. While other traffic fills the read buffers, payloads are copied
    /// out, so that a mailbox holds no more memory than it counts.
    pub(crate) fn end_burst(&mut self, client: &Client) {
        let total = client.statistics().in_bytes.load(Relaxed);
        let all = total - std::mem::replace(&mut self.connection_bytes, total);
        self.shares_buffers = std::mem::take(&mut self.own_bytes) < all / 4 * 3;
    }

    /// Takes the payload and, if it is still there, the reply subject.
    #[inline]
    pub(crate) fn read(
        &mut self,
        message: &mut async_nats::Message,
        position: Position,
    ) -> Arc<Message> {
        const FRAMING: usize = 16;
        self.own_bytes += (message.length + FRAMING) as u64;
        let has_large_headers = has_large_headers(message);
        spares::make(|read| {
            if *read.subject != *message.subject {
                if *self.subject != *message.subject {
                    self.subject = message.subject.as_str().into();
                }
                read.subject = self.subject.clone();
            }
            read.position = position;
            std::mem::swap(&mut read.payload, &mut message.payload);
            // The headers' own bytes are in the payload's buffer too.
            if has_large_headers || (self.shares_buffers && read.payload.len() < READ_BUFFER / 2) {
                read.payload = Bytes::copy_from_slice(&read.payload);
            }
            if let Some(reply) = message.reply.take() {
                read.details_mut().reply = Some(reply.into_string());
            }
            if let Some(map) = &message.headers {
                (read.headers).reserve(map.iter().map(|(_, values)| values.len()).sum());
            }
            for (name, value) in headers(message) {
                let name = own(name).map_or_else(|| name.to_owned().into(), Cow::Borrowed);
                read.headers.append(name, value);
            }
        })
    }
}

#[inline]
pub(crate) fn has_large_headers(message: &async_nats::Message) -> bool {
    message.length.saturating_sub(message.payload.len()) > LARGE_HEADERS
}

#[inline]
pub(crate) fn headers(message: &async_nats::Message) -> impl Iterator<Item = (&str, &str)> + Clone {
    let names = message.headers.iter().flat_map(HeaderMap::iter);
    names.flat_map(|(name, values)| values.iter().map(|value| (name.as_ref(), value.as_str())))
}

/// Passes on `first`, and then all that `subscriber` holds already. They go by reference, since
/// each move of one would copy 200 bytes.
#[inline]
pub(crate) fn for_each_arrived(
    first: Option<async_nats::Message>,
    subscriber: &mut Subscriber,
    mut take: impl FnMut(&mut async_nats::Message),
) {
    first.into_iter().for_each(|mut first| take(&mut first));
    let drain = poll_fn(|cx| {
        while let Poll::Ready(Some(message)) = &mut subscriber.poll_next_unpin(cx) {
            take(message);
        }
        Poll::Ready(())
    });
    unconstrained(drain).now_or_never();
}

/// The names on every retry copy and reply need no allocation.
fn own(name: &str) -> Option<&'static str> {
    [RETRY_COUNT_HEADER, OWNER, MESSAGE_ID_HEADER]
        .into_iter()
        .find(|own| *own == name)
}

/// Converts messages to send. A run of messages on one subject shares its text.
#[derive(Default)]
pub(crate) struct Writer(Option<Subject>);

impl Writer {
    /// The subject of the last message.
    pub(crate) fn subject(&self) -> Option<&str> {
        self.0.as_deref()
    }

    pub(crate) fn write(&mut self, message: Message) -> Result<OutboundMessage, BrokerError> {
        self.0.take_if(|known| **known != *message.subject);
        let subject = self.0.get_or_insert_with(|| (*message.subject).into());
        let headers = (!message.headers.is_empty()).then(|| header_map(message.headers));
        Ok(OutboundMessage {
            subject: subject.clone(),
            reply: message.details.and_then(|it| it.reply).map(Subject::from),
            headers: headers.transpose()?,
            payload: message.payload,
        })
    }
}

pub(crate) fn header_map(headers: Headers) -> Result<HeaderMap, BrokerError> {
    let mut map = HeaderMap::new();
    for (name, value) in headers {
        // The client's own conversion from text panics on a bad name.
        let name = own(&name)
            .map_or_else(|| name.parse(), |own| Ok(HeaderName::from_static(own)))
            .map_err(|_| {
                BrokerError::invalid(format!("{name:?} cannot be a NATS header's name"))
            })?;
        map.append(name, value);
    }
    Ok(map)
}

/// What the headers add to a message, as the server counts it.
pub(crate) fn header_bytes(headers: &Headers) -> usize {
    let lines = headers
        .iter()
        .map(|(name, value)| name.len() + ": ".len() + value.len() + "\r\n".len());
    "NATS/1.0\r\n\r\n".len() + lines.sum::<usize>()
}

pub(crate) fn size(message: &Message) -> usize {
    header_bytes(&message.headers) + message.payload.len()
}

/// The largest payload with which the server would take a message that it once sent, now that it
/// has more headers.
pub(crate) fn room_for_payload(message: &Message, max_payload: usize) -> Option<usize> {
    /// A longer protocol line than 4,096 bytes ends the connection.
    const MAX_NAMES: usize = 4000;
    /// Only the server may use these as a reply subject: for imports, gateways and acknowledgements.
    const RESERVED: [&str; 4] = ["_R_.", "_GR_.", "$GR.", "$JS."];
    let reply = message.reply().unwrap_or_default();
    let has_good_names = message.subject.len() + reply.len() <= MAX_NAMES
        && !RESERVED.iter().any(|prefix| reply.starts_with(prefix));
    let room = max_payload.checked_sub(header_bytes(&message.headers));
    room.filter(|_| has_good_names)
}
