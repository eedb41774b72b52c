//! Sessions that have lost their client without the server hearing of it.
//!
//! Keepalives do not find them behind a pooler or a load balancer, which answers in the client's
//! place, nor when the client is frozen. They keep their row locks until something ends them.

use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use sqlx::{Error, PgConnection, query_scalar};

/// The first keys of two shared advisory locks, whose second key names a replica. Its relay holds
/// one and its other sessions the other. Replicas of other releases read them too.
const RELAY: i32 = 0x6362_0001;
const SESSION: i32 = 0x6362_0002;

/// Names a row of `pg_stat_activity`. A process id alone may be used again.
pub(crate) const BACKEND: &str = "pid || ' ' || extract(epoch FROM backend_start)";

/// How many abandoned sessions are remembered.
const MOST: usize = 1024;

pub(crate) struct Orphans {
    replica: i32,
    /// The [`BACKEND`] of each session that this replica has given up.
    abandoned: Mutex<Vec<String>>,
}

impl Orphans {
    pub(crate) fn new() -> Self {
        Self {
            replica: (RandomState::new().hash_one(std::process::id()) >> 33) as i32,
            abandoned: Mutex::default(),
        }
    }

    /// The statement that marks a session as this replica's.
    pub(crate) fn mark_session(&self) -> String {
        self.mark(SESSION)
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

    /// Ends the sessions that this replica has given up. One within a statement is left until that
    /// is over, since ending a commit would not wait for a synchronous standby.
    pub(crate) async fn end_abandoned(&self, connection: &mut PgConnection) -> Result<(), Error> {
        let asked = self.abandoned.lock().clone();
        if asked.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "SELECT {BACKEND}, CASE WHEN state LIKE 'idle%' THEN pg_terminate_backend(pid) END
            FROM pg_stat_activity WHERE {BACKEND} = ANY ($1)"
        );
        let ending = query_scalar(sqlx::AssertSqlSafe(sql)).bind(&asked);
        let found: Vec<String> = ending.fetch_all(connection).await?;
        (self.abandoned.lock()).retain(|it| found.contains(it) || !asked.contains(it));
        Ok(())
    }
}

/// Ends the transactions of replicas that are gone, and says how many. The wait lets a relay
/// reconnect, and keeps the costly `pg_locks` from being read in the usual case.
pub(crate) async fn end_departed(connection: &mut PgConnection) -> Result<i64, Error> {
    let ending = query_scalar(
        "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity waiting
        WHERE CASE WHEN datname = current_database() AND state LIKE 'idle in%'
            AND state_change < now() - interval '20 s' THEN EXISTS (
                SELECT FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 GROUP BY objid
                HAVING bool_or(classid = $1::oid AND pid = waiting.pid) AND NOT bool_or(classid = $2::oid)
            ) END",
    );
    ending.bind(SESSION).bind(RELAY).fetch_one(connection).await
}
