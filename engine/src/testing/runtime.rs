//! Drives the actors on the test's own thread and paused clock.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, UNIX_EPOCH},
};

use futures_util::FutureExt;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    task::{LocalSet, unconstrained, yield_now},
    time::{self, Instant},
};

use crate::Problem;

/// Rounds with nothing to do before the app counts as at rest. More than one, since a handler may
/// wait on a chain of tasks that it spawned outside the `LocalSet`.
const QUIET_ROUNDS: u32 = 8;
const MAX_ROUNDS: u32 = 1_000_000;
const MILLISECOND: Duration = Duration::from_millis(1);

pub(super) struct PausedRuntime(LocalSet);

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl PausedRuntime {
    pub(super) async fn new() -> Result<Self, Problem> {
        if Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread {
            return Err(Problem::general(
                "TestApp needs a clock that can pause; use a plain `#[tokio::test]`",
            ));
        }
        if !is_paused() {
            time::pause();
        }
        align().await;
        // Brokers keep due times in whole milliseconds, and the timer fires on them.
        let today = Duration::from_millis(callboard_core::since_epoch().as_millis() as u64);
        callboard_core::set_virtual_time(UNIX_EPOCH + today);
        Ok(Self(LocalSet::new()))
    }

    /// Runs the actors until `future` is done, and on until they have nothing left to do.
    pub(super) async fn run<T>(&self, future: impl Future<Output = T>) -> T {
        let output = self.0.run_until(future).await;
        let woken = Arc::new(Woken::default());
        let waker = Waker::from(woken.clone());
        let mut actors = pin!(self.0.run_until(poll_fn(|_| Poll::<()>::Pending)));
        let mut quiet = 0;
        for _ in 0..MAX_ROUNDS {
            let _ = actors.as_mut().poll(&mut Context::from_waker(&waker));
            // Yielding never lets the runtime go idle, which is when a paused clock would jump.
            yield_now().await;
            quiet = if woken.0.swap(false, Relaxed) {
                0
            } else {
                quiet + 1
            };
            if quiet == QUIET_ROUNDS {
                return output;
            }
        }
        panic!("the app never comes to rest; does a handler retry for ever with no delay?");
    }
}

/// tokio has no way to ask, and panics when paused twice.
pub(super) fn is_paused() -> bool {
    let before = Instant::now();
    std::thread::sleep(Duration::from_micros(1));
    Instant::now() == before
}

/// Moves the clock onto one of the timer's millisecond ticks. Off them, each timer is rounded up,
/// and three 30 s retries would not fit into `advance(90 s)`.
async fn align() {
    time::sleep(MILLISECOND).await;
    // The last tick is the latest deadline that counts as already reached.
    let now = Instant::now();
    let (mut reached, mut not_reached) = (now - MILLISECOND, now + Duration::from_nanos(1));
    while not_reached - reached > Duration::from_nanos(1) {
        let middle = reached + (not_reached - reached) / 2;
        match unconstrained(time::sleep_until(middle)).now_or_never() {
            Some(()) => reached = middle,
            None => not_reached = middle,
        }
    }
    time::advance(reached + MILLISECOND - now).await;
}
