//! Users' own actix actors as handlers.

mod running;
mod slot;

use std::{
    panic::resume_unwind,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use actix::{Actor, Handler, Recipient};
use callboard_actors::Instance;
use callboard_core::untimed;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::task::unconstrained;

use self::{running::Running, slot::Slot};
use crate::{Codec, Context, Handle, HandlerOutcome, Message, Payload, Source, SubscriberBuilder};

/// A decoded message, as an actix message. The actor's answer is its outcome: `Ok` acknowledges.
#[derive(Debug)]
#[non_exhaustive]
pub struct Incoming<T> {
    /// The decoded body.
    pub payload: T,
    /// The message as the broker delivered it.
    pub message: Arc<Message>,
    /// Which delivery of it this is, from 1.
    pub attempt: u32,
}

impl<T> actix::Message for Incoming<T> {
    type Result = Result<(), HandlerOutcome>;
}

/// Mounts an actor that `factory` makes from the app's state.
///
/// It gets one message at a time. If it panics, stops or times out, that costs the message one
/// attempt, and the next goes to a fresh actor.
pub fn actor<A, T, S>(
    source: impl Into<Source>,
    factory: impl Fn(&S) -> A + Send + Sync + 'static,
) -> SubscriberBuilder<Actors<A, S>, Moved<T>>
where
    A: Actor<Context = actix::Context<A>> + Handler<Incoming<T>>,
{
    actor_pool(source, 1, factory)
}

/// Like [`actor()`], with `size` actors, and by default as many workers.
///
/// On a mount that keeps keys in order, each key always goes to the same actor. Otherwise a message
/// goes to one that is free.
pub fn actor_pool<A, T, S>(
    source: impl Into<Source>,
    size: usize,
    factory: impl Fn(&S) -> A + Send + Sync + 'static,
) -> SubscriberBuilder<Actors<A, S>, Moved<T>>
where
    A: Actor<Context = actix::Context<A>> + Handler<Incoming<T>>,
{
    let slots = (0..size.max(1)).map(|_| Slot::new()).collect();
    let actors = Actors {
        factory: Box::new(factory),
        slots,
        next: AtomicUsize::new(0),
    };
    let instance = Instance::kept(actors).on_thread_replaced(|actors, thread| {
        (actors.slots.iter()).for_each(|slot| slot.leave_thread(thread));
    });
    SubscriberBuilder::new::<A>(source.into(), instance).with_actors(size)
}

/// Mounts an actor that runs elsewhere, as in the host's own `System`.
///
/// The engine cannot restart it. Once it has stopped, each message fails and health says why.
pub fn recipient<T: Send + 'static>(
    source: impl Into<Source>,
    recipient: Recipient<Incoming<T>>,
) -> SubscriberBuilder<HostActor<T>, Moved<T>> {
    let check = |actor: &HostActor<T>| (!actor.0.connected()).then(|| GONE.to_owned());
    SubscriberBuilder::new::<T>(
        source.into(),
        Instance::kept(HostActor(recipient)).checked_by(check),
    )
}

const GONE: &str =
    "the actor that handles its messages has stopped, and only the host can start another";

/// A payload that is passed on by value.
pub struct Moved<T>(Mutex<Option<T>>);

impl<T: Payload> Payload for Moved<T> {
    fn decode(message: &Message, codec: &Codec) -> Result<Self, String> {
        Ok(Self(Mutex::new(Some(T::decode(message, codec)?))))
    }
}

impl<T> Moved<T> {
    fn incoming<S>(&self, ctx: &Context<'_, (), S>) -> Incoming<T> {
        let payload = self
            .0
            .lock()
            .take()
            .expect("each decoded payload is handled once");
        Incoming {
            payload,
            message: ctx.batch()[0].message.clone(),
            attempt: ctx.attempt(),
        }
    }
}

/// The handler behind [`recipient`].
pub struct HostActor<T: Send>(Recipient<Incoming<T>>);

impl<T: Send + 'static, S: Sync> Handle<Moved<T>, (), (), (), S> for HostActor<T> {
    async fn handle(
        &self,
        input: &Moved<T>,
        _: &(),
        ctx: &mut Context<'_, (), S>,
    ) -> Result<(), HandlerOutcome> {
        let answer = self.0.send(input.incoming(ctx));
        answer
            .await
            .unwrap_or_else(|_| Err(HandlerOutcome::fail(GONE)))
    }
}

/// The handler behind [`actor_pool`].
pub struct Actors<A: Actor, S> {
    factory: Box<dyn Fn(&S) -> A + Send + Sync>,
    /// Taken for a whole call, so that a panic never takes another message with it.
    slots: Vec<Slot<A>>,
    next: AtomicUsize,
}

impl<A, T, S> Handle<Moved<T>, (), (), (), S> for Actors<A, S>
where
    A: Actor<Context = actix::Context<A>> + Handler<Incoming<T>>,
    T: Send + 'static,
    S: Sync,
{
    async fn handle(
        &self,
        input: &Moved<T>,
        _: &(),
        ctx: &mut Context<'_, (), S>,
    ) -> Result<(), HandlerOutcome> {
        let (key, slots) = (ctx.batch()[0].key, self.slots.len());
        let first = match key {
            _ if slots == 1 => 0,
            Some(key) => key.get() as usize % slots,
            None => self.next.fetch_add(1, Relaxed) % slots,
        };
        let (before, after) = self.slots.split_at(first);
        let mut choices = (after.iter().chain(before)).take(if key.is_some() { 1 } else { slots });
        let mut slot = match choices.find_map(Slot::try_take) {
            Some(slot) => slot,
            // The call before it has a time limit of its own.
            None => untimed(self.slots[first].take()).await,
        };
        let alive = slot
            .actor
            .take()
            .filter(|running| running.address.connected());
        let running = alive.unwrap_or_else(|| Running::start((self.factory)(ctx.state())));
        let answer = running.address.send(input.incoming(ctx));
        if let Err(panic) = running.hurry() {
            // It may have answered first, and then the message is not to blame.
            let answer = unconstrained(answer).now_or_never().and_then(Result::ok);
            return answer.unwrap_or_else(|| resume_unwind(panic));
        }
        if let Ok(outcome) = answer.await {
            slot.actor = Some(running);
            return outcome;
        }
        running
            .end()
            .await
            .unwrap_or_else(|panic| resume_unwind(panic));
        Err(HandlerOutcome::fail("the actor stopped without answering"))
    }
}
