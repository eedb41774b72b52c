//! The consumer actor: it runs one subscription's workers and settles their outcomes.

use std::{
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{self, Poll},
};

use actix::prelude::*;
use futures_util::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::oneshot,
    time::{Sleep, sleep},
};

use crate::{
    crew::Crew,
    job::Job,
    mailbox::Finished,
    subscription::Subscription,
    supervisor::{Lifeline, Stop},
};

pub(crate) struct Consumer {
    job: Arc<dyn Job>,
    crew: Rc<Crew>,
    workers: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    /// Ends a turn whose calls all wait, so that its outcomes do not wait with them.
    linger: Option<Pin<Box<Sleep>>>,
    /// Lets the thread's timers and sockets in between turns.
    breather: Option<LocalBoxFuture<'static, ()>>,
    spare: Vec<Finished>,
    /// Last, so that the supervisor hears of a death once the workers are gone.
    _lifeline: Lifeline,
}

/// The outcomes of a turn.
pub(crate) struct Settled(pub(crate) Vec<Finished>);

/// Answered unless the consumer's thread is blocked.
pub(crate) struct Ping(pub(crate) oneshot::Sender<()>);

impl Consumer {
    pub(crate) fn new(
        subscription: Arc<Subscription>,
        job: Arc<dyn Job>,
        lifeline: Lifeline,
    ) -> Self {
        Self {
            job,
            crew: Rc::new(Crew::new(subscription)),
            workers: FuturesUnordered::new(),
            linger: None,
            breather: None,
            spare: Vec::new(),
            _lifeline: lifeline,
        }
    }

    /// Polls the workers, and adds one whenever all of them wait and a message does too. Returns
    /// whether the mailbox ran dry.
    fn work(&mut self, cx: &mut task::Context<'_>) -> bool {
        let subscription = &self.crew.subscription;
        loop {
            while let Poll::Ready(Some(())) = self.workers.poll_next_unpin(cx) {}
            if self.crew.turn_is_over() || self.workers.len() >= subscription.settings.workers {
                return false;
            }
            if !subscription.mailbox.lock().has_work(cx.waker()) {
                return true;
            }
            self.workers
                .push(self.job.clone().worker(self.crew.clone()));
        }
    }

    fn has_lingered(&mut self, cx: &mut task::Context<'_>) -> bool {
        let linger = self.crew.subscription.linger;
        self.crew.has_outcomes()
            && self
                .linger
                .get_or_insert_with(|| Box::pin(sleep(linger)))
                .as_mut()
                .poll(cx)
                .is_ready()
    }

    fn end_turn(&mut self, ctx: &mut Context<Self>, cx: &mut task::Context<'_>) {
        let spare = std::mem::take(&mut self.spare);
        let finished = self.crew.subscription.mailbox.lock().take_finished(spare);
        // Called in place: a trip through the actor's own queue costs more than a small message.
        self.handle(Settled(finished), ctx);
        if self.crew.turn_is_over() {
            let breather = self.breather.insert(Box::pin(tokio::task::yield_now()));
            let _ = breather.as_mut().poll(cx);
        }
        self.linger = None;
        self.crew.begin_turn();
    }
}

impl Actor for Consumer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Turns);
    }
}

/// The consumer's one future.
struct Turns;

impl ActorFuture<Consumer> for Turns {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        consumer: &mut Consumer,
        ctx: &mut Context<Consumer>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let ran_dry = consumer.work(cx);
        if ran_dry || consumer.crew.turn_is_over() || consumer.has_lingered(cx) {
            consumer.end_turn(ctx, cx);
        }
        Poll::Pending
    }
}

impl Message for Settled {
    type Result = ();
}

impl Handler<Settled> for Consumer {
    type Result = ();

    fn handle(&mut self, Settled(mut finished): Settled, _: &mut Context<Self>) {
        self.crew.subscription.settle(&mut finished);
        self.spare = finished;
    }
}

impl Message for Ping {
    type Result = ();
}

impl Handler<Ping> for Consumer {
    type Result = ();

    fn handle(&mut self, Ping(answer): Ping, _: &mut Context<Self>) {
        let _ = answer.send(());
    }
}

impl Handler<Stop> for Consumer {
    type Result = ();

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) {
        self.workers.clear();
        ctx.stop();
    }
}
