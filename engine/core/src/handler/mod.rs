//! What users write: handlers, their arguments and middleware.

mod answer;
mod context;
mod dedupe;
mod middleware;
mod outcome;
mod path;
mod transaction;
mod typed_headers;
mod untimed;

use std::{future::ready, ops::Deref};

pub use self::{
    answer::{Answer, Envelope, Reply, Response},
    context::{Context, SubscriptionInfo},
    dedupe::{Dedupe, Handled},
    middleware::{Layers, Middleware, Next},
    outcome::{HandlerOutcome, IntoOutcome},
    path::Path,
    transaction::{Transaction, Transactions},
    typed_headers::TypedHeaders,
    untimed::{untimed, was_untimed},
};
use crate::{Publisher, broker::Source};

/// A message handler. `#[subscriber]` writes an implementation from a function.
///
/// `In` is the payload, or a slice of them for a batch, and `S` the app's state. `Reply` is an [`Answer`]. `Outs` is `()`,
/// or anything that can be [extracted](Extract), such as a [`Publisher`](crate::Publisher). `Cx`
/// stays `()`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be mounted in this way",
    note = "a `#[subscriber]` function goes straight to `include`, and `.source(..)` there gives it another source",
    note = "a handler's state must be the app's, which here is `{S}`; `on_startup` returns it, and must come before `with_broker`"
)]
pub trait Handle<In: ?Sized, Reply = (), Outs = (), Cx = (), S = ()>: Send + Sync {
    /// Handles one message. `Ok` acknowledges it; `Err` asks for any other outcome.
    fn handle(
        &self,
        input: &In,
        outs: &Outs,
        ctx: &mut Context<'_, Cx, S>,
    ) -> impl Future<Output = Result<Reply, HandlerOutcome>> + Send;

    /// Does as [`Extract::begin`], for a handler that extracts its own arguments. The engine
    /// begins `Outs` itself.
    fn begin_transactions(
        _ctx: &Context<'_, Cx, S>,
        _transactions: &mut Transactions,
    ) -> impl Future<Output = Result<(), HandlerOutcome>> {
        ready(Ok(()))
    }

    /// Does as [`Extract::check_source`], for a handler that extracts its own arguments.
    fn check_source(_source: &Source) -> Result<(), String> {
        Ok(())
    }

    /// Does as [`Extract::declare`], for a handler that extracts its own arguments.
    fn declare(_needs: &mut Needs) {}
}

/// Whether the bytes of a stored state can be read as an entity's type.
pub type StateCheck = fn(&[u8]) -> Result<(), String>;

/// What a handler's arguments need of its mount.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Needs {
    /// The name of the type of each `Entity` among them, and its check.
    pub entities: Vec<(&'static str, StateCheck)>,
    /// The type of each [`Task`](crate::Task) that they use, and the error if the app lacks it.
    pub tasks: Vec<(std::any::TypeId, &'static str)>,
    /// Whether one of them keeps a record of its own by which it skips repeats.
    pub has_inbox: bool,
    /// Whether one of them is a [`Path`].
    pub has_path: bool,
}

/// An argument of a `#[subscriber]` function that is taken from the [`Context`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a handler's argument",
    note = "after the payload, a handler takes `State<T>`, `Publisher`, `TypedHeaders<T>`, `Path<T>` and `&mut Context`"
)]
pub trait Extract<S>: Sized {
    /// Makes the argument. On `Err` the handler is not called, and that is the outcome.
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome>;

    /// Runs before the call and its middleware, to begin a [`Transaction`] that
    /// [`extract`](Self::extract) then finds with [`Context::transaction`]. On `Err` neither the
    /// middleware nor the handler is called, and that is the outcome.
    fn begin(
        _ctx: &Context<'_, (), S>,
        _transactions: &mut Transactions,
    ) -> impl Future<Output = Result<(), HandlerOutcome>> {
        ready(Ok(()))
    }

    /// Fails start-up with this text, if the argument can never be taken from a message of `source`.
    fn check_source(_source: &Source) -> Result<(), String> {
        Ok(())
    }

    /// Tells the mount what the argument needs of it.
    fn declare(_needs: &mut Needs) {}
}

impl<S> Extract<S> for Publisher {
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome> {
        Ok(ctx.publisher())
    }
}

impl<S> Extract<S> for () {
    #[inline]
    fn extract(_: &Context<'_, (), S>) -> Result<Self, HandlerOutcome> {
        Ok(())
    }
}

/// A part of the state `S`. Derive it on the state to offer each field.
#[diagnostic::on_unimplemented(
    message = "the app's state `{S}` has no `{Self}`",
    note = "return a state with such a field from `on_startup`, and `#[derive(FromRef)]` on it",
    note = "`on_startup` must come before `with_broker`"
)]
pub trait FromRef<S> {
    /// Clones the part.
    fn from_ref(state: &S) -> Self;
}

impl<S: Clone> FromRef<S> for S {
    fn from_ref(state: &S) -> Self {
        state.clone()
    }
}

/// A handler's argument: a clone of the app's state, or of one [part](FromRef) of it.
#[derive(Clone, Copy, Debug)]
pub struct State<T>(pub T);

impl<S, T: FromRef<S>> Extract<S> for State<T> {
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome> {
        Ok(Self(T::from_ref(ctx.state())))
    }
}

impl<T> Deref for State<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
