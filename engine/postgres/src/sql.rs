//! Values in the text of a query, and what an error says about its connection.
//!
//! sqlx sends several statements in one round trip only as text, so those have no bound values.

use std::{fmt::Write, time::Duration};

use sqlx::{AssertSqlSafe, Error, Executor, PgConnection, postgres::PgRow};

/// How long the database may take over what should be quick, before it counts as away.
const PATIENCE: Duration = Duration::from_secs(10);

/// Appends `value` as a string constant, which reads the same under any server setting.
pub(crate) fn push_text(sql: &mut String, value: &str) {
    sql.push_str("E'");
    for it in value.chars() {
        match it {
            '\'' | '\\' => sql.extend([it, it]),
            // It would end the query. The server refuses it in this form.
            '\0' => sql.push_str("\\000"),
            _ => sql.push(it),
        }
    }
    sql.push('\'');
}

pub(crate) fn text(value: &str) -> String {
    let mut sql = String::new();
    push_text(&mut sql, value);
    sql
}

pub(crate) fn push_bytes(sql: &mut String, value: &[u8]) {
    sql.push_str("E'\\\\x");
    push_hex(sql, value);
    sql.push('\'');
}

pub(crate) fn push_hex(text: &mut String, value: &[u8]) {
    let digit = |it: u8| char::from(b"0123456789abcdef"[usize::from(it)]);
    text.reserve(value.len() * 2);
    text.extend(value.iter().flat_map(|it| [digit(it >> 4), digit(it & 15)]));
}

pub(crate) fn push_number(sql: &mut String, value: Option<i64>) {
    let _ = match value {
        Some(value) => write!(sql, "'{value}'"),
        None => write!(sql, "NULL"),
    };
}

/// Runs statements that this crate has put together, in one round trip.
pub(crate) async fn run(connection: &mut PgConnection, sql: String) -> Result<Vec<PgRow>, Error> {
    connection.fetch_all(AssertSqlSafe(sql)).await
}

/// `work`, or an error after [`PATIENCE`].
pub(crate) async fn patiently<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    within(PATIENCE, work).await
}

pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    (tokio::time::timeout(limit, work).await).unwrap_or_else(|_| Err(silence()))
}

pub(crate) fn silence() -> Error {
    Error::Io(std::io::ErrorKind::TimedOut.into())
}

pub(crate) fn is_silence(error: &Error) -> bool {
    matches!(error, Error::Io(it) if it.kind() == std::io::ErrorKind::TimedOut)
}

/// Whether the server sent `error` with an SQLSTATE that begins with one of `codes`.
pub(crate) fn has_code(error: &Error, codes: &[&str]) -> bool {
    let code = error.as_database_error().and_then(|it| it.code());
    code.is_some_and(|code| codes.iter().any(|it| code.starts_with(it)))
}

/// Whether `error` comes from the state of the server or the network, and not from a statement.
pub(crate) fn is_outage(error: &Error) -> bool {
    // Connection, read-only, resources, shutdown, and the server's own I/O.
    matches!(error, Error::Io(_) | Error::Protocol(_))
        || has_code(error, &["08", "25006", "53", "57P", "58"])
}

/// sqlx's own text ends in a line of the server's source code, which reads as one of the user's SQL.
pub(crate) fn describe(error: &Error) -> String {
    match error {
        Error::Database(it) => format!("the server says: {}", it.message()),
        Error::Configuration(it) => it.to_string(),
        Error::Tls(it) if it.to_string().contains("without TLS") => {
            "it needs TLS; add sqlx 0.9 to your manifest with a feature such as `tls-rustls`"
                .to_owned()
        }
        _ => error.to_string(),
    }
}
