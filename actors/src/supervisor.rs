//! The supervisor actor: it starts the others, replaces those that die, and stops them in order.

use std::{sync::Arc, time::Duration};

use actix::prelude::*;
use callboard_core::{
    Backoff,
    transport::{Concern, Feed},
};
use futures_util::future::LocalBoxFuture;
use tokio::{sync::watch, task::spawn_local, time::Instant};

use crate::{
    blocking::BlockedThreads,
    child::Child,
    consumer::Consumer,
    control::Control,
    deaths::FORGET_AFTER,
    events::EventLog,
    shutdown::{self, Parts},
    subscription::{Observer, Spec},
    threads::Threads,
    watch::TICK,
};

const RESTART: Backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_secs(5));

/// A handler and its open subscription.
pub struct Mounted {
    /// All but its feed.
    pub spec: Spec,
    /// Its end at the broker.
    pub feed: Box<dyn Feed>,
}

/// What holds for the whole app.
pub struct Config {
    /// Where consumers run.
    pub threads: Threads,
    /// How long shutdown waits for handlers.
    pub shutdown_timeout: Duration,
    /// Told of each attempt.
    pub observer: Option<Observer>,
    /// The last step of shutdown, once every feed is closed.
    pub cleanup: LocalBoxFuture<'static, Result<(), String>>,
}

/// Starts the supervisor on this thread's `LocalSet`, and with it every subscription.
pub fn supervise(mut config: Config, mounts: Vec<Mounted>) -> Control {
    let ctx = Context::new();
    let (stopping, verdict) = (watch::Sender::new(false), watch::Sender::new(None));
    let subscriptions = Arc::default();
    let control = Control {
        supervisor: ctx.address(),
        siblings: crate::isolation::Siblings::new(&subscriptions),
        subscriptions,
        events: Arc::new(EventLog::new()),
        verdict: verdict.subscribe(),
    };
    let children = mounts.into_iter().enumerate().map(|(index, mounted)| {
        let child = Child::start(index, mounted, &mut config, &control, stopping.subscribe());
        let subscription = child.subscription.clone();
        control
            .subscriptions
            .insert(subscription.name.clone(), subscription);
        child
    });
    let mut children: Vec<_> = children.collect();
    // Last, since a timer may deliver to another subscription.
    for child in &mut children {
        if !child.subscription.abilities.keeps {
            child.start_actor(Role::Timer, &mut config.threads);
        }
    }
    ctx.run(Supervisor {
        children,
        threads: config.threads,
        blocked: BlockedThreads::new(),
        shutdown_timeout: config.shutdown_timeout,
        cleanup: Some(config.cleanup),
        events: control.events.clone(),
        stopping,
        hurry: watch::Sender::new(false),
        failure: None,
        verdict,
    });
    control
}

pub(crate) struct Supervisor {
    children: Vec<Child>,
    threads: Threads,
    blocked: BlockedThreads,
    shutdown_timeout: Duration,
    /// Taken when shutdown begins.
    cleanup: Option<LocalBoxFuture<'static, Result<(), String>>>,
    events: Arc<EventLog>,
    stopping: watch::Sender<bool>,
    hurry: watch::Sender<bool>,
    failure: Option<String>,
    verdict: watch::Sender<Option<Result<(), String>>>,
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        // With all actors on one thread, a watch could see nothing that they do not.
        if self.threads.are_real() {
            self.watch(ctx);
        }
    }
}

impl Supervisor {
    fn watch(&mut self, ctx: &mut Context<Self>) {
        let now = Instant::now();
        (self.blocked).check(&mut self.children, &mut self.threads, now);
        for child in self.children.iter_mut().filter(|child| !child.is_dismissed) {
            child.end_idle_consumers(&mut self.threads, now);
            let (subscription, blocked) = (&child.subscription, child.blocked.take());
            child.lost.update(subscription, now);
            (child.watch).look(subscription, &mut child.consumers, blocked, now);
        }
        ctx.run_later(TICK, Self::watch);
    }

    fn restart(&mut self, index: usize, role: Role) {
        let child = &mut self.children[index];
        if child.is_dismissed {
            return;
        }
        child.start_actor(role, &mut self.threads);
        child.note_restart(role);
    }

    fn report_deaths(&mut self, index: usize) {
        let child = &mut self.children[index];
        let cause = child.deaths.cause(Instant::now());
        child.subscription.set_trouble(Concern::Restarts, cause);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// On this seat.
    Consumer(usize),
    Timer,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Consumer(_) => "consumer",
            Self::Timer => "timer",
        }
    }
}

