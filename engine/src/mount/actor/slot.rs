//! One actor's place in a pool, which calls take in the order that they came.
//!
//! An async mutex would stay locked by a call whose thread is blocked.

use std::{
    collections::VecDeque,
    future::poll_fn,
    task::{Poll, Waker},
    thread::{self, ThreadId},
};

use actix::Actor;
use parking_lot::Mutex;

use super::running::Running;

thread_local!(static THREAD: ThreadId = thread::current().id());

pub(super) struct Slot<A: Actor>(Mutex<State<A>>);

struct State<A: Actor> {
    /// Out of its slot during a call, so that a call which is cancelled takes it along.
    actor: Option<Running<A>>,
    /// The first has the slot.
    calls: VecDeque<Waiter>,
    last_number: u64,
}

struct Waiter {
    number: u64,
    thread: ThreadId,
    waker: Option<Waker>,
}

/// A call's place in the queue for a slot.
pub(super) struct Claim<'a, A: Actor> {
    slot: &'a Slot<A>,
    number: u64,
    has_slot: bool,
    /// What the slot had, and what it gets back.
    pub(super) actor: Option<Running<A>>,
}

impl<A: Actor> Slot<A> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(State {
            actor: None,
            calls: VecDeque::new(),
            last_number: 0,
        }))
    }

    /// Takes the slot if it is free.
    #[inline]
    pub(super) fn try_take(&self) -> Option<Claim<'_, A>> {
        let mut state = self.0.lock();
        state.calls.is_empty().then(|| Claim {
            slot: self,
            number: state.join(),
            has_slot: true,
            actor: state.actor.take(),
        })
    }

    /// Waits for the slot.
    pub(super) async fn take(&self) -> Claim<'_, A> {
        let mut claim = Claim {
            slot: self,
            number: self.0.lock().join(),
            has_slot: false,
            actor: None,
        };
        poll_fn(|cx| {
            let mut state = self.0.lock();
            match state.position(claim.number) {
                Some(0) => {
                    (claim.has_slot, claim.actor) = (true, state.actor.take());
                    return Poll::Ready(());
                }
                Some(place) => state.calls[place].waker = Some(cx.waker().clone()),
                // Its thread was replaced, and it is about to be cancelled.
                None => {}
            }
            Poll::Pending
        })
        .await;
        claim
    }

    /// Forgets the calls and the actor of a thread that is blocked.
    pub(super) fn leave_thread(&self, thread: ThreadId) {
        let mut state = self.0.lock();
        state.actor.take_if(|actor| actor.thread == thread);
        state.calls.retain(|call| call.thread != thread);
        state.wake_first();
    }
}

impl<A: Actor> State<A> {
    #[inline]
    fn join(&mut self) -> u64 {
        self.last_number += 1;
        self.calls.push_back(Waiter {
            number: self.last_number,
            thread: THREAD.with(|id| *id),
            waker: None,
        });
        self.last_number
    }

    fn position(&self, number: u64) -> Option<usize> {
        self.calls
            .binary_search_by_key(&number, |it| it.number)
            .ok()
    }

    #[inline]
    fn wake_first(&mut self) {
        if let Some(waker) = self.calls.front_mut().and_then(|it| it.waker.take()) {
            waker.wake();
        }
    }
}

impl<A: Actor> Drop for Claim<'_, A> {
    #[inline]
    fn drop(&mut self) {
        let mut state = self.slot.0.lock();
        if (state.calls.pop_front_if(|it| it.number == self.number)).is_some() {
            if self.has_slot {
                state.actor = self.actor.take();
            }
            state.wake_first();
        } else if let Some(place) = state.position(self.number) {
            state.calls.remove(place);
        }
    }
}
