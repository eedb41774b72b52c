//! Where the actors run.

use std::{
    cell::{Cell, RefCell},
    future::{pending, poll_fn},
    io,
    num::NonZero,
    pin::pin,
    rc::{Rc, Weak},
    sync::{self, Arc, OnceLock},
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

/// Up to this many consumers, or one per core if that is more, each has a thread to itself.
const OWN_THREADS: usize = 16;

/// How long busy consumers may keep their thread's timers and sockets waiting.
const STINT: Duration = Duration::from_millis(1);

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
    /// Those that have no consumer, and end with their last task.
    released: Vec<Thread>,
}

impl Threads {
    /// Threads for this many subscriptions. Call it within [`spawn_system`].
    pub fn for_consumers(consumers: usize) -> io::Result<Self> {
        let most = thread::available_parallelism()
            .map_or(1, NonZero::get)
            .max(OWN_THREADS);
        let mut threads = Self::local();
        threads.shared.resize(consumers.min(most), None);
        for index in 0..threads.shared.len() {
            threads.shared(index)?;
        }
        Ok(threads)
    }

    /// None: every actor runs on the caller's `LocalSet`, and so on its clock.
    pub fn local() -> Self {
        Self {
            shared: Vec::new(),
            released: Vec::new(),
        }
    }

    pub(crate) fn are_real(&self) -> bool {
        !self.shared.is_empty()
    }

    /// Starts an actor of the subscription `index`: with `own_seat`, on a thread that is its alone.
    /// If no thread can be had, `make` is dropped, as if the actor had died.
    pub(crate) fn start<A: Actor<Context = Context<A>>>(
        &mut self,
        index: usize,
        own_seat: Option<usize>,
        make: impl FnOnce() -> A + Send + 'static,
    ) -> (Addr<A>, Option<Rc<Thread>>) {
        let Some(shared) = index.checked_rem(self.shared.len()) else {
            return (make().start(), None);
        };
        let own = own_seat.and_then(|seat| {
            let made = Thread::start(format!("callboard-{index}.{seat}"));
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
    pub(crate) fn stop_sharing(&mut self, thread: &Thread) {
        for place in &mut self.shared {
            place.take_if(|it| it.id == thread.id);
        }
    }

    /// Lets a thread that nothing else uses end, once the tasks that handlers spawned there have.
    pub(crate) fn release(&mut self, thread: Rc<Thread>) {
        self.released.retain(|it| !it.has_ended());
        if let Some(mut thread) = Rc::into_inner(thread) {
            thread.in_use = None;
            self.released.push(thread);
        }
    }
}

/// An arbiter that stops when this is dropped. It is not joined, since a handler may block it for good.
pub(crate) struct Thread {
    pub(crate) id: ThreadId,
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
    pub(crate) fn stop(&self) {
        self.arbiter.stop();
    }

    pub(crate) fn has_ended(&self) -> bool {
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
        let stint = poll_fn(|cx| {
            if let Some(tasks) = TASKS.with_borrow(Weak::upgrade) {
                let _ = pin!(tasks.run_until(pending::<()>())).poll(cx);
            }
            match began.elapsed() < STINT {
                true => Poll::Pending,
                false => Poll::Ready(()),
            }
        });
        stint.await;
        if metrics.worker_park_count(0) == parks {
            // In a task of its own, which nothing wakes before the runtime has looked at them.
            let _ = tokio::spawn(yield_now()).await;
        }
    }
}
