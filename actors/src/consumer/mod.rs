//! The consumer actor: it runs one subscription's workers and settles their outcomes.

mod context;
mod guard;
mod handler;
mod instance;
mod kinds;
mod scheduler;
mod slice;
mod workers;

use std::{
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{self, Poll},
};

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Context, Handler};
use tokio::sync::oneshot;

#[cfg(test)]
pub(crate) use self::kinds::KindSwitch;
use self::scheduler::Scheduler;
pub use self::{
    context::WorkerContext,
    handler::{ErasedHandler, erase},
    instance::Instance,
    kinds::erase_kinds,
};
use crate::{
    mailbox::Finished,
    messages::{Stop, SupervisorLink},
    subscription::settle,
};

pub(crate) struct Consumer {
    context: Rc<WorkerContext>,
    handler: Arc<dyn ErasedHandler>,
    /// Made at the first poll, which tells the task's waker.
    scheduler: Option<Scheduler>,
    /// Last, so that the supervisor hears of a death once the workers are gone.
    link: SupervisorLink,
}

/// The outcomes of a time slice.
struct Settled(Vec<Finished>);

/// Answered unless the consumer's thread is blocked.
pub(crate) struct Ping(pub(crate) oneshot::Sender<()>);

/// Has the calls that were taken from it dropped.
pub(crate) struct Cancel;

crate::messages::one_way!(Settled, Ping, Cancel);

impl Consumer {
    pub(crate) fn new(
        context: WorkerContext,
        handler: Arc<dyn ErasedHandler>,
        link: SupervisorLink,
    ) -> Self {
        Self {
            context: Rc::new(context),
            handler,
            scheduler: None,
            link,
        }
    }
}

impl Actor for Consumer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Work);
    }
}

/// The consumer's one future.
struct Work;

impl ActorFuture<Consumer> for Work {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        consumer: &mut Consumer,
        ctx: &mut Context<Consumer>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let scheduler = consumer.scheduler.get_or_insert_with(|| {
            Scheduler::new(
                consumer.context.clone(),
                consumer.handler.clone(),
                cx.waker(),
            )
        });
        if let Some(load) = scheduler.run() {
            let context = consumer.context.clone();
            let _in_order = context.subscription.settling.lock();
            let finished = scheduler.end_slice(load, &consumer.link);
            // Not through the actor's queue, where the supervisor could not reach the deliveries.
            consumer.handle(Settled(finished), ctx);
        }
        Poll::Pending
    }
}

impl Handler<Settled> for Consumer {
    type Result = ();

    fn handle(&mut self, Settled(finished): Settled, _: &mut Context<Self>) {
        settle(&self.context.subscription, finished);
    }
}

impl Handler<Ping> for Consumer {
    type Result = ();

    fn handle(&mut self, Ping(answer): Ping, _: &mut Context<Self>) {
        let _ = answer.send(());
    }
}

impl Handler<Cancel> for Consumer {
    type Result = ();

    fn handle(&mut self, _: Cancel, _: &mut Context<Self>) {
        if let Some(scheduler) = &self.scheduler {
            scheduler.workers.wake_all();
        }
    }
}

impl Handler<Stop> for Consumer {
    type Result = ();

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) {
        self.scheduler = None;
        ctx.stop();
    }
}
