//! Runs users' code so that neither a panic nor a hang gets past it.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use callboard_core::{HandlerOutcome, Outcome, was_untimed};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::panics::{Panic, catch};

/// One worker's time limit. The timer stays set from call to call and is moved only when it fires,
/// so a call that ends in time costs no timer work.
pub(super) struct CallGuard {
    limit: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
    /// What ended the last call, until it is taken to be logged.
    pub(super) panic: Option<Box<Panic>>,
}

impl CallGuard {
    pub(super) fn new(limit: Option<Duration>) -> Self {
        Self {
            limit,
            timer: None,
            panic: None,
        }
    }

    /// Polls `call` until it returns, panics or reaches the limit. Sets `since` when it first has to wait.
    #[inline(always)]
    pub(super) fn poll<F: Future<Output = HandlerOutcome>>(
        &mut self,
        call: &mut Cancellable<'_, F>,
        since: &mut Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<HandlerOutcome> {
        was_untimed();
        match catch(|| call.poll(cx)) {
            Ok(Poll::Pending) if was_untimed() => {
                self.poll_limit(*since.insert(Instant::now()), cx)
            }
            Ok(Poll::Pending) => self.poll_limit(*since.get_or_insert_with(Instant::now), cx),
            Ok(ready) => ready,
            Err(panic) => {
                Poll::Ready(Outcome::Panicked(self.panic.insert(panic).text.clone()).into())
            }
        }
    }

    fn poll_limit(&mut self, since: Instant, cx: &mut Context<'_>) -> Poll<HandlerOutcome> {
        let Some(limit) = self.limit else {
            return Poll::Pending;
        };
        // Its worker's waker never changes, so a timer that is set needs no more polling.
        if self.timer.as_ref().is_some_and(|timer| !timer.is_elapsed()) {
            return Poll::Pending;
        }
        let deadline = since + limit;
        let timer = self
            .timer
            .get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        loop {
            // Unconstrained, or a handler that spends the task's whole budget would never time out.
            ready!(pin!(tokio::task::unconstrained(timer.as_mut())).poll(cx));
            if timer.deadline() >= deadline {
                return Poll::Ready(Outcome::TimedOut(limit).into());
            }
            timer.as_mut().reset(deadline);
        }
    }
}

/// A future whose cancellation runs users' `Drop` code, which may panic too.
pub(super) struct Cancellable<'a, F>(pub(super) Pin<&'a mut Option<F>>);

impl<F: Future> Cancellable<'_, F> {
    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.0
            .as_mut()
            .as_pin_mut()
            .map_or(Poll::Pending, |call| call.poll(cx))
    }
}

impl<F> Drop for Cancellable<'_, F> {
    #[inline]
    fn drop(&mut self) {
        // The call already has its outcome, so this one is only logged.
        let _ = catch(|| self.0.set(None));
    }
}
