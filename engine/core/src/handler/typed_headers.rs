//! Headers read into a struct.

use std::ops::Deref;

use serde::{
    Deserializer,
    de::{
        DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, MapAccess, Visitor,
        value::Error,
    },
};

use crate::{Context, Extract, HandlerOutcome, Headers};

/// A handler's argument: the message's headers, read into a serde struct.
///
/// Each field is the header of its name, in any case; `#[serde(rename_all = "kebab-case")]` gives
/// `Tenant-Id` for `tenant_id`. A header that is missing, unless its field is an `Option` or has a
/// default, makes the message undecodable, as does one that cannot be parsed.
#[derive(Clone, Debug)]
pub struct TypedHeaders<T>(pub T);

impl<T> Deref for TypedHeaders<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<S, T: DeserializeOwned> Extract<S> for TypedHeaders<T> {
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome> {
        let fields = Fields {
            headers: ctx.headers(),
            names: [].iter(),
            current: ("", ""),
        };
        let explain = |error: Error| error.to_string().replace("missing field", "missing header");
        T::deserialize(fields)
            .map(Self)
            .map_err(|error| HandlerOutcome::undecodable(explain(error)))
    }
}

struct Fields<'a> {
    headers: &'a Headers,
    names: std::slice::Iter<'static, &'static str>,
    current: (&'static str, &'a str),
}

impl<'de> Deserializer<'de> for Fields<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom(
            "`TypedHeaders` needs a struct with named fields",
        ))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(Self {
            names: names.iter(),
            ..self
        })
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de> MapAccess<'de> for Fields<'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        let Some(present) = self
            .names
            .find_map(|name| Some((*name, self.headers.get_str(name)?)))
        else {
            return Ok(None);
        };
        self.current = present;
        seed.deserialize(present.0.into_deserializer()).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let (name, value) = self.current;
        let parsed = seed.deserialize(serde_plain::Deserializer::new(value));
        parsed.map_err(|error| Error::custom(format!("invalid header `{name}`: {error}")))
    }
}
