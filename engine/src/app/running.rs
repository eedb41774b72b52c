use std::{sync::Arc, time::Duration};

use callboard_actors::{Control, Events, Health, TuneError, Tuner};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{AppInfo, endpoint::AdminPort};
use crate::{
    DeadLetters, Entities, Error, Key, Mounts, Payload, Problem, Publish, Publisher,
    fleet::{Known, Replica},
    mount::{MountPlan, registry::Entries, remote::Remote},
};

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
    pub(crate) remote: Remote,
    #[cfg_attr(not(feature = "testing"), allow(dead_code))]
    pub(crate) entries: Entries,
    /// Each broker's name, and what mounts on it start from.
    pub(super) defaults: Arc<[(String, MountPlan)]>,
    #[cfg_attr(not(feature = "admin"), allow(dead_code))]
    pub(crate) info: AppInfo,
    pub(crate) admin: Option<AdminPort>,
    #[cfg_attr(not(feature = "admin"), allow(dead_code))]
    pub(crate) replica: Replica,
    #[cfg_attr(not(feature = "admin"), allow(dead_code))]
    pub(crate) fleet: Option<watch::Receiver<Known>>,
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

    /// Adds the handlers that `mount` includes to the app's first broker, with that broker's
    /// defaults and the checks of start-up. It adds all or none, and returns once they are open.
    ///
    /// `S` is the app's state, or `()` for handlers that take none: `|b: &mut Mounts| ..`.
    pub async fn mount<S: Send + Sync + 'static>(
        &self,
        mount: impl FnOnce(&mut Mounts<S>),
    ) -> Result<(), Error> {
        self.mount_at(0, mount).await
    }

    /// Like [`mount`](Self::mount), on the broker that [`name_broker`](Mounts::name_broker) has
    /// named. One without a name goes by its protocol, such as `nats` or `pulsar`.
    pub async fn mount_on<S: Send + Sync + 'static>(
        &self,
        broker: &str,
        mount: impl FnOnce(&mut Mounts<S>),
    ) -> Result<(), Error> {
        let names: Vec<_> = self.view().defaults.iter().map(|(name, _)| name).collect();
        let places: Vec<_> = (0..names.len()).filter(|it| names[*it] == broker).collect();
        let [place] = places[..] else {
            let text =
                format!("{broker:?} does not name one of the app's brokers, which are {names:?}");
            return Err(Error::Mount(vec![Problem::general(text)]));
        };
        self.mount_at(place, mount).await
    }

    async fn mount_at<S: Send + Sync + 'static>(
        &self,
        broker: usize,
        mount: impl FnOnce(&mut Mounts<S>),
    ) -> Result<(), Error> {
        let mut mounts = Mounts::new(self.view().defaults[broker].1.clone());
        mount(&mut mounts);
        let list = mounts.list;
        let mounted = (self.view().remote).run(async move |it| it.mount(broker, list).await);
        mounted.await.ok_or_else(stopped)?.map_err(Error::Mount)
    }

    /// Stops the named subscription as shutdown would, and removes it from health and metrics.
    ///
    /// Its durable, its dead letters and its pending Core retries are kept, for whenever it is
    /// mounted again.
    pub async fn unmount(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        let unmounted = (self.view().remote).run(async move |it| it.unmount(&name).await);
        unmounted.await.ok_or_else(stopped)?
    }

    /// Its dead letters, to list, replay or purge. The handle does not keep the app running.
    pub fn dead_letters(&self) -> DeadLetters {
        self.view().letters.clone()
    }

    /// The committed state of one of a subscription's [entities](crate::Entity), on whichever replica
    /// that runs. It has every change whose output or reply the caller has seen.
    pub async fn entity<T: DeserializeOwned>(
        &self,
        subscription: &str,
        key: impl Key,
    ) -> Result<Option<T>, Error> {
        self.entities(subscription).state(key).await
    }

    /// Publishes `message` to an entity of `subscription`, and returns its handler's
    /// [`Reply`](crate::Reply) once that call has committed. A handler without one answers `()`.
    ///
    /// It fails if the message becomes a dead letter. After `timeout` it may still be applied, so
    /// give it an [id](Publish::id) if you ask again.
    pub async fn ask<R: Payload>(
        &self,
        subscription: &str,
        message: Publish,
        timeout: Duration,
    ) -> Result<R, Error> {
        self.entities(subscription).ask(message, timeout).await
    }

    /// A subscription's entities, to list, export or import. The handle does not keep the app running.
    pub fn entities(&self, subscription: &str) -> Entities {
        Entities::new(self.view().remote.clone(), subscription)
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
        if let Some(port) = &self.view().admin {
            port.closed().await;
        }
        verdict.map_err(|error| Error::Stopped(error.0))
    }
}

fn stopped() -> Error {
    Error::Mount(vec![Problem::general("the app has stopped")])
}

impl std::fmt::Debug for RunningApp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RunningApp").field(&self.health()).finish()
    }
}
