//! The supervisor actor: it starts the others, replaces those that die, and stops them in order.

use std::{panic::AssertUnwindSafe, rc::Rc, sync::Arc, time::Duration};

use actix::prelude::*;
use callboard_core::{
    Backoff,
    transport::{Feed, Outlet, Port},
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::{JoinHandle, spawn_local},
    time::Instant,
};

use crate::{
    consumer::{Consumer, Settled},
    control::Control,
    events::{EventKind, EventLog},
    guard::panic_text,
    job::Job,
    letters::Letters,
    pending::CopyStore,
    shutdown::{self, Parts},
    subscription::{Lines, Observer, Settings, Subscription},
    threads::Threads,
    timer::Timer,
    watch::{TICK, Watch},
};

const RESTART: Backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_secs(5));
/// An actor that lived this long starts its backoff afresh.
const SETTLED_IN: Duration = Duration::from_secs(30);

/// A handler and its open subscription.
pub struct Mounted {
    /// Unique within the app.
    pub name: Arc<str>,
    /// What it reads, for people.
    pub source: Arc<str>,
    /// How it runs.
    pub settings: Settings,
    /// Its end at the broker.
    pub feed: Box<dyn Feed>,
    /// Its handler.
    pub job: Arc<dyn Job>,
    /// Where its pending copies are saved.
    pub store: Option<Arc<dyn CopyStore>>,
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
pub fn supervise(config: Config, mounts: Vec<Mounted>) -> Control {
    let ctx = Context::new();
    let (stopping, verdict) = (watch::Sender::new(false), watch::Sender::new(None));
    let control = Control {
        supervisor: ctx.address(),
        subscriptions: Arc::default(),
        events: Arc::new(EventLog::new()),
        verdict: verdict.subscribe(),
    };
    let children = mounts.into_iter().enumerate().map(|(index, mounted)| {
        let child = Child::start(index, mounted, &config, &control, stopping.subscribe());
        let subscription = child.subscription.clone();
        control
            .subscriptions
            .insert(subscription.name.clone(), subscription);
        child
    });
    ctx.run(Supervisor {
        children: children.collect(),
        threads: config.threads,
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
    shutdown_timeout: Duration,
    /// Taken when shutdown begins.
    cleanup: Option<LocalBoxFuture<'static, Result<(), String>>>,
    events: Arc<EventLog>,
    stopping: watch::Sender<bool>,
    hurry: watch::Sender<bool>,
    failure: Option<String>,
    verdict: watch::Sender<Option<Result<(), String>>>,
}

struct Child {
    subscription: Arc<Subscription>,
    job: Arc<dyn Job>,
    outlet: Rc<dyn Outlet>,
    consumer: Addr<Consumer>,
    /// Taken when shutdown begins.
    tasks: Option<Tasks>,
    watch: Watch,
    deaths: u32,
    restarted_at: Instant,
    is_dismissed: bool,
}

/// What runs for a subscription beside its actors.
pub(crate) struct Tasks {
    pub(crate) feed: JoinHandle<()>,
    pub(crate) letters: JoinHandle<Letters>,
    pub(crate) stop_letters: oneshot::Sender<()>,
}

impl Child {
    fn start(
        index: usize,
        mounted: Mounted,
        config: &Config,
        control: &Control,
        stopping: watch::Receiver<bool>,
    ) -> Self {
        let (orders, orders_in) = mpsc::unbounded_channel();
        let (letters, letters_in) = mpsc::unbounded_channel();
        let supervisor = &control.supervisor;
        let events = control.events.clone();
        let lines = Lines {
            orders,
            letters,
            stopping,
            supervisor: supervisor.clone().recipient(),
            events,
        };
        let subscription = Arc::new(Subscription::new(&mounted, config, lines));
        let outlet = mounted.feed.outlet();

        let feeding = mounted.feed.run(Port::new(subscription.clone(), orders_in));
        let feed = spawn_local(vital(feeding, subscription.clone()));
        let mut letters = Letters::new(subscription.clone(), outlet.clone(), letters_in);
        let (stop_letters, letters_stopped) = oneshot::channel();
        let owner = subscription.clone();
        let letters = spawn_local(async move {
            tokio::select! {
                () = vital(letters.store_all(), owner) => {}
                _ = letters_stopped => {}
            }
            letters
        });

        let lifeline = |role| Lifeline {
            supervisor: supervisor.clone(),
            index,
            role,
        };
        let consumer = start_consumer(
            &config.threads,
            &subscription,
            &mounted.job,
            lifeline(Role::Consumer),
        );
        if !subscription.abilities.keeps {
            start_timer(&subscription, &outlet, lifeline(Role::Timer));
        }
        subscription.announce(EventKind::Started);
        Self {
            subscription,
            job: mounted.job,
            outlet,
            consumer,
            tasks: Some(Tasks {
                feed,
                letters,
                stop_letters,
            }),
            watch: Watch::new(),
            deaths: 0,
            restarted_at: Instant::now(),
            is_dismissed: false,
        }
    }
}

fn start_consumer(
    threads: &Threads,
    subscription: &Arc<Subscription>,
    job: &Arc<dyn Job>,
    lifeline: Lifeline,
) -> Addr<Consumer> {
    let (subscription, job) = (subscription.clone(), job.clone());
    threads.start(lifeline.index, || {
        Consumer::new(subscription, job, lifeline)
    })
}

fn start_timer(subscription: &Arc<Subscription>, outlet: &Rc<dyn Outlet>, lifeline: Lifeline) {
    let timer = Timer::new(subscription.clone(), outlet.clone(), lifeline).start();
    *subscription.timer.lock() = Some(timer);
}

/// Runs transport code. If that panics, its hold on the broker is in doubt, so the app stops
/// loudly instead of going on with a dead subscription.
async fn vital(task: impl Future<Output = ()>, subscription: Arc<Subscription>) {
    if let Err(panic) = AssertUnwindSafe(task).catch_unwind().await {
        let failure = format!(
            "the transport of `{}` panicked: {}",
            subscription.name,
            panic_text(panic)
        );
        subscription.supervisor.do_send(Shutdown {
            failure: Some(failure),
        });
    }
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
        for child in self.children.iter_mut().filter(|child| !child.is_dismissed) {
            child.watch.look(&child.subscription, &child.consumer);
            // A consumer whose thread is blocked cannot settle what it finished before that.
            let finished = child.subscription.mailbox.lock().take_finished(Vec::new());
            if !finished.is_empty() {
                ctx.notify(OnBehalf(child.subscription.clone(), Settled(finished)));
            }
        }
        ctx.run_later(TICK, Self::watch);
    }

    fn restart(&mut self, index: usize, role: Role, ctx: &mut Context<Self>) {
        let child = &mut self.children[index];
        if child.is_dismissed {
            return;
        }
        let lifeline = Lifeline {
            supervisor: ctx.address(),
            index,
            role,
        };
        match role {
            Role::Consumer => {
                child.consumer =
                    start_consumer(&self.threads, &child.subscription, &child.job, lifeline)
            }
            Role::Timer => start_timer(&child.subscription, &child.outlet, lifeline),
        }
        child.restarted_at = Instant::now();
        child.subscription.counts.lock().restarts += 1;
        child
            .subscription
            .announce(EventKind::Restarted { actor: role.name() });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Consumer,
    Timer,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Consumer => "consumer",
            Self::Timer => "timer",
        }
    }
}

/// Held by an actor, so that its end reaches the supervisor however it comes. actix's own
/// supervisor does not notice a panic.
pub(crate) struct Lifeline {
    supervisor: Addr<Supervisor>,
    index: usize,
    role: Role,
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        self.supervisor.do_send(Died(self.index, self.role));
    }
}

