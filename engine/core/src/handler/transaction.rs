//! Work that begins before a call, and takes effect only if the call is acknowledged.

use std::{
    any::Any,
    future::poll_fn,
    pin::Pin,
    task::{self, Poll},
};

use futures_util::future::LocalBoxFuture;

use crate::{Context, HandlerOutcome, Outcome, publish::Outgoing};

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

    /// Runs after any other outcome. It gives an outcome to take that one's place if the transaction
    /// itself is to blame, as when its connection is lost.
    fn abort(self: Box<Self>) -> LocalBoxFuture<'static, Option<HandlerOutcome>> {
        Box::pin(async { None })
    }

    /// Polled while the call waits. Once it is ready, the call is dropped and that is its outcome.
    fn poll_lost(&self, _cx: &mut task::Context<'_>) -> Poll<HandlerOutcome> {
        Poll::Pending
    }
}

/// The transactions of one call. They commit in the order that they began, and after one fails the
/// rest abort.
#[derive(Default)]
pub struct Transactions(Vec<Box<dyn Transaction>>, Vec<(usize, Outcome)>);

impl Transactions {
    pub(super) const NONE: &Self = &Self(Vec::new(), Vec::new());

    /// Adds one that has begun.
    pub fn push(&mut self, transaction: impl Transaction) {
        self.0.push(Box::new(transaction));
    }

    /// Keeps the message at `place` in [`Context::batch`] from the handler, and gives it `outcome`.
    /// One that is acknowledged so is counted as a duplicate. With none left there is no call.
    pub fn leave_out(&mut self, place: usize, outcome: Outcome) {
        self.1.push((place, outcome));
    }

    /// What has been [left out](Self::leave_out).
    #[doc(hidden)]
    #[inline]
    pub fn left_out(&self) -> &[(usize, Outcome)] {
        &self.1
    }

    /// Runs `call` until it ends or one of these is [lost](Transaction::poll_lost).
    #[doc(hidden)]
    #[inline]
    pub fn watch(
        &self,
        mut call: Pin<&mut impl Future<Output = HandlerOutcome>>,
    ) -> impl Future<Output = HandlerOutcome> {
        poll_fn(move |cx| match call.as_mut().poll(cx) {
            Poll::Pending => {
                let mut polls = self.0.iter().map(|it| it.poll_lost(cx));
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            }
            ready => ready,
        })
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
                outcome = (transaction.abort().await).unwrap_or_else(|| outcome.without_acks());
            } else if let Err(failure) = transaction.commit(ctx, reply).await {
                // An acknowledgement here says that another run has committed, and has the reply.
                *reply = None;
                outcome = failure.checked(ctx.batch().len());
            }
        }
        outcome
    }
}
