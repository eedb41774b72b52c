//! What the actors, the feed and the app's handles share about one subscription.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::Duration,
};

use actix::{Addr, Recipient};
use callboard_core::{
    Cause, Codec, CrashBudget, Handled, Message, Outcome, Packed, Publisher, Site,
    pace::Trend,
    settle::{Abilities, Action},
    spares,
    transport::{Backlog, BacklogGauge, Concern, Delivery, Order, TimeLeft},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, watch},
    time::Instant,
};

use crate::{
    events::{EventKind, EventLog},
    health::Counts,
    isolation::Siblings,
    job::Job,
    letters::Letter,
    mailbox::{Gate, Mailbox},
    pending::{CopyStore, Pending},
    replies::{ReplyRoute, Unconfirmed},
    settings::Settings,
    summary::Failures,
    supervisor::{Config, Shutdown},
    timer::{Schedule, Timer},
    vigil::Vigil,
};

/// How long a key waits for a retry that is overdue, on top of the broker's own lease.
const KEY_GRACE: Duration = Duration::from_secs(5);

/// A subscription, less its end at the broker.
#[derive(Clone)]
pub struct Spec {
    /// The app's name.
    pub app: Arc<str>,
    /// Unique within the app.
    pub name: Arc<str>,
    /// What it reads, for people.
    pub source: Arc<str>,
    /// The JetStream stream that it reads, if any.
    pub stream: Option<String>,
    /// How it runs.
    pub settings: Settings,
    /// Its handler.
    pub job: Arc<dyn Job>,
    /// Where its pending copies are saved.
    pub store: Option<Arc<dyn CopyStore>>,
    /// The subscription that runs its Core retries, if that is another.
    pub retry_handler: Option<Arc<str>>,
    /// What its handler publishes with.
    pub publisher: Publisher,
    /// Where its replies go.
    pub replies: ReplyRoute,
}

/// Told of each attempt: the subscription's name, the delivery, its outcome and what follows.
pub type Observer = Arc<dyn Fn(&Arc<str>, &Delivery, &Outcome, Action) + Send + Sync>;

pub(crate) struct Subscription {
    pub(crate) app: Arc<str>,
    pub(crate) name: Arc<str>,
    pub(crate) source: Arc<str>,
    pub(crate) settings: Settings,
    pub(crate) codec: Codec,
    pub(crate) job: Arc<dyn Job>,
    pub(crate) site: Site,
    pub(crate) replies: ReplyRoute,
    pub(crate) abilities: Abilities,
    pub(crate) time_limit: Option<Duration>,
    /// How long an outcome or a due copy may wait for others to go with. Zero on virtual time.
    pub(crate) linger: Duration,
    pub(crate) is_virtual: bool,
    /// How many consumers it starts with, and whether heavy calls may bring in more.
    pub(crate) first_seats: usize,
    pub(crate) spreads: bool,

    pub(crate) mailbox: Mutex<Mailbox>,
    pub(crate) pending: Mutex<Pending>,
    pub(crate) unconfirmed: Mutex<Unconfirmed>,
    pub(crate) handled: Option<Mutex<Handled>>,
    /// Held from taking outcomes to settling them, so that replies keep their order.
    pub(crate) settling: Mutex<()>,
    /// Deliveries that have not gone back to the feed.
    pub(crate) unsettled: AtomicUsize,
    /// See [`Demand::finished`](callboard_core::transport::Demand::finished).
    pub(crate) finished: AtomicUsize,
    /// Messages of which a broker that forgets need not be told. The engine's thread, which made
    /// them, frees them when it is next awake.
    pub(crate) spent: Mutex<Vec<Vec<Arc<Message>>>>,
    /// Of the unsettled, the ones that wait for their dead letter to be stored, and their memory.
    pub(crate) letters_waiting: AtomicUsize,
    pub(crate) letter_bytes: AtomicUsize,
    /// Notified when a delivery or a batch of copies has left, for shutdown to wait on.
    pub(crate) progress: Notify,
    /// `None` where the consumer has no thread of its own.
    pub(crate) vigil: Option<Arc<Vigil>>,

    pub(crate) counts: Mutex<Counts>,
    pub(crate) letter_causes: Mutex<BTreeMap<Cause, u64>>,
    pub(crate) disconnects: Mutex<BTreeMap<&'static str, u64>>,
    pub(crate) backlog: Mutex<Option<BacklogGauge>>,
    pub(crate) trend: Mutex<Option<Trend>>,
    /// Until when a message that has come back many times is expected again.
    pub(crate) repeats_until: Mutex<Option<Instant>>,
    /// Wakes the sampler, which rests on virtual time, for a delivery or a change of settings.
    pub(crate) changed: Notify,
    pub(crate) time_left: Mutex<Option<TimeLeft>>,
    /// It has lost as many blocked threads as it may, which only a restart can mend.
    pub(crate) is_wedged: AtomicBool,
    pub(crate) troubles: Mutex<BTreeMap<Concern, String>>,
    pub(crate) failures: Mutex<Failures>,
    pub(crate) budget: Mutex<CrashBudget>,

    pub(crate) orders: mpsc::UnboundedSender<Order>,
    pub(crate) letters: mpsc::UnboundedSender<Letter>,
    pub(crate) timer: Mutex<Option<Addr<Timer>>>,
    pub(crate) supervisor: Recipient<Shutdown>,
    pub(crate) siblings: Siblings,
    pub(crate) observer: Option<Observer>,
    events: Arc<EventLog>,
}

