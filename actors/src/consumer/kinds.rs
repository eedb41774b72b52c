//! Several handlers on one subscription, each for its own kind of message.

use std::{cell::Cell, rc::Rc, sync::Arc, thread::ThreadId};

use callboard_core::{Message, Outcome};
use futures_util::future::LocalBoxFuture;
use tokio::time::Instant;

use super::{context::WorkerContext, handler::ErasedHandler};
use crate::{
    health::KindHealth,
    mailbox::{Call, CallResult},
};

/// Gives the place of a message's handler. It is not users' code.
pub type Choose = Box<dyn Fn(&Message) -> usize + Send + Sync>;

/// One handler made of several named ones, which take single messages. Those of one name are counted
/// together.
pub fn erase_kinds(
    handlers: Vec<(String, Arc<dyn ErasedHandler>)>,
    choose: Choose,
) -> Arc<dyn ErasedHandler> {
    let mut names = Vec::new();
    let counted = handlers.into_iter().map(|(name, handler)| {
        let known = names.iter().position(|it| *it == name);
        let place = known.unwrap_or(names.len());
        names.extend(known.is_none().then_some(name));
        (place, handler)
    });
    let handlers = counted.collect();
    Arc::new(Kinds {
        handlers,
        names,
        choose,
    })
}

struct Kinds {
    /// Each with the place of its name.
    handlers: Vec<(usize, Arc<dyn ErasedHandler>)>,
    names: Vec<String>,
    choose: Choose,
}

/// A worker's way from one kind's handler to the next. A handler keeps the worker for as long as
/// the messages are of its kind.
pub struct KindSwitch {
    kinds: Arc<Kinds>,
    current: Cell<usize>,
    next: Cell<Option<Call>>,
}

impl KindSwitch {
    /// Counts a call of the current kind.
    pub(super) fn count(&self, worker: &WorkerContext, result: &CallResult, began: Instant) {
        let early = result.early.first().map(|(_, outcome)| outcome);
        let outcome: &Outcome = early.unwrap_or(result.outcome.of(0));
        let (place, _) = self.kinds.handlers[self.current.get()];
        worker.subscription.monitor.stats.lock().kinds[place].add(outcome, began.elapsed());
    }

    /// Gives `call` back, unless it is for another handler.
    pub(super) fn keep(&self, call: Call) -> Option<Call> {
        let kind = self.kinds.of(&call);
        if self.current.replace(kind) == kind {
            return Some(call);
        }
        self.next.set(Some(call));
        None
    }
}

impl Kinds {
    fn of(&self, call: &Call) -> usize {
        (self.choose)(&call.deliveries()[0].message)
    }

    fn all(&self) -> impl Iterator<Item = &dyn ErasedHandler> {
        self.handlers.iter().map(|(_, handler)| &**handler)
    }
}

impl ErasedHandler for Kinds {
    fn worker(
        self: Arc<Self>,
        worker: Rc<WorkerContext>,
        call: Call,
        _: Option<Rc<KindSwitch>>,
    ) -> LocalBoxFuture<'static, ()> {
        let switch = Rc::new(KindSwitch {
            current: Cell::new(self.of(&call)),
            next: Cell::new(Some(call)),
            kinds: self,
        });
        Box::pin(async move {
            while let Some(call) = switch.next.take() {
                let (_, handler) = switch.kinds.handlers[switch.current.get()].clone();
                let switch = Some(switch.clone());
                handler.worker(worker.clone(), call, switch).await;
            }
        })
    }

    fn kinds(&self) -> Vec<KindHealth> {
        self.names.iter().cloned().map(KindHealth::new).collect()
    }

    fn trouble(&self) -> Option<String> {
        self.all().find_map(ErasedHandler::trouble)
    }

    fn discard(&self) {
        self.all().for_each(ErasedHandler::discard);
    }

    fn leave_thread(&self, thread: ThreadId) {
        self.all().for_each(|it| it.leave_thread(thread));
    }
}
