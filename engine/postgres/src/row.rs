//! A message as a row of the outbox. This is a stored format.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroU64,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard_core::{
    BrokerError, Headers, MESSAGE_ID_HEADER, Message, Publisher, Schema, SchemaKind, key_hash,
    publish::Outgoing,
};
use serde::{Deserialize, Serialize};
use sqlx::{Error, PgConnection, query};

use crate::sql;

const INSERT: &str = "INSERT INTO callboard_outbox \
    (app, key, broker, destination, envelope, payload, added_at_commit)";

pub(crate) struct Row {
    /// Rows with the same one are published one after another.
    pub(crate) key: Option<i64>,
    pub(crate) broker: String,
    pub(crate) destination: String,
    pub(crate) envelope: String,
    pub(crate) payload: Vec<u8>,
}

/// All of a message but its destination and payload. Bytes are in base64.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Envelope {
    headers: Vec<(String, String)>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    stream: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    key_is_base64: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    ordering_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event_time: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema: Option<StoredSchema>,
}

#[derive(Serialize, Deserialize)]
struct StoredSchema {
    kind: i32,
    definition: String,
    properties: Vec<(String, String)>,
}

/// What orders a message that has no key of its own.
pub(crate) enum Fallback {
    /// On NATS its subject, and on Pulsar nothing.
    Subject,
    /// The key that its input had in the mount, if it had one.
    Input(Option<NonZeroU64>),
}

/// Text that no other call in any process gets.
pub(crate) fn unique_id() -> String {
    static PROCESS: LazyLock<String> = LazyLock::new(|| {
        let random = || RandomState::new().hash_one(std::process::id());
        format!("{:016x}{:08x}", random(), random() as u32)
    });
    static COUNT: AtomicU64 = AtomicU64::new(0);
    format!("{}-{}", *PROCESS, COUNT.fetch_add(1, Ordering::Relaxed))
}

pub(crate) fn prepare(app: &str) -> String {
    format!(
        "PREPARE callboard_add (bigint, text, text, text, bytea) AS {INSERT} \
         VALUES ({}, $1, $2, $3, $4, $5, true);",
        sql::text(app)
    )
}

impl Row {
    /// It refuses what the broker never could take, since nobody could be told later.
    pub(crate) fn new(
        publisher: &Publisher,
        mut outgoing: Outgoing,
        fallback: Fallback,
    ) -> Result<Self, BrokerError> {
        let carries_keys = publisher.carries_keys(&outgoing);
        let message = &mut outgoing.message;
        let own = message.details.as_mut().and_then(|it| {
            let key = it
                .ordering_key
                .as_deref()
                .or(it.key.as_ref().map(String::as_bytes));
            let hash = key.map(key_hash);
            if !carries_keys {
                (it.key, it.ordering_key) = (None, None);
            }
            hash
        });
        let key = own.or_else(|| match fallback {
            Fallback::Subject => (!carries_keys).then(|| key_hash(message.subject.as_bytes())),
            Fallback::Input(key) => key,
        });
        if message.id().is_none() {
            message.headers.append(MESSAGE_ID_HEADER, unique_id());
        }
        publisher.precheck(&outgoing)?;

        let Message {
            subject,
            payload,
            headers,
            details,
            ..
        } = outgoing.message;
        let details = details.unwrap_or_default();
        let envelope = Envelope {
            headers: Vec::from_iter(headers.into_iter().map(|(name, it)| (name.into(), it))),
            stream: outgoing.needs_stream,
            delay_ms: outgoing
                .delay
                .map(|it| it.as_nanos().div_ceil(1_000_000) as u64),
            key: details.key,
            key_is_base64: details.key_is_base64,
            ordering_key: details.ordering_key.map(|it| BASE64_STANDARD.encode(it)),
            event_time: details.event_time,
            schema: details.schema.map(|it| StoredSchema {
                kind: it.kind().code(),
                definition: BASE64_STANDARD.encode(it.definition()),
                properties: it.properties().to_vec(),
            }),
        };
        Ok(Self {
            key: key.map(|it| it.get().cast_signed()),
            broker: publisher.broker_name(outgoing.broker)?,
            destination: subject.to_string(),
            envelope: serde_json::to_string(&envelope).map_err(BrokerError::invalid)?,
            payload: payload.into(),
        })
    }

    /// The message to send, `age` after it was added.
    pub(crate) fn open(
        self,
        publisher: &Publisher,
        age: Duration,
    ) -> Result<Outgoing, BrokerError> {
        let damaged = |_| BrokerError::invalid("its envelope cannot be read");
        let decode = |text: String| BASE64_STANDARD.decode(text).map_err(drop).map_err(damaged);
        let it: Envelope = serde_json::from_str(&self.envelope)
            .map_err(drop)
            .map_err(damaged)?;
        let headers = Headers::from_iter(it.headers);
        let mut message = Message::new(self.destination, self.payload).with_headers(headers);
        if it.key.is_some() || it.ordering_key.is_some() || it.event_time.is_some() {
            let details = message.details_mut();
            (details.key, details.key_is_base64) = (it.key, it.key_is_base64);
            details.ordering_key = it.ordering_key.map(decode).transpose()?.map(Into::into);
            details.event_time = it.event_time;
        }
        if let Some(it) = it.schema {
            let (kind, definition) = (SchemaKind::from_code(it.kind), decode(it.definition)?);
            let schema = Schema::stored(kind, definition.into(), it.properties, None);
            message.details_mut().schema = Some(schema);
        }
        Ok(Outgoing {
            message,
            broker: publisher.broker_place(&self.broker)?,
            needs_stream: it.stream,
            is_awaited: true,
            is_reply: false,
            delay: it
                .delay_ms
                .map(|it| Duration::from_millis(it).saturating_sub(age)),
        })
    }

    /// Appends the statement that adds it on a handler's connection, just before `COMMIT`.
    pub(crate) fn push_statement(&self, sql: &mut String) {
        sql.push_str("EXECUTE callboard_add(");
        sql::push_number(sql, self.key);
        for text in [&self.broker, &self.destination, &self.envelope] {
            sql.push(',');
            sql::push_text(sql, text);
        }
        sql.push(',');
        sql::push_bytes(sql, &self.payload);
        sql.push_str(");");
    }

    /// Adds it on any connection.
    pub(crate) async fn insert(
        self,
        app: &str,
        connection: &mut PgConnection,
    ) -> Result<(), Error> {
        let sql = format!("{INSERT} VALUES ($1, $2, $3, $4, $5, $6, false)");
        let insert = query(sqlx::AssertSqlSafe(sql))
            .bind(app)
            .bind(self.key)
            .bind(self.broker);
        let insert = insert
            .bind(self.destination)
            .bind(self.envelope)
            .bind(self.payload);
        insert.execute(connection).await.map(drop)
    }
}
