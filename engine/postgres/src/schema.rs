//! The tables, and the check that a database has them.

use callboard_core::broker::{CheckReport, Depth};
use sqlx::{Error, PgConnection, query_as, query_scalar};

use crate::{
    Database,
    sql::{describe, is_outage, patiently},
};

/// The SQL that creates the inbox and the outbox, for the service's own migrations.
pub const SCHEMA: &str = include_str!("../schema-1.sql");

const FORMAT: &str = "callboard format 1";
const TIME: &str = "timestamp with time zone";

struct Table {
    name: &'static str,
    columns: &'static [(&'static str, &'static str)],
    /// How the definition of each index ends, and whether it must be unique.
    indexes: &'static [(&'static str, bool)],
    privileges: &'static [&'static str],
}

#[rustfmt::skip]
const TABLES: [Table; 2] = [
    Table {
        name: "callboard_inbox",
        columns: &[("app", "text"), ("subscription", "text"), ("message", "text"), ("handled_at", TIME)],
        indexes: &[("(app, subscription, message)", true), ("(app, handled_at)", false)],
        privileges: &["SELECT", "INSERT", "DELETE"],
    },
    Table {
        name: "callboard_outbox",
        columns: &[
            ("app", "text"), ("id", "bigint"), ("key", "bigint"), ("broker", "text"),
            ("destination", "text"), ("envelope", "text"), ("payload", "bytea"), ("created_at", TIME),
            ("added_at_commit", "boolean"), ("failures", "integer"), ("last_error", "text"), ("retry_at", TIME),
        ],
        indexes: &[("(app, id)", true), ("(app, retry_at) WHERE (retry_at IS NOT NULL)", false)],
        privileges: &["SELECT", "INSERT", "UPDATE", "DELETE"],
    },
];

pub(crate) async fn check(database: &Database, depth: Depth) -> CheckReport {
    let (mut report, label) = (CheckReport::default(), database.shared.label());
    let mut problems = Vec::new();
    if database.connections == 0 {
        problems.push("`connections` must be at least 1".to_owned());
    }
    if database.retention.is_zero() {
        problems.push("`keep_inbox_for` must be longer than zero".to_owned());
    }
    let examined = async {
        let mut connection = database.shared.connect().await?;
        patiently(examine(&mut connection, &mut problems)).await
    };
    match examined.await {
        Ok(()) => {}
        // The app starts and waits, as it would if the outage began a moment later.
        Err(error) if depth == Depth::Start && is_outage(&error) => {
            let cause = format!("{label} cannot be used: {}", describe(&error));
            database.shared.status.lock().set_outage(Some(cause));
        }
        Err(error) => problems.push(describe(&error)),
    }
    (report.general()).problems(problems.iter().map(|it| format!("{label}: {it}")));
    report
}

/// Adds what is wrong with the server or the tables to `problems`.
pub(crate) async fn examine(
    connection: &mut PgConnection,
    problems: &mut Vec<String>,
) -> Result<(), Error> {
    if connection
        .server_version_num()
        .is_some_and(|it| it < 140_000)
    {
        problems.push("it must be PostgreSQL 14 or later".to_owned());
    }
    let before = problems.len();
    for table in &TABLES {
        examine_table(connection, table, problems).await?;
    }
    let has_trigger = "SELECT EXISTS (SELECT FROM pg_trigger WHERE tgname = 'callboard_outbox_commit' \
        AND tgrelid = to_regclass('callboard_outbox') AND tginitdeferred AND tgenabled IN ('O', 'A'))";
    if problems.len() == before && !query_scalar(has_trigger).fetch_one(connection).await? {
        problems.push("the trigger callboard_outbox_commit is missing or disabled".to_owned());
    }
    Ok(())
}

async fn examine_table(
    connection: &mut PgConnection,
    table: &Table,
    problems: &mut Vec<String>,
) -> Result<(), Error> {
    type Found = (Option<String>, bool, Vec<String>, Vec<String>, Vec<String>);
    let found = query_as::<_, Found>(
        "SELECT obj_description(c.oid, 'pg_class'), relpersistence = 'p',
            ARRAY(SELECT attname || ' ' || format_type(atttypid, NULL) FROM pg_attribute
                WHERE attrelid = c.oid AND NOT attisdropped),
            ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = c.oid AND indisvalid),
            ARRAY(SELECT it FROM unnest($2::text[]) it WHERE NOT has_table_privilege(c.oid, it))
        FROM pg_class c WHERE c.oid = to_regclass($1)",
    );
    let (name, found) = (table.name, found.bind(table.name).bind(table.privileges));
    let Some((format, is_logged, columns, indexes, denied)) =
        found.fetch_optional(connection).await?
    else {
        problems.push(format!(
            "the table {name} is missing; add `callboard::postgres::SCHEMA` to your migrations"
        ));
        return Ok(());
    };
    // A dump may leave comments out, so only another format's is a problem.
    if let Some(format) = format.filter(|it| it.starts_with("callboard format") && it != FORMAT) {
        problems.push(format!(
            "{name} has {format:?}, and this release reads {FORMAT:?}"
        ));
        return Ok(());
    }
    if !is_logged {
        problems.push(format!("{name} is unlogged, so a crash would empty it"));
    }
    for (column, kind) in table.columns {
        if !columns.contains(&format!("{column} {kind}")) {
            problems.push(format!("{name} lacks the column `{column} {kind}`"));
        }
    }
    for (end, is_unique) in table.indexes {
        let fits =
            |it: &String| it.ends_with(end) && (!is_unique || it.starts_with("CREATE UNIQUE"));
        if !indexes.iter().any(fits) {
            let kind = if *is_unique {
                "primary key"
            } else {
                "index on"
            };
            problems.push(format!("{name} lacks its {kind} {end}"));
        }
    }
    if !denied.is_empty() {
        problems.push(format!(
            "the role needs GRANT {} ON {name}",
            denied.join(", ")
        ));
    }
    Ok(())
}
