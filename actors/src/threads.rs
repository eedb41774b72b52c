//! Where the actors run.

use std::{io, num::NonZero, thread};

use actix::{Actor, Addr, Arbiter, Context, System};
use tokio::runtime::{Builder, Runtime};

/// Up to this many consumers, or one per core if that is more, each has a thread to itself.
const OWN_THREADS: usize = 16;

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
pub struct Threads(Vec<Arbiter>);

impl Threads {
    /// Threads for this many consumers. Call it within [`spawn_system`].
    pub fn for_consumers(consumers: usize) -> io::Result<Self> {
        let most = thread::available_parallelism()
            .map_or(1, NonZero::get)
            .max(OWN_THREADS);
        let mut threads = Self(Vec::new());
        for index in 0..consumers.min(most) {
            let arbiter = Arbiter::builder().name(move |_, _| format!("callboard-{index}"));
            threads.0.push(arbiter.runtime(runtime).try_build()?);
        }
        Ok(threads)
    }

    /// None: every actor runs on the caller's `LocalSet`, and so on its clock.
    pub fn local() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn are_real(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn start<A: Actor<Context = Context<A>>>(
        &self,
        index: usize,
        make: impl FnOnce() -> A + Send + 'static,
    ) -> Addr<A> {
        match index.checked_rem(self.0.len()) {
            Some(index) => A::start_in_arbiter(&self.0[index].handle(), |_| make()),
            None => make().start(),
        }
    }
}

impl Drop for Threads {
    /// They are not joined, since a handler may block one for good.
    fn drop(&mut self) {
        for arbiter in &self.0 {
            arbiter.stop();
        }
    }
}
