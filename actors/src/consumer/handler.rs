//! The only code that knows a handler's types. Plain, replying and batch handlers all run here.

use std::{
    collections::BTreeMap, future::poll_fn, marker::PhantomData, mem, pin::pin, rc::Rc, sync::Arc,
    task::Poll, thread::ThreadId,
};

use callboard_core::{
    Answer, Extract, Handle, HandlerOutcome, Input, Message, Outcome, Payload, Transactions,
    broker::Delivery, publish::Outgoing,
};
use futures_util::future::LocalBoxFuture;
use tokio::time::Instant;

use super::{
    context::WorkerContext,
    guard::{CallGuard, Cancellable},
    instance::Instance,
    kinds::KindSwitch,
};
use crate::{
    health::KindHealth,
    mailbox::{Call, CallResult, reached},
    panics::catch,
    subscription::Subscription,
};

/// A handler with its types erased.
pub trait ErasedHandler: Send + Sync {
    /// A worker: it makes `call` and then one after another, until there is none for it. A
    /// handler that is one of several gets a `switch`.
    fn worker(
        self: Arc<Self>,
        worker: Rc<WorkerContext>,
        call: Call,
        switch: Option<Rc<KindSwitch>>,
    ) -> LocalBoxFuture<'static, ()>;

    /// The handlers that it is made of, if it is made of several.
    fn kinds(&self) -> Vec<KindHealth> {
        Vec::new()
    }

    /// What is known to be wrong with the handler itself.
    fn trouble(&self) -> Option<String> {
        None
    }

    /// Has the handler made afresh, where it can be, after a crash that its worker did not see.
    fn discard(&self) {}

    /// Tells the handler that this thread is blocked, and has been replaced.
    fn leave_thread(&self, _thread: ThreadId) {}
}

/// Erases a handler's types.
pub fn erase<H, In, R, O, S>(handler: Instance<H>, state: Arc<S>) -> Arc<dyn ErasedHandler>
where
    H: Handle<In, R, O, (), S> + 'static,
    In: Input + ?Sized + 'static,
    R: Answer + 'static,
    O: Extract<S> + 'static,
    S: Send + Sync + 'static,
{
    Arc::new(Typed::<H, In, (R, O), S> {
        handler,
        state,
        types: PhantomData,
    })
}

struct Typed<H, In: ?Sized, Out, S> {
    handler: Instance<H>,
    state: Arc<S>,
    types: PhantomData<fn(&In) -> Out>,
}

impl<H, In, R, O, S> ErasedHandler for Typed<H, In, (R, O), S>
where
    H: Handle<In, R, O, (), S> + 'static,
    In: Input + ?Sized + 'static,
    R: Answer + 'static,
    O: Extract<S> + 'static,
    S: Send + Sync + 'static,
{
    fn worker(
        self: Arc<Self>,
        worker: Rc<WorkerContext>,
        mut call: Call,
        switch: Option<Rc<KindSwitch>>,
    ) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            let subscription = &*worker.subscription;
            let mut guard = CallGuard::new(subscription.time_limit());
            let mut cached = self.handler.cached();
            let (mut spare_items, mut result) =
                (Vec::new(), CallResult::new(HandlerOutcome::ack(), None));
            loop {
                let counted = switch.as_deref().map(|it| (it, Instant::now()));
                let CallResult {
                    early,
                    outcome,
                    reply,
                    since,
                } = &mut result;
                *outcome = {
                    let mut attempt = Cancellable(pin!(Some(async {
                        // Owned by the call, so that their `Drop` runs under its guard.
                        let mut items = mem::take(&mut spare_items);
                        decode(subscription, call.deliveries(), &mut items, early);
                        if items.is_empty() {
                            return HandlerOutcome::ack();
                        }
                        let (mut received, info) = (call.deliveries(), &subscription.info);
                        let fewer: Vec<_>;
                        if !early.is_empty() {
                            fewer = reached(received, early).cloned().collect();
                            received = &fewer;
                        }
                        let mut transactions = Transactions::default();
                        let begun = async {
                            let ctx = info.context(received, &*self.state, None);
                            H::begin_transactions(&ctx, &mut transactions).await?;
                            O::begin(&ctx, &mut transactions).await
                        };
                        let begun = begun.await;
                        let rest: Vec<_>;
                        if begun.is_ok() && !transactions.left_out().is_empty() {
                            leave_out(subscription, transactions.left_out(), &mut items, early);
                            rest = reached(call.deliveries(), early).cloned().collect();
                            received = &rest;
                            if items.is_empty() {
                                return HandlerOutcome::ack();
                            }
                        }
                        let mut outcome = match begun {
                            Err(outcome) => outcome,
                            Ok(()) => {
                                let open = Some(&transactions);
                                let handling = pin!(async {
                                    let mut ctx = info.context(received, &*self.state, open);
                                    let outs = match O::extract(&ctx) {
                                        Ok(outs) => outs,
                                        Err(outcome) => return outcome,
                                    };
                                    match cached
                                        .handler()
                                        .handle(In::view(&items), &outs, &mut ctx)
                                        .await
                                    {
                                        Ok(answer) => {
                                            accept(&answer, subscription, ctx.message(), reply)
                                        }
                                        Err(outcome) => outcome,
                                    }
                                });
                                match &subscription.settings.layers {
                                    layers if layers.is_empty() => {
                                        transactions.watch(handling).await
                                    }
                                    layers => {
                                        let ctx = info.context(received, &(), open);
                                        transactions
                                            .watch(pin!(layers.handle(&ctx, handling)))
                                            .await
                                    }
                                }
                                .checked(received.len())
                            }
                        };
                        if !transactions.is_empty() {
                            let ctx = info.context(received, &(), None);
                            if !worker.enter(&call) {
                                // It blocked until it was taken away, and has had its outcome.
                                outcome = HandlerOutcome::retry();
                            }
                            // Boxed, so that calls without one stay small.
                            outcome = Box::pin(transactions.end(&ctx, outcome, reply)).await;
                        }
                        items.clear();
                        spare_items = items;
                        outcome.checked(received.len())
                    })));
                    poll_fn(|cx| {
                        if !worker.enter(&call) {
                            // Ignored, since the call is no longer this worker's.
                            return Poll::Ready(HandlerOutcome::retry());
                        }
                        let polled = guard.poll(&mut attempt, since, cx);
                        if let (Poll::Ready(outcome), Some(since)) = (&polled, since.as_mut())
                            && worker.extend(&call, outcome, since)
                        {
                            cx.waker().wake_by_ref();
                            return Poll::Pending;
                        }
                        polled
                    })
                    .await
                };
                if let [Outcome::Unavailable(cause), others @ ..] = outcome.outcomes()
                    && others
                        .iter()
                        .all(|it| matches!(it, Outcome::Unavailable(_)))
                    && Box::pin(worker.pause(&call, cause)).await
                {
                    early.clear();
                    (*reply, *since) = (None, None);
                    continue;
                }
                if outcome.outcomes().iter().any(Outcome::is_crash) {
                    cached.discard();
                    if let Some(mut panic) = guard.panic.take() {
                        panic.log_call(&subscription.monitor, reached(call.deliveries(), early));
                    }
                }
                if let Some((switch, began)) = counted.filter(|_| !worker.is_cancelled(&call)) {
                    switch.count(&worker, &result, began);
                }
                if !worker.finish(&mut call, &mut result) {
                    return;
                }
                if let Some(switch) = &switch {
                    let Some(kept) = switch.keep(call) else {
                        return;
                    };
                    call = kept;
                }
            }
        })
    }

    fn trouble(&self) -> Option<String> {
        self.handler.trouble()
    }

    fn discard(&self) {
        self.handler.discard();
    }

    fn leave_thread(&self, thread: ThreadId) {
        self.handler.leave_thread(thread);
    }
}

