//! One subscription's connections.
//!
//! Each subscription has its own, so that one which waits for another cannot starve it. sqlx's pool
//! would add a round trip to every release.

use std::{
    collections::HashMap,
    mem,
    sync::Arc,
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sqlx::{Connection, Error, PgConnection, Row};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    database::Shared,
    inbox,
    orphans::BACKEND,
    row,
    sql::{self, patiently},
};

/// After this, a connection is replaced, which follows a failover and frees the server's caches.
const LIFETIME: Duration = Duration::from_secs(1800);

pub(crate) struct Pool {
    /// Prepares the statements that a transaction begins and ends with.
    setup: String,
    permits: Arc<Semaphore>,
    /// The last one was used most recently.
    idle: Mutex<Vec<Session>>,
    /// How often the calls of a message have lost their connection.
    losses: Mutex<HashMap<String, u32>>,
}

pub(crate) struct Session {
    pub(crate) connection: PgConnection,
    /// Its [`BACKEND`].
    pub(crate) backend: String,
    /// The thread whose runtime wakes it.
    thread: ThreadId,
    opened: Instant,
    used: Instant,
}

impl Pool {
    pub(crate) fn new(app: &str, subscription: &str, size: usize) -> Self {
        Self {
            setup: [inbox::prepare(app, subscription), row::prepare(app)].concat(),
            permits: Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS))),
            idle: Mutex::default(),
            losses: Mutex::default(),
        }
    }

    /// The right to hold one session.
    pub(crate) async fn permit(&self) -> OwnedSemaphorePermit {
        let permit = self.permits.clone().acquire_owned().await;
        permit.expect("the semaphore is never closed")
    }

    pub(crate) fn take_idle(&self) -> Option<Session> {
        let (mut idle, here) = (self.idle.lock(), thread::current().id());
        let own = idle.iter().rposition(|it| it.thread == here);
        let place = own.or(idle.len().checked_sub(1))?;
        Some(idle.remove(place))
    }

    pub(crate) async fn connect(&self, shared: &Shared) -> Result<Session, Error> {
        let mut connection = shared.connect().await?;
        let backend = patiently(async {
            // From now on sqlx takes the connection to be within a transaction. So a handler's own
            // `begin` makes a savepoint, and its `commit` cannot end ours.
            mem::forget(connection.begin().await?);
            let sql = format!(
                "{} {}; SELECT {BACKEND} FROM pg_stat_get_activity(pg_backend_pid()); COMMIT",
                self.setup,
                shared.orphans.mark_session()
            );
            let rows = sql::run(&mut connection, sql).await?;
            // This may replace one whose locks the call needs. The relay reports a failure.
            let _ = shared.orphans.end_abandoned(&mut connection).await;
            rows.last().ok_or(Error::RowNotFound)?.try_get(0)
        });
        Ok(Session {
            backend: backend.await?,
            connection,
            thread: thread::current().id(),
            opened: Instant::now(),
            used: Instant::now(),
        })
    }

    /// Takes back a session whose transaction has ended.
    pub(crate) fn put(&self, mut session: Session) {
        session.used = Instant::now();
        if session.used - session.opened < LIFETIME {
            self.idle.lock().push(session);
        }
    }

    pub(crate) fn close_idle(&self, time: Duration) {
        self.idle.lock().retain(|it| it.used.elapsed() < time);
    }

    /// Counts one more lost connection against the message of this inbox row.
    pub(crate) fn count_loss(&self, message: &str) -> u32 {
        let mut losses = self.losses.lock();
        if losses.len() >= 4096 {
            losses.clear();
        }
        let count = losses.entry(message.to_owned()).or_default();
        *count += 1;
        *count
    }
}
