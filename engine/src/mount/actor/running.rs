//! One life of a user's actor.
//!
//! A task of its own drives it. A caller on its thread also polls it in place, so that a message
//! which is answered at once costs no trip through the runtime.
//!
//! Measured on `core-actor`: without that, 8% less throughput and 21% more CPU.

use std::{
    cell::RefCell,
    future::poll_fn,
    rc::{Rc, Weak},
    task::{Context, Poll, Waker},
    thread::{self, ThreadId},
};

use actix::{Actor, Addr};
use callboard_actors::panics::{Panic, catch};
use foldhash::HashMap;
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::task::{self, JoinHandle};

thread_local! {
    /// This thread's actors, by their tasks.
    static LIVES: RefCell<HashMap<task::Id, Weak<RefCell<Life>>>> = RefCell::default();
}

type End = Result<(), Box<Panic>>;

struct Life {
    actor: Option<LocalBoxFuture<'static, ()>>,
    id: Option<task::Id>,
    task: Waker,
}

impl Life {
    /// How the actor ended, if it has just now.
    fn poll(&mut self) -> Option<End> {
        let cx = &mut Context::from_waker(&self.task);
        let actor = self.actor.as_mut()?;
        let polled = catch(|| actor.poll_unpin(cx));
        if matches!(polled, Ok(Poll::Pending)) {
            return None;
        }
        // Its `stopped` and its `Drop` may panic too.
        let dropped = catch(|| drop(self.actor.take()));
        Some(polled.and(dropped))
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        let _ = catch(|| drop(self.actor.take()));
        let _ = LIVES.try_with(|lives| lives.borrow_mut().remove(&self.id?));
    }
}

/// An actor that ends when this is dropped.
pub(super) struct Running<A: Actor> {
    pub(super) address: Addr<A>,
    pub(super) thread: ThreadId,
    task: JoinHandle<End>,
}

impl<A: Actor<Context = actix::Context<A>>> Running<A> {
    /// On the consumer's thread. The actor's future is ours, so that its panic can be seen.
    pub(super) fn start(actor: A) -> Self {
        let actor = actix::Context::new().into_future(actor);
        let address = actor.address();
        // Made here, so that its first message too is handled within the call, which is then
        // known to be the one that blocks.
        let life = Rc::new(RefCell::new(Life {
            actor: Some(actor.boxed_local()),
            id: None,
            task: Waker::noop().clone(),
        }));
        let driven = life.clone();
        let task = task::spawn_local(async move {
            let waker = poll_fn(|cx| cx.waker().clone().into()).await;
            driven.borrow_mut().task = waker;
            let mut end = poll_fn(|_| {
                driven
                    .borrow_mut()
                    .poll()
                    .map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            // No call may be waiting to hear of it.
            if let Err(panic) = &mut end {
                panic.log();
            }
            end
        });
        life.borrow_mut().id = Some(task.id());
        LIVES.with_borrow_mut(|lives| lives.insert(task.id(), Rc::downgrade(&life)));
        Self {
            address,
            thread: thread::current().id(),
            task,
        }
    }

    /// Lets the actor handle what it has been sent, if it is on this thread. Fails if that panics.
    #[inline]
    pub(super) fn hurry(&self) -> End {
        let life = LIVES.with_borrow(|lives| lives.get(&self.task.id())?.upgrade());
        life.and_then(|life| life.borrow_mut().poll())
            .unwrap_or(Ok(()))
    }

    /// Ends it, and returns what it panicked with, if it did.
    pub(super) async fn end(mut self) -> End {
        self.task.abort();
        (&mut self.task).await.unwrap_or(Ok(()))
    }
}

impl<A: Actor> Drop for Running<A> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
