//! The task that empties the outbox, measures it, deletes old inbox rows, and ends orphaned sessions.

mod pass;

use std::{convert::Infallible, time::Duration};

use callboard_core::Publisher;
use sqlx::{
    Error, PgConnection,
    postgres::{PgListener, PgPoolOptions},
    query_as,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use self::pass::{Passed, Slow, pass};
use crate::{
    Database,
    database::Shared,
    inbox,
    orphans::Departed,
    schema,
    sql::{self, describe, is_outage, is_silence, patiently},
    status::Backlog,
};

/// How often it looks unasked: for retries, and for what a replica committed just before it died.
const POLL: Duration = Duration::from_secs(1);
/// The least time from one pass to the next, so that under load each takes many rows.
const GATHER: Duration = Duration::from_millis(20);
const RECONNECT: Duration = Duration::from_millis(250);
const IDLE: Duration = Duration::from_secs(60);

/// A lost deletion only repeats a message, so no commit waits for the disk. A relay that freezes
/// loses its lock. A slow statement ends in an error, and so is not taken for a dead link. The table
/// is often empty when it is analysed, which must not lead to full scans.
const SETTINGS: &str = "SET synchronous_commit = off; SET idle_in_transaction_session_timeout = '15s'; \
    SET default_transaction_isolation = 'read committed'; SET statement_timeout = '8s'; \
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off";

pub(crate) async fn run(database: &Database, mut stopping: watch::Receiver<bool>) {
    let shared = &*database.shared;
    let Some((app, publisher)) = shared.app() else {
        return;
    };
    shared.orphans.set_relay_runs(true);
    loop {
        let ended = tokio::select! {
            ended = serve(database, &app, &publisher, stopping.clone()) => ended,
            never = listen(shared, &app) => match never {},
        };
        let Err(error) = ended else { break };
        if is_silence(&error) {
            shared.silences.send_replace(());
            shared.close_idle(Duration::ZERO);
        }
        let cause = format!("{} cannot be used: {}", shared.label(), describe(&error));
        shared.status.lock().set_outage(Some(cause));
        if tokio::time::timeout(RECONNECT, stopping.wait_for(|it| *it))
            .await
            .is_ok()
        {
            break;
        }
    }
    shared.orphans.set_relay_runs(false);
    shared.close_idle(Duration::ZERO);
}

/// Works on one connection, until that fails or the app stops.
async fn serve(
    database: &Database,
    app: &str,
    publisher: &Publisher,
    mut stopping: watch::Receiver<bool>,
) -> Result<(), Error> {
    let shared = &*database.shared;
    let connection = &mut shared.connect().await?;
    // Start-up could not look if the database was away.
    let mut problems = Vec::new();
    patiently(schema::examine(connection, &mut problems)).await?;
    if !problems.is_empty() {
        return Err(Error::InvalidArgument(problems.join("; ")));
    }
    let setup = format!("{SETTINGS}; {}", shared.orphans.mark_relay());
    patiently(sql::run(connection, setup)).await?;
    let (mut measure_at, mut expire_at) = (Instant::now(), Instant::now());
    let (mut slow, mut departed) = (Slow::new(), Departed::default());
    loop {
        let (began, is_last) = (Instant::now(), *stopping.borrow());
        let passed = pass(connection, app, publisher, &database.shared, &mut slow).await?;
        if began >= measure_at {
            end_orphans(shared, &mut departed, connection).await?;
            let backlog = patiently(measure(connection, app)).await?;
            let mut status = shared.status.lock();
            status.backlog = backlog;
            status.set_outage(None);
            drop(status);
            shared.close_idle(IDLE);
            measure_at = began + POLL;
        }
        if began >= expire_at && !is_last {
            expire_at = began + expire(database, connection, app).await?;
        }
        match passed {
            Passed::More => {}
            Passed::All if is_last && slow.is_empty() => return Ok(()),
            // The replica that has the lock may have read before the latest commit here.
            Passed::Locked => sleep(GATHER * 2).await,
            Passed::All => {
                tokio::select! {
                    () = shared.committed.notified() => {}
                    () = sleep_until(measure_at.min(expire_at)) => {}
                    _ = stopping.wait_for(|it| *it) => {}
                }
                sleep_until(began + GATHER).await;
            }
        }
    }
}

/// Wakes the relay for rows that were added outside a handler, by any process.
async fn listen(shared: &Shared, app: &str) -> Infallible {
    let listen = async || -> Result<Infallible, Error> {
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .max_lifetime(None)
            .idle_timeout(None);
        let pool = pool.connect_lazy_with(shared.options()?.clone());
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.listen("callboard_outbox").await?;
        shared.committed.notify_one();
        loop {
            // `None` says that it has reconnected, and may have missed one.
            if listener
                .try_recv()
                .await?
                .is_none_or(|it| it.payload() == app)
            {
                shared.committed.notify_one();
            }
        }
    };
    loop {
        // Meanwhile the relay polls.
        let _ = listen().await;
        sleep(POLL).await;
    }
}

async fn measure(connection: &mut PgConnection, app: &str) -> Result<Backlog, Error> {
    let measure = query_as::<_, (i64, Option<f64>, i64, Option<String>)>(
        "SELECT (SELECT count(*) FROM (SELECT FROM callboard_outbox WHERE app = $1 LIMIT 100000) it),
            (SELECT extract(epoch FROM clock_timestamp() - created_at)::float8 FROM callboard_outbox
                WHERE app = $1 ORDER BY id LIMIT 1),
            count(*),
            (SELECT format('row %s: %s', id, last_error) FROM callboard_outbox
                WHERE app = $1 AND id = min(failed.id))
        FROM callboard_outbox failed WHERE app = $1 AND retry_at IS NOT NULL AND failures > 0",
    );
    let (rows, lag, failing, error) = measure.bind(app).fetch_one(connection).await?;
    let lag = Duration::try_from_secs_f64(lag.unwrap_or(0.0)).unwrap_or_default();
    Ok(Backlog {
        rows,
        lag,
        failing,
        error,
    })
}

async fn end_orphans(
    shared: &Shared,
    departed: &mut Departed,
    connection: &mut PgConnection,
) -> Result<(), Error> {
    let ended = patiently(async {
        shared.orphans.end_abandoned(connection).await?;
        departed.end(connection).await
    });
    let refusal = match ended.await {
        Ok(0) => None,
        Ok(count) => {
            tracing::warn!(
                task = "postgres",
                "ended {count} transactions of replicas that are gone"
            );
            None
        }
        Err(error) if is_outage(&error) => return Err(error),
        Err(error) => Some(format!(
            "a session that has lost its client keeps its locks: {}",
            describe(&error)
        )),
    };
    shared.status.lock().orphan_error = refusal;
    Ok(())
}

/// Deletes some old inbox rows, and says when to do that again.
async fn expire(
    database: &Database,
    connection: &mut PgConnection,
    app: &str,
) -> Result<Duration, Error> {
    let expired = patiently(inbox::expire(connection, app, database.retention)).await;
    let mut status = database.shared.status.lock();
    status.expiry_error = None;
    match expired {
        Ok(count) => {
            status.expired += count;
            if count == inbox::EXPIRED_AT_ONCE {
                return Ok(GATHER * 5);
            }
        }
        Err(error) if is_outage(&error) => return Err(error),
        Err(error) => {
            status.expiry_error = Some(format!(
                "old inbox rows are not deleted: {}",
                describe(&error)
            ))
        }
    }
    Ok((database.retention / 2).clamp(POLL, Duration::from_secs(10)))
}
