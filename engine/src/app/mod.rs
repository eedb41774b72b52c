//! Building an app, starting it, and the handle on it.

pub(crate) mod boot;
mod check;
pub(crate) mod endpoint;
mod hooks;
mod run;
pub(crate) mod running;
pub(crate) mod signals;
mod tasks;

use std::{path::PathBuf, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    Layers, Task, Tasks,
    broker::{AppInstance, BrokerWait},
    publish::{Producers, Router},
};
use futures_util::future::BoxFuture;

use self::{
    boot::Purpose,
    endpoint::Endpoint,
    hooks::{BoxError, Hooks},
};
pub use self::{run::App, running::RunningApp};
use crate::{
    Broker, Error, Middleware, Mounts, Publisher,
    mount::{
        MountPlan,
        mounts::{AnyState, MountList},
    },
    state::StateFolder,
};

/// Which app this is. Its name also names its state folder and its dead-letter stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AppInfo {
    /// The same in every replica and release.
    pub name: String,
    /// For logs.
    pub version: String,
}

impl AppInfo {
    /// An app's name and version.
    pub fn new(name: impl Into<String>, version: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            version: version.into(),
        }
    }
}

/// An app: its brokers, its handlers and their shared state `S`. Run it through [`App`].
#[must_use = "an app does nothing until it is run or started"]
pub struct Engine<S = ()> {
    pub(crate) blueprint: Blueprint,
    state: BoxFuture<'static, Result<S, Error>>,
}

/// An app without its state.
pub(crate) struct Blueprint {
    pub(crate) info: AppInfo,
    pub(crate) brokers: Vec<(Broker, MountList)>,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) broker_wait: Duration,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) keeps_copies: bool,
    pub(crate) has_fleet: bool,
    /// Whether a hook gets the running app.
    pub(crate) may_mount_later: bool,
    pub(crate) layers: Layers,
    pub(crate) producers: Producers,
    tasks: Tasks,
    after_start: Hooks<RunningApp>,
    on_shutdown: Hooks<Publisher>,
    pub(crate) purpose: Purpose,
    pub(crate) admin: Option<Box<dyn Endpoint>>,
}

impl Blueprint {
    fn state_folder(&self) -> StateFolder {
        StateFolder::locate(self.state_dir.clone(), &self.info.name)
    }

    fn instance(&self) -> Rc<AppInstance> {
        let serves = self.purpose == Purpose::Serve;
        Rc::new(AppInstance {
            state: Box::new(self.state_folder()),
            app: self.info.name.clone(),
            id: format!("{:016x}", fastrand::u64(..)),
            keeps_copies: self.keeps_copies && serves,
            wait: BrokerWait::new(if serves {
                self.broker_wait
            } else {
                Duration::ZERO
            }),
        })
    }
}

impl Engine {
    /// An app with no state and no brokers.
    pub fn new(info: AppInfo) -> Self {
        let blueprint = Blueprint {
            info,
            brokers: Vec::new(),
            shutdown_timeout: Duration::from_secs(25),
            broker_wait: Duration::from_secs(60),
            state_dir: None,
            keeps_copies: true,
            has_fleet: false,
            may_mount_later: false,
            layers: Layers::default(),
            producers: Producers::default(),
            tasks: Tasks::default(),
            after_start: Hooks::default(),
            on_shutdown: Hooks::default(),
            purpose: Purpose::Serve,
            admin: None,
        };
        Self {
            blueprint,
            state: Box::pin(async { Ok(()) }),
        }
    }
}

