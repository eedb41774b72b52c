//! A handler value's life through crashes.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::panics::catch;

/// A handler value, and how to make a fresh one after a crash, if there is a way.
pub struct Instance<H> {
    current: Mutex<Option<Arc<H>>>,
    generation: AtomicU64,
    factory: Option<Box<dyn Fn() -> H + Send + Sync>>,
    check: fn(&H) -> Option<String>,
}

impl<H> Instance<H> {
    /// A handler that is kept through crashes.
    pub fn kept(handler: H) -> Self {
        let current = Mutex::new(Some(Arc::new(handler)));
        Self {
            current,
            generation: AtomicU64::new(0),
            factory: None,
            check: |_| None,
        }
    }

    /// A handler that is made for its first call, and again after each crash.
    pub fn made_by(factory: impl Fn() -> H + Send + Sync + 'static) -> Self {
        let factory = Some(Box::new(factory) as Box<_>);
        Self {
            current: Mutex::new(None),
            generation: AtomicU64::new(0),
            factory,
            check: |_| None,
        }
    }

    /// Lets health ask the handler what is wrong with it. `check` must not block.
    #[must_use]
    pub fn checked_by(self, check: fn(&H) -> Option<String>) -> Self {
        Self { check, ..self }
    }

    pub(crate) fn trouble(&self) -> Option<String> {
        // The lock is held for long only while a factory runs.
        (self.check)(self.current.try_lock()?.as_ref()?)
    }

    pub(crate) fn loan(&self) -> Loan<'_, H> {
        Loan {
            instance: self,
            held: None,
        }
    }
}

/// One worker's hold on the handler. Calls in flight finish on the value that they started with.
pub(crate) struct Loan<'a, H> {
    instance: &'a Instance<H>,
    held: Option<(u64, Arc<H>)>,
}

impl<H> Loan<'_, H> {
    #[inline]
    pub(crate) fn handler(&mut self) -> &H {
        let instance = self.instance;
        self.held
            .take_if(|(generation, _)| *generation != instance.generation.load(Relaxed));
        let (_, handler) = self.held.get_or_insert_with(|| {
            let mut current = instance.current.lock();
            let make = || {
                instance
                    .factory
                    .as_ref()
                    .expect("only a factory's value is discarded")()
            };
            let handler = current.get_or_insert_with(|| Arc::new(make())).clone();
            (instance.generation.load(Relaxed), handler)
        });
        handler
    }

    pub(crate) fn discard(&mut self) {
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
            // Not the last reference: this loan holds another.
            *current = None;
        }
    }
}

impl<H> Drop for Loan<'_, H> {
    fn drop(&mut self) {
        // It may be the last reference to a discarded handler, whose `Drop` is users' code.
        let _ = catch(|| self.held.take().map(drop));
    }
}
