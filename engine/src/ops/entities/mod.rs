//! An entity as one line of JSON: what `entity export` writes, and `entity import` reads.

#[cfg(feature = "macros")]
mod import;
mod tree;

use base64::prelude::*;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

#[cfg(feature = "macros")]
pub(super) use self::import::read_export;
use self::tree::Tree;
use crate::{
    Message, StoredEntity, StoredReminder,
    partitions::{entries, entries::Stored, positions::SourcePosition},
};

const FORMAT: u32 = 1;

/// Of `x` and `x_base64`, the first is there if the bytes are text.
#[derive(Default, Deserialize, Serialize)]
// A misspelt `state` must not be taken for none.
#[serde(
    deny_unknown_fields,
    expecting = "an entity, as `entity export` writes it"
)]
pub(super) struct Line {
    format: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Tree>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    #[serde(
        default,
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    state: Option<Tree>,
    /// There too, if `state` would not give the same bytes again.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_base64: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) reminders: Vec<Reminder>,
    /// Instead of an entity, where those of one partition stand in the source, in base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    position: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Reminder {
    name: String,
    due: String,
    subject: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    headers: Vec<(String, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
    /// Its Pulsar key and schema, as a log has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    details_base64: Option<String>,
}

fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Tree>, D::Error> {
    Tree::deserialize(deserializer).map(Some)
}

fn text_or_base64(bytes: &[u8]) -> (Option<String>, Option<String>) {
    match str::from_utf8(bytes) {
        Ok(text) => (Some(text.to_owned()), None),
        Err(_) => (None, Some(BASE64_STANDARD.encode(bytes))),
    }
}

/// A state as people read it, and as an import would then have it.
fn readable(state: &[u8]) -> Option<(Tree, Tree)> {
    let tree: Tree = rmp_serde::from_slice(state).ok()?;
    // It is as deep as in a line, since JSON's depth is limited.
    let [again] = serde_json::from_str::<[Tree; 1]>(&format!("[{}]", tree.to_json())).ok()?;
    Some((tree, again))
}

impl From<&StoredEntity> for Line {
    fn from(entity: &StoredEntity) -> Self {
        let (key, key_base64) = text_or_base64(&entity.key);
        let (state, again) = entity.state.as_deref().and_then(readable).unzip();
        let exact = again.map(|it| it.to_state());
        let inexact = entity
            .state
            .as_ref()
            .filter(|it| exact.as_ref() != Some(it));
        Self {
            format: Some(FORMAT),
            key: key.map(Tree::Text),
            key_base64,
            state,
            state_base64: inexact.map(|it| BASE64_STANDARD.encode(it)),
            reminders: entity.reminders.iter().map(Into::into).collect(),
            position: None,
        }
    }
}

impl From<&SourcePosition> for Line {
    fn from(position: &SourcePosition) -> Self {
        Self {
            format: Some(FORMAT),
            position: Some(BASE64_STANDARD.encode(entries::encode(position))),
            ..Self::default()
        }
    }
}

impl From<&StoredReminder> for Reminder {
    fn from(StoredReminder { name, due, message }: &StoredReminder) -> Self {
        let (payload, payload_base64) = text_or_base64(&message.payload);
        let details_base64 = message.details.clone().map(|details| {
            let mut bare = Message::new("", "");
            bare.details = Some(details);
            BASE64_STANDARD.encode(entries::encode(&Stored::from(&bare)))
        });
        Self {
            name: name.clone(),
            due: Timestamp::try_from(*due).unwrap_or_default().to_string(),
            subject: message.subject.to_string(),
            headers: Vec::from_iter(message.headers.iter().map(|it| (it.0.into(), it.1.into()))),
            payload,
            payload_base64,
            details_base64,
        }
    }
}

impl Line {
    #[cfg(feature = "macros")]
    pub(super) fn key_text(&self) -> String {
        match &self.key {
            Some(Tree::Text(key)) => key.clone(),
            _ => format!(
                "{} (base64)",
                self.key_base64.as_deref().unwrap_or_default()
            ),
        }
    }

    /// Its state, for people.
    pub(super) fn state_text(&self, is_indented: bool) -> String {
        match (&self.state, &self.state_base64) {
            (Some(state), _) if is_indented => {
                serde_json::to_string_pretty(state).unwrap_or_default()
            }
            (Some(state), _) => state.to_json(),
            (None, Some(state)) => format!("{state} (base64)"),
            (None, None) => "none yet".into(),
        }
    }
}
