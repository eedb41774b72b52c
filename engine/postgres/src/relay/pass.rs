//! One pass over the outbox: read the oldest rows, publish them, and delete what was confirmed.
//!
//! It always reads from the start, since a row may commit after one with a higher id. A lock lets
//! one replica pass at a time, and the next message of a key is sent only once the last is confirmed.

use std::{collections::HashMap, sync::Arc, time::Duration};

use callboard_core::{BrokerError, Publisher, key_hash, one_line, publish::PublishError};
use futures_util::future::{BoxFuture, join_all};
use sqlx::{Error, Executor, PgConnection, Row as _, postgres::PgRow, query};
use tokio::{
    task::JoinSet,
    time::{Instant, timeout},
};

use crate::{
    database::Shared,
    row::Row,
    sql::{self, patiently},
};

const MAX_ROWS: i64 = 1000;
const MAX_BYTES: i64 = 8 << 20;
/// After this a pass starts no more messages, so that one long key does not hold up the others.
const SENDING: Duration = Duration::from_secs(1);
/// After this a pass goes on without a message's receipt, which a later pass records.
const WAITING: Duration = Duration::from_millis(500);
/// After this a message that is not confirmed has failed.
const CONFIRMING: Duration = Duration::from_secs(8);

/// A row that waits for a retry holds up the rest of its key, and nothing else.
const SELECT: &str = "SELECT * FROM (
    SELECT *, sum(octet_length(payload)) OVER (ORDER BY id) AS bytes FROM (
        SELECT id, key, broker, destination, envelope, payload,
            extract(epoch FROM now() - created_at)::float8 AS age
        FROM callboard_outbox
        WHERE app = $1 AND (retry_at IS NULL OR retry_at <= now()) AND (key IS NULL OR key NOT IN (
            SELECT key FROM callboard_outbox WHERE app = $1 AND retry_at > now() AND key IS NOT NULL))
        ORDER BY id LIMIT $2) oldest
    ) counted WHERE bytes - octet_length(payload) < $3 ORDER BY id";

const DELETE: &str = "DELETE FROM callboard_outbox WHERE app = $1 AND id = ANY ($2)";

/// The wait grows from 0.1 s to 29 s.
const POSTPONE: &str =
    "UPDATE callboard_outbox SET failures = failures + 1, last_error = failed.error,
        retry_at = clock_timestamp() + make_interval(secs => 0.1 * 1.5 ^ least(failures, 14))
    FROM unnest($2::bigint[], $3::text[]) AS failed (id, error)
    WHERE app = $1 AND callboard_outbox.id = failed.id";

/// Keeps every replica from a row and its key while its receipt may still come.
const RESERVE: &str =
    "UPDATE callboard_outbox SET retry_at = clock_timestamp() + make_interval(secs => $3)
    WHERE app = $1 AND id = ANY ($2)";

/// A row's id, and why it was not published if it was not.
type Sent = (i64, Result<(), String>);

/// The messages whose receipts no pass waits for.
pub(super) type Slow = JoinSet<Sent>;

pub(super) enum Passed {
    /// Nothing more can be sent just now.
    All,
    More,
    /// Another replica is passing.
    Locked,
}

struct Stored {
    id: i64,
    age: Duration,
    row: Row,
}

