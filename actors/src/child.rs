//! One subscription's actors and tasks, as the supervisor keeps them.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, rc::Rc, sync::Arc, time::Duration};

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
    activity::Activity,
    consumer::{Cancel, Consumer},
    control::Control,
    deaths::Deaths,
    events::EventKind,
    handle::ConsumerHandle,
    intake::Inlet,
    letters::Letters,
    lost::LostThreads,
    mailbox::SeatKind,
    panics::panic_text,
    sampler::sample,
    subscription::{Lines, Subscription},
    supervisor::{Config, Lifeline, Mounted, Role, Shutdown, Stop, Supervisor},
    threads::Threads,
    timer::Timer,
    watch::Watch,
};

/// How long a helper keeps its thread without being needed.
const IDLE_HELPER: Duration = Duration::from_secs(5);

pub(crate) struct Child {
    index: usize,
    supervisor: Addr<Supervisor>,
    pub(crate) subscription: Arc<Subscription>,
    /// See [`Spec::retry_handler`](crate::Spec::retry_handler).
    retry_handler: Option<Arc<str>>,
    siblings: Arc<DashMap<Arc<str>, Arc<Subscription>>>,
    pub(crate) outlet: Rc<dyn Outlet>,
    /// By seat.
    pub(crate) consumers: BTreeMap<usize, ConsumerHandle>,
    /// Taken when shutdown begins.
    pub(crate) tasks: Option<Tasks>,
    pub(crate) watch: Watch,
    /// What health is to say of a blocked thread that it still uses.
    pub(crate) blocked: Option<String>,
    pub(crate) lost: LostThreads,
    pub(crate) deaths: Deaths,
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
            lost: LostThreads::new(&subscription),
            subscription,
            retry_handler,
            siblings: control.subscriptions.clone(),
            outlet,
            consumers: BTreeMap::new(),
            tasks: Some(Tasks {
                feed,
                letters,
                stop_letters,
            }),
            watch: Watch::new(),
            blocked: None,
            deaths: Deaths::default(),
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
        let is_regular = subscription.mailbox.lock().seats.kind(seat) == SeatKind::Regular;
        let may_share = is_regular && subscription.settings.threads.is_none();
        let own = (!may_share).then_some(seat);
        let activity = Arc::<Activity>::default();
        let shared = activity.clone();
        let (address, thread) = threads.start(self.index, own, move || {
            Consumer::new(subscription, seat, shared, lifeline)
        });
        (self.consumers).insert(seat, ConsumerHandle::new(address, thread, activity));
    }

    pub(crate) fn note_restart(&self, role: Role) {
        self.subscription.counts.lock().restarts += 1;
        (self.subscription).announce(EventKind::Restarted { actor: role.name() });
    }

    /// Starts consumers on `new_seats`, in place of one whose thread is blocked.
    pub(crate) fn replace_consumer(
        &mut self,
        seat: usize,
        new_seats: impl Iterator<Item = usize>,
        threads: &mut Threads,
    ) {
        if let Some(old) = self.consumers.get_mut(&seat) {
            old.is_closed = true;
            old.address.do_send(Cancel);
        }
        if !self.is_dismissed {
            new_seats.for_each(|seat| self.start_actor(Role::Consumer(seat), threads));
            self.note_restart(Role::Consumer(seat));
        }
    }

    /// Takes back what a consumer had when it ended. Says whether another must take its seat.
    pub(crate) fn consumer_ended(&mut self, seat: usize) -> bool {
        let is_closed = self.consumers.remove(&seat).is_some_and(|it| it.is_closed);
        self.subscription.with_mailbox(|mailbox| {
            mailbox.requeue_running(seat);
            if is_closed {
                mailbox.seats.vacate(seat);
            }
        });
        !is_closed
    }

    /// Ends the extra consumers that have nothing more to do, and their threads.
    pub(crate) fn end_idle_consumers(&mut self, threads: &mut Threads, now: Instant) {
        if self.consumers.len() <= self.subscription.first_seats {
            return;
        }
        for (&seat, consumer) in self.consumers.iter_mut().filter(|(_, it)| !it.is_closed) {
            let mut mailbox = self.subscription.mailbox.lock();
            if !mailbox.seats.is_idle(seat) || consumer.silence(now).is_some() {
                consumer.idle_since = None;
                continue;
            }
            let idle_for = now - *consumer.idle_since.get_or_insert(now);
            if idle_for < IDLE_HELPER && mailbox.seats.kind(seat) == SeatKind::Helper {
                continue;
            }
            mailbox.seats.close(seat);
            drop(mailbox);
            consumer.is_closed = true;
            consumer.address.do_send(Stop);
            if let Some(thread) = consumer.thread.take() {
                threads.release(thread);
            }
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