/// A subscription's lines to the rest of the app.
pub(crate) struct Lines {
    pub(crate) orders: mpsc::UnboundedSender<Order>,
    pub(crate) letters: mpsc::UnboundedSender<Letter>,
    pub(crate) stopping: watch::Receiver<bool>,
    pub(crate) supervisor: Recipient<Shutdown>,
    pub(crate) events: Arc<EventLog>,
    pub(crate) siblings: Siblings,
}

impl Subscription {
    pub(crate) fn new(spec: Spec, abilities: Abilities, config: &Config, lines: Lines) -> Self {
        let (settings, has_threads) = (spec.settings, config.threads.are_real());
        let first_seats = settings.threads.filter(|_| has_threads).unwrap_or(1);
        let key_grace = settings
            .key
            .as_ref()
            .map(|_| KEY_GRACE + abilities.lease.unwrap_or_default());
        let is_observed = config.observer.is_some();
        let mailbox = Mailbox::new(Gate::new(&settings), first_seats, key_grace, is_observed);
        Self {
            site: Site {
                name: spec.name.clone(),
                stream: spec.stream,
                stopping: lines.stopping,
                publisher: spec.publisher,
            },
            app: spec.app,
            name: spec.name,
            source: spec.source,
            codec: settings.codec.clone().unwrap_or_default(),
            job: spec.job,
            replies: spec.replies,
            abilities,
            time_limit: abilities.time_limit(settings.timeout),
            linger: Duration::from_millis(has_threads.into()),
            is_virtual: !has_threads,
            first_seats,
            spreads: has_threads && settings.spreads && settings.threads.is_none(),
            mailbox: Mutex::new(mailbox),
            pending: Mutex::new(Pending::new(spec.store)),
            unconfirmed: Mutex::default(),
            handled: settings
                .dedupe
                .clone()
                .map(|dedupe| Mutex::new(Handled::new(dedupe))),
            settling: Mutex::new(()),
            unsettled: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            spent: Mutex::default(),
            letters_waiting: AtomicUsize::new(0),
            letter_bytes: AtomicUsize::new(0),
            progress: Notify::new(),
            vigil: has_threads.then(Arc::default),
            counts: Mutex::default(),
            letter_causes: Mutex::default(),
            disconnects: Mutex::default(),
            backlog: Mutex::default(),
            trend: Mutex::default(),
            repeats_until: Mutex::default(),
            changed: Notify::new(),
            time_left: Mutex::default(),
            is_wedged: AtomicBool::new(false),
            troubles: Mutex::default(),
            failures: Mutex::default(),
            budget: Mutex::new(CrashBudget::new(settings.supervision)),
            orders: lines.orders,
            letters: lines.letters,
            timer: Mutex::new(None),
            supervisor: lines.supervisor,
            observer: config.observer.clone(),
            events: lines.events,
            siblings: lines.siblings,
            settings,
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        *self.site.stopping.borrow()
    }

    pub(crate) fn backlog(&self) -> Option<Backlog> {
        let gauge = self.backlog.lock().clone()?;
        Some(gauge())
    }

    pub(crate) fn order(&self, order: Order) {
        // A feed that is gone has had the broker take back all that it held.
        let _ = self.orders.send(order);
    }

    pub(crate) fn free_spent(&self) {
        let spent = std::mem::take(&mut *self.spent.lock());
        spent.into_iter().flatten().for_each(spares::keep);
    }

    pub(crate) fn announce(&self, kind: EventKind) {
        self.events.announce(self.name.clone(), kind);
    }

    pub(crate) fn set_paused(&self, paused: bool) {
        self.change_gate(|gate| (gate.is_paused, gate.hands_back) = (paused, paused));
        if !paused {
            self.set_trouble(Concern::Budget, None);
        }
    }

    /// Changes the mailbox, and wakes each consumer that it gives something to do.
    pub(crate) fn with_mailbox<T>(&self, change: impl FnOnce(&mut Mailbox) -> T) -> T {
        let mut mailbox = self.mailbox.lock();
        let result = change(&mut mailbox);
        let consumers = mailbox.consumers_to_wake();
        drop(mailbox);
        for consumer in consumers {
            consumer.wake();
        }
        result
    }

    pub(crate) fn schedule(&self, copies: Vec<(Duration, Packed)>) {
        if !copies.is_empty()
            && self.pending.lock().add(copies)
            && let Some(timer) = &*self.timer.lock()
        {
            timer.do_send(Schedule);
        }
    }

    pub(crate) fn set_trouble(&self, concern: Concern, cause: Option<String>) {
        let mut troubles = self.troubles.lock();
        let subscription = &*self.name;
        let event = match cause {
            Some(cause) => {
                if troubles.insert(concern, cause.clone()).is_some() {
                    return;
                }
                tracing::warn!(subscription, "{cause}");
                match concern {
                    Concern::Connection => EventKind::Disconnected { cause },
                    _ => EventKind::Troubled { cause },
                }
            }
            None => {
                let Some(cause) = troubles.remove(&concern) else {
                    return;
                };
                tracing::info!(subscription, "over: {cause}");
                EventKind::Recovered { cause }
            }
        };
        self.announce(event);
    }

    /// Resolves once `is_met`, which must depend only on what notifies `progress`.
    pub(crate) async fn until(&self, is_met: impl Fn() -> bool) {
        loop {
            let progress = self.progress.notified();
            if is_met() {
                return;
            }
            progress.await;
        }
    }
}
