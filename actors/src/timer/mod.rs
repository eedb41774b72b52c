//! The timer actor: it publishes one Core subscription's retry copies as they fall due, and then
//! puts them into the mailbox.
//!
//! The broker is not trusted to bring a copy back. It may give it to a member of the queue group
//! that is silent, or to nobody, and never says so.

mod due;

use std::{rc::Rc, sync::Arc, time::Duration};

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, SpawnHandle, WrapFuture,
};
use callboard_core::{
    BrokerError,
    broker::{Concern, CopyPublisher},
};
use tokio::{sync::oneshot, time::Instant};

use self::due::DueCopies;
use crate::{
    messages::{Schedule, Stop, SupervisorLink},
    subscription::Subscription,
};

/// Enough to keep publishing on time while confirmations travel, and no flood after an outage.
const MAX_UNCONFIRMED_BATCHES: usize = 64;
/// One good write to a socket.
const BATCH_BYTES: usize = 256 << 10;
/// When this many fall due together, the next wait a moment for more: waking the threads costs as
/// much as the copies do.
const MANY: usize = 32;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub(crate) struct Timer {
    subscription: Arc<Subscription>,
    /// See [`CopyPublisher::retry_handler`].
    retry_handler: Option<Arc<Subscription>>,
    publisher: Rc<dyn CopyPublisher>,
    /// Closes when the latest batch has ended.
    latest: Option<oneshot::Receiver<()>>,
    /// One for all copies: actix polls every pending `run_later` on each wake.
    alarm: Option<SpawnHandle>,
    unconfirmed: usize,
    not_before: Instant,
    _link: SupervisorLink,
}

impl Timer {
    pub(crate) fn new(
        subscription: Arc<Subscription>,
        retry_handler: Option<Arc<Subscription>>,
        publisher: Rc<dyn CopyPublisher>,
        link: SupervisorLink,
    ) -> Self {
        let not_before = Instant::now();
        Self {
            subscription,
            retry_handler,
            publisher,
            latest: None,
            alarm: None,
            unconfirmed: 0,
            not_before,
            _link: link,
        }
    }

    /// Publishes what is due, and sets the alarm for the rest.
    fn fire(&mut self, ctx: &mut Context<Self>) {
        if let Some(alarm) = self.alarm.take() {
            ctx.cancel_future(alarm);
        }
        let now = Instant::now();
        while self.unconfirmed < MAX_UNCONFIRMED_BATCHES && !self.subscription.is_stopping() {
            let mut pending = self.subscription.retries.lock();
            let Some(due) = pending.queue.next_due() else {
                return;
            };
            let wait = due.max(self.not_before).saturating_duration_since(now);
            if !wait.is_zero() {
                self.alarm = Some(ctx.run_later(wait, Self::fire));
                return;
            }
            let copies = pending.take_batch(now, BATCH_BYTES);
            if copies.len() >= MANY && pending.queue.next_due().is_none_or(|due| due > now) {
                self.not_before = now + self.subscription.linger();
            }
            drop(pending);
            self.publish(
                DueCopies {
                    subscription: self.subscription.clone(),
                    copies,
                },
                ctx,
            );
        }
    }

    fn publish(&mut self, mut batch: DueCopies, ctx: &mut Context<Self>) {
        self.unconfirmed += 1;
        let (publisher, retry_handler) = (self.publisher.clone(), self.retry_handler.clone());
        let (ended, latest) = oneshot::channel();
        let previous = self.latest.replace(latest);
        let publishing = async move {
            let _ended = ended;
            let packed: Vec<_> = batch.copies.iter().map(|(_, copy)| &copy.packed).collect();
            publisher.publish(&packed).await?;
            // actix polls its futures in no fixed order.
            if let Some(previous) = previous {
                let _ = previous.await;
            }
            batch.deliver(retry_handler);
            Ok(())
        };
        ctx.spawn(publishing.into_actor(self).map(
            |result: Result<(), BrokerError>, timer, ctx| {
                timer.unconfirmed -= 1;
                if result.is_err() {
                    timer.not_before = Instant::now() + PAUSE_AFTER_FAILURE;
                }
                let cause = result
                    .err()
                    .map(|cause| format!("retries are due and waiting: {cause}"));
                timer.subscription.monitor.report(Concern::Copies, cause);
                timer.fire(ctx);
            },
        ));
    }
}

impl Actor for Timer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.fire(ctx);
    }
}

impl Handler<Schedule> for Timer {
    type Result = ();

    fn handle(&mut self, _: Schedule, ctx: &mut Context<Self>) {
        self.fire(ctx);
    }
}

impl Handler<Stop> for Timer {
    type Result = ();

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) {
        ctx.stop();
    }
}
