//! The supervisor actor: it starts the others, replaces those that die, and stops them in order.

mod blocking;
mod child;
mod control;
mod deaths;
mod handle;
mod lost;
mod shutdown;
mod spec;
mod threads;
mod watchdog;

use std::{ops::Range, sync::Arc, time::Duration};

use actix::{
    Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, WrapFuture,
};
use callboard_core::{Backoff, broker::Concern};
use futures_util::stream::poll_fn;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::spawn_local,
    time::Instant,
};

use self::{
    blocking::BlockedThreads,
    child::Child,
    deaths::FORGET_AFTER,
    shutdown::{Parts, stop_subscriptions},
    watchdog::TICK,
};
pub use self::{
    control::{Children, Control, StopError},
    spec::{Config, Mounted, Spec},
    threads::{Threads, spawn_system},
};
use crate::{
    consumer::Consumer,
    health::EventLog,
    messages::{AddConsumer, ChildId, Died, Role, Shutdown, Stop},
    subscription::Siblings,
};

const RESTART: Backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_secs(5));

/// Starts the supervisor on this thread's `LocalSet`, with no subscriptions yet.
pub fn supervise(config: Config) -> Children {
    let mut ctx = Context::new();
    let (result_sender, subscriptions) = (watch::Sender::new(None), Arc::default());
    let control = Control {
        supervisor: ctx.address(),
        siblings: Siblings::new(&subscriptions),
        subscriptions,
        events: Arc::new(EventLog::new()),
        result: result_sender.subscribe(),
        tasks: config.tasks.clone(),
    };
    // A feed is not `Send`, so it cannot come through the address.
    let (additions, mut added) = mpsc::unbounded_channel::<Add>();
    ctx.add_message_stream(poll_fn(move |cx| added.poll_recv(cx)));
    ctx.run(Supervisor {
        children: Vec::new(),
        added: 0,
        config,
        control: control.clone(),
        blocked: BlockedThreads::new(),
        stops: 0,
        is_shutting_down: false,
        hurry: watch::Sender::new(false),
        failure: None,
        result_sender,
    });
    Children { control, additions }
}

pub(super) struct Supervisor {
    /// In the order of their ids.
    children: Vec<Child>,
    added: u64,
    config: Config,
    control: Control,
    blocked: BlockedThreads,
    /// How many groups of children are stopping.
    stops: usize,
    is_shutting_down: bool,
    hurry: watch::Sender<bool>,
    failure: Option<StopError>,
    result_sender: watch::Sender<Option<Result<(), StopError>>>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        // With all actors on one thread, a watchdog could see nothing that they do not.
        if self.config.threads.are_real() {
            self.check(ctx);
        }
    }
}

impl Supervisor {
    fn check(&mut self, ctx: &mut Context<Self>) {
        let now = Instant::now();
        (self.blocked).check(&mut self.children, &mut self.config.threads, now);
        for child in self.children.iter_mut().filter(|child| !child.is_stopped) {
            child.check(&mut self.config.threads, now);
        }
        ctx.run_later(TICK, Self::check);
    }

    fn find(&self, id: ChildId) -> Option<usize> {
        self.children.binary_search_by_key(&id, |it| it.id).ok()
    }

    /// A child whose actors are still wanted, and the threads for them.
    fn active(&mut self, id: ChildId) -> Option<(&mut Child, &mut Threads)> {
        let index = self.find(id)?;
        let child = Some(&mut self.children[index]).filter(|it| !it.is_stopped)?;
        Some((child, &mut self.config.threads))
    }

    fn restart(&mut self, id: ChildId, role: Role) {
        if let Some((child, threads)) = self.active(id) {
            child.start_actor(role, threads);
            child.note_restart(role);
        }
    }

    fn report_deaths(&mut self, id: ChildId) {
        if let Some((child, _)) = self.active(id) {
            let cause = child.deaths.cause(Instant::now());
            child.subscription.monitor.report(Concern::Restarts, cause);
        }
    }

    /// Stops the children at `places` that are not stopping already, and then calls `stopped`.
    fn stop_children(
        &mut self,
        places: Range<usize>,
        ctx: &mut Context<Self>,
        stopped: impl FnOnce(&mut Self, Result<(), StopError>) + 'static,
    ) {
        let parts = self.children[places].iter_mut().filter_map(|child| {
            Some(Parts {
                id: child.id,
                supervisor: ctx.address(),
                subscription: child.subscription.clone(),
                copies: child.copies.clone(),
                tasks: child.tasks.take()?,
                stopping: child.stopping.clone(),
            })
        });
        let limit = self.config.shutdown_timeout;
        let stopping = stop_subscriptions(parts.collect(), limit, self.hurry.subscribe());
        self.stops += 1;
        self.run_apart(stopping, ctx, |supervisor, result, ctx| {
            stopped(supervisor, result);
            supervisor.stops -= 1;
            if supervisor.is_shutting_down && supervisor.stops == 0 {
                supervisor.end(ctx);
            }
        });
    }

    fn forget(&mut self, id: ChildId) {
        let Some(child) = self.find(id).map(|it| self.children.remove(it)) else {
            return;
        };
        let subscription = &child.subscription;
        (self.control.subscriptions).remove_if(&subscription.info.name, |_, it| {
            Arc::ptr_eq(it, subscription)
        });
        let threads = child.consumers.into_values().filter_map(|it| it.thread);
        threads.for_each(|thread| self.config.threads.release(thread));
        self.config.threads.unassign(child.thread_number);
    }

