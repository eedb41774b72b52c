//! What runs around RustStream's handlers and replies.

use ruststream::prelude::*;
use ruststream::runtime::{BlanketLayer, Handler, Layer, Outgoing, PublishContext};

/// With `()` it is the layer, and with a handler it is what the layer makes of that.
#[derive(Clone)]
pub struct Counting<H>(pub H);

impl<H> Layer<H> for Counting<()> {
    type Handler = Counting<H>;

    fn layer(&self, handler: H) -> Counting<H> {
        Counting(handler)
    }
}

impl BlanketLayer for Counting<()> {
    fn apply<M, C, S, H>(&self, handler: H) -> impl Handler<M, C, S> + 'static
    where
        M: Send + Sync + 'static,
        C: Send + 'static,
        S: Send + Sync + 'static,
        H: Handler<M, C, S> + 'static,
    {
        self.layer(handler)
    }
}

impl<M: Send + Sync, C: Send, S: Send + Sync, H: Handler<M, C, S>> Handler<M, C, S>
    for Counting<H>
{
    async fn handle(&self, message: &M, ctx: &mut Context<'_, C, S>) -> HandlerOutcome {
        common::count_layer_call();
        self.0.handle(message, ctx).await
    }
}

/// Readdresses a reply to whoever asked.
pub struct ToRequester;

impl<C, O> PublishTransform<ForReply<C>, O> for ToRequester {
    type Destination = Names;

    fn apply(&self, reply: &mut Outgoing<'_>, _: &mut Option<O>, request: &PublishContext<'_, C>) {
        let inbox = request.headers().get_shared("reply-to").expect("a request");
        reply.set_name(Str::try_from(inbox).expect("a subject"));
    }
}
