//! The app's database: its settings, and its part in the app's life.

use std::{
    collections::HashMap,
    fmt,
    future::ready,
    sync::{Arc, OnceLock},
    time::Duration,
};

use callboard_core::{
    Encode, Publisher, Task, TaskHealth,
    broker::{CheckReport, Depth},
    publish::Destination,
};
use futures_util::{TryFutureExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use sqlx::{
    ConnectOptions, Error, Executor, PgConnection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::sync::{Notify, watch};

use crate::{
    OutboxPublish,
    orphans::Orphans,
    pool::Pool,
    relay, schema,
    sql::{self, patiently},
    status::Status,
};

/// The server frees the locks of a client that has vanished within half a minute.
const KEEPALIVES: &str = "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; \
    SET tcp_keepalives_count = 3; SET tcp_user_timeout = 30000";

/// A PostgreSQL database with Callboard's [tables](crate::SCHEMA). Give it to
/// `Engine::with_database`. Clones share one outbox and one [`pool`](Self::pool).
///
/// It connects when it is first used, so it can be made before there is a runtime.
#[derive(Clone)]
pub struct Database {
    pub(crate) connections: usize,
    pub(crate) retention: Duration,
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    options: Result<PgConnectOptions, String>,
    /// The app's name, and its publisher.
    app: Mutex<Option<(Arc<str>, Publisher)>>,
    /// Each subscription's connections.
    pools: Mutex<HashMap<String, Arc<Pool>>>,
    pool: OnceLock<PgPool>,
    pub(crate) status: Mutex<Status>,
    pub(crate) orphans: Arc<Orphans>,
    /// A handler here has added to the outbox. `NOTIFY` would make all commits take turns.
    pub(crate) committed: Notify,
    /// Changes when the relay gets no answer, so that calls stop waiting for theirs.
    pub(crate) silences: watch::Sender<()>,
}

impl Database {
    /// The database at a `postgres://` URL. A malformed one fails start-up.
    pub fn new(url: impl AsRef<str>) -> Self {
        let url = url.as_ref().trim();
        let has_scheme = ["postgres://", "postgresql://"]
            .iter()
            .any(|it| (url.get(..it.len())).is_some_and(|start| start.eq_ignore_ascii_case(it)));
        Self::of(match has_scheme {
            true => url
                .parse()
                .map_err(|error| format!("its URL is malformed: {error}")),
            false => Err("its URL does not begin with `postgres://`".to_owned()),
        })
    }

    /// The same with sqlx's options, such as for TLS or another `search_path`.
    pub fn with_options(options: PgConnectOptions) -> Self {
        Self::of(Ok(options))
    }

    fn of(options: Result<PgConnectOptions, String>) -> Self {
        let shared = Shared {
            options,
            app: Mutex::default(),
            pools: Mutex::default(),
            pool: OnceLock::new(),
            status: Mutex::default(),
            orphans: Arc::new(Orphans::new()),
            committed: Notify::new(),
            silences: watch::Sender::new(()),
        };
        Self {
            connections: 16,
            retention: Duration::from_secs(30 * 24 * 3600),
            shared: Arc::new(shared),
        }
    }

    /// How many transactions each subscription has open at most: 16 unless set. Further workers wait
    /// for one, outside their time limit.
    #[must_use]
    pub fn connections(mut self, count: usize) -> Self {
        self.connections = count;
        self
    }

    /// How long a repeat is known as one: 30 days unless set.
    #[must_use]
    pub fn keep_inbox_for(mut self, time: Duration) -> Self {
        self.retention = time;
        self
    }

    /// A pool of 10 connections for other code, such as HTTP routes and migrations. No [`Tx`](crate::Tx)
    /// takes from it, so a handler may use both.
    ///
    /// The first call must be within a tokio runtime. The only error is a malformed URL.
    pub fn pool(&self) -> Result<PgPool, Error> {
        let options = self.shared.options()?;
        let make = || {
            let (marks, ages) = (self.shared.orphans.clone(), self.shared.orphans.clone());
            PgPoolOptions::new()
                .after_connect(move |connection, _| {
                    let setup = format!("{KEEPALIVES}; {}", marks.mark_other());
                    Box::pin(sql::run(connection, setup).map_ok(drop))
                })
                .before_acquire(move |_, it| Box::pin(ready(Ok(ages.is_current(it.age)))))
                .connect_lazy_with(options.clone())
        };
        Ok(self.shared.pool.get_or_init(make).clone())
    }

    /// Adds a message to the outbox within the caller's `transaction`, once it is awaited. It is
    /// published if that commits. It works from `on_startup` on.
    pub fn publish<'a>(
        &self,
        transaction: &'a mut PgConnection,
        to: impl Into<Destination>,
        value: &(impl Encode + ?Sized),
    ) -> OutboxPublish<'a> {
        OutboxPublish::outside(self.shared.app(), transaction, to.into(), value)
    }

    pub(crate) fn pool_of(&self, subscription: &str) -> Arc<Pool> {
        let mut pools = self.shared.pools.lock();
        if let Some(pool) = pools.get(subscription) {
            return pool.clone();
        }
        let app = self.shared.app().map(|it| it.0).unwrap_or_default();
        let pool = Arc::new(Pool::new(&app, subscription, self.connections));
        pools.insert(subscription.to_owned(), pool.clone());
        pool
    }
}

impl Shared {
    pub(crate) fn app(&self) -> Option<(Arc<str>, Publisher)> {
        self.app.lock().clone()
    }

    pub(crate) fn options(&self) -> Result<&PgConnectOptions, Error> {
        (self.options.as_ref()).map_err(|it| Error::Configuration(it.clone().into()))
    }

    pub(crate) async fn connect(&self) -> Result<PgConnection, Error> {
        // The text of a commit has payloads in it.
        let options = self.options()?.clone().disable_statement_logging();
        patiently(async {
            let mut connection = options.connect().await?;
            connection.execute(KEEPALIVES).await?;
            // Ends the statement of a cancelled call. A server on Windows refuses it.
            let _ = (connection.execute("SET client_connection_check_interval = 1000")).await;
            Ok(connection)
        })
        .await
    }

    /// Closes the handlers' connections that have not been used for `time`.
    pub(crate) fn close_idle(&self, time: Duration) {
        self.pools
            .lock()
            .values()
            .for_each(|it| it.close_idle(time));
    }

    /// Its host, port and name, without credentials.
    pub(crate) fn label(&self) -> String {
        self.options
            .as_ref()
            .map_or("the database".to_owned(), |it| {
                let name = it.get_database().unwrap_or(it.get_username());
                format!(
                    "the database {name:?} at {}:{}",
                    it.get_host(),
                    it.get_port()
                )
            })
    }
}

impl Task for Database {
    fn name(&self) -> &str {
        "postgres"
    }

    fn attach(&self, app: &str, publisher: Publisher) {
        *self.shared.app.lock() = Some((app.into(), publisher));
    }

    fn check(&self, depth: Depth) -> LocalBoxFuture<'_, CheckReport> {
        Box::pin(schema::check(self, depth))
    }

    fn run(&self, stopping: watch::Receiver<bool>) -> LocalBoxFuture<'_, ()> {
        Box::pin(relay::run(self, stopping))
    }

    fn report(&self, health: &mut TaskHealth) {
        self.shared.status.lock().report(health);
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shared.label())
    }
}
