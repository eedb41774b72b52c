//! One subscription's actors and tasks, as the supervisor keeps them.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, rc::Rc, sync::Arc, time::Duration};

use actix::{Actor, Addr};
use callboard_core::{
    CrashBudget, Handled, SubscriptionInfo,
    broker::{CopyPublisher, Dispatcher},
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    task::{JoinHandle, spawn_local},
    time::Instant,
};

use super::{
    control::Control,
    deaths::Deaths,
    handle::ConsumerHandle,
    lost::LostThreads,
    spec::{Config, Mounted},
    threads::Threads,
    watchdog::Watchdog,
};
use crate::{
    consumer::{Cancel, Consumer, ErasedHandler, WorkerContext},
    health::{EventKind, EventLog, Monitor},
    mailbox::{Activity, ConsumerKind, Consumers, SharedMailbox},
    messages::{ChildId, Role, Stop, SupervisorLink},
    panics::panic_text,
    subscription::{
        AppHandle, FeedHandle, LetterQueue, LetterWriter, PendingRetries, Replies, Standby,
        Subscription, SubscriptionIntake, run_after_restore, run_as_owner, run_sampler,
    },
    timer::Timer,
};

/// How long a helper keeps its thread without being needed.
const IDLE_HELPER: Duration = Duration::from_secs(5);

pub(super) struct Child {
    pub(super) id: ChildId,
    /// Which of the shared threads it uses.
    pub(super) thread_number: usize,
    control: Control,
    pub(super) subscription: Arc<Subscription>,
    pub(super) handler: Arc<dyn ErasedHandler>,
    pub(super) copies: Option<Rc<dyn CopyPublisher>>,
    pub(super) stopping: watch::Sender<bool>,
    /// By their numbers.
    pub(super) consumers: BTreeMap<usize, ConsumerHandle>,
    pub(super) timer: Option<Addr<Timer>>,
    /// Taken when it begins to stop.
    pub(super) tasks: Option<Tasks>,
    watchdog: Watchdog,
    /// What health is to say of a blocked thread that it still uses.
    pub(super) blocked: Option<String>,
    pub(super) lost: LostThreads,
    pub(super) deaths: Deaths,
    /// Its actors are no longer wanted.
    pub(super) is_stopped: bool,
}

/// What runs for a subscription beside its actors.
pub(super) struct Tasks {
    pub(super) feed: JoinHandle<()>,
    pub(super) letters: JoinHandle<LetterWriter>,
    pub(super) stop_letters: oneshot::Sender<()>,
}

impl Tasks {
    fn start(
        subscription: &Arc<Subscription>,
        feed: LocalBoxFuture<'static, ()>,
        mut writer: LetterWriter,
    ) -> Self {
        let feed = spawn_local(stop_app_on_panic(feed, subscription.clone()));
        let ((stop_letters, letters_stopped), owner) = (oneshot::channel(), subscription.clone());
        let letters = spawn_local(async move {
            tokio::select! {
                () = stop_app_on_panic(writer.store_all(), owner) => {}
                _ = letters_stopped => {}
            }
            writer
        });
        spawn_local(run_sampler(subscription.clone()));
        Self {
            feed,
            letters,
            stop_letters,
        }
    }
}

impl Child {
    pub(super) fn start(
        id: ChildId,
        mounted: Mounted,
        config: &mut Config,
        control: &Control,
    ) -> Self {
        let Mounted {
            spec,
            feed,
            letters: letter_store,
            membership,
            is_listed,
        } = mounted;
        let (settings, capabilities, copies) = (spec.settings, feed.capabilities(), feed.copies());
        let (instructions, instructions_in) = mpsc::unbounded_channel();
        let (letters, letters_in) = mpsc::unbounded_channel();
        let stopping = watch::Sender::new(false);
        let (regular, max_active) = config.threads.consumers_for(&settings);
        let events = match is_listed {
            true => control.events.clone(),
            false => Arc::new(EventLog::new()),
        };
        let subscription = Arc::new(Subscription {
            info: SubscriptionInfo {
                name: spec.name.clone(),
                stream: spec.stream,
                parameters: spec.parameters,
                tasks: spec.tasks,
                stopping: stopping.subscribe(),
                publisher: spec.router.clone().into(),
            },
            source: spec.source,
            codec: settings.codec.clone().unwrap_or_default(),
            is_virtual: !config.threads.are_real(),
            app: AppHandle {
                name: spec.app,
                supervisor: control.supervisor.clone().recipient(),
                siblings: control.siblings.clone(),
                observer: config.observer.clone(),
            },
            feed: FeedHandle::new(capabilities, instructions),
            mailbox: SharedMailbox::new(&settings, Consumers::new(regular, max_active)),
            retries: PendingRetries::new(spec.store.clone(), settings.retry_bytes),
            retries_elsewhere: copies
                .as_ref()
                .is_some_and(|it| it.retry_handler().is_some()),
            standby: membership.as_ref().map(|_| Standby::default()),
            replies: Replies::new(
                spec.replies,
                spec.router,
                capabilities.keeps || settings.key.is_some(),
            ),
            letters: LetterQueue::new(letters),
            monitor: Monitor::new(spec.name, spec.handler.kinds(), events),
            dedupe: settings.dedupe.clone().map(|it| Handled::new(it).into()),
            budget: CrashBudget::new(settings.supervision).into(),
            settling: Mutex::new(()),
            progress: Notify::new(),
            settings,
        });

        let intake = Arc::new(SubscriptionIntake(subscription.clone()));
        spec.store.inspect(|store| store.attach(intake.clone()));
        let mut feed = feed.run(Dispatcher::new(intake, instructions_in));
        if let Some(membership) = membership {
            feed = Box::pin(run_as_owner(subscription.clone(), feed, membership));
        } else if subscription.settings.key.is_some() && copies.is_some() {
            feed = Box::pin(run_after_restore(subscription.clone(), feed));
        }
        let writer = LetterWriter::new(subscription.clone(), letter_store, letters_in);
        let mut child = Self {
            id,
            thread_number: config.threads.assign(),
            control: control.clone(),
            tasks: Some(Tasks::start(&subscription, feed, writer)),
            lost: LostThreads::new(&subscription),
            subscription,
            handler: spec.handler,
            copies,
            stopping,
            consumers: BTreeMap::new(),
            timer: None,
            watchdog: Watchdog::new(),
            blocked: None,
            deaths: Deaths::default(),
            is_stopped: false,
        };
        for number in 0..regular {
            child.start_actor(Role::Consumer(number), &mut config.threads);
        }
        child.subscription.monitor.announce(EventKind::Started);
        child
    }

