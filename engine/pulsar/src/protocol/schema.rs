//! Schemas and their versions on the wire.
//!
//! A version is a number in one topic's registry. A copy in another topic names that topic's
//! version, and has properties for whatever this does not tell about its source.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard_core::{Message, Schema, SchemaKind};
use prost::Message as _;
use pulsar::proto;

use super::frame;

/// The source's version, if the copy's own is another.
const VERSION_HEADER: &str = "x-callboard-schema-version";
/// The source's schema in base64, if the copy's topic has refused it.
const SCHEMA_HEADER: &str = "x-callboard-schema";

#[derive(prost::Message)]
struct OnlyVersion {
    #[prost(bytes = "vec", optional, tag = "16")]
    schema_version: Option<Vec<u8>>,
}

pub(crate) fn version(bytes: Option<&[u8]>) -> Option<u64> {
    bytes?.try_into().ok().map(u64::from_be_bytes)
}

/// The version that an entry names, without reading the rest of it.
pub(crate) fn version_in(entry: &[u8]) -> Option<u64> {
    let (metadata, _) = frame::sized(frame::split_checksum(entry).1)?;
    version(
        OnlyVersion::decode(metadata)
            .ok()?
            .schema_version
            .as_deref(),
    )
}

pub(crate) fn from_wire(schema: proto::Schema, origin: Option<(String, u64)>) -> Schema {
    let properties = schema.properties.into_iter().map(|it| (it.key, it.value));
    let kind = SchemaKind::from_code(schema.r#type);
    Schema::stored(
        kind,
        schema.schema_data.into(),
        properties.collect(),
        origin,
    )
}

/// With `None`, what stands for no schema.
pub(crate) fn to_wire(schema: Option<&Schema>) -> proto::Schema {
    let Some(schema) = schema else {
        return proto::Schema::default();
    };
    let properties = schema.properties().iter().cloned();
    proto::Schema {
        name: String::new(),
        schema_data: schema.definition().to_vec(),
        r#type: schema.kind().code(),
        properties: (properties.map(|(key, value)| proto::KeyValue { key, value })).collect(),
    }
}

/// Prepares a message to be stored under `version`.
pub(crate) fn describe(message: &mut Message, version: Option<u64>) {
    let Some(details) = &message.details else {
        return;
    };
    if let Some(own) = details.schema_version.filter(|it| Some(*it) != version) {
        message.headers.insert(VERSION_HEADER, own.to_string());
        if let (Some(schema), None) = (&details.schema, version) {
            let text = BASE64_STANDARD.encode(to_wire(Some(schema)).encode_to_vec());
            message.headers.insert(SCHEMA_HEADER, text);
        }
    }
}

/// Undoes [`describe`].
pub(crate) fn restore(message: &mut Message) {
    let Some(version) = message.headers.remove(VERSION_HEADER) else {
        return;
    };
    message.details_mut().schema_version = version.parse().ok();
    if let Some(text) = message.headers.remove(SCHEMA_HEADER) {
        let bytes = BASE64_STANDARD.decode(text).ok();
        let schema = bytes.and_then(|it| proto::Schema::decode(&it[..]).ok());
        message.details_mut().schema = schema.map(|it| from_wire(it, None));
    }
}
