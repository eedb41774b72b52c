//! Schemas, as Pulsar's registry keeps them.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;

/// What a payload was written with. It is cheap to clone.
///
/// Two are equal if their kinds, definitions and properties are.
#[derive(Clone)]
pub struct Schema(pub(super) Arc<Inner>);

pub(super) struct Inner {
    kind: SchemaKind,
    definition: Bytes,
    properties: Vec<(String, String)>,
    origin: Option<(String, u64)>,
    /// The key's and the value's, of a [`SchemaKind::KeyValue`].
    pub(super) parts: OnceLock<Option<[Schema; 2]>>,
    #[cfg(feature = "avro")]
    pub(super) avro: super::avro::Parsed,
}

/// The format that a [`Schema`] describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SchemaKind {
    /// Any bytes.
    Bytes,
    /// Text.
    String,
    /// JSON. Pulsar defines it with an Avro schema.
    Json,
    /// Protobuf, defined with an Avro schema.
    Protobuf,
    /// Avro.
    Avro,
    /// One byte.
    Boolean,
    /// An integer of one byte.
    Int8,
    /// A big-endian integer of two bytes.
    Int16,
    /// One of four.
    Int32,
    /// One of eight.
    Int64,
    /// A big-endian `f32`.
    Float,
    /// A big-endian `f64`.
    Double,
    /// A key and a value, each with a schema of its own.
    KeyValue,
    /// Protobuf, defined with its own descriptors.
    ProtobufNative,
    /// Any other, by its [code](Self::code).
    Other(i32),
}

/// Each kind with its number and its name in Pulsar.
const KINDS: [(SchemaKind, i32, &str); 14] = [
    (SchemaKind::Bytes, 0, "BYTES"),
    (SchemaKind::String, 1, "STRING"),
    (SchemaKind::Json, 2, "JSON"),
    (SchemaKind::Protobuf, 3, "PROTOBUF"),
    (SchemaKind::Avro, 4, "AVRO"),
    (SchemaKind::Boolean, 5, "BOOLEAN"),
    (SchemaKind::Int8, 6, "INT8"),
    (SchemaKind::Int16, 7, "INT16"),
    (SchemaKind::Int32, 8, "INT32"),
    (SchemaKind::Int64, 9, "INT64"),
    (SchemaKind::Float, 10, "FLOAT"),
    (SchemaKind::Double, 11, "DOUBLE"),
    (SchemaKind::KeyValue, 15, "KEY_VALUE"),
    (SchemaKind::ProtobufNative, 20, "PROTOBUF_NATIVE"),
];

impl SchemaKind {
    /// The kind with this number in Pulsar's protocol.
    pub fn from_code(code: i32) -> Self {
        let known = KINDS.iter().find(|it| it.1 == code);
        known.map_or(Self::Other(code), |it| it.0)
    }

    /// Its number in Pulsar's protocol.
    pub fn code(self) -> i32 {
        match self {
            Self::Other(code) => code,
            _ => KINDS.iter().find(|it| it.0 == self).map_or(0, |it| it.1),
        }
    }

    pub(super) fn from_name(name: &str) -> Self {
        let known = KINDS.iter().find(|it| it.2 == name);
        known.map_or(Self::Bytes, |it| it.0)
    }

    /// The error for a value that is not written in this format.
    #[cfg(any(feature = "json", feature = "protobuf"))]
    pub(super) fn misfit(self, value: &str) -> String {
        format!("{value} cannot be written with a schema of kind {self:?}")
    }
}

impl Schema {
    /// One of any kind, with its definition in the form that Pulsar stores.
    pub fn new(kind: SchemaKind, definition: impl Into<Bytes>) -> Self {
        Self::stored(kind, definition.into(), Vec::new(), None)
    }

    /// Avro, with the text of an `.avsc` file. Serde types need the feature `avro` for it.
    pub fn avro(definition: impl Into<String>) -> Self {
        Self::new(SchemaKind::Avro, definition.into())
    }

    /// JSON. Pulsar wants an Avro schema as its definition, and not a JSON Schema.
    pub fn json(definition: impl Into<String>) -> Self {
        Self::new(SchemaKind::Json, definition.into())
    }

    /// Protobuf, as `PROTOBUF_NATIVE`. `descriptors` is what `protoc --include_imports
    /// --descriptor_set_out` writes, and `file` is where the `message` is defined, as in
    /// `"shop.proto"` and `"shop.Order"`.
    pub fn protobuf(descriptors: &[u8], file: &str, message: &str) -> Self {
        let definition = serde_json::json!({
            "fileDescriptorSet": BASE64_STANDARD.encode(descriptors),
            "rootMessageTypeName": message,
            "rootFileDescriptorName": file,
        });
        Self::new(SchemaKind::ProtobufNative, definition.to_string())
    }

    /// One that a broker gave. `origin` is the topic that has it, and its version there.
    pub fn stored(
        kind: SchemaKind,
        definition: Bytes,
        mut properties: Vec<(String, String)>,
        origin: Option<(String, u64)>,
    ) -> Self {
        properties.sort();
        Self(Arc::new(Inner {
            kind,
            definition,
            properties,
            origin,
            parts: OnceLock::new(),
            #[cfg(feature = "avro")]
            avro: Default::default(),
        }))
    }

    /// Its format.
    pub fn kind(&self) -> SchemaKind {
        self.0.kind
    }

    /// Its definition, which is JSON text for Avro, JSON and Protobuf.
    pub fn definition(&self) -> &Bytes {
        &self.0.definition
    }

    /// The names and values that are stored with it.
    pub fn properties(&self) -> &[(String, String)] {
        &self.0.properties
    }

    /// The topic that it was fetched from, and its version there.
    pub fn origin(&self) -> Option<(&str, u64)> {
        let (topic, version) = self.0.origin.as_ref()?;
        Some((topic, *version))
    }

    pub(super) fn property(&self, name: &str) -> Option<&str> {
        let property = self.properties().iter().find(|it| it.0 == name)?;
        Some(&property.1)
    }
}

impl PartialEq for Schema {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.kind(), self.definition(), self.properties())
                == (other.kind(), other.definition(), other.properties())
    }
}

impl Eq for Schema {}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Schema");
        tuple.field(&self.kind()).field(self.definition()).finish()
    }
}
