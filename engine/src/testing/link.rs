//! One replica's way to its brokers: whether it is cut, and whether anyone is at its end.

use std::time::Duration;

use callboard_core::{BrokerError, after, until};
use tokio::{sync::watch, time::Instant};

#[derive(Clone, Copy)]
pub(super) struct Outage {
    pub(super) until: Instant,
    /// Seeded mode loses no message, so its outages leave Core's subscriptions alone.
    pub(super) spares_core: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Life {
    #[default]
    Running,
    FrozenSince(Instant),
    Killed,
}

#[derive(Clone, Default)]
pub(super) struct Link(watch::Sender<(Life, Option<Outage>)>);

impl Link {
    pub(super) const OUTAGE: &str = "the test has cut the connection";

    /// One for a new process, which the same outage cuts off.
    pub(super) fn successor(&self) -> Self {
        Self(watch::Sender::new((Life::Running, self.outage())))
    }

    /// It never cuts short an outage that is going on.
    pub(super) fn disconnect(&self, time: Duration, spares_core: bool) {
        let mut outage = Outage {
            until: after(Instant::now(), time),
            spares_core,
        };
        if let Some(earlier) = self.outage() {
            outage.until = outage.until.max(earlier.until);
            outage.spares_core &= earlier.spares_core;
        }
        self.0.send_modify(|state| state.1 = Some(outage));
    }

    /// The outage that is going on.
    pub(super) fn outage(&self) -> Option<Outage> {
        self.0.borrow().1.filter(|it| Instant::now() < it.until)
    }

    pub(super) fn life(&self) -> Life {
        self.0.borrow().0
    }

    pub(super) fn set_life(&self, life: Life) {
        self.0.send_modify(|state| state.0 = life);
    }

    pub(super) fn changes(&self) -> watch::Receiver<impl Sized + use<>> {
        self.0.subscribe()
    }

    pub(super) fn check(&self) -> Result<(), BrokerError> {
        match self.outage().is_some() || self.life() == Life::Killed {
            true => Err(BrokerError::unavailable(Self::OUTAGE)),
            false => Ok(()),
        }
    }

    pub(super) async fn until_up(&self) {
        while self.check().is_err() {
            until(self.outage().map(|it| it.until)).await;
        }
    }

    /// Until it is cut, or its replica is frozen or killed.
    pub(super) async fn until_upset(&self) {
        let mut changes = self.changes();
        while self.outage().is_none() && self.life() == Life::Running {
            drop(changes.changed().await);
        }
    }

    pub(super) async fn until_down(&self) -> BrokerError {
        let mut changes = self.changes();
        loop {
            match self.check() {
                Ok(()) => drop(changes.changed().await),
                Err(cause) => return cause,
            }
        }
    }
}
