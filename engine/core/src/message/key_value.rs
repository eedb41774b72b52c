//! Pulsar's KeyValue payloads.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;

use super::{Codec, Message, Payload, Schema, SchemaKind};

/// A message of a Pulsar topic with a KeyValue schema, in either encoding.
///
/// Each part is read with its own schema: as `Avro<T>`, `Proto<T>`, [`Raw`](super::Raw), or a
/// serde type for JSON, strings, numbers and booleans.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyValue<K, V> {
    /// The key.
    pub key: K,
    /// The value. It is `None` in a tombstone.
    pub value: Option<V>,
}

impl<K: Payload, V: Payload> Payload for KeyValue<K, V> {
    fn decode(message: &Message, codec: &Codec) -> Result<Self, String> {
        let schema = message.writer_schema()?;
        let [key_schema, value_schema] = match schema {
            Some(schema) => schemas_of_parts(schema)?.each_ref().map(Some),
            None => [None; 2],
        };
        let [key, value] = match schema.and_then(|it| it.property("kv.encoding.type")) {
            Some("SEPARATED") => separated(message)?,
            _ => split(&message.payload).ok_or("the body is not a key and a value")?,
        };
        let part = |body: Option<Bytes>, schema: Option<&Schema>| {
            let mut part = Message::new(message.subject.clone(), Bytes::new());
            part.details_mut().null_value = body.is_none();
            part.details_mut().schema = schema.cloned();
            part.payload = body.unwrap_or_default();
            part
        };
        let key = K::decode_part(&part(key, key_schema), codec);
        let value = value.map(|it| V::decode_part(&part(Some(it), value_schema), codec));
        Ok(Self {
            key: key.map_err(|it| format!("in the key: {it}"))?,
            value: (value.transpose()).map_err(|it| format!("in the value: {it}"))?,
        })
    }
}

fn schemas_of_parts(schema: &Schema) -> Result<&[Schema; 2], String> {
    if schema.kind() != SchemaKind::KeyValue {
        return Err(format!("its schema is {:?}, not KeyValue", schema.kind()));
    }
    let parts = schema.0.parts.get_or_init(|| {
        let [key, value] = split(schema.definition())?;
        let part = |property, definition: Option<Bytes>| {
            let kind = SchemaKind::from_name(schema.property(property).unwrap_or_default());
            Schema::new(kind, definition.unwrap_or_default())
        };
        Some([
            part("key.schema.type", key),
            part("value.schema.type", value),
        ])
    });
    (parts.as_ref()).ok_or_else(|| "its KeyValue schema is malformed".to_owned())
}

/// The key travels as the message's own.
fn separated(message: &Message) -> Result<[Option<Bytes>; 2], &'static str> {
    let details = message.details.as_deref();
    let key = details.and_then(|it| Some((it.key.clone()?, it.key_is_base64)));
    let key = key.map(|(key, is_base64)| match is_base64 {
        true => BASE64_STANDARD.decode(key).map(Bytes::from),
        false => Ok(key.into()),
    });
    let has_value = !details.is_some_and(|it| it.null_value);
    Ok([
        key.transpose().map_err(|_| "the key is not base64")?,
        has_value.then(|| message.payload.clone()),
    ])
}

/// Two parts, each after its size in four bytes. A size of -1 stands for null.
fn split(bytes: &Bytes) -> Option<[Option<Bytes>; 2]> {
    let (mut rest, mut parts) = (&bytes[..], [None, None]);
    for part in &mut parts {
        let (size, after) = rest.split_first_chunk()?;
        rest = after;
        if i32::from_be_bytes(*size) != -1 {
            let (body, after) = rest.split_at_checked(u32::from_be_bytes(*size) as usize)?;
            (*part, rest) = (Some(bytes.slice_ref(body)), after);
        }
    }
    rest.is_empty().then_some(parts)
}

/// The value of a body with one of Pulsar's primitive schemas, or `None` for any other schema.
#[cfg(feature = "json")]
pub(super) fn primitive(
    kind: SchemaKind,
    body: &[u8],
) -> Option<Result<serde_json::Value, String>> {
    let value = match kind {
        SchemaKind::String => str::from_utf8(body).ok().map(Into::into),
        SchemaKind::Boolean => <[u8; 1]>::try_from(body).ok().map(|it| (it != [0]).into()),
        SchemaKind::Int8 => body.try_into().ok().map(|it| i8::from_be_bytes(it).into()),
        SchemaKind::Int16 => body.try_into().ok().map(|it| i16::from_be_bytes(it).into()),
        SchemaKind::Int32 => body.try_into().ok().map(|it| i32::from_be_bytes(it).into()),
        SchemaKind::Int64 => body.try_into().ok().map(|it| i64::from_be_bytes(it).into()),
        SchemaKind::Float => body.try_into().ok().map(|it| f32::from_be_bytes(it).into()),
        SchemaKind::Double => body.try_into().ok().map(|it| f64::from_be_bytes(it).into()),
        _ => return None,
    };
    Some(value.ok_or_else(|| format!("its {} bytes are no {kind:?}", body.len())))
}