impl<S: Send + Sync + 'static> Engine<S> {
    /// Makes the state that handlers share, from the state so far (at first `()`).
    ///
    /// It runs on the caller's runtime, after the configuration is checked and before any message
    /// is taken. Call it before [`with_broker`](Self::with_broker).
    pub fn on_startup<T, E, F, Fut>(self, hook: F) -> Engine<T>
    where
        F: FnOnce(S) -> Fut + Send + 'static,
        Fut: Future<Output = Result<T, E>> + Send,
        E: Into<BoxError>,
    {
        let state = self.state;
        let state = async move {
            let earlier = state.await?;
            hook(earlier)
                .await
                .map_err(|error| Error::Hook("on_startup", error.into()))
        };
        Engine {
            blueprint: self.blueprint,
            state: Box::pin(state),
        }
    }

    /// Adds a broker, and the handlers that `mount` includes on it.
    pub fn with_broker(
        mut self,
        broker: impl Into<Broker>,
        mount: impl FnOnce(&mut Mounts<S>),
    ) -> Self {
        let mut mounts = Mounts::new(MountPlan::default());
        mount(&mut mounts);
        self.blueprint.brokers.push((broker.into(), mounts.list));
        self
    }

    /// Adds background work that runs for as long as the app does, under supervision.
    pub fn with_task(mut self, task: impl Task) -> Self {
        self.blueprint.tasks.push(task);
        self
    }

    /// Adds the database that handlers reach with [`Tx`](crate::postgres::Tx), and the relay of its
    /// outbox.
    #[cfg(feature = "postgres")]
    pub fn with_database(self, database: crate::postgres::Database) -> Self {
        self.with_task(database)
    }

    /// Adds middleware around every handler and every publish, outside that of any mount.
    pub fn layer(mut self, middleware: impl Middleware) -> Self {
        self.blueprint.layers.push(middleware);
        self
    }

    /// Runs on the caller's runtime once every subscription is open. If it fails, the app shuts
    /// down and start-up fails.
    pub fn after_start<E, F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(Arc<S>, Publisher) -> Fut + Send + 'static,
        Fut: Future<Output = Result<(), E>> + Send,
        E: Into<BoxError>,
    {
        let hook = |state, app: RunningApp| hook(state, app.publisher());
        self.blueprint.after_start.push(hook);
        self
    }

    /// Like [`after_start`](Self::after_start), with the whole app, for instance to
    /// [`mount`](RunningApp::mount) a subscription for each tenant.
    pub fn after_start_with_app<E, F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(Arc<S>, RunningApp) -> Fut + Send + 'static,
        Fut: Future<Output = Result<(), E>> + Send,
        E: Into<BoxError>,
    {
        self.blueprint.may_mount_later = true;
        self.blueprint.after_start.push(hook);
        self
    }

    /// Runs on the runtime that started the app, after the last handler and while publishing still
    /// works. It gets a [`shutdown_timeout`](Self::shutdown_timeout) of its own, and at least 1 s.
    ///
    /// Several hooks run in the order that they were added, up to the first that fails.
    pub fn on_shutdown<E, F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(Arc<S>, Publisher) -> Fut + Send + 'static,
        Fut: Future<Output = Result<(), E>> + Send,
        E: Into<BoxError>,
    {
        self.blueprint.on_shutdown.push(hook);
        self
    }

    /// A publisher to keep in the state or give to other code. It works from `on_startup` until the
    /// app has stopped.
    pub fn publisher(&self) -> Publisher {
        publisher(&self.blueprint.producers)
    }

    /// How long shutdown waits for handlers before it cancels them and hands their messages back.
    /// The default is 25 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.blueprint.shutdown_timeout = timeout;
        self
    }

    /// How long start-up waits for a broker that cannot be reached, or whose JetStream has no
    /// leader. The default is a minute. Meanwhile the admin endpoint is live and not ready. Wrong
    /// credentials and mistakes in the configuration fail at once.
    pub fn broker_wait(mut self, limit: Duration) -> Self {
        self.blueprint.broker_wait = limit;
        self
    }

    /// The state folder, instead of `CALLBOARD_STATE_DIR`, `STATE_DIRECTORY` or the platform's.
    pub fn state_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.blueprint.state_dir = Some(folder.into());
        self
    }

    /// Keeps pending Core retries in memory alone, so that they are lost when the process exits.
    pub fn in_memory_only(mut self) -> Self {
        self.blueprint.keeps_copies = false;
        self
    }

    /// Has the app's replicas find each other through its first NATS or Pulsar broker, with no open
    /// port. `status --all` and the console then show them all, and `pause`, `resume` and `tune`
    /// with `--all` are stored there. NATS needs JetStream for it.
    ///
    /// A replica that cannot read what is stored does not start.
    pub fn fleet(mut self) -> Self {
        self.blueprint.has_fleet = true;
        self
    }

    /// Starts the app for a subcommand.
    #[cfg(feature = "macros")]
    pub(crate) async fn start_for(mut self, purpose: Purpose) -> Result<RunningApp, Error> {
        self.blueprint.purpose = purpose;
        self.start().await
    }

    pub(crate) fn into_parts(
        self,
    ) -> (
        Blueprint,
        impl Future<Output = Result<AnyState, Error>> + Send,
    ) {
        (self.blueprint, async {
            Ok(Arc::new(self.state.await?) as AnyState)
        })
    }
}

fn publisher(producers: &Producers) -> Publisher {
    let router = Router {
        producers: producers.clone(),
        ..Router::default()
    };
    Arc::new(router).into()
}