struct Died(usize, Role);

struct OnBehalf(Arc<Subscription>, Settled);

/// Begins a shutdown. With a failure, the app ends in an error.
pub(crate) struct Shutdown {
    pub(crate) failure: Option<String>,
}

/// Ends shutdown's wait for handlers.
pub(crate) struct Hurry;

/// Stops this child's actors for good. Answered with the consumer's address.
pub(crate) struct Dismiss(pub(crate) usize);

/// Stops a consumer or a timer.
pub(crate) struct Stop;

impl Message for Died {
    type Result = ();
}

impl Message for OnBehalf {
    type Result = ();
}

impl Message for Shutdown {
    type Result = ();
}

impl Message for Hurry {
    type Result = ();
}

impl Message for Dismiss {
    type Result = Addr<Consumer>;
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
        if role == Role::Consumer {
            child.subscription.mailbox.lock().requeue_running();
        }
        child.deaths = if child.restarted_at.elapsed() < SETTLED_IN {
            child.deaths + 1
        } else {
            1
        };
        let wait = RESTART.delay(child.deaths, fastrand::f64());
        let subscription = &*child.subscription.name;
        tracing::error!(
            subscription,
            "the {} actor died; a new one starts in {wait:?}",
            role.name()
        );
        ctx.run_later(wait, move |supervisor, ctx| {
            supervisor.restart(index, role, ctx)
        });
    }
}

impl Handler<OnBehalf> for Supervisor {
    type Result = ();

    fn handle(
        &mut self,
        OnBehalf(subscription, Settled(mut finished)): OnBehalf,
        _: &mut Context<Self>,
    ) {
        subscription.settle(&mut finished);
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
    type Result = Addr<Consumer>;

    fn handle(&mut self, Dismiss(index): Dismiss, _: &mut Context<Self>) -> Addr<Consumer> {
        let child = &mut self.children[index];
        child.is_dismissed = true;
        if let Some(timer) = child.subscription.timer.lock().take() {
            timer.do_send(Stop);
        }
        child.consumer.clone()
    }
}
