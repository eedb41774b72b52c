//! The types that a handler takes and sends.

use std::ops::Deref;

use bytes::Bytes;

use super::Schema;
use crate::{Codec, Message};

/// A type that can be read from a message: any serde type, [`Raw`], or `Proto<T>`.
///
/// Implement it for a type with a format of its own.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be read from a message",
    note = "add `#[derive(serde::Deserialize)]` to it, or take `&Raw` for the bytes"
)]
pub trait Payload: Sized {
    /// Reads the message's body. The error goes into the dead letter.
    fn decode(message: &Message, codec: &Codec) -> Result<Self, String>;

    /// Reads the key or the value of a [`KeyValue`](crate::KeyValue).
    fn decode_part(part: &Message, codec: &Codec) -> Result<Self, String> {
        Self::decode(part, codec)
    }
}

/// A type that can be a message's body: any serde type, [`Raw`], or `Proto<T>`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent as a message",
    note = "add `#[derive(serde::Serialize)]` to it, or send `Raw` bytes"
)]
pub trait Encode {
    /// Writes the body.
    fn encode(&self, codec: &Codec) -> Result<Bytes, String>;

    /// Writes the body for a destination that declares `schema`.
    fn encode_as(&self, _schema: &Schema, codec: &Codec) -> Result<Bytes, String> {
        self.encode(codec)
    }

    /// The schema that [`encode`](Self::encode) writes with, to be declared to Pulsar.
    fn writer_schema(&self) -> Option<Schema> {
        None
    }
}

/// What a handler takes: one [`Payload`], or a slice of them, which makes it a batch handler.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be read from a message",
    note = "add `#[derive(serde::Deserialize)]` to it, or take `&Raw` for the bytes"
)]
pub trait Input {
    /// What one message becomes.
    type Item: Payload;
    /// Whether a call takes several.
    const IS_BATCH: bool;

    /// The handler's view of one call's items, of which there is at least one.
    fn view(items: &[Self::Item]) -> &Self;
}

#[diagnostic::do_not_recommend]
impl<T: Payload> Input for T {
    type Item = T;
    const IS_BATCH: bool = false;

    #[inline]
    fn view(items: &[T]) -> &T {
        &items[0]
    }
}

#[diagnostic::do_not_recommend]
impl<T: Payload> Input for [T] {
    type Item = T;
    const IS_BATCH: bool = true;

    fn view(items: &[T]) -> &[T] {
        items
    }
}

/// A message's body as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Raw(pub Bytes);

impl Deref for Raw {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Payload for Raw {
    fn decode(message: &Message, _: &Codec) -> Result<Self, String> {
        Ok(Self(message.payload.clone()))
    }
}

/// The whole message, undecoded.
impl Payload for Message {
    fn decode(message: &Message, _: &Codec) -> Result<Self, String> {
        Ok(message.clone())
    }
}

impl Encode for Raw {
    fn encode(&self, _: &Codec) -> Result<Bytes, String> {
        Ok(self.0.clone())
    }
}

/// A Protobuf message, as `prost` generates them.
#[cfg(feature = "protobuf")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proto<T>(pub T);

#[cfg(feature = "protobuf")]
mod protobuf {
    use super::*;
    use crate::SchemaKind;

    impl<T> Deref for Proto<T> {
        type Target = T;

        fn deref(&self) -> &T {
            &self.0
        }
    }

    impl<T: prost::Message + Default> Payload for Proto<T> {
        fn decode(message: &Message, _: &Codec) -> Result<Self, String> {
            if message.details.as_ref().is_some_and(|it| it.null_value) {
                return Err("the value is null".to_owned());
            }
            // `Bytes` fields can share a payload, but sharing a small one costs more than copying.
            let decoded = match message.payload.len() {
                ..1024 => T::decode(&message.payload[..]),
                _ => T::decode(message.payload.clone()),
            };
            decoded.map(Self).map_err(|error| error.to_string())
        }
    }

    impl<T: prost::Message> Encode for Proto<T> {
        fn encode(&self, _: &Codec) -> Result<Bytes, String> {
            Ok(self.0.encode_to_vec().into())
        }

        fn encode_as(&self, schema: &Schema, codec: &Codec) -> Result<Bytes, String> {
            match schema.kind() {
                SchemaKind::Protobuf | SchemaKind::ProtobufNative => self.encode(codec),
                kind => Err(kind.misfit("a Protobuf message")),
            }
        }
    }
}
