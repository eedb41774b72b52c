//! Users' own actix actors as handlers.

mod running;
mod seat;

use std::{
    panic::resume_unwind,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use actix::{Actor, Handler, Recipient};
use callboard_actors::Instance;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::task::unconstrained;

use self::{running::Running, seat::Seat};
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
    let seats = (0..size.max(1)).map(|_| Seat::new()).collect();
    let actors = Actors {
        factory: Box::new(factory),
        seats,
        turn: AtomicUsize::new(0),
    };
    let instance = Instance::kept(actors).on_thread_replaced(|actors, thread| {
        (actors.seats.iter()).for_each(|seat| seat.leave_thread(thread));
    });
    SubscriberBuilder::new::<A>(source.into(), instance).with_actors(size)
}

/// Mounts an actor that runs elsewhere, as in the host's own `System`.
///
/// The engine cannot restart it. Once it has stopped, each message fails and health says why.
pub fn recipient<T: Send + 'static>(
    source: impl Into<Source>,
    recipient: Recipient<Incoming<T>>,
) -> SubscriberBuilder<Remote<T>, Moved<T>> {
    let check = |remote: &Remote<T>| (!remote.0.connected()).then(|| GONE.to_owned());
    SubscriberBuilder::new::<T>(
        source.into(),
        Instance::kept(Remote(recipient)).checked_by(check),
    )
}

const GONE: &str =
    "the actor that handles its messages has stopped, and only the host can start another";

/// A payload that is passed on by value.
#[doc(hidden)]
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

#[doc(hidden)]
pub struct Remote<T: Send>(Recipient<Incoming<T>>);

impl<T: Send + 'static, S: Sync> Handle<Moved<T>, (), (), (), S> for Remote<T> {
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

#[doc(hidden)]
pub struct Actors<A: Actor, S> {
    factory: Box<dyn Fn(&S) -> A + Send + Sync>,
    /// Taken for a whole call, so that a panic never takes another message with it.
    seats: Vec<Seat<A>>,
    turn: AtomicUsize,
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
        let (key, seats) = (ctx.batch()[0].key, self.seats.len());
        let first = match key {
            _ if seats == 1 => 0,
            Some(key) => key.get() as usize % seats,
            None => self.turn.fetch_add(1, Relaxed) % seats,
        };
        let (before, after) = self.seats.split_at(first);
        let mut choices = (after.iter().chain(before)).take(if key.is_some() { 1 } else { seats });
        let mut seat = match choices.find_map(Seat::try_take) {
            Some(seat) => seat,
            None => self.seats[first].take().await,
        };
        let alive = seat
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
            seat.actor = Some(running);
            return outcome;
        }
        running
            .end()
            .await
            .unwrap_or_else(|panic| resume_unwind(panic));
        Err(HandlerOutcome::fail("the actor stopped without answering"))
    }
}
