//! The timer actor: it publishes one Core subscription's retry copies as they fall due, and then
//! puts them into the mailbox.
//!
//! The broker is not trusted to bring a copy back. It may give it to a member of the queue group
//! that is silent, or to nobody, and never says so.

use std::{rc::Rc, sync::Arc, time::Duration};

use actix::prelude::*;
use callboard_core::{
    Outcome,
    transport::{Concern, Delivery, Intake, Outlet},
};
use tokio::{sync::oneshot, task::spawn_local, time::Instant};

use crate::{
    intake::Inlet,
    pending::Copy,
    subscription::Subscription,
    supervisor::{Lifeline, Stop},
};

/// Enough to keep publishing on time while confirmations travel, and no flood after an outage.
const MAX_UNCONFIRMED_BATCHES: usize = 64;
/// One good write to a socket.
const BATCH_BYTES: usize = 256 << 10;
/// When this many fall due together, the next wait a moment for more: waking the threads costs as
/// much as the copies do.
const CROWD: usize = 32;
/// The first of these only makes a copy a suspect, and other calls may have caused any of them.
const FATAL_DEATHS: u32 = 4;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub(crate) struct Timer {
    subscription: Arc<Subscription>,
    /// See [`Spec::retry_handler`](crate::Spec::retry_handler).
    retry_handler: Option<Arc<Subscription>>,
    outlet: Rc<dyn Outlet>,
    /// Closes when the latest batch has ended.
    latest: Option<oneshot::Receiver<()>>,
    /// One for all copies: actix polls every pending `run_later` on each wake.
    alarm: Option<SpawnHandle>,
    unconfirmed: usize,
    not_before: Instant,
    _lifeline: Lifeline,
}

/// Copies were added, and the earliest due time has moved.
pub(crate) struct Schedule;

impl Timer {
    pub(crate) fn new(
        subscription: Arc<Subscription>,
        retry_handler: Option<Arc<Subscription>>,
        outlet: Rc<dyn Outlet>,
        lifeline: Lifeline,
    ) -> Self {
        let not_before = Instant::now();
        Self {
            subscription,
            retry_handler,
            outlet,
            latest: None,
            alarm: None,
            unconfirmed: 0,
            not_before,
            _lifeline: lifeline,
        }
    }

    /// Publishes what is due, and sets the alarm for the rest.
    fn fire(&mut self, ctx: &mut Context<Self>) {
        if let Some(alarm) = self.alarm.take() {
            ctx.cancel_future(alarm);
        }
        let now = Instant::now();
        while self.unconfirmed < MAX_UNCONFIRMED_BATCHES && !self.subscription.is_stopping() {
            let mut pending = self.subscription.pending.lock();
            let Some(due) = pending.queue.next_due() else {
                return;
            };
            let wait = due.max(self.not_before).saturating_duration_since(now);
            if !wait.is_zero() {
                self.alarm = Some(ctx.run_later(wait, Self::fire));
                return;
            }
            let copies = pending.take_batch(now, BATCH_BYTES);
            if copies.len() >= CROWD && pending.queue.next_due().is_none_or(|due| due > now) {
                self.not_before = now + self.subscription.linger;
            }
            drop(pending);
            self.publish(
                Batch {
                    subscription: self.subscription.clone(),
                    copies,
                },
                ctx,
            );
        }
    }

    fn publish(&mut self, mut batch: Batch, ctx: &mut Context<Self>) {
        self.unconfirmed += 1;
        let (outlet, retry_handler) = (self.outlet.clone(), self.retry_handler.clone());
        let (ended, latest) = oneshot::channel();
        let previous = self.latest.replace(latest);
        let publishing = async move {
            let _ended = ended;
            let packed: Vec<_> = batch.copies.iter().map(|(_, copy)| &copy.packed).collect();
            outlet.publish_copies(&packed).await?;
            // actix polls its futures in no fixed order.
            if let Some(previous) = previous {
                let _ = previous.await;
            }
            batch.deliver(retry_handler);
            Ok(())
        };
        ctx.spawn(
            publishing
                .into_actor(self)
                .map(|result: Result<(), String>, timer, ctx| {
                    timer.unconfirmed -= 1;
                    if result.is_err() {
                        timer.not_before = Instant::now() + PAUSE_AFTER_FAILURE;
                    }
                    let cause = result
                        .err()
                        .map(|cause| format!("retries are due and waiting: {cause}"));
                    timer.subscription.set_trouble(Concern::Copies, cause);
                    timer.fire(ctx);
                }),
        );
    }
}

/// Copies on their way to the broker. Unless it confirms them they go back to the queue, also when
/// the actor dies.
struct Batch {
    subscription: Arc<Subscription>,
    copies: Vec<(Instant, Copy)>,
}

impl Batch {
    fn deliver(&mut self, retry_handler: Option<Arc<Subscription>>) {
        let (holder, copies) = (&self.subscription, &mut self.copies);
        if let Some(other) = retry_handler {
            // It saves them as they arrive, and so before they are released here.
            let deliveries = copies
                .iter()
                .map(|(_, it)| Delivery::of_copy(&it.packed, 0));
            Inlet(other).deliver(Vec::from_iter(deliveries).into());
            return (holder.pending.lock()).release(copies.drain(..).map(|(_, copy)| copy));
        }
        let mut pending = holder.pending.lock();
        let mut deliveries = Vec::from_iter(copies.drain(..).map(|(_, copy)| pending.start(copy)));
        drop(pending);
        let is_suspect = |it: &mut Delivery| it.history.as_ref().is_some_and(|it| it.deaths > 0);
        for suspect in deliveries.extract_if(.., is_suspect) {
            spawn_local(run_suspect(holder.clone(), suspect));
        }
        Inlet(holder.clone()).deliver(deliveries.into());
    }
}

/// Runs a copy that may have killed the process, once that run is noted on disk. With a cap, one that
/// has done so too often is given up on.
async fn run_suspect(holder: Arc<Subscription>, mut suspect: Delivery) {
    let policy = &holder.settings.policy;
    let history = suspect.history.get_or_insert_default();
    if history.deaths >= FATAL_DEATHS && policy.max_attempts.or(policy.max_failures).is_some() {
        suspect.defect = Some(Box::new(Outcome::KilledProcess(history.deaths)));
    } else {
        history.deaths = history.deaths.saturating_add(1);
        let flushed = {
            let (mut pending, earlier) = (holder.pending.lock(), suspect.receipt);
            pending.keep([&mut suspect].into_iter());
            pending.finish([earlier].into_iter());
            pending.flush()
        };
        let _ = flushed.await;
        // Whatever is made of it from here on shows that the process has survived.
        suspect.history.get_or_insert_default().deaths = 0;
    }
    if !holder.is_stopping() {
        Inlet(holder).deliver(vec![suspect].into());
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let mut pending = self.subscription.pending.lock();
        for (due, copy) in self.copies.drain(..) {
            pending.queue.push(due, copy);
        }
        self.subscription.progress.notify_waiters();
    }
}

impl Actor for Timer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.fire(ctx);
    }
}

impl Message for Schedule {
    type Result = ();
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