/// Fills `items`. The outcome of a message that gives none goes to `early`.
#[inline(always)]
fn decode<T: Payload>(
    subscription: &Subscription,
    received: &[Delivery],
    items: &mut Vec<T>,
    early: &mut Vec<(usize, Outcome)>,
) {
    for (index, one) in received.iter().enumerate() {
        if let Some(defect) = &one.defect {
            early.push((index, Outcome::clone(defect)));
            continue;
        }
        // An earlier process has made this attempt. It comes here only to hold up its key again.
        if let Some(history) = one.history.as_ref().filter(|it| it.attempts >= one.attempt) {
            early.push((index, Outcome::RetryAfter(history.wait_left())));
            continue;
        }
        if subscription
            .dedupe
            .as_ref()
            .is_some_and(|handled| !handled.lock().claim(one, Instant::now()))
        {
            subscription.monitor.stats.lock().counts.duplicates += 1;
            early.push((index, Outcome::Ack));
            continue;
        }
        match catch(|| T::decode(&one.message, &subscription.codec).map(|item| items.push(item))) {
            Ok(Ok(())) => {}
            Ok(Err(reason)) => early.push((index, Outcome::Undecodable(reason))),
            Err(mut panic) => {
                panic.log_call(&subscription.monitor, [one]);
                early.push((index, Outcome::Panicked(panic.text.clone())));
            }
        }
    }
}

/// Moves to `early` what an argument has left out, by its place among `items`.
#[cold]
fn leave_out<T>(
    subscription: &Subscription,
    left_out: &[(usize, Outcome)],
    items: &mut Vec<T>,
    early: &mut Vec<(usize, Outcome)>,
) {
    let left_out: BTreeMap<_, _> = left_out.iter().cloned().collect();
    let is_reached = |index: &usize| early.binary_search_by_key(index, |it| it.0).is_err();
    let indexes = Vec::from_iter((0..).filter(is_reached).take(items.len()));
    for (place, outcome) in left_out.into_iter().rev() {
        subscription.monitor.stats.lock().counts.duplicates += u64::from(outcome == Outcome::Ack);
        items.remove(place);
        early.push((indexes[place], outcome));
    }
    early.sort_by_key(|it| it.0);
}

/// The outcome of a handler that succeeded, once its reply, if it has one, is ready to send.
#[inline]
fn accept(
    answer: &impl Answer,
    subscription: &Subscription,
    input: &Message,
    reply: &mut Option<Box<Outgoing>>,
) -> HandlerOutcome {
    match answer
        .value()
        .map(|value| subscription.replies.draft(value, answer.envelope(), input))
    {
        Some(Err(cause)) => {
            return HandlerOutcome::fail(format!("its reply was not published: {cause}"));
        }
        Some(Ok(draft)) => *reply = draft,
        None => {}
    }
    HandlerOutcome::ack()
}
