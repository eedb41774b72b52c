//! What any replica may ask of an entity's owner, over a channel, and what it is answered.

use std::borrow::Cow;

use bytes::Bytes;
use callboard_core::{Message, key_hash};
use serde::{Deserialize, Serialize};

use super::entries::Stored;

/// On a message whose sender waits for the entity's reply: the subscription's mark and a token.
pub(crate) const ASK_HEADER: &str = "x-callboard-ask";
/// On a reminder: its entity's key in base64, so that its dead letter finds its way back.
pub(crate) const ENTITY_HEADER: &str = "x-callboard-entity";

pub(crate) fn requests_channel(source: &str) -> String {
    format!("{source} requests")
}

pub(crate) fn answers_channel(source: &str) -> String {
    format!("{source} answers")
}

/// The start of an [`ASK_HEADER`], since other subscriptions may read the same message.
pub(crate) fn ask_mark(source: &str) -> String {
    format!("{:016x} ", key_hash(source.as_bytes()))
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Request<'a> {
    pub(crate) token: u128,
    pub(crate) about: About<'a>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum About<'a> {
    /// The state of the entity with this key.
    State(Bytes),
    /// A dead letter that this entity is to run.
    Replay(Bytes, Letter<'a>),
    /// A partition, and the positions of purged letters that it may have noted.
    Purged(u32, Cow<'a, [String]>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Letter<'a> {
    pub(crate) position: String,
    pub(crate) message: Stored<'a>,
}

/// It leaves after the next commit, which proves that its sender still was the owner.
#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) token: u128,
    /// A state or a reply's payload, if there is one.
    pub(crate) result: Result<Option<Bytes>, String>,
}

impl Answer {
    pub(super) fn of(token: u128, reply: Result<Option<&Message>, &str>) -> Self {
        let result = reply.map(|it| it.map(|it| it.payload.clone()));
        let result = result.map_err(str::to_owned);
        Self { token, result }
    }
}
