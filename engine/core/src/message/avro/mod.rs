//! Avro payloads.
//!
//! `apache-avro` turns a type into its schema, and values into bytes of that schema and back. What
//! another schema wrote is first rewritten by `resolve`, since that crate's own resolution ignores
//! aliases and picks a union's branch by trial.

mod resolve;
#[cfg(test)]
mod tests;
mod types;

use std::{
    any::TypeId,
    collections::BTreeMap,
    ops::Deref,
    sync::{OnceLock, PoisonError, RwLock},
};

use apache_avro::{
    AvroSchema, reader::datum::GenericDatumReader, writer::datum::GenericDatumWriter,
};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use self::types::Types;
use super::{Codec, Encode, Message, Payload, Schema, SchemaKind};

/// An Avro datum. `T` derives `apache_avro::AvroSchema`.
///
/// It is read with the schema that its writer declared, and resolved to `T`'s by Avro's rules. A
/// message that names no schema is read with `T`'s. Sending one declares `T`'s schema.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Avro<T>(pub T);

/// The forms of a [`Schema`]'s definition, each made when it is first needed.
#[derive(Default)]
pub(super) struct Parsed {
    types: OnceLock<Result<Types, String>>,
    for_writing: OnceLock<Result<apache_avro::Schema, String>>,
}

/// What is kept for each `T`.
struct Own {
    schema: Schema,
    reader: Result<GenericDatumReader<'static>, String>,
}

fn own<T: AvroSchema + 'static>() -> &'static Own {
    static ALL: RwLock<BTreeMap<TypeId, &Own>> = RwLock::new(BTreeMap::new());
    let all = ALL.read().unwrap_or_else(PoisonError::into_inner);
    if let Some(own) = all.get(&TypeId::of::<T>()) {
        return own;
    }
    drop(all);
    let parsed = T::get_schema();
    let mut all = ALL.write().unwrap_or_else(PoisonError::into_inner);
    all.entry(TypeId::of::<T>()).or_insert_with(|| {
        let parsed: &_ = Box::leak(Box::new(parsed));
        let schema = Schema::avro(serde_json::to_string(parsed).unwrap_or_default());
        schema.0.avro.for_writing.get_or_init(|| Ok(parsed.clone()));
        let reader = GenericDatumReader::builder(parsed).build().map_err(invalid);
        Box::leak(Box::new(Own { schema, reader }))
    })
}

fn invalid(error: impl std::fmt::Display) -> String {
    format!("the Avro schema is invalid: {error}")
}

impl Schema {
    /// JSON, defined by the Avro schema of `T`.
    pub fn json_of<T: AvroSchema + 'static>() -> Self {
        Self::new(SchemaKind::Json, own::<T>().schema.definition().clone())
    }

    fn types(&self) -> Result<&Types, String> {
        let parse = || Types::parse(self.definition()).map_err(invalid);
        let types = self.0.avro.types.get_or_init(parse);
        types.as_ref().map_err(String::clone)
    }
}

pub(super) fn write(value: &(impl Serialize + ?Sized), schema: &Schema) -> Result<Bytes, String> {
    let parse =
        || apache_avro::Schema::parse_reader(&mut &schema.definition()[..]).map_err(invalid);
    let parsed = schema.0.avro.for_writing.get_or_init(parse);
    let writer = GenericDatumWriter::builder(parsed.as_ref().map_err(String::clone)?);
    let body = writer.build().and_then(|it| it.write_ser_to_vec(&value));
    body.map(Bytes::from)
        .map_err(|error| format!("the value cannot be written as Avro: {error}"))
}

impl<T> Deref for Avro<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AvroSchema + DeserializeOwned + 'static> Payload for Avro<T> {
    fn decode(message: &Message, _: &Codec) -> Result<Self, String> {
        if message.details.as_ref().is_some_and(|it| it.null_value) {
            let none = T::deserialize(serde_json::Value::Null);
            return none.map(Self).map_err(|_| "the value is null".to_owned());
        }
        let own = own::<T>();
        let writer = message.writer_schema()?.unwrap_or(&own.schema);
        if writer.kind() != SchemaKind::Avro {
            return Err(format!("its schema is {:?}, not Avro", writer.kind()));
        }
        let body = resolve::rewrite(&message.payload, writer.types()?, own.schema.types()?)?;
        let reader = own.reader.as_ref().map_err(String::clone)?;
        (reader.read_deser(&mut &body[..]).map(Self))
            .map_err(|error| format!("invalid Avro: {error}"))
    }
}

impl<T: AvroSchema + Serialize + 'static> Encode for Avro<T> {
    fn encode(&self, _: &Codec) -> Result<Bytes, String> {
        write(&self.0, &own::<T>().schema)
    }

    fn encode_as(&self, schema: &Schema, codec: &Codec) -> Result<Bytes, String> {
        self.0.encode_as(schema, codec)
    }

    fn writer_schema(&self) -> Option<Schema> {
        Some(own::<T>().schema.clone())
    }
}
