//! A subject's parameters read into a type.

use std::{fmt, ops::Deref};

use serde::de::{
    self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor,
    value::{MapDeserializer, SeqDeserializer},
};

use crate::{Context, Extract, HandlerOutcome, Needs, broker::Source, one_line};

/// A handler's argument: the tokens that a NATS source such as `tenants.{tenant}.orders` names.
///
/// `T` is a struct whose fields are named after parameters, a tuple of all of them in order, or
/// one value where there is one. Start-up refuses a `T` that does not fit the source, and a batch handler. A token that
/// cannot be parsed makes the message undecodable.
#[derive(Clone, Debug)]
pub struct Path<T>(pub T);

impl<T> Deref for Path<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<S, T: DeserializeOwned> Extract<S> for Path<T> {
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome> {
        let unfit = |cause: &dyn fmt::Display| {
            let subject = one_line(ctx.subject(), 256);
            HandlerOutcome::undecodable(format!("the subject {subject:?} {cause}"))
        };
        let pairs = ctx.parameters().read(ctx.subject());
        let pairs = pairs.ok_or_else(|| unfit(&"does not match the source"))?;
        let mut pairs = pairs.map(|(name, token)| (name, Token(token)));
        match Shape::of::<T>() {
            Shape::Fields(_) => T::deserialize(MapDeserializer::new(pairs)),
            Shape::Tuple(_) => T::deserialize(SeqDeserializer::new(pairs.map(|it| it.1))),
            Shape::Value => serde_plain::from_str(pairs.next().map_or("", |it| it.1.0)),
        }
        .map(Self)
        .map_err(|error| unfit(&format_args!("has an invalid parameter: {error}")))
    }

    fn declare(needs: &mut Needs) {
        needs.has_path = true;
    }

    fn check_source(source: &Source) -> Result<(), String> {
        let Some(parameters) = source.parameters() else {
            return Err(
                "the handler takes a `Path`, and only NATS subjects have parameters".into(),
            );
        };
        let shape = Shape::of::<T>();
        parameters.declared().try_for_each(|(subject, names)| {
            let needs = match shape {
                Shape::Fields(fields) => match fields.iter().find(|it| !names.contains(it)) {
                    Some(field) => format!("the parameter `{{{field}}}`"),
                    None => return Ok(()),
                },
                Shape::Tuple(count) if count != names.len() => {
                    format!("exactly {count} parameters")
                }
                Shape::Value if names.len() != 1 => "exactly one `{parameter}`".into(),
                _ => return Ok(()),
            };
            let subject = one_line(subject, 120);
            Err(format!("the handler's `Path` needs {needs} in {subject:?}"))
        })
    }
}

struct Token<'a>(&'a str);

impl<'de> IntoDeserializer<'de, serde_plain::Error> for Token<'de> {
    type Deserializer = serde_plain::Deserializer<'de>;

    fn into_deserializer(self) -> Self::Deserializer {
        serde_plain::Deserializer::new(self.0)
    }
}

/// What a type asks its deserializer for. An error is the only way to return that without a value.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{self:?}")]
enum Shape {
    Fields(&'static [&'static str]),
    Tuple(usize),
    Value,
}

impl Shape {
    fn of<T: DeserializeOwned>() -> Self {
        T::deserialize(Probe).err().unwrap_or(Self::Value)
    }
}

impl de::Error for Shape {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self::Value
    }
}

struct Probe;

impl<'de> Deserializer<'de> for Probe {
    type Error = Shape;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Value)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, Shape> {
        Err(Shape::Fields(fields))
    }

    fn deserialize_map<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Fields(&[]))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, count: usize, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Tuple(count))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        count: usize,
        _: V,
    ) -> Result<V::Value, Shape> {
        Err(Shape::Tuple(count))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq enum identifier ignored_any
    }
}
