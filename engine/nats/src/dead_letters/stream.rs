//! The app's default stream for dead letters, and what makes any stream unfit for them.

use std::cell::Cell;

use async_nats::HeaderMap;
use bytes::Bytes;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{
    StreamSettings,
    connection::{
        api::{Api, ApiError, limit, texts},
        streams,
        streams::Content,
    },
    subject,
};

pub(crate) struct LetterStream {
    pub(crate) api: Api,
    pub(crate) name: String,
    pub(crate) settings: StreamSettings,
    /// How its subjects begin. Domains of one account hear each other's messages, so in a domain
    /// the first of these names that too.
    prefixes: [String; 2],
    /// Held while the stream is made, so that a storm of letters makes it once.
    making: Mutex<()>,
    /// Which prefix it stores, once it is known to exist.
    found: Cell<Option<usize>>,
    /// Whether this user may not look at it.
    is_hidden: Cell<bool>,
}

/// Matches the subject that ends in `rest`, under either prefix.
pub(crate) fn pattern(rest: &str) -> String {
    format!("_CALLBOARD.dead.*.{rest}")
}

/// How the subject of a subscription's letters ends.
pub(crate) fn letters_of(subscription: &str) -> String {
    format!("letter.{}", subject::token(subscription))
}

/// Why a stream would confirm a letter and then lose it, or never confirm one.
pub(crate) fn loses_letters(config: &Value) -> Option<&'static str> {
    let has = |field| limit(config, field).is_some();
    match () {
        () if config["retention"] == "interest" => Some("has interest retention"),
        () if config["no_ack"] == true => Some("has no_ack"),
        () if has("max_msgs_per_subject") && config["discard_new_per_subject"] != true => {
            Some("drops old messages at its max_msgs_per_subject")
        }
        () if (has("max_msgs") || has("max_bytes")) && config["discard"] != "new" => {
            Some("drops old messages when it is full")
        }
        () => None,
    }
}

impl LetterStream {
    pub(crate) fn new(api: Api, domain: Option<&str>, settings: StreamSettings) -> Self {
        let app = subject::token(&api.instance.app);
        let domain = domain.map(|it| format!("@{}", subject::token(it)));
        let prefixes = [domain.unwrap_or_default(), String::new()];
        Self {
            api,
            name: format!("CALLBOARD_DEAD_{app}"),
            settings,
            prefixes: prefixes.map(|domain| format!("_CALLBOARD.dead.{app}{domain}")),
            making: Mutex::new(()),
            found: Cell::new(None),
            is_hidden: Cell::new(false),
        }
    }

    /// How the subjects of another stream of the app's begin, which the same permission covers.
    pub(crate) fn sibling_prefix(&self, name: &str) -> String {
        format!("{}~{name}", self.prefixes[0])
    }

    /// What a new stream stores.
    pub(crate) fn subjects(&self) -> String {
        format!("{}.>", self.prefixes[0])
    }

    /// Where a message goes once the stream is there.
    pub(crate) fn subject(&self, rest: &str) -> String {
        format!("{}.{rest}", self.prefixes[self.found.get().unwrap_or(0)])
    }

    /// Stores a message, and returns its sequence. The stream is made if need be.
    pub(crate) async fn keep(
        &self,
        rest: &str,
        headers: HeaderMap,
        payload: Bytes,
    ) -> Result<u64, ApiError> {
        let is_seen = self.provide().await?;
        let send = async || {
            self.api
                .request(&self.subject(rest), headers.clone(), payload.clone())
                .await
        };
        let mut receipt = send().await;
        if !is_seen && matches!(receipt, Err(ApiError::Unserved | ApiError::Denied(_))) {
            self.found.set(Some(1));
            receipt = send().await;
        }
        let sequence = receipt.and_then(|it| it["seq"].as_u64().ok_or(ApiError::Unserved));
        if matches!(sequence, Err(ApiError::Unserved | ApiError::Failed(_))) {
            // It may have been deleted.
            self.found.set(None);
        }
        sequence
    }

    /// Makes the stream if need be. Says whether its subjects are known, and not guessed.
    pub(crate) async fn provide(&self) -> Result<bool, ApiError> {
        let _alone = self.making.lock().await;
        if self.found.get().is_some() {
            return Ok(!self.is_hidden.get());
        }
        let info = self.api.stream(&self.name).await;
        self.is_hidden
            .set(info.as_ref().is_err_and(ApiError::is_denied));
        let prefix = match info {
            Ok(Some(info)) => self.adopt(&info["config"]).await?,
            Ok(None) => {
                let (name, subjects) = (&self.name, self.subjects());
                streams::create(
                    &self.api,
                    name,
                    &[&subjects],
                    &self.settings,
                    Content::Letters,
                )
                .await?;
                0
            }
            // An operator may have made it for a user who may only publish.
            Err(error) if error.is_denied() => 0,
            Err(error) => return Err(error),
        };
        self.found.set(Some(prefix));
        Ok(!self.is_hidden.get())
    }

    /// What is wrong with an existing stream of this name.
    pub(crate) fn fault(&self, config: &Value) -> Option<&'static str> {
        let has_prefix = (0..2).any(|prefix| self.stores(config, prefix));
        loses_letters(config)
            .or((!config["subject_transform"].is_null()).then_some("has a subject transform"))
            .or((!has_prefix).then_some("lacks the subjects of this app's letters"))
    }

    fn stores(&self, config: &Value, prefix: usize) -> bool {
        let needed = format!("{}.>", self.prefixes[prefix]);
        texts(&config["subjects"])
            .iter()
            .any(|it| subject::covers(it, &needed))
    }

    /// Says which prefix an existing stream stores. One that was made without its domain gets that.
    async fn adopt(&self, config: &Value) -> Result<usize, ApiError> {
        if let Some(fault) = self.fault(config) {
            return Err(ApiError::Failed(format!(
                "it {fault}; change that with `nats stream edit`"
            )));
        }
        if self.stores(config, 0) {
            return Ok(0);
        }
        let (mut wider, own) = (config.clone(), self.subjects());
        wider["subjects"] = [texts(&config["subjects"]), vec![&own]].concat().into();
        match self
            .api
            .call(&format!("STREAM.UPDATE.{}", self.name), &wider)
            .await
        {
            Ok(_) => Ok(0),
            Err(error @ (ApiError::Denied(_) | ApiError::Refused(..))) => {
                tracing::warn!(
                    "cannot add {own:?} to stream {}, so other JetStream domains may store this one's letters too: {error}",
                    self.name
                );
                Ok(1)
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn explain(&self, error: &ApiError) -> String {
        format!("stream {}: {error}", self.name)
    }
}