pub(super) async fn pass(
    connection: &mut PgConnection,
    app: &str,
    publisher: &Publisher,
    shared: &Arc<Shared>,
    slow: &mut Slow,
) -> Result<Passed, Error> {
    let Some(rows) = patiently(lock_and_read(connection, app)).await? else {
        patiently(connection.execute("ROLLBACK")).await?;
        return Ok(Passed::Locked);
    };
    let bytes = rows.last().map_or(Ok(0), |it| it.try_get("bytes"))?;
    let (count, is_full) = (
        rows.len(),
        rows.len() as i64 == MAX_ROWS || bytes >= MAX_BYTES,
    );
    let (mut chains, mut places) = (Vec::<Vec<Stored>>::new(), HashMap::new());
    for row in rows {
        let (stored, next) = (read(&row)?, chains.len());
        let place = stored
            .row
            .key
            .map_or(next, |key| *places.entry(key).or_insert(next));
        chains.resize_with(next.max(place + 1), Vec::new);
        chains[place].push(stored);
    }
    let began = Instant::now();
    let results = join_all(chains.into_iter().map(|it| send(it, publisher, began))).await;
    let (finished, unfinished): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    let earlier = Vec::from_iter(std::iter::from_fn(|| slow.try_join_next()).flatten());
    let has_earlier = !earlier.is_empty();
    let (mut sent, mut failed, mut errors, mut reserved) = (vec![], vec![], vec![], vec![]);
    for (id, result) in finished.into_iter().flatten().chain(earlier) {
        match result {
            Ok(()) => sent.push(id),
            Err(error) => (failed.push(id), errors.push(error)).0,
        }
    }
    for (id, sending) in unfinished.into_iter().flatten() {
        let shared = shared.clone();
        reserved.push(id);
        slow.spawn(async move {
            let result = sending.await;
            shared.committed.notify_one();
            (id, result)
        });
    }
    {
        let mut status = shared.status.lock();
        status.published += sent.len() as u64;
        status.failures += failed.len() as u64;
        if let Some(error) = errors.first().filter(|_| status.backlog.error.is_none()) {
            tracing::warn!(task = "postgres", "a message stays in the outbox: {error}");
            status.backlog.error = Some(error.clone());
            status.backlog.failing = failed.len() as i64;
        }
    }
    patiently(async {
        if !sent.is_empty() {
            connection
                .execute(query(DELETE).bind(app).bind(&sent))
                .await?;
        }
        if !failed.is_empty() {
            connection
                .execute(query(POSTPONE).bind(app).bind(&failed).bind(&errors))
                .await?;
        }
        if !reserved.is_empty() {
            let reserve = query(RESERVE).bind(app).bind(&reserved);
            connection
                .execute(reserve.bind(CONFIRMING.as_secs_f64()))
                .await?;
        }
        connection.execute("COMMIT").await
    })
    .await?;
    // While all is refused, there is no hurry.
    let has_moved = !sent.is_empty() || !reserved.is_empty();
    Ok(
        match has_moved && (is_full || has_earlier || sent.len() < count) {
            true => Passed::More,
            false => Passed::All,
        },
    )
}

/// The rows are read after the lock is taken, and so without those of the pass before.
async fn lock_and_read(
    connection: &mut PgConnection,
    app: &str,
) -> Result<Option<Vec<PgRow>>, Error> {
    let lock = format!(
        "BEGIN; SELECT pg_try_advisory_xact_lock('callboard_outbox'::regclass::oid::int, {})",
        key_hash(app.as_bytes()).get() >> 33
    );
    let lock = sql::run(connection, lock).await?;
    if !lock.first().ok_or(Error::RowNotFound)?.try_get(0)? {
        return Ok(None);
    }
    let select = query(SELECT).bind(app).bind(MAX_ROWS).bind(MAX_BYTES);
    select.fetch_all(connection).await.map(Some)
}

fn read(row: &PgRow) -> Result<Stored, Error> {
    Ok(Stored {
        id: row.try_get(0)?,
        row: Row {
            key: row.try_get(1)?,
            broker: row.try_get(2)?,
            destination: row.try_get(3)?,
            envelope: row.try_get(4)?,
            payload: row.try_get(5)?,
        },
        age: Duration::try_from_secs_f64(row.try_get(6)?).unwrap_or_default(),
    })
}

type Sending = BoxFuture<'static, Result<(), String>>;

/// Sends one key's rows up to the first that fails or is slow, which it gives apart.
async fn send(
    chain: Vec<Stored>,
    publisher: &Publisher,
    began: Instant,
) -> (Vec<Sent>, Option<(i64, Sending)>) {
    let mut sent = Vec::new();
    for Stored { id, age, row } in chain {
        let mut sending: Sending = Box::pin(publish(publisher.clone(), row, age));
        let Ok(result) = timeout(WAITING, &mut sending).await else {
            return (sent, Some((id, sending)));
        };
        let is_last = result.is_err() || began.elapsed() >= SENDING;
        sent.push((id, result));
        if is_last {
            break;
        }
    }
    (sent, None)
}

async fn publish(publisher: Publisher, row: Row, age: Duration) -> Result<(), String> {
    let destination = row.destination.clone();
    let sending = async { publisher.send_kept(row.open(&publisher, age)?).await };
    let late = |_| {
        Err(BrokerError::unavailable(format!(
            "no answer within {CONFIRMING:?}"
        )))
    };
    let result = timeout(CONFIRMING, sending).await.unwrap_or_else(late);
    let explain = |cause| one_line(&PublishError::new(&destination, cause).to_string(), 512);
    result.map(drop).map_err(explain)
}
