//! The only code that knows a handler's types. Plain, replying and batch handlers all run here.

use std::{marker::PhantomData, mem, pin::pin, rc::Rc, sync::Arc};

use callboard_core::{
    Answer, Context, Extract, Handle, HandlerOutcome, Input, Outcome, Payload, Received,
    publish::Outgoing,
};
use futures_util::future::LocalBoxFuture;
use tokio::time::Instant;

use crate::{
    crew::Crew,
    guard::{Guard, catch},
    instance::{Instance, Loan},
    mailbox::{Call, Ending},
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
            let mut spare_items = Vec::new();
            loop {
                let (mut early, mut reply) = (Vec::new(), None);
                let (outcome, since) = guard
                    .run(async {
                        // Owned by the call, so that their `Drop` runs under its guard.
                        let mut items = mem::take(&mut spare_items);
                        decode(subscription, &mut call.received, &mut items, &mut early);
                        if items.is_empty() {
                            return HandlerOutcome::ack();
                        }
                        let ctx = Context::new(&call.received, &*self.state, &subscription.site);
                        let bare = ctx.without_state();
                        let outcome = {
                            let handling = pin!(handle(
                                &mut loan,
                                In::view(&items),
                                ctx,
                                subscription,
                                &mut reply
                            ));
                            match &subscription.settings.layers {
                                layers if layers.is_empty() => handling.await,
                                layers => layers.handle(&bare, handling).await,
                            }
                        };
                        items.clear();
                        spare_items = items;
                        outcome.checked(call.received.len())
                    })
                    .await;
                if outcome.outcomes().iter().any(Outcome::is_crash) {
                    loan.discard();
                }
                if !crew.exchange(
                    &mut call,
                    Ending {
                        early,
                        outcome,
                        reply,
                        since,
                    },
                ) {
                    return;
                }
            }
        })
    }

    fn trouble(&self) -> Option<String> {
        self.handler.trouble()
    }
}

/// Fills `items`. A message that gives none leaves `received`, and its outcome goes to `early`.
#[inline]
fn decode<T: Payload>(
    subscription: &Subscription,
    received: &mut Vec<Received>,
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
        match catch(|| T::decode(&one.message, &subscription.codec)) {
            Ok(Ok(item)) => items.push(item),
            Ok(Err(reason)) => early.push((index, Outcome::Undecodable(reason))),
            Err(text) => early.push((index, Outcome::Panicked(text))),
        }
    }
    if !early.is_empty() {
        let mut places = 0..;
        received.retain(|_| {
            places
                .next()
                .is_some_and(|place| early.binary_search_by_key(&place, |(it, _)| *it).is_err())
        });
    }
}

#[inline]
async fn handle<H, In, R, O, S>(
    loan: &mut Loan<'_, H>,
    input: &In,
    mut ctx: Context<'_, (), S>,
    subscription: &Subscription,
    reply: &mut Option<Box<Outgoing>>,
) -> HandlerOutcome
where
    H: Handle<In, R, O, (), S>,
    In: ?Sized,
    R: Answer,
    O: Extract<S>,
{
    let outs = match O::extract(&ctx) {
        Ok(outs) => outs,
        Err(outcome) => return outcome,
    };
    let answer = match loan.handler().handle(input, &outs, &mut ctx).await {
        Ok(answer) => answer,
        Err(outcome) => return outcome,
    };
    match answer
        .value()
        .map(|value| subscription.draft_reply(value, ctx.message()))
    {
        Some(Err(cause)) => {
            return HandlerOutcome::fail(format!("its reply was not published: {cause}"));
        }
        Some(Ok(draft)) => *reply = draft,
        None => {}
    }
    HandlerOutcome::ack()
}
