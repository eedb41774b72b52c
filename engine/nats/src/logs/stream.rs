//! The app's stream for logs and the one for channels, and what makes either unfit.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use async_nats::HeaderMap;
use bytes::Bytes;
use callboard_core::BrokerError;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::{sync::Mutex, time::timeout};

use crate::{
    StreamSettings,
    connection::{
        account::Account,
        api::{Api, ApiError, limit, texts},
        link::PATIENCE,
        streams,
        streams::{Content, nanos},
    },
    dead_letters::stream::{LetterStream, loses_letters},
    jetstream::seek::Ordered,
    subject,
};

/// How long a channel keeps a message, and the least that a listener is promised.
const CHANNEL_AGE: Duration = Duration::from_secs(30);
const MIN_CHANNEL_AGE: Duration = Duration::from_secs(10);
/// What is sent during an election gets no answer, and an owner must not wait long to try again.
const RECEIPT_WAIT: Duration = Duration::from_secs(2);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'/');
/// With the API's prefix and a reply subject, it must fit a protocol line of 4,096 bytes.
const MAX_NAME: usize = 2048;

pub(super) struct OwnStream {
    pub(super) api: Api,
    pub(super) name: String,
    content: Content,
    /// What a new stream stores. The permission for dead letters covers it.
    subjects: String,
    /// How the subjects begin, once the stream is known to exist.
    prefix: RefCell<Option<Rc<str>>>,
    /// Held while the stream is made, so that all partitions make it once.
    making: Mutex<()>,
    pub(super) max_message: Cell<usize>,
}

impl OwnStream {
    pub(super) fn new(letters: &LetterStream, content: Content) -> Self {
        let kind = if content == Content::Logs {
            "logs"
        } else {
            "channels"
        };
        let app = subject::token(&letters.api.instance.app);
        Self {
            api: letters.api.clone(),
            name: format!("CALLBOARD_{}_{app}", kind.to_uppercase()),
            content,
            subjects: format!("{}.>", letters.sibling_prefix(kind)),
            prefix: RefCell::default(),
            making: Mutex::new(()),
            max_message: Cell::new(usize::MAX),
        }
    }

    fn settings(&self) -> StreamSettings {
        match self.content {
            Content::Logs => StreamSettings::new(),
            _ => StreamSettings::new().max_age(CHANNEL_AGE),
        }
    }

    /// The subject of a log or a channel, or `None` if there is no stream.
    pub(super) async fn find(&self, name: &str) -> Result<Option<String>, BrokerError> {
        let name = match utf8_percent_encode(name, ESCAPED).to_string() {
            name if name.is_empty() => "%".to_owned(),
            name if name.len() <= MAX_NAME => name,
            _ => {
                return Err(
                    self.explain(BrokerError::invalid("the name is too long for a subject"))
                );
            }
        };
        if self.prefix.borrow().is_none() {
            let info = self.api.stream(&self.name).await;
            let Some(info) = info.map_err(|error| self.explain(error))? else {
                return Ok(None);
            };
            self.adopt(&info["config"])?;
        }
        Ok(self
            .prefix
            .borrow()
            .as_ref()
            .map(|it| format!("{it}{name}")))
    }

    /// The subject of a log or a channel. The stream is made if need be.
    pub(super) async fn provide(&self, name: &str) -> Result<String, BrokerError> {
        let waits = || self.explain(BrokerError::unavailable("it is still being made"));
        let turn = async || {
            timeout(PATIENCE, self.making.lock())
                .await
                .map_err(|_| waits())
        };
        let is_known = self.prefix.borrow().is_some();
        let _alone = match is_known {
            true => None,
            false => Some(self.api.patiently(turn).await?),
        };
        if let Some(subject) = self.find(name).await? {
            return Ok(subject);
        }
        let (subjects, settings) = ([&*self.subjects], self.settings());
        let made = streams::create(&self.api, &self.name, &subjects, &settings, self.content).await;
        made.map_err(|error| {
            BrokerError::from(error).context(format!("cannot create stream {}", self.name))
        })?;
        self.find(name).await?.ok_or_else(waits)
    }

    /// It may have been deleted, so the next use looks again.
    pub(super) fn doubt(&self) {
        self.prefix.take();
    }

