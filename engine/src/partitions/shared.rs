//! What all parts of one feed use.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use callboard_actors::KeyOf;
use callboard_core::{
    Backoff, BrokerError,
    broker::{BrokerFuture, Concern, DeadLetterStore, Intake},
    publish::Router,
    settle::Capabilities,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{Layout, entries::Broker, store::Rules};

const PACE: Backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_secs(2));

/// Whether a stream of the broker at this place in the app stores a subject.
pub(crate) type IsStored = Box<dyn Fn(usize, Arc<str>) -> BrokerFuture<'static, bool>>;

/// What a feed is made of.
pub(crate) struct Setup {
    pub(crate) layout: Layout,
    pub(crate) subscription: Arc<str>,
    pub(crate) replica: String,
    pub(crate) key: Option<KeyOf>,
    pub(crate) has_entities: bool,
    /// Whether it gives up on a message, and so looks for one that kills the process.
    pub(crate) has_cap: bool,
    pub(crate) rules: Arc<Rules>,
    pub(crate) capabilities: Capabilities,
    /// How much memory the messages of held keys may take.
    pub(crate) held_bytes: usize,
    pub(crate) letters: Rc<dyn DeadLetterStore>,
    pub(crate) router: Arc<Router>,
    pub(crate) is_stored: IsStored,
    /// Whether all runs on one thread, on a test's clock.
    pub(crate) is_virtual: bool,
}

pub(super) struct Shared {
    pub(super) setup: Setup,
    pub(super) intake: Arc<dyn Intake>,
    /// See [`Leases::until`](callboard_core::broker::Leases::until).
    pub(super) lease: Cell<Option<Instant>>,
    /// Each restore takes a reader at the broker, and a thousand partitions may come at once.
    pub(super) restores: Semaphore,
    pub(super) ask_mark: String,
    /// By partition.
    troubles: RefCell<BTreeMap<(Concern, u32), String>>,
}

impl Shared {
    pub(super) fn new(setup: Setup, intake: Arc<dyn Intake>) -> Self {
        Self {
            ask_mark: super::requests::ask_mark(&setup.layout.name),
            setup,
            intake,
            lease: Cell::new(None),
            restores: Semaphore::new(32),
            troubles: RefCell::default(),
        }
    }

    pub(super) fn has_lease(&self) -> bool {
        self.lease.get().is_none_or(|until| until > Instant::now())
    }

    /// The place of an output's broker. One that the app no longer has gets a place that sending refuses.
    pub(super) fn place_of(&self, broker: Option<&Broker>) -> usize {
        match broker {
            None => self.setup.rules.broker,
            Some(Broker::Name(name)) => self.setup.router.broker_place(name).unwrap_or(usize::MAX),
            Some(Broker::Place(place)) => *place,
        }
    }

    /// Tells health what is wrong with a partition, or with `None` that it no longer is.
    pub(super) fn report(&self, concern: Concern, partition: u32, cause: Option<String>) {
        let mut troubles = self.troubles.borrow_mut();
        match cause {
            Some(cause) => _ = troubles.insert((concern, partition), cause),
            None if troubles.remove(&(concern, partition)).is_none() => return,
            None => {}
        }
        let mut all = troubles.range((concern, 0)..=(concern, u32::MAX));
        let cause = all.next().map(|(_, first)| match all.count() {
            0 => first.clone(),
            more => format!("{first} (and {more} more partitions)"),
        });
        self.intake.report(concern, cause);
    }

    /// Reports the `failures`th failure in a row, and waits before the next try. One alone may be a
    /// broker's election, and is no trouble yet.
    pub(super) async fn failed(
        &self,
        failures: &mut u32,
        (concern, partition): (Concern, u32),
        cause: BrokerError,
    ) {
        *failures += 1;
        if *failures > 1 || cause.kind() != callboard_core::ErrorKind::Unavailable {
            self.report(concern, partition, Some(cause.to_string()));
        }
        let pause = PACE.delay(*failures, fastrand::f64());
        // A test may skip a year, which must not take a try for each second of it.
        let slowdown = if self.setup.is_virtual {
            *failures / 64 + 1
        } else {
            1
        };
        sleep(pause * slowdown).await;
    }
}
