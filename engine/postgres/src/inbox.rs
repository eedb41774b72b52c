//! The rows that say which messages have been handled.

use std::{collections::HashSet, time::Duration};

use callboard_core::{MAX_DELAY, Message};
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Error, Executor, PgConnection, Row, query};

use crate::{row::unique_id, sql};

/// Longer ids are hashed, since an index limits its keys.
const LONGEST: usize = 200;
/// How many rows one statement deletes.
pub(crate) const EXPIRED_AT_ONCE: u64 = 5000;

/// What the column `message` holds for it. This is part of the stored format.
pub(crate) fn name(message: &Message) -> String {
    let is_plain = |id: &str| id.len() <= LONGEST && id.bytes().all(|it| matches!(it, b' '..=b'~'));
    match message.id().filter(|it| !it.is_empty()) {
        Some(id) if is_plain(id) => format!("id:{id}"),
        Some(id) => {
            let mut name = "sha256:".to_owned();
            sql::push_hex(&mut name, &Sha256::digest(id));
            name
        }
        None => match message.position.id() {
            Some(position) => format!("at:{position}"),
            // Nothing tells its repeats, but the row still tells whether this call committed.
            None => format!("call:{}", unique_id()),
        },
    }
}

pub(crate) fn prepare(app: &str, subscription: &str) -> String {
    let (app, subscription) = (sql::text(app), sql::text(subscription));
    let insert = "INSERT INTO callboard_inbox (app, subscription, message)";
    format!(
        "PREPARE callboard_claim (text) AS {insert} VALUES ({app}, {subscription}, $1) \
         ON CONFLICT DO NOTHING; \
         PREPARE callboard_claim_all (text[]) AS {insert} SELECT {app}, {subscription}, unnest($1) \
         ON CONFLICT DO NOTHING RETURNING message;"
    )
}

/// Begins a transaction, adds a row for each of `names` that has none, and gives those names.
///
/// It waits for any other transaction that has added one of them, until that has ended.
pub(crate) async fn claim(
    connection: &mut PgConnection,
    names: &[String],
) -> Result<HashSet<String>, Error> {
    if let [name] = names {
        let sql = format!("BEGIN;EXECUTE callboard_claim({})", sql::text(name));
        let added = connection
            .execute(AssertSqlSafe(sql))
            .await?
            .rows_affected();
        return Ok((added > 0).then(|| name.clone()).into_iter().collect());
    }
    // In one order, so that two batches cannot deadlock.
    let mut names = Vec::from_iter(names.iter().map(|it| sql::text(it)));
    names.sort_unstable();
    let sql = format!(
        "BEGIN;EXECUTE callboard_claim_all(ARRAY[{}])",
        names.join(",")
    );
    let rows = sql::run(connection, sql).await?;
    rows.iter().map(|it| it.try_get(0)).collect()
}

/// Deletes some of the rows that are older than `retention`, and says how many.
pub(crate) async fn expire(
    connection: &mut PgConnection,
    app: &str,
    retention: Duration,
) -> Result<u64, Error> {
    let delete = query(
        "DELETE FROM callboard_inbox WHERE ctid = ANY (ARRAY(SELECT ctid FROM callboard_inbox
            WHERE app = $1 AND handled_at < now() - make_interval(secs => $2)
            ORDER BY handled_at LIMIT $3))",
    );
    // Dates do not go back as far as a `Duration` does.
    let seconds = retention.min(MAX_DELAY * 100).as_secs_f64();
    let delete = delete.bind(app).bind(seconds).bind(EXPIRED_AT_ONCE as i64);
    Ok(delete.execute(connection).await?.rows_affected())
}
