//! Code that runs around every call, and before every publish.

use std::{pin::Pin, sync::Arc};

use futures_util::future::LocalBoxFuture;

use crate::{Context, HandlerOutcome, Message, publish::Interceptor};

/// Wraps handling and publishing. Both methods do nothing unless you write them.
///
/// It runs on the handler's thread and within its time limit, and a panic in it costs an attempt
/// as the handler's would.
pub trait Middleware: Send + Sync + 'static {
    /// Runs around a call, once its payload is decoded. Not running `next` skips the handler.
    fn handle(&self, ctx: &Context<'_>, next: Next<'_>) -> impl Future<Output = HandlerOutcome> {
        let _ = ctx;
        next.run()
    }

    /// Sees each reply and published message before it is sent, and may change or refuse it.
    /// `cause` is the message whose handler sends it, if one does.
    fn publish(&self, message: &mut Message, cause: Option<&Message>) -> Result<(), String> {
        let _ = (message, cause);
        Ok(())
    }
}

/// The rest of a call: the remaining middleware, and then the handler.
pub struct Next<'a> {
    layers: &'a [Arc<dyn Layer>],
    ctx: &'a Context<'a>,
    handler: Pin<&'a mut (dyn Future<Output = HandlerOutcome> + 'a)>,
}

impl Next<'_> {
    /// Runs it.
    pub async fn run(self) -> HandlerOutcome {
        match self.layers.split_first() {
            Some((layer, layers)) => layer.handle(self.ctx, Next { layers, ..self }).await,
            None => self.handler.await,
        }
    }
}

/// Middleware, outermost first.
#[derive(Clone, Default)]
pub struct Layers(Vec<Arc<dyn Layer>>);

impl Layers {
    /// Adds one, inside the others.
    pub fn push(&mut self, middleware: impl Middleware) {
        self.0.push(Arc::new(middleware));
    }

    /// These, and within them `inner`.
    pub fn around(&self, inner: &Self) -> Self {
        Self([&self.0[..], &inner.0].concat())
    }

    /// Whether there is none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Runs `handler` within them.
    pub fn handle<'a>(
        &'a self,
        ctx: &'a Context<'a>,
        handler: Pin<&'a mut (dyn Future<Output = HandlerOutcome> + 'a)>,
    ) -> impl Future<Output = HandlerOutcome> {
        Next {
            layers: &self.0,
            ctx,
            handler,
        }
        .run()
    }

    /// Their [`publish`](Middleware::publish) methods, for a publisher.
    pub fn into_interceptor(self) -> Interceptor {
        Arc::new(move |message, cause| self.0.iter().try_for_each(|it| it.publish(message, cause)))
    }
}

trait Layer: Send + Sync {
    fn handle<'a>(
        &'a self,
        ctx: &'a Context<'a>,
        next: Next<'a>,
    ) -> LocalBoxFuture<'a, HandlerOutcome>;

    fn publish(&self, message: &mut Message, cause: Option<&Message>) -> Result<(), String>;
}

impl<M: Middleware> Layer for M {
    fn handle<'a>(
        &'a self,
        ctx: &'a Context<'a>,
        next: Next<'a>,
    ) -> LocalBoxFuture<'a, HandlerOutcome> {
        Box::pin(Middleware::handle(self, ctx, next))
    }

    fn publish(&self, message: &mut Message, cause: Option<&Message>) -> Result<(), String> {
        Middleware::publish(self, message, cause)
    }
}
