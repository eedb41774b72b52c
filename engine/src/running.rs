use std::sync::Arc;

use callboard_actors::{Control, Events, Health, TuneError, Tuner};

use crate::{DeadLetters, Error, Publisher, metrics};

/// A handle on a started app. Clone it freely; dropping the last one begins a shutdown.
#[derive(Clone)]
#[must_use = "dropping the last handle shuts the app down"]
pub struct RunningApp(Arc<Owner>);

struct Owner(View, Publisher);

/// A started app, for what must not keep it running.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) control: Control,
    pub(crate) letters: DeadLetters,
    #[cfg(feature = "admin")]
    pub(crate) info: crate::AppInfo,
    #[cfg(feature = "admin")]
    pub(crate) admin: Option<crate::admin::Port>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.control.begin_shutdown();
    }
}

impl RunningApp {
    pub(crate) fn new(view: View, publisher: Publisher) -> Self {
        Self(Arc::new(Owner(view, publisher)))
    }

    pub(crate) fn view(&self) -> &View {
        &self.0.0
    }

    fn control(&self) -> &Control {
        &self.view().control
    }

    /// How each subscription is doing. It answers at once, whatever the handlers do.
    pub fn health(&self) -> Health {
        self.control().health()
    }

    /// Its [`health`](Self::health) in Prometheus's text format.
    pub fn metrics(&self) -> String {
        metrics::render(&self.health())
    }

    /// Its dead letters, to list, replay or purge. The handle does not keep the app running.
    pub fn dead_letters(&self) -> DeadLetters {
        self.view().letters.clone()
    }

    /// What the supervisor has seen lately, and then what it sees.
    pub fn events(&self) -> Events {
        self.control().events()
    }

    /// The controls of the named subscription: pause, resume, workers, mailbox and rate.
    pub fn subscription(&self, name: &str) -> Result<Tuner, TuneError> {
        self.control().tuner(name)
    }

    /// A publisher on the app's brokers. It does not keep the app running.
    pub fn publisher(&self) -> Publisher {
        self.0.1.clone()
    }

    /// Stops intake, lets running handlers finish, hands back or saves the rest, and returns once
    /// the brokers have confirmed and the admin port is closed.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.control().begin_shutdown();
        self.stopped().await
    }

    /// Like [`shutdown`](Self::shutdown), but cancels running handlers at once.
    pub async fn shutdown_now(&self) -> Result<(), Error> {
        self.control().hurry_shutdown();
        self.stopped().await
    }

    /// Waits until the app has stopped, without asking it to.
    pub async fn stopped(&self) -> Result<(), Error> {
        let verdict = self.control().stopped().await;
        #[cfg(feature = "admin")]
        if let Some(port) = &self.view().admin {
            port.closed().await;
        }
        verdict.map_err(Error::Stopped)
    }
}

impl std::fmt::Debug for RunningApp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RunningApp").field(&self.health()).finish()
    }
}
