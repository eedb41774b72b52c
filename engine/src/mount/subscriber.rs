//! A handler paired with what it reads.

use std::{any::type_name, marker::PhantomData};

use callboard_actors::Instance;

use super::schema::Schema;
use crate::Source;

/// Pairs a [`Handle`](crate::Handle) with what it reads. The one value serves every call, also
/// after a crash.
pub fn subscriber<H, In: ?Sized>(
    source: impl Into<Source>,
    handler: H,
) -> SubscriberBuilder<H, In> {
    SubscriberBuilder::new::<H>(source.into(), Instance::kept(handler))
}

/// Like [`subscriber()`], but `factory` makes the handler, and makes a fresh one after each panic
/// or timeout, so that no call sees state that a crash left half changed.
pub fn subscriber_from<H, In: ?Sized>(
    source: impl Into<Source>,
    factory: impl Fn() -> H + Send + Sync + 'static,
) -> SubscriberBuilder<H, In> {
    SubscriberBuilder::new::<H>(source.into(), Instance::made_by(factory))
}

/// A [`Subscriber`] in the making.
#[must_use = "call `build`, and pass the result to `include`"]
pub struct SubscriberBuilder<H, In: ?Sized>(Subscriber<H, In>);

/// A handler and what it reads, ready for [`include`](crate::Mounts::include).
#[must_use = "pass it to `include`"]
pub struct Subscriber<H, In: ?Sized> {
    pub(crate) name: String,
    pub(crate) source: Source,
    pub(crate) handler: Instance<H>,
    /// The size of its pool, if it is one.
    pub(crate) actors: Option<usize>,
    pub(crate) schemas: (Schema, Schema),
    payload: PhantomData<fn(&In)>,
}

impl<H, In: ?Sized> SubscriberBuilder<H, In> {
    /// Named after the type `Namesake`.
    pub(crate) fn new<Namesake>(source: Source, handler: Instance<H>) -> Self {
        let path = type_name::<Namesake>()
            .split('<')
            .next()
            .unwrap_or_default();
        let name = path.rsplit("::").next().unwrap_or_default().to_owned();
        Self(Subscriber {
            name,
            source,
            handler,
            actors: None,
            schemas: Default::default(),
            payload: PhantomData,
        })
    }

    pub(crate) fn with_actors(mut self, actors: usize) -> Self {
        self.0.actors = Some(actors);
        self
    }

    /// Names the subscription. The default is the name of the handler's type.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.0.name = name.into();
        self
    }

    #[doc(hidden)]
    pub fn schemas(mut self, payload: Schema, reply: Schema) -> Self {
        self.0.schemas = (payload, reply);
        self
    }

    /// Finishes it.
    pub fn build(self) -> Subscriber<H, In> {
        self.0
    }
}

/// What [`include`](crate::Mounts::include) takes: a [`Subscriber`], or a `#[subscriber]` function.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be mounted",
    note = "put `#[subscriber(..)]` on the function, or pass `subscriber(source, handler).build()`"
)]
pub trait IntoSubscriber<H, In: ?Sized> {
    /// The handler and what it reads.
    fn into_subscriber(self) -> Subscriber<H, In>;
}

impl<H, In: ?Sized> IntoSubscriber<H, In> for Subscriber<H, In> {
    fn into_subscriber(self) -> Self {
        self
    }
}

impl<H, In: ?Sized, F: FnOnce() -> Subscriber<H, In>> IntoSubscriber<H, In> for F {
    fn into_subscriber(self) -> Subscriber<H, In> {
        self()
    }
}
