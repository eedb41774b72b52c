//! The fields that an entry's metadata and a batch member's have in common.
//!
//! The protocol calls keys and properties text, but brokers do not check that, and some clients
//! put any bytes there.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use callboard_core::{Details, Message};
use prost::{
    Message as _,
    encoding::{self, DecodeContext, WireType},
};

/// The fields' numbers.
pub(crate) struct Tags {
    properties: u32,
    key: u32,
    key_is_base64: u32,
    ordering_key: u32,
    event_time: u32,
    null_value: u32,
    other_texts: &'static [u32],
}

/// In `MessageMetadata`.
pub(crate) const OF_ENTRY: Tags = Tags {
    properties: 4,
    key: 6,
    key_is_base64: 17,
    ordering_key: 18,
    event_time: 12,
    null_value: 25,
    other_texts: &[1, 5, 7, 14, 26],
};

/// In `SingleMessageMetadata`.
pub(crate) const OF_MEMBER: Tags = Tags {
    properties: 1,
    key: 2,
    key_is_base64: 6,
    ordering_key: 7,
    event_time: 5,
    null_value: 9,
    other_texts: &[],
};

/// See [`Details::binary_properties`].
pub(crate) type BinaryProperties = Vec<(Bytes, Bytes)>;

#[derive(prost::Message)]
struct Property {
    #[prost(bytes = "bytes", required, tag = "1")]
    name: Bytes,
    #[prost(bytes = "bytes", required, tag = "2")]
    value: Bytes,
}

impl Tags {
    /// Reads `bytes` into `metadata`, which must be empty. A key that is not UTF-8 becomes base64.
    /// Other text gets replacement characters, and such properties are also returned as they came.
    #[inline]
    pub(crate) fn read<M>(&self, bytes: &[u8], metadata: &mut M) -> Option<BinaryProperties>
    where
        M: prost::Message + Default,
    {
        if metadata.merge(bytes).is_ok() {
            return Some(Vec::new());
        }
        let (mended, binary) = self.mend(bytes)?;
        *metadata = M::decode(&mended[..]).ok()?;
        Some(binary)
    }

    #[cold]
    fn mend(&self, mut bytes: &[u8]) -> Option<(Vec<u8>, BinaryProperties)> {
        let (mut out, mut binary, mut has_binary_key) = (Vec::new(), Vec::new(), false);
        while !bytes.is_empty() {
            let field = bytes;
            let (tag, wire) = encoding::decode_key(&mut bytes).ok()?;
            let mut value = bytes;
            encoding::skip_field(wire, tag, &mut bytes, DecodeContext::default()).ok()?;
            let is_text =
                [self.properties, self.key].contains(&tag) || self.other_texts.contains(&tag);
            if !is_text || wire != WireType::LengthDelimited {
                out.extend_from_slice(&field[..field.len() - bytes.len()]);
                continue;
            }
            let size = encoding::decode_varint(&mut value).ok()?;
            let value = &value[..size as usize];
            if tag == self.properties {
                let Property { name, value } = Property::decode(value).ok()?;
                self.put_property(&mut out, lossy(&name).as_bytes(), lossy(&value).as_bytes());
                if str::from_utf8(&name).and(str::from_utf8(&value)).is_err() {
                    binary.push((name, value));
                }
            } else if tag == self.key && str::from_utf8(value).is_err() {
                put_bytes(&mut out, tag, BASE64_STANDARD.encode(value).as_bytes());
                has_binary_key = true;
            } else {
                put_bytes(&mut out, tag, lossy(value).as_bytes());
            }
        }
        if has_binary_key {
            encoding::bool::encode(self.key_is_base64, &true, &mut out);
        }
        Some((out, binary))
    }

    /// Appends all of them that `message` has.
    #[inline]
    pub(crate) fn put(&self, out: &mut Vec<u8>, message: &Message) {
        let details = message.details.as_deref();
        let mut binary = details.map_or(&[][..], |it| &it.binary_properties);
        for (name, value) in message.headers.iter() {
            // Unless the header has been changed since, the bytes that it stands for.
            match (binary.iter()).position(|it| lossy(&it.0) == name && lossy(&it.1) == value) {
                Some(at) => {
                    self.put_property(out, &binary[at].0, &binary[at].1);
                    binary = &binary[at + 1..];
                }
                None => self.put_property(out, name.as_bytes(), value.as_bytes()),
            }
        }
        let Some(details) = details else { return };
        self.put_keys(out, details);
        if let Some(time) = &details.event_time {
            encoding::uint64::encode(self.event_time, time, out);
        }
        if details.null_value {
            encoding::bool::encode(self.null_value, &true, out);
        }
    }

    pub(crate) fn put_keys(&self, out: &mut Vec<u8>, details: &Details) {
        if let Some(key) = &details.key {
            put_bytes(out, self.key, key.as_bytes());
            if details.key_is_base64 {
                encoding::bool::encode(self.key_is_base64, &true, out);
            }
        }
        if let Some(key) = &details.ordering_key {
            put_bytes(out, self.ordering_key, key);
        }
    }

    fn put_property(&self, out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
        let size = |it: &[u8]| 1 + encoding::encoded_len_varint(it.len() as u64) + it.len();
        encoding::encode_key(self.properties, WireType::LengthDelimited, out);
        encoding::encode_varint((size(name) + size(value)) as u64, out);
        put_bytes(out, 1, name);
        put_bytes(out, 2, value);
    }
}

fn lossy(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

fn put_bytes(out: &mut Vec<u8>, tag: u32, bytes: &[u8]) {
    encoding::encode_key(tag, WireType::LengthDelimited, out);
    encoding::encode_varint(bytes.len() as u64, out);
    out.extend_from_slice(bytes);
}
