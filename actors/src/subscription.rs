//! What the actors, the feed and the app's handles share about one subscription.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Addr, Recipient};
use callboard_core::{
    CrashBudget, Outcome, Packed, Supervision,
    settle::{Abilities, Action, Policy},
    transport::{Concern, Delivery, Demand, Intake, Order},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use crate::{
    events::{EventKind, EventLog},
    health::Counts,
    letters::Letter,
    mailbox::Mailbox,
    pending::Pending,
    settler::Failures,
    supervisor::{Config, Mounted, Shutdown},
    timer::{Schedule, Timer},
};

/// How many messages are fetched ahead at most, unless the mount sets a mailbox size.
const MAX_PREFETCH: usize = 8192;

/// How one subscription runs. The engine checks these values at start-up.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Calls at once.
    pub workers: usize,
    /// How many messages may wait for a worker.
    pub mailbox: Option<usize>,
    /// How much memory they may take.
    pub mailbox_bytes: Option<usize>,
    /// Where a call is cancelled.
    pub timeout: Option<Duration>,
    /// The rules for retries.
    pub policy: Policy,
    /// What repeated crashes lead to.
    pub supervision: Supervision,
    /// How much memory pending Core retries may take.
    pub retry_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            workers: 1,
            mailbox: None,
            mailbox_bytes: None,
            timeout: None,
            policy: Policy::default(),
            supervision: Supervision::default(),
            retry_bytes: 2 << 30,
        }
    }
}

/// Told of each attempt: the subscription's name, the delivery, its outcome and what follows.
pub type Observer = Arc<dyn Fn(&str, &Delivery, &Outcome, Action) + Send + Sync>;

pub(crate) struct Subscription {
    pub(crate) name: Arc<str>,
    pub(crate) source: Arc<str>,
    pub(crate) settings: Settings,
    pub(crate) abilities: Abilities,
    pub(crate) time_limit: Option<Duration>,
    /// How long an outcome may wait for others to be settled with.
    pub(crate) linger: Duration,

    pub(crate) mailbox: Mutex<Mailbox>,
    pub(crate) pending: Mutex<Pending>,
    /// Deliveries that have not gone back to the feed.
    pub(crate) unsettled: AtomicUsize,
    /// Of those, the ones that wait for their dead letter to be stored, and their memory.
    pub(crate) letters_waiting: AtomicUsize,
    pub(crate) letter_bytes: AtomicUsize,
    /// No worker has come free for so long that fetching more would only hoard it.
    pub(crate) is_stalled: AtomicBool,
    /// Notified when a delivery or a batch of copies has left, for shutdown to wait on.
    pub(crate) progress: Notify,

    pub(crate) counts: Mutex<Counts>,
    pub(crate) troubles: Mutex<BTreeMap<Concern, String>>,
    pub(crate) failures: Mutex<Failures>,
    pub(crate) budget: Mutex<CrashBudget>,

    pub(crate) orders: mpsc::UnboundedSender<Order>,
    pub(crate) letters: mpsc::UnboundedSender<Letter>,
    pub(crate) timer: Mutex<Option<Addr<Timer>>>,
    pub(crate) stopping: watch::Receiver<bool>,
    pub(crate) supervisor: Recipient<Shutdown>,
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
}

