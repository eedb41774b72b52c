//! The formats of serde types.

/// The format that serde types are read and written in.
#[derive(Clone, Default)]
#[non_exhaustive]
pub enum Codec {
    /// JSON in UTF-8, with or without a byte-order mark.
    #[default]
    Json,
    /// MessagePack. Structs are written with their field names.
    #[cfg(feature = "msgpack")]
    MessagePack,
    /// CBOR.
    #[cfg(feature = "cbor")]
    Cbor,
    /// A format of your own.
    #[cfg(feature = "json")]
    Custom(std::sync::Arc<dyn Format>),
}

/// A format of your own for serde types, as a conversion from and to JSON's data model.
///
/// For a format that does not describe itself, or to spare the conversion, implement
/// [`Payload`](crate::Payload) and [`Encode`](crate::Encode) on the type instead.
#[cfg(feature = "json")]
pub trait Format: Send + Sync + 'static {
    /// Reads a body.
    fn decode(&self, body: &[u8]) -> Result<serde_json::Value, String>;

    /// Writes a body.
    fn encode(&self, value: &serde_json::Value) -> Result<Vec<u8>, String>;
}

impl std::fmt::Debug for Codec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Json => "JSON",
            #[cfg(feature = "msgpack")]
            Self::MessagePack => "MessagePack",
            #[cfg(feature = "cbor")]
            Self::Cbor => "CBOR",
            #[cfg(feature = "json")]
            Self::Custom(_) => "data",
        })
    }
}

#[cfg(feature = "json")]
mod serde_types {
    use std::{fmt::Display, sync::Arc};

    use bytes::Bytes;
    use serde::{Deserializer, Serialize, de::DeserializeOwned};

    use super::{Codec, Format};
    use crate::{
        Encode, Message, Payload, Schema, SchemaKind, message::key_value::primitive, one_line,
    };

    /// The same as JSON's, and far from the end of a thread's stack.
    #[cfg(any(feature = "msgpack", feature = "cbor"))]
    const MAX_DEPTH: usize = 128;

    impl<F: Format> From<F> for Codec {
        fn from(format: F) -> Self {
            Self::Custom(Arc::new(format))
        }
    }

    #[diagnostic::do_not_recommend]
    impl<T: DeserializeOwned> Payload for T {
        #[inline(always)]
        fn decode(message: &Message, codec: &Codec) -> Result<Self, String> {
            let body = &message.payload[..];
            if body.is_empty() {
                let is_null = message.details.as_ref().is_some_and(|it| it.null_value);
                return match is_null {
                    true => located(serde_json::Value::Null, codec),
                    false => Err(format!("the body is empty, and {codec:?} was expected")),
                };
            }
            match codec {
                Codec::Json => json(body),
                #[cfg(feature = "msgpack")]
                Codec::MessagePack => {
                    let parser = || {
                        let mut parser = rmp_serde::Deserializer::from_read_ref(body);
                        parser.set_max_depth(MAX_DEPTH);
                        parser
                    };
                    T::deserialize(&mut parser()).or_else(|_| located(&mut parser(), codec))
                }
                #[cfg(feature = "cbor")]
                Codec::Cbor => ciborium::de::from_reader_with_recursion_limit(body, MAX_DEPTH)
                    .map_err(|error| invalid(codec, error)),
                Codec::Custom(format) => located(format.decode(body)?, codec),
            }
        }

        fn decode_part(part: &Message, codec: &Codec) -> Result<Self, String> {
            let details = part.details.as_ref().filter(|it| !it.null_value);
            match details.and_then(|it| Some(it.schema.as_ref()?.kind())) {
                Some(SchemaKind::Json) => Self::decode(part, &Codec::Json),
                Some(SchemaKind::Avro) => Err("it is Avro; read it as `Avro<T>`".to_owned()),
                kind => match kind.and_then(|it| primitive(it, &part.payload)) {
                    // A string may have JSON in it.
                    Some(value) => T::deserialize(value?).or_else(|error| match kind {
                        Some(SchemaKind::String) => json(&part.payload),
                        _ => Err(error.to_string()),
                    }),
                    None => Self::decode(part, codec),
                },
            }
        }
    }

    #[inline(always)]
    fn json<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
        // Checking UTF-8 once is faster than letting the parser check each string.
        let text = simdutf8::compat::from_utf8(body)
            .map_err(|error| format!("the body is not UTF-8, so not JSON: {error}"))?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        // What `from_str` does, less two moves that stall the processor.
        let mut parser = serde_json::Deserializer::from_str(text);
        let value = T::deserialize(&mut parser);
        value
            .and_then(|it| parser.end().map(|()| it))
            .map_err(|error| {
                let again =
                    located::<T, _>(&mut serde_json::Deserializer::from_str(text), &Codec::Json);
                again.err().unwrap_or_else(|| invalid(&Codec::Json, error))
            })
    }

    /// Tracking the path costs time, so only a payload that has already failed pays for it.
    #[cold]
    fn located<'de, T: DeserializeOwned, D: Deserializer<'de>>(
        parser: D,
        codec: &Codec,
    ) -> Result<T, String> {
        serde_path_to_error::deserialize(parser).map_err(|error| {
            // A fault between two fields, such as a trailing comma, ends the path with a `?`.
            let path = error.path().to_string();
            let is_known = |it| !matches!(it, &serde_path_to_error::Segment::Unknown);
            match error.path().iter().next().is_some_and(is_known) {
                true => format!(
                    "invalid {codec:?} in field `{}`: {}",
                    one_line(path.strip_suffix(".?").unwrap_or(&path), 256),
                    error.inner()
                ),
                false => invalid(codec, error.inner()),
            }
        })
    }

    fn invalid(codec: &Codec, error: impl Display) -> String {
        format!("invalid {codec:?}: {error}")
    }

    #[diagnostic::do_not_recommend]
    impl<T: Serialize + ?Sized> Encode for T {
        fn encode(&self, codec: &Codec) -> Result<Bytes, String> {
            let unfit =
                |error: &dyn Display| format!("the value cannot be written as {codec:?}: {error}");
            let body = match codec {
                Codec::Json => serde_json::to_vec(self).map_err(|error| unfit(&error))?,
                #[cfg(feature = "msgpack")]
                Codec::MessagePack => {
                    rmp_serde::to_vec_named(self).map_err(|error| unfit(&error))?
                }
                #[cfg(feature = "cbor")]
                Codec::Cbor => {
                    let mut body = Vec::new();
                    ciborium::into_writer(self, &mut body).map_err(|error| unfit(&error))?;
                    body
                }
                Codec::Custom(format) => {
                    format.encode(&serde_json::to_value(self).map_err(|error| unfit(&error))?)?
                }
            };
            Ok(body.into())
        }

        fn encode_as(&self, schema: &Schema, _: &Codec) -> Result<Bytes, String> {
            match schema.kind() {
                SchemaKind::Json => self.encode(&Codec::Json),
                #[cfg(feature = "avro")]
                SchemaKind::Avro => crate::message::avro::write(self, schema),
                #[cfg(not(feature = "avro"))]
                SchemaKind::Avro => Err("writing Avro needs the feature `avro`".to_owned()),
                kind => Err(kind.misfit("a serde type")),
            }
        }
    }
}