    pub(super) fn start_actor(&mut self, role: Role, threads: &mut Threads) {
        let (supervisor, subscription) = (&self.control.supervisor, self.subscription.clone());
        let link = || SupervisorLink {
            deaths: supervisor.clone().recipient(),
            additions: supervisor.clone().recipient(),
            id: self.id,
            role,
        };
        let Role::Consumer(number) = role else {
            if let Some(copies) = self.copies.clone() {
                let handler = copies.retry_handler();
                let handler =
                    handler.and_then(|it| Some(self.control.subscriptions.get(&it)?.clone()));
                let timer = Timer::new(subscription, handler, copies, link()).start();
                self.subscription
                    .retries
                    .set_timer(timer.clone().recipient());
                self.timer = Some(timer);
            }
            return;
        };
        let kind = subscription.mailbox.with(|it| it.consumers.kind(number));
        let may_share = kind == ConsumerKind::Regular && subscription.settings.threads.is_none();
        let (own, activity) = ((!may_share).then_some(number), Arc::<Activity>::default());
        let context = WorkerContext::new(subscription, number, activity.clone());
        let (handler, link) = (self.handler.clone(), link());
        let make = move || Consumer::new(context, handler, link);
        let (address, thread) = threads.start(self.thread_number, own, make);
        self.consumers
            .insert(number, ConsumerHandle::new(address, thread, activity));
    }

    /// The supervisor's regular check.
    pub(super) fn check(&mut self, threads: &mut Threads, now: Instant) {
        self.end_idle_consumers(threads, now);
        self.lost.update(&self.subscription, now);
        let (consumers, blocked) = (&mut self.consumers, self.blocked.take());
        self.watchdog
            .check(&self.subscription, &*self.handler, consumers, blocked, now);
    }

    pub(super) fn note_restart(&self, role: Role) {
        self.subscription.monitor.stats.lock().counts.restarts += 1;
        (self.subscription)
            .monitor
            .announce(EventKind::Restarted { actor: role.name() });
    }

    /// Starts consumers on `new_consumers`, in place of one whose thread is blocked.
    pub(super) fn replace_consumer(
        &mut self,
        consumer: usize,
        new_consumers: impl Iterator<Item = usize>,
        threads: &mut Threads,
    ) {
        if let Some(old) = self.consumers.get_mut(&consumer) {
            old.is_closed = true;
            old.address.do_send(Cancel);
        }
        if !self.is_stopped {
            new_consumers.for_each(|consumer| self.start_actor(Role::Consumer(consumer), threads));
            self.note_restart(Role::Consumer(consumer));
        }
    }

    /// Takes back what a consumer had when it ended. Says whether another must replace it.
    pub(super) fn consumer_ended(&mut self, consumer: usize) -> bool {
        let is_closed = self
            .consumers
            .remove(&consumer)
            .is_some_and(|it| it.is_closed);
        self.subscription.mailbox.with(|mailbox| {
            mailbox.requeue_running(consumer);
            if is_closed {
                mailbox.consumers.vacate(consumer);
            }
        });
        !is_closed
    }

    /// Ends the extra consumers that have nothing more to do, and their threads.
    fn end_idle_consumers(&mut self, threads: &mut Threads, now: Instant) {
        if self.consumers.len() <= self.subscription.settings.threads.unwrap_or(1) {
            return;
        }
        for (&number, consumer) in self.consumers.iter_mut().filter(|(_, it)| !it.is_closed) {
            let is_closed = self.subscription.mailbox.with(|mailbox| {
                if !mailbox.consumers.is_idle(number) || consumer.silence(now).is_some() {
                    consumer.idle_since = None;
                    return false;
                }
                let idle_for = now - *consumer.idle_since.get_or_insert(now);
                let is_kept = idle_for < IDLE_HELPER
                    && mailbox.consumers.kind(number) == ConsumerKind::Helper;
                if !is_kept {
                    mailbox.consumers.close(number);
                }
                !is_kept
            });
            if !is_closed {
                continue;
            }
            consumer.is_closed = true;
            consumer.address.do_send(Stop);
            if let Some(thread) = consumer.thread.take() {
                threads.release(thread);
            }
        }
    }
}

/// Runs a broker's code. If that panics, its hold on the broker is in doubt, so the app stops
/// loudly instead of going on with a dead subscription.
async fn stop_app_on_panic(task: impl Future<Output = ()>, subscription: Arc<Subscription>) {
    if let Err(panic) = AssertUnwindSafe(task).catch_unwind().await {
        let failure = format!(
            "the broker client of `{}` panicked: {}",
            subscription.info.name,
            panic_text(panic)
        );
        subscription.stop_app(failure);
    }
}
