use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{History, Message, RETRY_COUNT_HEADER};

/// A header of the packed form alone. Neither the handler nor the broker sees it.
const HISTORY_HEADER: &str = "x-callboard-history";

/// A Core message in one run of bytes, which pins no read buffer while it waits.
///
/// These bytes are stored on disk and sent between replicas, so their layout is fixed: postcard's
/// encoding of retry count, subject, optional reply subject, header pairs and payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packed(Bytes);

/// All that comes before the payload.
#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    retries: u32,
    subject: &'a str,
    reply: Option<&'a str>,
    headers: Vec<(&'a str, &'a str)>,
}

fn pack(message: &Message, retries: u32, history: Option<&History>) -> Vec<u8> {
    let is_kept = |(name, _): &(&str, &str)| {
        !name.eq_ignore_ascii_case(RETRY_COUNT_HEADER) && *name != HISTORY_HEADER
    };
    let history = history.map(History::to_json);
    let history = history.as_deref().map(|json| (HISTORY_HEADER, json));
    let envelope = Envelope {
        retries,
        subject: &message.subject,
        reply: message.reply(),
        headers: message
            .headers
            .iter()
            .filter(is_kept)
            .chain(history)
            .collect(),
    };
    let bytes = Vec::with_capacity(message.subject.len() + message.payload.len() + 8);
    let start = postcard::to_extend(&(envelope, message.payload.len()), bytes);
    let mut bytes = start.expect("writing to a Vec cannot fail");
    bytes.extend_from_slice(&message.payload);
    bytes
}

/// The envelope, its bytes, and the payload.
fn read(bytes: &[u8]) -> postcard::Result<(Envelope<'_>, &[u8], &[u8])> {
    let (envelope, rest) = postcard::take_from_bytes(bytes)?;
    let start = &bytes[..bytes.len() - rest.len()];
    Ok((envelope, start, postcard::from_bytes(rest)?))
}

const CHECKED: &str = "checked when it was made";

impl Packed {
    /// Packs a message that will say, once unpacked, that it has been retried `retries` times.
    pub fn new(message: &Message, retries: u32) -> Self {
        Self::with_history(message, retries, None)
    }

    /// The same, for a message with a history.
    pub fn with_history(message: &Message, retries: u32, history: Option<&History>) -> Self {
        Self(pack(message, retries, history).into_boxed_slice().into())
    }

    /// Takes back what [`as_bytes`](Self::as_bytes) gave; `None` if the bytes are something else.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        (read(bytes).is_ok()).then(|| Self(Bytes::copy_from_slice(bytes)))
    }

    /// The stored form.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// How many times it will say that it has been retried.
    pub fn retries(&self) -> u32 {
        postcard::take_from_bytes(&self.0).expect(CHECKED).0
    }

    /// Bytes that are equal for copies which differ in nothing but their payload, and that payload.
    pub fn split(&self) -> (&[u8], Bytes) {
        let (_, envelope, payload) = read(&self.0).expect(CHECKED);
        (envelope, self.0.slice_ref(payload))
    }

    /// The message, with [`RETRY_COUNT_HEADER`] set unless its count is zero.
    pub fn unpack(&self) -> Message {
        self.unpack_with_history().0
    }

    /// The same, and the message's history.
    pub fn unpack_with_history(&self) -> (Message, Option<Box<History>>) {
        let (envelope, _, payload) = read(&self.0).expect(CHECKED);
        let mut message = Message::new(envelope.subject, self.0.slice_ref(payload));
        let mut history = None;
        (message.headers).reserve(envelope.headers.len() + usize::from(envelope.retries > 0));
        for (name, value) in envelope.headers {
            match name {
                HISTORY_HEADER => history = History::from_json(value.as_bytes()).map(Box::new),
                _ => message.headers.append(name.to_owned(), value),
            }
        }
        if envelope.retries > 0 {
            message
                .headers
                .append(RETRY_COUNT_HEADER, envelope.retries.to_string());
        }
        if let Some(reply) = envelope.reply {
            message.details_mut().reply = Some(reply.to_owned());
        }
        (message, history)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Headers;

    #[test]
    fn the_layout_is_fixed() {
        let headers = Headers::from_iter([("K", "v"), (RETRY_COUNT_HEADER, "2")]);
        let mut message = Message::new("a.b", "hi").with_headers(headers);
        message.details_mut().reply = Some("r".into());
        let packed = Packed::new(&message, 2);
        assert_eq!(
            packed.as_bytes(),
            b"\x02\x03a.b\x01\x01r\x01\x01K\x01v\x02hi"
        );
        assert_eq!(packed.unpack(), message);
    }

    #[test]
    fn a_history_travels_unseen_and_cannot_be_forged() {
        let json = r#"{"failures":2,"last_error":"no","since":7,"deaths":1,"deaths_alone":0}"#;
        let (history, plain) = (
            History::from_json(json.as_bytes()).unwrap(),
            Message::new("a", "x"),
        );
        assert_eq!(history.to_json(), json);
        let packed = Packed::with_history(&plain, 0, Some(&history));
        assert_eq!(
            packed.unpack_with_history(),
            (plain.clone(), Some(history.into()))
        );

        let forged = plain
            .clone()
            .with_headers(Headers::from_iter([(HISTORY_HEADER, json)]));
        assert_eq!(Packed::new(&forged, 0).unpack_with_history(), (plain, None));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_copy_splits_into_its_envelope_and_its_payload(size in 0..9000_usize, retries in 0..3_u8) {
            let message = Message::new("a", vec![size as u8; size]);
            let packed = Packed::new(&message, retries.into());
            prop_assert_eq!(packed.split(), (&[retries, 1, b'a', 0, 0][..], message.payload));
        }

        #[test]
        fn a_truncated_copy_is_refused(payload: Vec<u8>, cut in 1..6_usize) {
            let packed = Packed::new(&Message::new("a.b", payload), 1);
            let bytes = packed.as_bytes();
            prop_assert_eq!(Packed::from_bytes(&bytes[..bytes.len() - cut]), None);
        }
    }
}
