//! The app's stream for delayed messages, and the consumer that its replicas share.

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{BrokerError, ErrorKind};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::held::FORMAT;
use crate::{
    Retention, StreamSettings,
    connection::{
        account::Account,
        api::{Api, ApiError, limit},
        streams::{self, Content, nanos},
    },
    dead_letters::stream::{LetterStream, loses_letters},
    subject,
};

const CONSUMER: &str = "relay";
/// How soon the messages that a killed replica had in hand go to another.
const ACK_WAIT: Duration = Duration::from_secs(10);
/// The server looks through all of them whenever one falls due.
const MAX_WAITING: u64 = 1_000_000;

pub(super) struct DelayStream {
    pub(super) api: Api,
    pub(super) name: String,
    pub(super) subject: Arc<str>,
    letters: Rc<LetterStream>,
    /// Held while it is made, so that a burst of messages makes it once.
    making: Mutex<()>,
    /// How long it keeps a message, once it is known to be fit.
    max_age: Cell<Option<Duration>>,
}

impl DelayStream {
    pub(super) fn new(letters: Rc<LetterStream>) -> Self {
        let app = subject::token(&letters.api.instance.app);
        Self {
            api: letters.api.awaiting_elections(),
            name: format!("CALLBOARD_DELAYED_{app}"),
            subject: format!("{}.{FORMAT}", letters.sibling_prefix("delayed")).into(),
            letters,
            making: Mutex::new(()),
            max_age: Cell::new(None),
        }
    }

    /// Makes the stream and its consumer if need be, and finds out whether this user could relay a
    /// message. Says whether that is news.
    pub(super) async fn provide(&self) -> Result<bool, BrokerError> {
        let _alone = self.making.lock().await;
        if self.max_age.get().is_some() {
            return Ok(false);
        }
        let provide = async {
            let config = self.find_or_make().await?;
            if let Some(fault) = fault(&config) {
                let cause = format!("it {fault}; change that, or remove the stream");
                return Err(BrokerError::refused(cause));
            }
            if self.api.consumer(&self.name, CONSUMER).await?.is_none() {
                self.create_consumer().await?;
            }
            self.rehearse().await?;
            Ok(limit(&config, "max_age").map_or(Duration::MAX, Duration::from_nanos))
        };
        let max_age = provide.await.map_err(|error| self.doubt(error))?;
        self.max_age.set(Some(max_age));
        Ok(true)
    }

    /// Its settings, or `Null` if it is new.
    async fn find_or_make(&self) -> Result<Value, ApiError> {
        if let Some(mut info) = self.api.stream(&self.name).await? {
            return Ok(info["config"].take());
        }
        // First, so that delays never take the account's last stream from the letters.
        let _ = self.letters.provide().await;
        let settings = StreamSettings {
            replicas: self.letters.settings.replicas,
            storage: self.letters.settings.storage,
            ..StreamSettings::new().retention(Retention::WorkQueue)
        };
        // Each message waits unacknowledged, and one past that limit would not be looked at.
        let allowed = Account::of(&self.api).await.limit("max_ack_pending");
        let content = Content::Delayed(allowed.unwrap_or(u64::MAX).min(MAX_WAITING));
        let subjects = format!("{}.>", self.letters.sibling_prefix("delayed"));
        streams::create(&self.api, &self.name, &[&subjects], &settings, content).await?;
        Ok(Value::Null)
    }

    pub(super) async fn create_consumer(&self) -> Result<(), ApiError> {
        let operation = format!("CONSUMER.CREATE.{}.{CONSUMER}", self.name);
        let mut most = i32::MAX as u64;
        loop {
            let config = json!({
                "durable_name": CONSUMER,
                "ack_policy": "explicit",
                "ack_wait": nanos(ACK_WAIT),
                "max_deliver": -1,
                "max_ack_pending": most,
            });
            let request = json!({ "stream_name": self.name, "config": config });
            let Err(refusal) = self.api.call(&operation, &request).await else {
                return Ok(());
            };
            let allowed = refusal.max_ack_pending().filter(|it| *it < most);
            most = allowed.ok_or(refusal)?;
        }
    }

    /// Unlike [`Api::consumer`], it never holds up start-up.
    pub(super) async fn consumer_info(&self) -> Result<Value, ApiError> {
        let subject = (self.api).subject(&format!("CONSUMER.INFO.{}.{CONSUMER}", self.name));
        (self.api.request(&subject, Default::default(), "".into())).await
    }

    pub(super) fn pull_subject(&self) -> String {
        (self.api).subject(&format!("CONSUMER.MSG.NEXT.{}.{CONSUMER}", self.name))
    }

    pub(super) async fn rehearse(&self) -> Result<(), BrokerError> {
        let acks = format!("$JS.ACK.{}.{CONSUMER}.", self.name);
        self.api.link.rehearse(&self.pull_subject(), &acks).await
    }

    pub(super) fn check_delay(&self, delay: Duration) -> Result<(), BrokerError> {
        match self.max_age.get().filter(|age| *age <= delay) {
            None => Ok(()),
            Some(age) => Err(self.doubt(BrokerError::refused(format!(
                "it would drop the message after {age:?}; raise its max_age"
            )))),
        }
    }

    /// Names the stream in an error, after which it is looked at again: it may be gone, or changed.
    pub(super) fn doubt(&self, error: BrokerError) -> BrokerError {
        if error.kind() != ErrorKind::Invalid {
            self.max_age.set(None);
        }
        error.context(format!("cannot delay it in stream {}", self.name))
    }
}

/// Why an existing stream would lose a message, or give one out again.
fn fault(config: &Value) -> Option<&'static str> {
    let is_queue = config.is_null() || config["retention"] == "workqueue";
    loses_letters(config).or((!is_queue).then_some("lacks work-queue retention"))
}
