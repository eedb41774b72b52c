//! Where the actors run.

use std::{
    cell::{Cell, RefCell},
    future::{pending, poll_fn},
    io,
    num::NonZero,
    pin::pin,
    rc::{Rc, Weak},
    sync::{self, Arc, LazyLock, OnceLock},
    task::Poll,
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use actix::{Actor, Addr, Arbiter, Context, System, dev::channel::channel};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::oneshot,
    task::{LocalSet, spawn_local, yield_now},
    time::sleep,
};

use crate::settings::Settings;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

/// Up to this many consumers, or one per core if that is more, each has a thread to itself.
const OWN_THREADS: usize = 16;

/// How long busy consumers may keep their thread's timers and sockets waiting.
const MAX_BUSY: Duration = Duration::from_millis(1);

/// Runs `main` on a new thread with an actix `System` of its own, so that the host's `System` and
/// runtime, if it has any, are never touched. The thread ends when `main` does.
pub fn spawn_system<F: Future<Output = ()>>(
    main: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    let run = move || {
        // On failure `main` is dropped, which its owner notices.
        if let Ok(runtime) = runtime() {
            System::with_tokio_rt(|| runtime).block_on(async { main().await });
        }
    };
    thread::Builder::new()
        .name("callboard".into())
        .spawn(run)
        .map(drop)
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// The threads that consumers run on.
pub struct Threads {
    /// For each subscription's first consumer. One that is missing or stopped is made when needed.
    shared: Vec<Option<Rc<Thread>>>,
    /// How many subscriptions each of those has.
    users: Vec<usize>,
    /// Those that have no consumer, and end with their last task.
    released: Vec<Thread>,
}

impl Threads {
    /// Real threads, made as subscriptions come. Use them within [`spawn_system`].
    pub fn real() -> Self {
        Self::at_most(CORES.max(OWN_THREADS))
    }

    /// None: every actor runs on the caller's `LocalSet`, and so on its clock.
    pub fn local() -> Self {
        Self::at_most(0)
    }

    fn at_most(shared: usize) -> Self {
        Self {
            shared: vec![None; shared],
            users: vec![0; shared],
            released: Vec::new(),
        }
    }

    /// The number of the shared thread with the fewest subscriptions, which now has one more.
    pub(super) fn assign(&mut self) -> usize {
        let least = self.users.iter_mut().enumerate().min_by_key(|(_, it)| **it);
        least.map_or(0, |(number, users)| {
            *users += 1;
            number
        })
    }

    /// Undoes [`assign`](Self::assign), and releases a thread that has no subscription left.
    pub(super) fn unassign(&mut self, number: usize) {
        let Some(users) = self.users.get_mut(number) else {
            return;
        };
        *users -= 1;
        if let Some(thread) = self.shared[number].take_if(|_| *users == 0) {
            self.release(thread);
        }
    }

    pub(super) fn are_real(&self) -> bool {
        !self.shared.is_empty()
    }

    /// How many consumers a subscription starts with, and how many heavy calls may bring it to.
    pub(super) fn consumers_for(&self, settings: &Settings) -> (usize, usize) {
        match settings.threads {
            _ if !self.are_real() => (1, 1),
            Some(threads) => (threads, 1),
            None => (1, if settings.spreads { *CORES } else { 1 }),
        }
    }

    /// Starts an actor on the shared thread `index`, or on one of its own with the number `own`.
    /// If no thread can be had, `make` is dropped, as if the actor had died.
    pub(super) fn start<A: Actor<Context = Context<A>>>(
        &mut self,
        index: usize,
        own: Option<usize>,
        make: impl FnOnce() -> A + Send + 'static,
    ) -> (Addr<A>, Option<Rc<Thread>>) {
        let Some(shared) = index.checked_rem(self.shared.len()) else {
            return (make().start(), None);
        };
        let own = own.and_then(|number| {
            let made = Thread::start(format!("callboard-{index}.{number}"));
            made.inspect_err(|error| {
                tracing::error!("cannot start a thread, so one is shared: {error}")
            })
            .ok()
        });
        let thread = own.map(Rc::new).or_else(|| {
            let made = self.shared(shared);
            made.inspect_err(|error| tracing::error!("cannot start a thread: {error}"))
                .ok()
        });
        let (sender, receiver) = channel(16);
        if let Some(thread) = &thread {
            thread.arbiter.spawn_fn(|| {
                if let Some(tasks) = TASKS.with_borrow(Weak::upgrade) {
                    tasks.spawn_local(Context::with_receiver(receiver).into_future(make()));
                }
            });
        }
        (Addr::new(sender), thread)
    }

    fn shared(&mut self, index: usize) -> io::Result<Rc<Thread>> {
        let place = &mut self.shared[index];
        // A handler can stop its arbiter, or all of them.
        match place.as_ref().filter(|it| it.arbiter.alive()) {
            Some(thread) => Ok(thread.clone()),
            None => {
                let thread = Thread::start(format!("callboard-{index}"))?;
                Ok(place.insert(Rc::new(thread)).clone())
            }
        }
    }

    /// Starts no more actors on this thread.
    pub(super) fn stop_sharing(&mut self, thread: &Thread) {
        for place in &mut self.shared {
            place.take_if(|it| it.id == thread.id);
        }
    }

    /// Lets a thread that nothing else uses end, once the tasks that handlers spawned there have.
    pub(super) fn release(&mut self, thread: Rc<Thread>) {
        self.released.retain(|it| !it.has_ended());
        if let Some(mut thread) = Rc::into_inner(thread) {
            thread.in_use = None;
            self.released.push(thread);
        }
    }
}

/// An arbiter that stops when this is dropped. It is not joined, since a handler may block it for good.
pub(super) struct Thread {
    pub(super) id: ThreadId,
    arbiter: Arbiter,
    life: sync::Weak<OnceLock<ThreadId>>,
    /// Dropped to release it.
    in_use: Option<oneshot::Sender<()>>,
}

thread_local! {
    static TASKS: RefCell<Weak<LocalSet>> = RefCell::default();
    /// Dropped as the thread ends.
    static LIFE: Cell<Option<Arc<OnceLock<ThreadId>>>> = const { Cell::new(None) };
}

impl Thread {
    fn start(name: String) -> io::Result<Self> {
        let life = Arc::new(OnceLock::new());
        let held = life.clone();
        let arbiter = Arbiter::builder()
            .name(move |_, _| name.clone())
            .runtime(|| {
                held.get_or_init(|| thread::current().id());
                LIFE.set(Some(held));
                runtime()
            })
            .try_build()?;
        let (in_use, released) = oneshot::channel();
        arbiter.spawn_fn(|| start_local_tasks(released));
        Ok(Self {
            id: *life.wait(),
            arbiter,
            life: Arc::downgrade(&life),
            in_use: Some(in_use),
        })
    }

    /// Cancels all that runs on it, as soon as it is not blocked.
    pub(super) fn stop(&self) {
        self.arbiter.stop();
    }

    pub(super) fn has_ended(&self) -> bool {
        self.life.strong_count() == 0
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Where an arbiter's consumers run. Its own `LocalSet` is polled outside the runtime's queue, so
/// each step from a call to a task that it awaits and back would cost a system call. This one is
/// polled by a task in that queue.
fn start_local_tasks(released: oneshot::Receiver<()>) {
    let tasks = Rc::new(LocalSet::new());
    TASKS.set(Rc::downgrade(&tasks));
    let polling = tokio::spawn(poll_local_tasks());
    spawn_local(async move {
        let _ = released.await;
        polling.abort();
        if let Some(tasks) = Rc::into_inner(tasks) {
            tasks.await;
        }
        // tokio has no event for the end of a runtime's last task.
        while Handle::current().metrics().num_alive_tasks() > 0 {
            sleep(Duration::from_secs(1)).await;
        }
        Arbiter::current().stop();
    });
}

async fn poll_local_tasks() {
    let metrics = Handle::current().metrics();
    loop {
        let (began, parks) = (Instant::now(), metrics.worker_park_count(0));
        let polling = poll_fn(|cx| {
            if let Some(tasks) = TASKS.with_borrow(Weak::upgrade) {
                let _ = pin!(tasks.run_until(pending::<()>())).poll(cx);
            }
            match began.elapsed() < MAX_BUSY {
                true => Poll::Pending,
                false => Poll::Ready(()),
            }
        });
        polling.await;
        if metrics.worker_park_count(0) == parks {
            // In a task of its own, which nothing wakes before the runtime has looked at them.
            let _ = tokio::spawn(yield_now()).await;
        }
    }
}
