//! What is said on the fleet's channel, as JSON. None of it can change a subscription, and none of
//! it comes from a message, a handler's error or a broker's.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Replica;
use crate::{Health, Status, SubscriptionHealth, words};

pub(super) const MAX_BYTES: usize = 256 << 10;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ControlMessage {
    Report(Report),
    /// Asks every replica to report now. The sender knows it by this id.
    RollCall(String),
    /// The overrides have changed.
    Notice,
    /// The replica with this id has stopped cleanly.
    Goodbye(String),
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Report {
    pub(crate) replica: Replica,
    /// `healthy`, `degraded`, `unready` or `stopping`.
    pub(crate) status: String,
    /// Of the overrides that it follows.
    pub(crate) revision: u64,
    pub(crate) subscriptions: Vec<Summary>,
    /// The names of its background tasks that are in trouble.
    #[serde(default)]
    pub(crate) troubled_tasks: Vec<String>,
    /// How many subscriptions did not fit.
    pub(crate) omitted: usize,
    /// The replicas that it no longer hears, and for how many seconds, since a newcomer cannot know.
    pub(super) silent: Vec<(Replica, u32)>,
}

/// One subscription of one replica.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Summary {
    pub(crate) name: String,
    pub(crate) status: String,
    /// Each with its advice.
    pub(crate) causes: Vec<(String, String)>,
    pub(crate) paused: bool,
    /// By its code and settings.
    pub(crate) starts_paused: bool,
    pub(crate) workers: u64,
    pub(crate) mailbox: Option<u64>,
    pub(crate) rate: Option<String>,
    pub(crate) running: u64,
    pub(crate) queued: u64,
    pub(crate) backlog: Option<u64>,
    /// For each partition, its lag if it is held there.
    pub(crate) partitions: Vec<Option<u64>>,
    /// The outcomes that there have been.
    pub(crate) counts: BTreeMap<String, u64>,
}

impl ControlMessage {
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice((bytes.len() <= MAX_BYTES).then_some(bytes)?).ok()
    }

    /// A report leaves out subscriptions from its end until it fits `limit`.
    pub(super) fn encode(mut self, limit: usize) -> Bytes {
        loop {
            let bytes = serde_json::to_vec(&self).expect("it is plain data");
            match &mut self {
                Self::Report(it) if bytes.len() > limit && !it.subscriptions.is_empty() => {
                    let count = it.subscriptions.len();
                    it.subscriptions
                        .truncate(count * limit / bytes.len() * 9 / 10);
                    it.omitted += count - it.subscriptions.len();
                }
                _ => return bytes.into(),
            }
        }
    }
}

impl Report {
    /// Subscriptions that need attention come first.
    pub(super) fn new(replica: Replica, health: &Health, revision: u64) -> Self {
        let all = &health.subscriptions;
        let status = match () {
            () if !all.is_empty() && all.iter().all(|it| it.status == Status::Stopping) => {
                "stopping"
            }
            () if !health.is_ready() => "unready",
            () if !health.is_healthy() => "degraded",
            () => "healthy",
        };
        let mut subscriptions: Vec<_> = all.iter().map(Summary::of).collect();
        let troubled = (health.tasks.iter()).filter(|it| !it.is_ready || !it.causes.is_empty());
        subscriptions.sort_by_key(|it| (it.causes.is_empty(), !it.paused));
        Self {
            replica,
            status: status.into(),
            revision,
            subscriptions,
            troubled_tasks: troubled.map(|it| it.name.clone()).collect(),
            omitted: 0,
            silent: Vec::new(),
        }
    }
}

impl Summary {
    /// The numbers of the partitions that are held there.
    pub(crate) fn held(&self) -> Vec<usize> {
        let all = self.partitions.iter().enumerate();
        all.filter_map(|(number, lag)| lag.map(|_| number))
            .collect()
    }

    fn of(it: &SubscriptionHealth) -> Self {
        let advice = it.advice.iter().map(ToString::to_string);
        let counts = words::outcomes(&it.counts)
            .into_iter()
            .filter(|it| it.1 > 0);
        Self {
            name: it.name.clone(),
            status: it.status.to_string(),
            causes: it.plain_causes.iter().cloned().zip(advice).collect(),
            paused: it.is_paused,
            starts_paused: false,
            workers: it.workers as u64,
            mailbox: it.mailbox.map(|it| it as u64),
            rate: it.rate_limit.map(words::rate),
            running: it.running as u64,
            queued: it.queued as u64,
            backlog: it.backlog,
            partitions: Vec::from_iter(it.partitions.iter().map(|it| it.is_here.then_some(it.lag))),
            counts: counts.map(|(name, count)| (name.into(), count)).collect(),
        }
    }
}
