//! Sessions that have lost their client without the server hearing of it.
//!
//! Keepalives do not find them behind a pooler or a load balancer, which answers in the client's
//! place, nor when the client is frozen. They keep their row locks until something ends them.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, Error, PgConnection, query_scalar};

/// The first keys of two shared advisory locks, whose second key names a replica. Its relay holds
/// one and its other sessions the other. Replicas of other releases read them too.
const RELAY: i32 = 0x6362_0001;
const SESSION: i32 = 0x6362_0002;

/// Names a row of `pg_stat_activity`. A process id alone may be used again.
pub(crate) const BACKEND: &str = "pid || ' ' || extract(epoch FROM backend_start)";

/// How long a relay may be away before its replica counts as gone.
const RECONNECTING: Duration = Duration::from_secs(10);
/// How many abandoned sessions are remembered.
const MOST: usize = 1024;

pub(crate) struct Orphans {
    replica: i32,
    /// The [`BACKEND`] of each session that this replica has given up.
    abandoned: Mutex<Vec<String>>,
    /// Whether the relay runs, and since when that has been so.
    relay: Mutex<(bool, Instant)>,
}

impl Orphans {
    pub(crate) fn new() -> Self {
        Self {
            replica: (RandomState::new().hash_one(std::process::id()) >> 33) as i32,
            abandoned: Mutex::default(),
            relay: Mutex::new((false, Instant::now())),
        }
    }

    pub(crate) fn set_relay_runs(&self, runs: bool) {
        *self.relay.lock() = (runs, Instant::now());
    }

    /// The statement that marks a handler's session as this replica's.
    pub(crate) fn mark_session(&self) -> String {
        self.mark(SESSION)
    }

    /// The same for other code, which also works before and after the relay. Its marked session
    /// would seem orphaned then.
    pub(crate) fn mark_other(&self) -> String {
        let runs = self.relay.lock().0;
        if runs {
            self.mark_session()
        } else {
            String::new()
        }
    }

    /// Whether such a session of this age is still marked as it should be.
    pub(crate) fn is_current(&self, age: Duration) -> bool {
        age <= self.relay.lock().1.elapsed()
    }

    /// The statements that show this replica to be alive, for as long as their session is in use.
    pub(crate) fn mark_relay(&self) -> String {
        format!("SET idle_session_timeout = '15s'; {}", self.mark(RELAY))
    }

    fn mark(&self, key: i32) -> String {
        format!("SELECT pg_advisory_lock_shared({key}, {})", self.replica)
    }

    pub(crate) fn abandon(&self, backend: String) {
        let mut abandoned = self.abandoned.lock();
        if abandoned.len() < MOST {
            abandoned.push(backend);
        }
    }

    /// Ends the sessions that this replica has given up.
    pub(crate) async fn end_abandoned(&self, connection: &mut PgConnection) -> Result<(), Error> {
        let asked = self.abandoned.lock().clone();
        let found = end(connection, &asked).await?;
        (self.abandoned.lock()).retain(|it| found.contains(it) || !asked.contains(it));
        Ok(())
    }
}

/// The sessions that seem to be of replicas that are gone, each with when it first did.
#[derive(Default)]
pub(crate) struct Departed(HashMap<String, Instant>);

impl Departed {
    /// Ends those whose relay has stayed away, and says how many.
    pub(crate) async fn end(&mut self, connection: &mut PgConnection) -> Result<usize, Error> {
        // The age keeps the costly `pg_locks` from being read in the usual case.
        let sql = format!(
            "SELECT {BACKEND} FROM pg_stat_activity waiting
            WHERE CASE WHEN datname = current_database() AND state LIKE 'idle in%'
                AND state_change < now() - interval '10 s' THEN EXISTS (
                    SELECT FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 GROUP BY objid
                    HAVING bool_or(classid = {SESSION} AND pid = waiting.pid)
                        AND NOT bool_or(classid = {RELAY})
                ) END"
        );
        let found: Vec<String> = query_scalar(AssertSqlSafe(sql))
            .fetch_all(&mut *connection)
            .await?;
        let since = |it: &String| self.0.get(it).copied().unwrap_or_else(Instant::now);
        self.0 = found
            .into_iter()
            .map(|it| (since(&it), it))
            .map(|(since, it)| (it, since))
            .collect();
        let gone = self
            .0
            .iter()
            .filter(|(_, since)| since.elapsed() >= RECONNECTING);
        let gone = Vec::from_iter(gone.map(|it| it.0.clone()));
        Ok(end(connection, &gone).await?.len())
    }
}

/// Ends these sessions, and gives those that were still there. One within a statement is left, since
/// ending a commit would not wait for a synchronous standby.
async fn end(connection: &mut PgConnection, backends: &[String]) -> Result<Vec<String>, Error> {
    if backends.is_empty() {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT {BACKEND}, CASE WHEN state LIKE 'idle%' THEN pg_terminate_backend(pid) END
        FROM pg_stat_activity WHERE {BACKEND} = ANY ($1)"
    );
    query_scalar(AssertSqlSafe(sql))
        .bind(backends)
        .fetch_all(connection)
        .await
}