impl Subscription {
    pub(crate) fn new(mounted: &Mounted, config: &Config, lines: Lines) -> Self {
        let abilities = mounted.feed.abilities();
        Self {
            name: mounted.name.clone(),
            source: mounted.source.clone(),
            settings: mounted.settings.clone(),
            abilities,
            time_limit: abilities.time_limit(mounted.settings.timeout),
            linger: Duration::from_millis(config.threads.are_real().into()),
            mailbox: Mutex::default(),
            pending: Mutex::new(Pending::new(mounted.store.clone())),
            unsettled: AtomicUsize::new(0),
            letters_waiting: AtomicUsize::new(0),
            letter_bytes: AtomicUsize::new(0),
            is_stalled: AtomicBool::new(false),
            progress: Notify::new(),
            counts: Mutex::default(),
            troubles: Mutex::default(),
            failures: Mutex::default(),
            budget: Mutex::new(CrashBudget::new(mounted.settings.supervision)),
            orders: lines.orders,
            letters: lines.letters,
            timer: Mutex::new(None),
            stopping: lines.stopping,
            supervisor: lines.supervisor,
            observer: config.observer.clone(),
            events: lines.events,
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        *self.stopping.borrow()
    }

    pub(crate) fn order(&self, order: Order) {
        // A feed that is gone has had the broker take back all that it held.
        let _ = self.orders.send(order);
    }

    pub(crate) fn announce(&self, kind: EventKind) {
        self.events.announce(self.name.clone(), kind);
    }

    pub(crate) fn set_paused(&self, paused: bool) {
        self.with_mailbox(|mailbox| mailbox.set_paused(paused));
        self.order(Order::Recheck);
        if !paused {
            self.set_trouble(Concern::Budget, None);
        }
    }

    /// Changes the mailbox, and wakes the consumer if it waits for work.
    pub(crate) fn with_mailbox<T>(&self, change: impl FnOnce(&mut Mailbox) -> T) -> T {
        let mut mailbox = self.mailbox.lock();
        let result = change(&mut mailbox);
        let consumer = mailbox.waiting_consumer();
        drop(mailbox);
        if let Some(consumer) = consumer {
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

    fn max_bytes(&self) -> usize {
        let is_bounded_by_count = !self.abilities.keeps && self.settings.mailbox.is_some();
        let default = if is_bounded_by_count {
            usize::MAX
        } else {
            256 << 20
        };
        self.settings.mailbox_bytes.unwrap_or(default)
    }

    /// Queues what fits, from a broker that cannot be told to slow down. Leaves the rest.
    fn admit(&self, mailbox: &mut Mailbox, deliveries: &mut Vec<Delivery>) {
        let idle_workers = self.settings.workers.saturating_sub(mailbox.running());
        let max_queued = self
            .settings
            .mailbox
            .map_or(usize::MAX, |n| n.saturating_add(idle_workers));
        let max_bytes = self
            .max_bytes()
            .saturating_sub(self.letter_bytes.load(Relaxed));
        let mut refused = Vec::new();
        for delivery in deliveries.drain(..) {
            if mailbox.queued() < max_queued && mailbox.queued_bytes() < max_bytes {
                let weight = delivery.message.weight();
                mailbox.push(delivery, weight);
            } else {
                refused.push(delivery);
            }
        }
        deliveries.append(&mut refused);
    }
}

impl Intake for Subscription {
    fn deliver(&self, deliveries: &mut Vec<Delivery>) {
        self.counts.lock().received += deliveries.len() as u64;
        self.unsettled.fetch_add(deliveries.len(), Relaxed);
        if self.abilities.keeps {
            self.with_mailbox(|mailbox| {
                deliveries
                    .drain(..)
                    .for_each(|delivery| mailbox.push(delivery, 0))
            });
        } else {
            self.with_mailbox(|mailbox| self.admit(mailbox, deliveries));
            self.overflow(deliveries);
        }
    }

    fn demand(&self) -> Demand {
        Demand {
            paused: self.is_stalled.load(Relaxed) || self.mailbox.lock().is_paused(),
            workers: self.settings.workers,
            max_queued: self.settings.mailbox.unwrap_or(MAX_PREFETCH),
            max_bytes: self.max_bytes(),
            set_aside: self.letters_waiting.load(Relaxed).min(MAX_PREFETCH),
        }
    }

    fn report(&self, concern: Concern, cause: Option<String>) {
        self.set_trouble(concern, cause);
    }

    fn adopt(&self, copies: Vec<(Duration, Packed)>) -> bool {
        let has_room = self.pending.lock().bytes() < self.settings.retry_bytes;
        let adopts = has_room && !self.abilities.keeps && !self.is_stopping();
        if adopts {
            self.schedule(copies);
        }
        adopts
    }
}
