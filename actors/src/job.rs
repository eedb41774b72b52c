//! The only code that knows a handler's types.

use std::{
    marker::PhantomData,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use callboard_core::{Context, Handle, Outcome, Payload};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;

use crate::{
    crew::Crew,
    guard::{Guard, catch},
};

/// A handler with its types erased.
pub trait Job: Send + Sync {
    /// A worker: it makes one call after another, until its crew has none for it.
    fn worker(self: Arc<Self>, crew: Rc<Crew>) -> LocalBoxFuture<'static, ()>;
}

/// Erases a handler's types.
pub fn job<H, In, S>(handler: Instance<H>, state: Arc<S>) -> Arc<dyn Job>
where
    H: Handle<In, (), (), (), S> + 'static,
    In: Payload + 'static,
    S: Send + Sync + 'static,
{
    Arc::new(Typed {
        handler,
        state,
        payload: PhantomData,
    })
}

struct Typed<H, In, S> {
    handler: Instance<H>,
    state: Arc<S>,
    payload: PhantomData<fn(In)>,
}

impl<H, In, S> Job for Typed<H, In, S>
where
    H: Handle<In, (), (), (), S> + 'static,
    In: Payload + 'static,
    S: Send + Sync + 'static,
{
    fn worker(self: Arc<Self>, crew: Rc<Crew>) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            let stopping = &crew.subscription.stopping;
            let mut guard = Guard::new(crew.subscription.time_limit);
            let mut loan = Loan {
                instance: &self.handler,
                held: None,
            };
            let mut last = None;
            while let Some(call) = crew.exchange(last.take()) {
                let ending = guard.run(async {
                    let input = match In::decode(&call.message) {
                        Ok(input) => input,
                        Err(reason) => return Outcome::Undecodable(reason),
                    };
                    let mut ctx = Context::new(&call.message, call.attempt, &*self.state, stopping);
                    match loan.handler().handle(&input, &(), &mut ctx).await {
                        Ok(()) => Outcome::Ack,
                        Err(outcome) => outcome.into(),
                    }
                });
                let ending = ending.await;
                if ending.outcome.is_crash() {
                    loan.discard();
                }
                last = Some((call.ticket, ending));
            }
        })
    }
}

/// A handler value, and how to make a fresh one after a crash, if there is a way.
pub struct Instance<H> {
    current: Mutex<Option<Arc<H>>>,
    generation: AtomicU64,
    factory: Option<Box<dyn Fn() -> H + Send + Sync>>,
}

impl<H> Instance<H> {
    /// A handler that is kept through crashes.
    pub fn kept(handler: H) -> Self {
        let current = Mutex::new(Some(Arc::new(handler)));
        Self {
            current,
            generation: AtomicU64::new(0),
            factory: None,
        }
    }

    /// A handler that is made for its first call, and again after each crash.
    pub fn made_by(factory: impl Fn() -> H + Send + Sync + 'static) -> Self {
        let factory = Some(Box::new(factory) as Box<_>);
        Self {
            current: Mutex::new(None),
            generation: AtomicU64::new(0),
            factory,
        }
    }
}

/// One worker's hold on the handler. Calls in flight finish on the value that they started with.
struct Loan<'a, H> {
    instance: &'a Instance<H>,
    held: Option<(u64, Arc<H>)>,
}

impl<H> Loan<'_, H> {
    #[inline]
    fn handler(&mut self) -> &H {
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

    fn discard(&mut self) {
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
