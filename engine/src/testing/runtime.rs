//! Drives the actors on the test's own thread and paused clock.

use std::{
    cell::{Cell, RefCell},
    future::{pending, poll_fn},
    pin::pin,
    rc::{Rc, Weak},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, UNIX_EPOCH},
};

use futures_util::{FutureExt, task::AtomicWaker};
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

pub(super) struct PausedRuntime {
    /// What the brokers do, which goes on whatever happens to a replica.
    brokers: Rc<Tasks>,
    replicas: RefCell<Vec<Rc<Tasks>>>,
}

/// The tasks of one process.
pub(super) struct Tasks {
    /// Until it is killed.
    set: RefCell<Option<Rc<LocalSet>>>,
    woken: Arc<Woken>,
    is_frozen: Cell<bool>,
}

#[derive(Default)]
struct Woken {
    is_set: AtomicBool,
    test: AtomicWaker,
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Relaxed);
        self.test.wake();
    }
}

thread_local!(static BROKERS: RefCell<Weak<Tasks>> = RefCell::default());

/// Runs `work` among the brokers' tasks, or in a live test right here.
pub(super) async fn at_broker(work: impl Future<Output = ()> + 'static) {
    let Some(set) = BROKERS.with_borrow(Weak::upgrade).and_then(|it| it.set()) else {
        return work.await;
    };
    let task = set.spawn_local(work);
    drop(set);
    if let Err(error) = task.await
        && let Ok(panic) = error.try_into_panic()
    {
        std::panic::resume_unwind(panic);
    }
}

impl Tasks {
    fn new() -> Rc<Self> {
        let tasks = Self {
            set: Some(Rc::default()).into(),
            woken: Arc::default(),
            is_frozen: false.into(),
        };
        tasks.woken.clone().wake();
        tasks.into()
    }

    pub(super) fn kill(&self) {
        drop(self.set.take());
    }

    pub(super) fn set_frozen(&self, is_frozen: bool) {
        self.is_frozen.set(is_frozen);
    }

    /// Runs `future` as if it were one of them.
    pub(super) async fn run_until<T>(&self, future: impl Future<Output = T>) -> T {
        let set = self.set().expect("only a running replica is given work");
        let output = set.run_until(future).await;
        // The set has kept that future's waker in place of its own.
        self.woken.clone().wake();
        output
    }

    fn set(&self) -> Option<Rc<LocalSet>> {
        self.set.borrow().clone()
    }

    /// Says whether they had anything to do.
    fn poll(&self, test: &Waker) -> bool {
        let Some(set) = self.set().filter(|_| !self.is_frozen.get()) else {
            return false;
        };
        self.woken.test.register(test);
        let was_woken = self.woken.is_set.swap(false, Relaxed);
        if was_woken {
            let waker = Waker::from(self.woken.clone());
            let _ = pin!(set.run_until(pending::<()>())).poll(&mut Context::from_waker(&waker));
        }
        was_woken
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
        Ok(Self {
            brokers: Tasks::new(),
            replicas: RefCell::default(),
        })
    }

    pub(super) fn add_replica(&self) -> Rc<Tasks> {
        let mut replicas = self.replicas.borrow_mut();
        replicas.retain(|it| it.set().is_some());
        replicas.push_mut(Tasks::new()).clone()
    }

    pub(super) fn spawn_at_broker(&self, work: impl Future<Output = ()> + 'static) {
        drop(self.brokers.set().map(|it| it.spawn_local(work)));
    }

    fn poll(&self, test: &Waker) -> bool {
        BROKERS.set(Rc::downgrade(&self.brokers));
        let mut was_woken = self.brokers.poll(test);
        for tasks in &*self.replicas.borrow() {
            was_woken |= tasks.poll(test);
        }
        was_woken
    }

    /// Runs the actors until `future` is done, and on until they have nothing left to do.
    pub(super) async fn run<T>(&self, future: impl Future<Output = T>) -> T {
        BROKERS.set(Rc::downgrade(&self.brokers));
        let mut future = pin!(future);
        let output = poll_fn(|context| {
            let output = future.as_mut().poll(context);
            if output.is_pending() {
                self.poll(context.waker());
            }
            output
        });
        let output = output.await;
        let mut quiet = 0;
        for _ in 0..MAX_ROUNDS {
            let was_woken = poll_fn(|context| Poll::Ready(self.poll(context.waker()))).await;
            // Yielding never lets the runtime go idle, which is when a paused clock would jump.
            yield_now().await;
            quiet = if was_woken { 0 } else { quiet + 1 };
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