    fn end(&mut self, ctx: &mut Context<Self>) {
        let cleanup = std::mem::replace(&mut self.config.cleanup, Box::pin(async { Ok(()) }));
        self.run_apart(cleanup, ctx, |supervisor, result, ctx| {
            supervisor.control.events.close();
            (supervisor.result_sender)
                .send_replace(Some(supervisor.failure.take().map_or(result, Err)));
            ctx.stop();
        });
    }

    /// In a task of its own, or each message to the supervisor would poll all of `work`.
    fn run_apart(
        &self,
        work: impl Future<Output = Result<(), StopError>> + 'static,
        ctx: &mut Context<Self>,
        done: impl FnOnce(&mut Self, Result<(), StopError>, &mut Context<Self>) + 'static,
    ) {
        ctx.spawn(
            spawn_local(work)
                .into_actor(self)
                .map(|result, supervisor, ctx| {
                    let failed = |error| Err(StopError(format!("shutdown failed: {error}")));
                    done(supervisor, result.unwrap_or_else(failed), ctx);
                }),
        );
    }
}

pub(super) struct Add(Vec<Mounted>, oneshot::Sender<Vec<ChildId>>);

pub(super) struct Remove(ChildId, oneshot::Sender<Result<(), StopError>>);

/// Ends shutdown's wait for handlers.
pub(super) struct Hurry;

crate::messages::one_way!(Add, Remove, Hurry);

/// Stops this child's actors for good. Answered with its consumers.
pub(super) struct StopActors(ChildId);

impl Message for StopActors {
    type Result = Vec<Addr<Consumer>>;
}

impl Handler<Add> for Supervisor {
    type Result = ();

    fn handle(&mut self, Add(mounts, answer): Add, _: &mut Context<Self>) {
        if self.is_shutting_down {
            return;
        }
        let first = self.children.len();
        for mounted in mounts {
            self.added += 1;
            let is_listed = mounted.is_listed;
            let child = Child::start(
                ChildId(self.added),
                mounted,
                &mut self.config,
                &self.control,
            );
            if is_listed {
                let subscription = child.subscription.clone();
                (self.control.subscriptions).insert(subscription.info.name.clone(), subscription);
            }
            self.children.push(child);
        }
        // Last, since a timer may deliver to another subscription.
        for child in &mut self.children[first..] {
            child.start_actor(Role::Timer, &mut self.config.threads);
        }
        let _ = answer.send(self.children[first..].iter().map(|it| it.id).collect());
    }
}

impl Handler<Remove> for Supervisor {
    type Result = ();

    fn handle(&mut self, Remove(id, answer): Remove, ctx: &mut Context<Self>) {
        if let Some(index) = self
            .find(id)
            .filter(|it| self.children[*it].tasks.is_some())
        {
            self.stop_children(index..index + 1, ctx, move |supervisor, result| {
                supervisor.forget(id);
                let _ = answer.send(result);
            });
        }
    }
}

impl Handler<Died> for Supervisor {
    type Result = ();

    fn handle(&mut self, Died(id, role): Died, ctx: &mut Context<Self>) {
        let Some((child, _)) = self.active(id) else {
            return;
        };
        if let Role::Consumer(consumer) = role
            && !child.consumer_ended(consumer)
        {
            return;
        }
        let wait = RESTART.delay(child.deaths.add(role, Instant::now()), fastrand::f64());
        let subscription = child.subscription.name();
        tracing::error!(
            subscription,
            "the {} actor died; a new one starts in {wait:?}",
            role.name()
        );
        ctx.run_later(wait, move |supervisor, _| supervisor.restart(id, role));
        self.report_deaths(id);
        ctx.run_later(FORGET_AFTER, move |supervisor, _| {
            supervisor.report_deaths(id)
        });
    }
}

impl Handler<AddConsumer> for Supervisor {
    type Result = ();

    fn handle(&mut self, AddConsumer(id, consumer): AddConsumer, _: &mut Context<Self>) {
        if let Some((child, threads)) = self.active(id) {
            child.start_actor(Role::Consumer(consumer), threads);
        }
    }
}

impl Handler<Shutdown> for Supervisor {
    type Result = ();

    fn handle(&mut self, Shutdown { failure }: Shutdown, ctx: &mut Context<Self>) {
        self.failure = self.failure.take().or(failure.map(StopError));
        if !std::mem::replace(&mut self.is_shutting_down, true) {
            // They are not forgotten, so that health keeps their counts.
            self.stop_children(0..self.children.len(), ctx, |supervisor, result| {
                supervisor.failure = supervisor.failure.take().or(result.err());
            });
        }
    }
}

impl Handler<Hurry> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Hurry, _: &mut Context<Self>) {
        self.hurry.send_replace(true);
    }
}

impl Handler<StopActors> for Supervisor {
    type Result = Vec<Addr<Consumer>>;

    fn handle(&mut self, StopActors(id): StopActors, _: &mut Context<Self>) -> Self::Result {
        let Some((child, _)) = self.active(id) else {
            return Vec::new();
        };
        child.is_stopped = true;
        if let Some(timer) = child.timer.take() {
            timer.do_send(Stop);
        }
        child
            .consumers
            .values()
            .map(|it| it.address.clone())
            .collect()
    }
}
