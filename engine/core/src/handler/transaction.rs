//! Work that begins before a call, and takes effect only if the call is acknowledged.

use std::any::Any;

use futures_util::future::LocalBoxFuture;

use crate::{Context, HandlerOutcome, publish::Outgoing};

/// What an argument has [begun](crate::Extract::begin) for one call.
///
/// It ends after the call's middleware, on the handler's thread and within its time limit. After a
/// panic, a timeout or a cancelled call it is only dropped, so dropping it must abort it.
pub trait Transaction: Any + Send + Sync {
    /// Runs once every message of the call is acknowledged. An error becomes the call's outcome.
    ///
    /// It may take the call's `reply`, and then answers for sending it.
    fn commit<'a>(
        self: Box<Self>,
        ctx: &'a Context<'a>,
        reply: &'a mut Option<Box<Outgoing>>,
    ) -> LocalBoxFuture<'a, Result<(), HandlerOutcome>>;

    /// Runs after any other outcome.
    fn abort(self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

/// The transactions of one call. They commit in the order that they began, and after one fails the
/// rest abort.
#[derive(Default)]
pub struct Transactions(Vec<Box<dyn Transaction>>);

impl Transactions {
    pub(super) const NONE: &Self = &Self(Vec::new());

    /// Adds one that has begun.
    pub fn push(&mut self, transaction: impl Transaction) {
        self.0.push(Box::new(transaction));
    }

    /// The first of this type.
    pub fn get<T: Transaction>(&self) -> Option<&T> {
        self.0
            .iter()
            .find_map(|it| (&**it as &dyn Any).downcast_ref())
    }

    /// Whether none has begun.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Commits or aborts each, and returns the outcome of the whole call.
    pub async fn end(
        self,
        ctx: &Context<'_>,
        mut outcome: HandlerOutcome,
        reply: &mut Option<Box<Outgoing>>,
    ) -> HandlerOutcome {
        for transaction in self.0 {
            if !outcome.is_ack() {
                transaction.abort().await;
                outcome = outcome.without_acks();
            } else if let Err(failure) = transaction.commit(ctx, reply).await {
                // An acknowledgement here says that another run has committed, and has the reply.
                *reply = None;
                outcome = failure.checked(ctx.batch().len());
            }
        }
        outcome
    }
}
