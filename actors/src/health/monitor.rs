//! What health knows about one subscription.

use std::{collections::BTreeMap, sync::Arc};

use callboard_core::{
    Cause,
    broker::{Backlog, BacklogGauge, Concern, PartitionHealth},
    pace::Trend,
};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    Counts, KindHealth,
    events::{EventKind, EventLog},
    summary::LINES_PER_INTERVAL,
};

pub(crate) struct Monitor {
    pub(crate) name: Arc<str>,
    pub(crate) stats: Mutex<Stats>,
    /// Wakes the sampler, which rests on virtual time, for a delivery or a change of settings.
    pub(crate) changed: Notify,
    /// Locked while a change is logged and announced, which keeps those in order.
    causes: Mutex<BTreeMap<Concern, String>>,
    events: Arc<EventLog>,
}

#[derive(Default)]
pub(crate) struct Stats {
    pub(crate) counts: Counts,
    pub(crate) dead_letters: BTreeMap<Cause, u64>,
    pub(crate) disconnects: BTreeMap<&'static str, u64>,
    pub(crate) backlog: Option<BacklogGauge>,
    pub(crate) partitions: Vec<PartitionHealth>,
    /// As a broker says that chooses the owner itself.
    pub(crate) stands_by: bool,
    pub(crate) kinds: Vec<KindHealth>,
    pub(crate) trend: Option<Trend>,
    /// Until when a message that has come back many times is expected again.
    pub(crate) repeats_until: Option<Instant>,
    /// Until when health names a message that keeps failing.
    pub(crate) failing_until: Option<Instant>,
    /// It has lost as many blocked threads as it may, which only a restart can mend.
    pub(crate) needs_restart: bool,
    /// Failures that were to be logged since the last summary.
    pub(super) log_lines: u64,
}

impl Stats {
    pub(crate) fn is_standby(&self) -> bool {
        let is_elsewhere = |it: &PartitionHealth| it.owner.is_some() && !it.is_here;
        self.stands_by || (!self.partitions.is_empty() && self.partitions.iter().all(is_elsewhere))
    }
}

impl Monitor {
    pub(crate) fn new(name: Arc<str>, kinds: Vec<KindHealth>, events: Arc<EventLog>) -> Self {
        Self {
            name,
            stats: Mutex::new(Stats {
                kinds,
                ..Stats::default()
            }),
            changed: Notify::new(),
            causes: Mutex::default(),
            events,
        }
    }

    /// Sets what is wrong, or with `None` that it no longer is. Says whether that began or ended it.
    pub(crate) fn report(&self, concern: Concern, cause: Option<String>) -> bool {
        let mut causes = self.causes.lock();
        let subscription = &*self.name;
        let event = match cause {
            Some(cause) => {
                if causes.insert(concern, cause.clone()).is_some() {
                    return false;
                }
                tracing::warn!(subscription, "{cause}");
                match concern {
                    Concern::Connection => EventKind::Disconnected { cause },
                    _ => EventKind::Troubled { cause },
                }
            }
            None => {
                let Some(cause) = causes.remove(&concern) else {
                    return false;
                };
                tracing::info!(subscription, "over: {cause}");
                EventKind::Recovered { cause }
            }
        };
        self.announce(event);
        true
    }

    /// What is wrong at this moment.
    pub(crate) fn causes(&self) -> Causes {
        Causes(self.causes.lock().clone())
    }

    pub(crate) fn has(&self, concern: Concern) -> bool {
        self.causes.lock().contains_key(&concern)
    }

    pub(crate) fn announce(&self, kind: EventKind) {
        self.events.announce(self.name.clone(), kind);
    }

    pub(crate) fn counts(&self) -> Counts {
        self.stats.lock().counts
    }

    pub(crate) fn backlog(&self) -> Option<Backlog> {
        // The gauge is a broker's code, so it runs without the lock.
        let gauge = self.stats.lock().backlog.clone()?;
        Some(gauge())
    }

    /// Whether one more failure gets a log line of its own. The [`Summary`](super::Summary) counts the rest.
    pub(crate) fn may_log(&self) -> bool {
        let mut stats = self.stats.lock();
        stats.log_lines += 1;
        stats.log_lines <= LINES_PER_INTERVAL
    }
}

pub(crate) struct Causes(pub(crate) BTreeMap<Concern, String>);

impl Causes {
    pub(crate) fn has_any(&self, concerns: &[Concern]) -> bool {
        concerns.iter().any(|it| self.0.contains_key(it))
    }

    /// Whether the broker delivers to the subscription.
    pub(crate) fn is_served(&self) -> bool {
        !self.has_any(&[
            Concern::Connection,
            Concern::Subscription,
            Concern::Permission,
        ])
    }
}
