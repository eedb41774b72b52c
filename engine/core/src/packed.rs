use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer};

use crate::{Message, RETRY_COUNT_HEADER};

/// A Core message in one allocation of its own, which pins no read buffer while it waits.
///
/// These bytes are stored on disk and sent between replicas, so their layout is fixed: postcard's
/// encoding of retry count, subject, optional reply subject, header pairs and payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packed(Arc<[u8]>);

#[derive(Serialize, Deserialize)]
struct Layout<'a> {
    retries: u32,
    subject: &'a str,
    reply: Option<&'a str>,
    headers: Vec<(&'a str, &'a str)>,
    #[serde(serialize_with = "in_one_piece")]
    payload: &'a [u8],
}

fn in_one_piece<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl Packed {
    /// Packs a message that will say, once unpacked, that it has been retried `retries` times.
    pub fn new(message: &Message, retries: u32) -> Self {
        let is_kept = |(name, _): &(&str, &str)| !name.eq_ignore_ascii_case(RETRY_COUNT_HEADER);
        let layout = Layout {
            retries,
            subject: &message.subject,
            reply: message.reply(),
            headers: message.headers.iter().filter(is_kept).collect(),
            payload: &message.payload,
        };
        let bytes = postcard::to_extend(&layout, Vec::with_capacity(message.weight()));
        Self(bytes.expect("writing to a Vec cannot fail").into())
    }

    /// Takes back what [`as_bytes`](Self::as_bytes) gave; `None` if the bytes are something else.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let layout = postcard::from_bytes::<Layout>(bytes);
        layout.is_ok().then(|| Self(bytes.into()))
    }

    /// The stored form.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The message, with [`RETRY_COUNT_HEADER`] set unless its count is zero.
    pub fn unpack(&self) -> Message {
        let layout: Layout = postcard::from_bytes(&self.0).expect("checked when it was made");
        let mut message = Message::new(
            layout.subject,
            Bytes::from_owner(self.0.clone()).slice_ref(layout.payload),
        );
        for (name, value) in layout.headers {
            message.headers.append(name.to_owned(), value);
        }
        if layout.retries > 0 {
            message
                .headers
                .append(RETRY_COUNT_HEADER, layout.retries.to_string());
        }
        if let Some(reply) = layout.reply {
            message.details_mut().reply = Some(reply.to_owned());
        }
        message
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

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_truncated_copy_is_refused(payload: Vec<u8>, cut in 1..6_usize) {
            let packed = Packed::new(&Message::new("a.b", payload), 1);
            let bytes = packed.as_bytes();
            prop_assert_eq!(Packed::from_bytes(&bytes[..bytes.len() - cut]), None);
        }
    }
}
