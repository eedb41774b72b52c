//! The only code that knows a handler's types. Plain, replying and batch handlers all run here.

use std::{
    future::poll_fn, marker::PhantomData, mem, pin::pin, rc::Rc, sync::Arc, task::Poll,
    thread::ThreadId,
};

use callboard_core::{
    Answer, Context, Extract, Handle, HandlerOutcome, Input, Message, Outcome, Payload,
    publish::Outgoing, transport::Delivery,
};
use futures_util::future::LocalBoxFuture;
use tokio::time::Instant;

use crate::{
    crew::Crew,
    guard::{Cancellable, Guard},
    instance::Instance,
    mailbox::{Call, Ending, reached},
    panics::catch,
    subscription::Subscription,
};

/// A handler with its types erased.
pub trait Job: Send + Sync {
    /// A worker: it makes `call` and then one after another, until its crew has none for it.
    fn worker(self: Arc<Self>, crew: Rc<Crew>, call: Call) -> LocalBoxFuture<'static, ()>;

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
pub fn job<H, In, R, O, S>(handler: Instance<H>, state: Arc<S>) -> Arc<dyn Job>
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

impl<H, In, R, O, S> Job for Typed<H, In, (R, O), S>
where
    H: Handle<In, R, O, (), S> + 'static,
    In: Input + ?Sized + 'static,
    R: Answer + 'static,
    O: Extract<S> + 'static,
    S: Send + Sync + 'static,
{
    fn worker(self: Arc<Self>, crew: Rc<Crew>, mut call: Call) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            let subscription = &*crew.subscription;
            let mut guard = Guard::new(subscription.time_limit);
            let mut loan = self.handler.loan();
            let (mut spare_items, mut ending) =
                (Vec::new(), Ending::new(HandlerOutcome::ack(), None));
            loop {
                let Ending {
                    early,
                    outcome,
                    reply,
                    since,
                } = &mut ending;
                *outcome = {
                    let mut attempt = Cancellable(pin!(Some(async {
                        // Owned by the call, so that their `Drop` runs under its guard.
                        let mut items = mem::take(&mut spare_items);
                        decode(subscription, call.deliveries(), &mut items, early);
                        if items.is_empty() {
                            return HandlerOutcome::ack();
                        }
                        let (mut received, site) = (call.deliveries(), &subscription.site);
                        let fewer: Vec<_>;
                        if !early.is_empty() {
                            fewer = reached(received, early).cloned().collect();
                            received = &fewer;
                        }
                        let outcome = {
                            let handling = pin!(async {
                                let mut ctx = Context::new(received, &*self.state, site);
                                let outs = match O::extract(&ctx) {
                                    Ok(outs) => outs,
                                    Err(outcome) => return outcome,
                                };
                                match loan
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
                                layers if layers.is_empty() => handling.await,
                                layers => {
                                    layers
                                        .handle(&Context::new(received, &(), site), handling)
                                        .await
                                }
                            }
                        };
                        items.clear();
                        spare_items = items;
                        outcome.checked(received.len())
                    })));
                    poll_fn(|cx| {
                        if !crew.enter(&call) {
                            // Ignored, since the call is no longer this worker's.
                            return Poll::Ready(HandlerOutcome::retry());
                        }
                        let polled = guard.poll(&mut attempt, since, &crew.pass, cx);
                        if let (Poll::Ready(outcome), Some(since)) = (&polled, since.as_mut())
                            && crew.extend(&call, outcome, since)
                        {
                            cx.waker().wake_by_ref();
                            return Poll::Pending;
                        }
                        polled
                    })
                    .await
                };
                if outcome.outcomes().iter().any(Outcome::is_crash) {
                    loan.discard();
                    if let Some(mut panic) = guard.panic.take() {
                        subscription.log_panic(&mut panic, reached(call.deliveries(), early));
                    }
                }
                if !crew.exchange(&mut call, &mut ending) {
                    return;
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
        if subscription
            .handled
            .as_ref()
            .is_some_and(|handled| !handled.lock().claim(one, Instant::now()))
        {
            subscription.counts.lock().duplicates += 1;
            early.push((index, Outcome::Ack));
            continue;
        }
        match catch(|| T::decode(&one.message, &subscription.codec).map(|item| items.push(item))) {
            Ok(Ok(())) => {}
            Ok(Err(reason)) => early.push((index, Outcome::Undecodable(reason))),
            Err(mut panic) => {
                subscription.log_panic(&mut panic, [one]);
                early.push((index, Outcome::Panicked(panic.text.clone())));
            }
        }
    }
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
        .map(|value| subscription.draft_reply(value, input))
    {
        Some(Err(cause)) => {
            return HandlerOutcome::fail(format!("its reply was not published: {cause}"));
        }
        Some(Ok(draft)) => *reply = draft,
        None => {}
    }
    HandlerOutcome::ack()
}
