//! Finding a payload's JSON Schema where it has one, without requiring it.
//!
//! `#[subscriber]` calls `(&Probe::<T>::NEW).schema()`. Method look-up prefers [`Known`], and
//! falls back on [`Unknown`] for a type that is not `JsonSchema`.

use std::marker::PhantomData;

/// A way to make a type's schema, if there is one.
#[derive(Clone, Copy, Default)]
pub struct Schema(
    #[cfg(feature = "asyncapi")]
    pub(crate)  Option<fn(&mut schemars::SchemaGenerator) -> schemars::Schema>,
);

/// Stands for a payload `T`, or with `IS_ANSWER` for what a handler returns.
pub struct Probe<T: ?Sized, const IS_ANSWER: bool>(PhantomData<T>);

impl<T: ?Sized, const IS_ANSWER: bool> Probe<T, IS_ANSWER> {
    /// The one value.
    pub const NEW: Self = Self(PhantomData);
}

/// A probe of a type with a schema.
pub trait Known {
    /// That schema.
    fn schema(&self) -> Schema;
}

/// Any other probe.
pub trait Unknown {
    /// No schema.
    fn schema(&self) -> Schema {
        Schema::default()
    }
}

impl<T: ?Sized, const IS_ANSWER: bool> Unknown for &Probe<T, IS_ANSWER> {}

#[cfg(feature = "asyncapi")]
mod known {
    use schemars::{JsonSchema, SchemaGenerator};

    use super::{Known, Probe, Schema};
    use crate::{Reply, Response};

    impl Schema {
        pub(crate) fn of<T: JsonSchema + ?Sized>() -> Self {
            Self(Some(SchemaGenerator::subschema_for::<T>))
        }
    }

    impl<T: JsonSchema + ?Sized> Known for Probe<T, false> {
        fn schema(&self) -> Schema {
            Schema::of::<T>()
        }
    }

    /// What a handler returns, if its value has a schema.
    pub trait Described {
        type Value: JsonSchema;
    }

    impl<T: JsonSchema> Described for Reply<T> {
        type Value = T;
    }

    impl<T: JsonSchema> Described for Response<T> {
        type Value = T;
    }

    impl<A: Described> Described for Option<A> {
        type Value = A::Value;
    }

    impl<A: Described, E> Described for Result<A, E> {
        type Value = A::Value;
    }

    impl<A: Described> Known for Probe<A, true> {
        fn schema(&self) -> Schema {
            Schema::of::<A::Value>()
        }
    }
}
