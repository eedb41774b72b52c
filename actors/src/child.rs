//! One subscription's actors and tasks, as the supervisor keeps them.

use std::{panic::AssertUnwindSafe, rc::Rc, sync::Arc};

use actix::{Actor, Addr};
use callboard_core::transport::{Outlet, Port};
use dashmap::DashMap;
use futures_util::FutureExt;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::{JoinHandle, spawn_local},
    time::Instant,
};

use crate::{
    consumer::Consumer,
    control::Control,
    events::EventKind,
    guard::panic_text,
    intake::Inlet,
    letters::Letters,
    sampler::sample,
    subscription::{Lines, Subscription},
    supervisor::{Config, Lifeline, Mounted, Role, Shutdown, Supervisor},
    threads::Threads,
    timer::Timer,
    watch::Watch,
};

pub(crate) struct Child {
    index: usize,
    supervisor: Addr<Supervisor>,
    pub(crate) subscription: Arc<Subscription>,
    /// See [`Spec::retry_handler`](crate::Spec::retry_handler).
    retry_handler: Option<Arc<str>>,
    siblings: Arc<DashMap<Arc<str>, Arc<Subscription>>>,
    pub(crate) outlet: Rc<dyn Outlet>,
    /// By seat.
    pub(crate) consumers: Vec<Addr<Consumer>>,
    /// Taken when shutdown begins.
    pub(crate) tasks: Option<Tasks>,
    pub(crate) watch: Watch,
    pub(crate) deaths: u32,
    pub(crate) restarted_at: Instant,
    pub(crate) is_dismissed: bool,
}

/// What runs for a subscription beside its actors.
pub(crate) struct Tasks {
    pub(crate) feed: JoinHandle<()>,
    pub(crate) letters: JoinHandle<Letters>,
    pub(crate) stop_letters: oneshot::Sender<()>,
}

impl Child {
    pub(crate) fn start(
        index: usize,
        mounted: Mounted,
        config: &mut Config,
        control: &Control,
        stopping: watch::Receiver<bool>,
    ) -> Self {
        let (orders, orders_in) = mpsc::unbounded_channel();
        let (letters, letters_in) = mpsc::unbounded_channel();
        let supervisor = control.supervisor.clone();
        let lines = Lines {
            orders,
            letters,
            stopping,
            supervisor: supervisor.clone().recipient(),
            events: control.events.clone(),
            siblings: control.siblings.clone(),
        };
        let (feed, spec) = (mounted.feed, mounted.spec);
        let retry_handler = spec.retry_handler.clone();
        let subscription = Arc::new(Subscription::new(spec, feed.abilities(), config, lines));
        let outlet = feed.outlet();

        let feeding = feed.run(Port::new(Arc::new(Inlet(subscription.clone())), orders_in));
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

        spawn_local(sample(subscription.clone()));

        let mut child = Self {
            index,
            supervisor,
            subscription,
            retry_handler,
            siblings: control.subscriptions.clone(),
            outlet,
            consumers: Vec::new(),
            tasks: Some(Tasks {
                feed,
                letters,
                stop_letters,
            }),
            watch: Watch::new(),
            deaths: 0,
            restarted_at: Instant::now(),
            is_dismissed: false,
        };
        for seat in 0..child.subscription.first_seats {
            child.start_actor(Role::Consumer(seat), &mut config.threads);
        }
        child.subscription.announce(EventKind::Started);
        child
    }

    pub(crate) fn start_actor(&mut self, role: Role, threads: &mut Threads) {
        let lifeline = Lifeline {
            supervisor: self.supervisor.clone(),
            index: self.index,
            role,
        };
        let subscription = self.subscription.clone();
        let Role::Consumer(seat) = role else {
            let retry_handler = self.retry_handler.as_ref();
            let retry_handler = retry_handler.and_then(|it| Some(self.siblings.get(it)?.clone()));
            let outlet = self.outlet.clone();
            let timer = Timer::new(subscription, retry_handler, outlet, lifeline).start();
            *self.subscription.timer.lock() = Some(timer);
            return;
        };
        let may_share = seat == 0 && subscription.settings.threads.is_none();
        let own = (!may_share).then_some(seat);
        let consumer = threads.start(self.index, own, move || {
            Consumer::new(subscription, seat, lifeline)
        });
        match self.consumers.get_mut(seat) {
            Some(dead) => *dead = consumer,
            None => self.consumers.push(consumer),
        }
    }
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
