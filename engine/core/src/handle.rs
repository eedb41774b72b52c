use std::ops::Deref;

use crate::{Context, HandlerOutcome};

/// A message handler. `#[subscriber]` writes an implementation from a function.
///
/// `In` is the payload and `S` the app's state. A mounted handler leaves `Reply`, `Outs` and `Cx`
/// at `()`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not handle `{In}` in an app whose state is `{S}`",
    note = "a handler's state must be the type that `on_startup` returns"
)]
pub trait Handle<In: ?Sized, Reply = (), Outs = (), Cx = (), S = ()>: Send + Sync {
    /// Handles one message. `Ok` acknowledges it; `Err` asks for any other outcome.
    fn handle(
        &self,
        input: &In,
        outs: &Outs,
        ctx: &mut Context<'_, Cx, S>,
    ) -> impl Future<Output = Result<Reply, HandlerOutcome>> + Send;
}

/// An argument of a `#[subscriber]` function that is taken from the [`Context`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a handler's argument",
    note = "after the payload, a handler takes `State<T>` and `&mut Context`"
)]
pub trait Extract<S>: Sized {
    /// Makes the argument. On `Err` the handler is not called, and that is the outcome.
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome>;
}

/// A part of the state `S`. Derive it on the state to offer each field.
#[diagnostic::on_unimplemented(
    message = "the app's state `{S}` has no `{Self}`",
    note = "return a state with such a field from `on_startup`, and `#[derive(FromRef)]` on it"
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
