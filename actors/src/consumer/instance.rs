//! A handler value's life through crashes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::ThreadId,
    time::Duration,
};

use parking_lot::Mutex;

use crate::panics::catch;

/// How long a call waits for another's run of the factory, which may block for good.
const FACTORY_WAIT: Duration = Duration::from_millis(500);

/// A handler value, and how to make a fresh one after a crash, if there is a way.
pub struct Instance<H> {
    /// With its generation. No code of users' runs under this lock.
    current: Mutex<Option<(u64, Arc<H>)>>,
    making: Mutex<()>,
    generation: AtomicU64,
    factory: Option<Box<dyn Fn() -> H + Send + Sync>>,
    check: fn(&H) -> Option<String>,
    leave_thread: fn(&H, ThreadId),
}

impl<H> Instance<H> {
    /// A handler that is kept through crashes.
    pub fn kept(handler: H) -> Self {
        let current = Mutex::new(Some((0, Arc::new(handler))));
        Self {
            current,
            generation: AtomicU64::new(0),
            making: Mutex::new(()),
            factory: None,
            leave_thread: |_, _| {},
            check: |_| None,
        }
    }

    /// A handler that is made for its first call, and again after each crash.
    pub fn made_by(factory: impl Fn() -> H + Send + Sync + 'static) -> Self {
        let factory = Some(Box::new(factory) as Box<_>);
        Self {
            current: Mutex::new(None),
            generation: AtomicU64::new(0),
            making: Mutex::new(()),
            factory,
            leave_thread: |_, _| {},
            check: |_| None,
        }
    }

    /// Lets health ask the handler what is wrong with it. `check` must not block.
    #[must_use]
    pub fn checked_by(self, check: fn(&H) -> Option<String>) -> Self {
        Self { check, ..self }
    }

    /// Lets the handler forget what it has on a blocked thread that is replaced. `leave_thread`
    /// must not block.
    #[must_use]
    pub fn on_thread_replaced(self, leave_thread: fn(&H, ThreadId)) -> Self {
        Self {
            leave_thread,
            ..self
        }
    }

    pub(super) fn trouble(&self) -> Option<String> {
        (self.check)(&self.current.lock().as_ref()?.1)
    }

    pub(super) fn leave_thread(&self, thread: ThreadId) {
        if let Some((_, handler)) = &*self.current.lock() {
            (self.leave_thread)(handler, thread);
        }
    }

    /// The next call drops the value, since its `Drop` is users' code.
    pub(super) fn discard(&self) {
        if self.factory.is_some() {
            self.generation.fetch_add(1, Relaxed);
        }
    }

    /// The value, unless it has been discarded.
    #[inline]
    fn get(&self) -> Option<(u64, Arc<H>)> {
        let current = self.current.lock();
        let is_fresh = |it: &&(u64, _)| it.0 == self.generation.load(Relaxed);
        current.as_ref().filter(is_fresh).cloned()
    }

    #[cold]
    fn make(&self) -> (u64, Arc<H>) {
        let _making = self.making.try_lock_for(FACTORY_WAIT);
        if let Some(made) = self.get() {
            return made;
        }
        let is_stale = |it: &mut (u64, _)| it.0 != self.generation.load(Relaxed);
        let stale = self.current.lock().take_if(is_stale);
        let _ = catch(|| drop(stale));
        let factory = self.factory.as_ref();
        let handler = Arc::new(factory.expect("only a factory's value is discarded")());
        let mut current = self.current.lock();
        let made = || (self.generation.load(Relaxed), handler.clone());
        current.get_or_insert_with(made).clone()
    }

    pub(super) fn cached(&self) -> CachedHandler<'_, H> {
        CachedHandler {
            instance: self,
            held: None,
        }
    }
}

/// One worker's hold on the handler. Calls in flight finish on the value that they started with.
pub(super) struct CachedHandler<'a, H> {
    instance: &'a Instance<H>,
    held: Option<(u64, Arc<H>)>,
}

impl<H> CachedHandler<'_, H> {
    #[inline]
    pub(super) fn handler(&mut self) -> &H {
        let instance = self.instance;
        self.held
            .take_if(|(generation, _)| *generation != instance.generation.load(Relaxed));
        let fresh = || instance.get().unwrap_or_else(|| instance.make());
        let (_, handler) = self.held.get_or_insert_with(fresh);
        handler
    }

    pub(super) fn discard(&mut self) {
        let (Some(_), Some((generation, _))) = (&self.instance.factory, &self.held) else {
            return;
        };
        let mut current = self.instance.current.lock();
        // Several calls can crash on one value, which is replaced once.
        if self
            .instance
            .generation
            .compare_exchange(*generation, generation + 1, Relaxed, Relaxed)
            .is_ok()
        {
            // Not the last reference: this worker holds another.
            *current = None;
        }
    }
}

impl<H> Drop for CachedHandler<'_, H> {
    fn drop(&mut self) {
        // It may be the last reference to a discarded handler, whose `Drop` is users' code.
        let _ = catch(|| self.held.take().map(drop));
    }
}
