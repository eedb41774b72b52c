//! The handles on a running supervisor.

use std::sync::Arc;

use actix::Addr;
use dashmap::DashMap;
use tokio::sync::{mpsc, oneshot, watch};

use super::{Add, Hurry, Remove, Supervisor, spec::Mounted};
use crate::{
    health::{EventLog, Events, Health},
    messages::{ChildId, Shutdown},
    subscription::{Siblings, Subscription, TuneError, Tuner, snapshot},
};

/// Watches and steers an app from any thread.
#[derive(Clone)]
pub struct Control {
    pub(super) supervisor: Addr<Supervisor>,
    pub(super) subscriptions: Arc<DashMap<Arc<str>, Arc<Subscription>>>,
    pub(super) siblings: Siblings,
    pub(super) tasks: callboard_core::Tasks,
    pub(super) events: Arc<EventLog>,
    pub(super) result: watch::Receiver<Option<Result<(), StopError>>>,
}

impl Control {
    /// How each subscription is doing.
    pub fn health(&self) -> Health {
        let mut subscriptions: Vec<_> = self.subscriptions.iter().map(|it| snapshot(&it)).collect();
        subscriptions.sort_by(|a, b| a.name.cmp(&b.name));
        Health {
            subscriptions,
            tasks: self.tasks.health(),
        }
    }

    /// Recent events, then new ones.
    pub fn events(&self) -> Events {
        self.events.follow()
    }

    /// The controls of the named subscription.
    pub fn tuner(&self, name: &str) -> Result<Tuner, TuneError> {
        let tuner = self.subscriptions.get(name).map(|it| Tuner(it.clone()));
        tuner.ok_or_else(|| {
            let known = self.health().subscriptions.into_iter().map(|it| it.name);
            TuneError::Unknown {
                name: name.to_owned(),
                known: known.collect(),
            }
        })
    }

    /// Begins a shutdown, unless one has begun.
    pub fn begin_shutdown(&self) {
        self.supervisor.do_send(Shutdown { failure: None });
    }

    /// Shuts down without waiting for running handlers.
    pub fn hurry_shutdown(&self) {
        self.begin_shutdown();
        self.supervisor.do_send(Hurry);
    }

    /// Waits until the app has stopped. An error says why it stopped itself, or what it lost.
    pub async fn stopped(&self) -> Result<(), StopError> {
        let mut result = self.result.clone();
        let result = result.wait_for(Option::is_some).await;
        let result = result.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(StopError("the supervisor died".to_owned())))
    }
}

/// Adds and removes subscriptions, on the supervisor's thread.
pub struct Children {
    /// The same supervisor, for other threads.
    pub control: Control,
    pub(super) additions: mpsc::UnboundedSender<Add>,
}

impl Children {
    /// Starts subscriptions together. `None` once shutdown has begun.
    pub async fn add(&self, mounts: Vec<Mounted>) -> Option<Vec<ChildId>> {
        let (answer, answered) = oneshot::channel();
        self.additions.send(Add(mounts, answer)).ok()?;
        answered.await.ok()
    }

    /// Stops a subscription as shutdown does, and forgets it. If shutdown has begun, that stops it.
    pub async fn remove(&self, id: ChildId) -> Result<(), StopError> {
        let (answer, answered) = oneshot::channel();
        self.control.supervisor.do_send(Remove(id, answer));
        answered.await.unwrap_or(Ok(()))
    }
}

/// Why an app or a subscription did not end well: it stopped itself, or could not keep something.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StopError(pub String);