    fn adopt(&self, config: &Value) -> Result<(), BrokerError> {
        let unfit = |fault: &str| {
            let remedy = format!("it {fault}; change that with `nats stream edit`");
            self.explain(BrokerError::refused(remedy))
        };
        let app = &*self.api.instance.app;
        if let Some(other) = config["metadata"][streams::APP]
            .as_str()
            .filter(|it| *it != app)
        {
            return Err(self.explain(BrokerError::refused(format!(
                "it has the logs of the app {other:?}; give {app:?} a name that differs from that \
                 in an ASCII letter, a digit or a hyphen"
            ))));
        }
        if let Some(fault) = self.fault(config) {
            return Err(unfit(fault));
        }
        // The stream's own come first, since it may be older than the server's domain.
        let stored = texts(&config["subjects"]);
        let ending = &self.subjects[self.subjects.rfind('~').unwrap_or(0)..];
        let is_covered = stored.iter().any(|it| subject::covers(it, &self.subjects));
        let subjects = (stored.into_iter().find(|it| it.ends_with(ending)))
            .or(is_covered.then_some(&self.subjects))
            .ok_or_else(|| unfit(&format!("lacks the subject {:?}", self.subjects)))?;
        let most = limit(config, "max_msg_size").map_or(usize::MAX, |it| it as usize);
        self.max_message.set(most);
        self.prefix
            .replace(Some(subjects.trim_end_matches('>').into()));
        Ok(())
    }

    fn fault(&self, config: &Value) -> Option<&'static str> {
        let (is_logs, age) = (self.content == Content::Logs, limit(config, "max_age"));
        match () {
            () if config["retention"] != "limits" => Some("does not have limits retention"),
            () if !config["subject_transform"].is_null() => Some("has a subject transform"),
            () if config["no_ack"] == true => Some("has no_ack"),
            () if config["sealed"] == true => Some("is sealed"),
            () if !is_logs => age
                .filter(|it| *it < nanos(MIN_CHANNEL_AGE))
                .map(|_| "has a max_age under ten seconds"),
            () if age.is_some() => Some("has a max_age, at which state would be lost"),
            () if config["deny_purge"] == true => Some("denies purges, which compaction needs"),
            () if config["persist_mode"] == "async" => Some("confirms what it has not written"),
            () => loses_letters(config),
        }
    }

    /// Stores a message, and returns its sequence.
    pub(super) async fn store(
        &self,
        subject: &str,
        headers: HeaderMap,
        payload: Bytes,
    ) -> Result<u64, ApiError> {
        // A large record gets the time that a slow link needs for it.
        let patience = RECEIPT_WAIT + Duration::from_micros(2 * payload.len() as u64);
        let receipt = match timeout(patience, self.api.request(subject, headers, payload)).await {
            Ok(Ok(receipt)) => receipt["seq"].as_u64().ok_or(ApiError::Unserved),
            Ok(Err(error)) => Err(error),
            Err(_) => Err(ApiError::Failed("it sent no receipt in time".to_owned())),
        };
        if matches!(receipt, Err(ApiError::Unserved | ApiError::Failed(_))) {
            self.doubt();
        }
        receipt.map_err(|error| match error {
            ApiError::Unserved => ApiError::Failed("it has no leader, or was deleted".to_owned()),
            error => error,
        })
    }

    pub(super) fn ordered(&self, subject: String) -> Ordered {
        Ordered::new(&self.api, &self.api.link, &self.name, vec![subject])
    }

    pub(super) fn explain(&self, error: impl Into<BrokerError>) -> BrokerError {
        error.into().context(format!("stream {}", self.name))
    }

    /// Why it could not be used, as far as that shows without writing.
    pub(super) async fn review(&self) -> Result<(), BrokerError> {
        let (api, name) = (&self.api, &self.name);
        if self.find("check").await?.is_none() {
            let (account, settings) = (Account::of(api).await, self.settings());
            if let Some(cause) = account
                .refuses_stream(name, &[&self.subjects], &settings)
                .await
            {
                return Err(
                    self.explain(BrokerError::refused(format!("it cannot be made: {cause}")))
                );
            }
        }
        if api.link.is_own {
            api.permits(&format!("STREAM.MSG.GET.{name}")).await?;
            self.ordered(self.any_subject()).rehearse().await?;
        }
        if api.link.is_own && self.content == Content::Logs {
            api.permits_purge(name, &self.any_subject()).await?;
        }
        Ok(())
    }

    pub(super) fn any_subject(&self) -> String {
        let known = self.prefix.borrow();
        let prefix = known
            .as_deref()
            .unwrap_or(self.subjects.trim_end_matches('>'));
        format!("{prefix}check")
    }
}
