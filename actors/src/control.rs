//! The handle on a running supervisor.

use std::sync::Arc;

use actix::Addr;
use callboard_core::transport::Intake;
use dashmap::DashMap;
use tokio::sync::watch;

use crate::{
    events::{EventLog, Events},
    health::Health,
    intake::Inlet,
    subscription::Subscription,
    supervisor::{Hurry, Shutdown, Supervisor},
    tuner::{TuneError, Tuner},
};

/// Watches and steers an app from any thread.
#[derive(Clone)]
pub struct Control {
    pub(crate) supervisor: Addr<Supervisor>,
    pub(crate) subscriptions: Arc<DashMap<Arc<str>, Arc<Subscription>>>,
    pub(crate) siblings: crate::isolation::Siblings,
    pub(crate) events: Arc<EventLog>,
    pub(crate) verdict: watch::Receiver<Option<Result<(), String>>>,
}

impl Control {
    /// How each subscription is doing.
    pub fn health(&self) -> Health {
        let mut subscriptions: Vec<_> = self.subscriptions.iter().map(|it| it.health()).collect();
        subscriptions.sort_by(|a, b| a.name.cmp(&b.name));
        Health { subscriptions }
    }

    /// Recent events, then new ones.
    pub fn events(&self) -> Events {
        self.events.follow()
    }

    /// The receiving side of the named subscription.
    pub fn intake(&self, name: &str) -> Option<Arc<dyn Intake>> {
        Some(Arc::new(Inlet(self.subscriptions.get(name)?.clone())))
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
    pub async fn stopped(&self) -> Result<(), String> {
        let mut verdict = self.verdict.clone();
        let verdict = verdict.wait_for(Option::is_some).await;
        let verdict = verdict.ok().and_then(|verdict| verdict.clone());
        verdict.unwrap_or_else(|| Err("the supervisor died".to_owned()))
    }
}