/// Held by an actor, so that its end reaches the supervisor however it comes. actix's own
/// supervisor does not notice a panic.
pub(crate) struct Lifeline {
    pub(crate) supervisor: Addr<Supervisor>,
    pub(crate) index: usize,
    pub(crate) role: Role,
}

impl Lifeline {
    /// Asks for one more consumer of the same subscription.
    pub(crate) fn recruit(&self, seat: usize) {
        self.supervisor.do_send(Recruit(self.index, seat));
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        self.supervisor.do_send(Died(self.index, self.role));
    }
}

struct Died(usize, Role);

struct Recruit(usize, usize);

/// Begins a shutdown. With a failure, the app ends in an error.
pub(crate) struct Shutdown {
    pub(crate) failure: Option<String>,
}

/// Ends shutdown's wait for handlers.
pub(crate) struct Hurry;

/// Stops this child's actors for good. Answered with its consumers.
pub(crate) struct Dismiss(pub(crate) usize);

/// Stops a consumer or a timer.
pub(crate) struct Stop;

impl Message for Died {
    type Result = ();
}

impl Message for Recruit {
    type Result = ();
}

impl Message for Shutdown {
    type Result = ();
}

impl Message for Hurry {
    type Result = ();
}

impl Message for Dismiss {
    type Result = Vec<Addr<Consumer>>;
}

impl Message for Stop {
    type Result = ();
}

impl Handler<Died> for Supervisor {
    type Result = ();

    fn handle(&mut self, Died(index, role): Died, ctx: &mut Context<Self>) {
        let child = &mut self.children[index];
        if child.is_dismissed {
            return;
        }
        if let Role::Consumer(seat) = role
            && !child.consumer_ended(seat)
        {
            return;
        }
        let wait = RESTART.delay(child.deaths.add(role, Instant::now()), fastrand::f64());
        let subscription = &*child.subscription.name;
        tracing::error!(
            subscription,
            "the {} actor died; a new one starts in {wait:?}",
            role.name()
        );
        ctx.run_later(wait, move |supervisor, _| supervisor.restart(index, role));
        self.report_deaths(index);
        ctx.run_later(FORGET_AFTER, move |supervisor, _| {
            supervisor.report_deaths(index)
        });
    }
}

impl Handler<Recruit> for Supervisor {
    type Result = ();

    fn handle(&mut self, Recruit(index, seat): Recruit, _: &mut Context<Self>) {
        let child = &mut self.children[index];
        if !child.is_dismissed {
            child.start_actor(Role::Consumer(seat), &mut self.threads);
        }
    }
}

impl Handler<Shutdown> for Supervisor {
    type Result = ();

    fn handle(&mut self, Shutdown { failure }: Shutdown, ctx: &mut Context<Self>) {
        self.failure = self.failure.take().or(failure);
        let Some(cleanup) = self.cleanup.take() else {
            return;
        };
        let parts = self
            .children
            .iter_mut()
            .enumerate()
            .filter_map(|(index, child)| {
                Some(Parts {
                    index,
                    supervisor: ctx.address(),
                    subscription: child.subscription.clone(),
                    outlet: child.outlet.clone(),
                    tasks: child.tasks.take()?,
                })
            });
        let parts = parts.collect();
        let stopped = shutdown::run(
            parts,
            self.stopping.clone(),
            self.shutdown_timeout,
            self.hurry.subscribe(),
        );
        // A task of its own, or each message to the supervisor would poll all of it.
        let done = spawn_local(async { stopped.await.and(cleanup.await) });
        ctx.spawn(done.into_actor(self).map(|result, supervisor, ctx| {
            let result = result.unwrap_or_else(|error| Err(format!("shutdown failed: {error}")));
            supervisor.events.close();
            supervisor
                .verdict
                .send_replace(Some(supervisor.failure.take().map_or(result, Err)));
            ctx.stop();
        }));
    }
}

impl Handler<Hurry> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Hurry, _: &mut Context<Self>) {
        self.hurry.send_replace(true);
    }
}

impl Handler<Dismiss> for Supervisor {
    type Result = Vec<Addr<Consumer>>;

    fn handle(&mut self, Dismiss(index): Dismiss, _: &mut Context<Self>) -> Self::Result {
        let child = &mut self.children[index];
        child.is_dismissed = true;
        if let Some(timer) = child.subscription.timer.lock().take() {
            timer.do_send(Stop);
        }
        child
            .consumers
            .values()
            .map(|it| it.address.clone())
            .collect()
    }
}
