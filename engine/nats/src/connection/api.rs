//! JetStream's request API.
//!
//! Configurations stay JSON, so that an update sends back every field it read, also those that
//! this release has never heard of.

use std::{fmt, rc::Rc, time::Duration};

use async_nats::{HeaderMap, StatusCode, client::traits::Publisher, message::OutboundMessage};
use bytes::Bytes;
use callboard_core::{BrokerError, ErrorKind, broker::AppInstance};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::link::{Link, PATIENCE};

pub(crate) const CONSUMER_NOT_FOUND: u64 = 10014;
const NO_MESSAGE_FOUND: u64 = 10037;
const NOT_ENABLED_FOR_ACCOUNT: u64 = 10039;
pub(crate) const MESSAGE_TOO_LARGE: u64 = 10054;
const STREAM_NAME_IN_USE: u64 = 10058;
pub(crate) const STREAM_NOT_FOUND: u64 = 10059;
const NOT_ENABLED: u64 = 10076;
pub(crate) const MAX_ACK_PENDING_TOO_HIGH: u64 = 10121;
/// "Not now": no leader, not the leader, an offline stream, and too many requests.
pub(crate) const UNAVAILABLE: [u64; 4] = [10008, 10009, 10118, 10167];
/// Why a receipt with sequence 0 is none. A 2.10 cluster gives that for an id which it has seen and not stored.
pub(crate) const UNSTORED_ID: &str = "the stream has not stored it, and takes no other message with \
    its id until its duplicate window has passed";
/// How long a stream may be without a leader. An election starts within 9 s, and after a split vote
/// so does the next.
pub(crate) const ELECTION: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) link: Rc<Link>,
    pub(crate) instance: Rc<AppInstance>,
    prefix: Rc<str>,
    reach: Reach,
    awaits_elections: bool,
}

/// Whose JetStream it is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Local,
    Domain,
    Imported,
}

#[derive(Debug)]
pub(crate) enum ApiError {
    /// Nothing listens on the subject.
    Unserved,
    /// This user may not ask that.
    Denied(String),
    /// The server said no, with this code and text.
    Refused(u64, String),
    /// There was no usable answer.
    Failed(String),
}

impl ApiError {
    fn failed(cause: impl fmt::Display) -> Self {
        Self::Failed(cause.to_string())
    }

    pub(crate) fn is(&self, code: u64) -> bool {
        matches!(self, Self::Refused(its, _) if *its == code)
    }

    /// The highest `max_ack_pending`, if that is what was refused.
    pub(crate) fn max_ack_pending(&self) -> Option<u64> {
        let Self::Refused(MAX_ACK_PENDING_TOO_HIGH, text) = self else {
            return None;
        };
        text.split(' ').find_map(|word| word.parse().ok())
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Denied(_) => ErrorKind::Denied,
            _ if self.is_lasting() => ErrorKind::Refused,
            _ => ErrorKind::Unavailable,
        }
    }

    pub(crate) fn is_denied(&self) -> bool {
        matches!(self, Self::Denied(_))
    }

    /// Whether asking again would get the same answer.
    pub(crate) fn is_lasting(&self) -> bool {
        self.is_denied() || matches!(self, Self::Refused(code, _) if !UNAVAILABLE.contains(code))
    }

    /// Whether this account has no JetStream here.
    pub(crate) fn is_absent(&self) -> bool {
        matches!(
            self,
            Self::Unserved | Self::Refused(NOT_ENABLED | NOT_ENABLED_FOR_ACCOUNT, _)
        )
    }
}

impl From<ApiError> for BrokerError {
    fn from(error: ApiError) -> Self {
        Self::new(error.kind(), error)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unserved => {
                f.write_str("JetStream does not answer; is it enabled (`nats-server -js`)?")
            }
            Self::Refused(code, text) => write!(f, "{text} (JetStream error {code})"),
            Self::Denied(text) | Self::Failed(text) => f.write_str(text),
        }
    }
}

impl Api {
    pub(crate) fn new(link: Rc<Link>, instance: Rc<AppInstance>, domain: Option<&str>) -> Self {
        let (prefix, reach) = match domain {
            Some(domain) => (format!("$JS.{domain}.API"), Reach::Domain),
            None => ("$JS.API".to_owned(), Reach::Local),
        };
        Self {
            link,
            instance,
            prefix: prefix.into(),
            reach,
            awaits_elections: false,
        }
    }

    /// The API of another account, as this one imports it.
    pub(crate) fn imported(&self, prefix: &str) -> Self {
        Self {
            prefix: prefix.into(),
            reach: Reach::Imported,
            ..self.clone()
        }
    }

    /// The same API, through another connection.
    pub(crate) fn through(&self, link: Rc<Link>) -> Self {
        Self {
            link,
            ..self.clone()
        }
    }

    /// The same API, where each [call](Self::call) waits for an election. While a node is down,
    /// every stream and consumer that is made may need one of its own.
    pub(crate) fn awaiting_elections(&self) -> Self {
        Self {
            awaits_elections: true,
            ..self.clone()
        }
    }

    pub(crate) fn is_imported(&self) -> bool {
        self.reach == Reach::Imported
    }

    /// Whether there are signs of another JetStream, whose streams this one does not list.
    pub(crate) fn is_one_of_several(&self) -> bool {
        self.reach != Reach::Local || self.link.client.server_info().domain.is_some()
    }

    pub(crate) fn subject(&self, operation: &str) -> String {
        format!("{}.{operation}", self.prefix)
    }

    /// Calls an operation such as `STREAM.INFO.ORDERS`. `Value::Null` is no body. During start-up
    /// it waits for a JetStream that is not ready.
    pub(crate) async fn call(&self, operation: &str, body: &Value) -> Result<Value, ApiError> {
        let body = Bytes::from(match body {
            Value::Null => String::new(),
            body => body.to_string(),
        });
        let subject = self.subject(operation);
        let attempt = async || loop {
            match self.request(&subject, HeaderMap::new(), body.clone()).await {
                Err(ApiError::Unserved) if self.is_imported() => {
                    return Err(ApiError::Denied(format!(
                        "nothing answers on {subject:?}; export that to this account, and import it"
                    )));
                }
                Err(error) if self.is_passing(&error) && self.instance.wait.pause(&error).await => {
                }
                answer => return answer,
            }
        };
        match self.awaits_elections && self.link.has_peers.get() {
            true => self.outlast_election(attempt).await,
            false => attempt().await,
        }
    }

    /// Repeats `attempt` for as long as an election may take.
    pub(crate) async fn outlast_election<T>(
        &self,
        attempt: impl AsyncFn() -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let start = Instant::now();
        loop {
            match attempt().await {
                Err(error) if self.is_passing(&error) && start.elapsed() < ELECTION => {
                    sleep(Duration::from_millis(250)).await;
                }
                result => return result,
            }
        }
    }

    /// During start-up, repeats `work` for as long as the broker is waited for.
    pub(crate) async fn patiently<T>(
        &self,
        mut work: impl AsyncFnMut() -> Result<T, BrokerError>,
    ) -> Result<T, BrokerError> {
        loop {
            match work().await {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && self.is_expected()
                        && self.instance.wait.pause(&error).await => {}
                done => return done,
            }
        }
    }

    /// Whether there should be a JetStream to answer.
    pub(crate) fn is_expected(&self) -> bool {
        self.reach != Reach::Local || self.link.client.server_info().jetstream
    }

    fn is_passing(&self, error: &ApiError) -> bool {
        match error {
            ApiError::Denied(_) => false,
            ApiError::Refused(code, _) => UNAVAILABLE.contains(code),
            ApiError::Unserved => self.link.has_peers.get() && self.is_expected(),
            ApiError::Failed(_) => !self.link.is_up() || self.is_expected(),
        }
    }

    /// Sends a request that JetStream answers in JSON: an operation, or a message for a stream.
    pub(crate) async fn request(
        &self,
        subject: &str,
        headers: HeaderMap,
        payload: Bytes,
    ) -> Result<Value, ApiError> {
        let link = &self.link;
        if !link.is_up() {
            return Err(ApiError::failed(link.down()));
        }
        let (mut refusals, connection) = (link.refusals(), link.connection());
        let ask = async {
            let mut inbox = link.answers.inbox().await.map_err(ApiError::failed)?;
            let request = OutboundMessage {
                subject: subject.into(),
                reply: Some(inbox.reply_subject(0)),
                headers: Some(headers).filter(|it| !it.is_empty()),
                payload,
            };
            let sent = link.client.publish_message(request).await;
            sent.map_err(ApiError::failed)?;
            let needed = [subject, &inbox.pattern];
            loop {
                let answer = tokio::select! {
                    biased;
                    Some((_, answer)) = inbox.arrivals.recv() => *answer,
                    () = link.replaced(connection) => return Err(ApiError::failed(link.down())),
                    cause = refusals.of_any(&needed) => return Err(ApiError::Denied(cause.to_string())),
                };
                if answer.status == Some(StatusCode::NO_RESPONDERS) {
                    return Err(ApiError::Unserved);
                }
                // A plain subscriber of the subject may answer too.
                if let Ok(answer) = serde_json::from_slice::<Value>(&answer.payload)
                    && ["type", "stream", "error"]
                        .iter()
                        .any(|it| !answer[it].is_null())
                {
                    return Ok(answer);
                }
            }
        };
        let late = |_| ApiError::Failed(format!("JetStream did not answer within {PATIENCE:?}"));
        let answer = timeout(PATIENCE, ask).await.map_err(late)??;
        match answer.get("error") {
            Some(error) => {
                let text = error["description"].as_str().unwrap_or_default().to_owned();
                Err(ApiError::Refused(
                    error["err_code"].as_u64().unwrap_or(0),
                    text,
                ))
            }
            None if answer["duplicate"] == true && answer["seq"] == 0 => {
                Err(ApiError::failed(UNSTORED_ID))
            }
            None => Ok(answer),
        }
    }

    /// Whether this user may call `operation`, which must only read, or need a body to change anything.
    /// That rules out deletes and purges: the server may take an unreadable body for none.
    pub(crate) async fn permits(&self, operation: &str) -> Result<(), BrokerError> {
        self.permits_with(operation, "{?".into()).await
    }

    /// Whether this user may purge `stream`. The server refuses `seq` beside `keep`, and one that did
    /// not would find nothing on the subject `unused`.
    pub(crate) async fn permits_purge(
        &self,
        stream: &str,
        unused: &str,
    ) -> Result<(), BrokerError> {
        let body = json!({ "filter": unused, "seq": 1, "keep": 1 }).to_string();
        self.permits_with(&format!("STREAM.PURGE.{stream}"), body.into())
            .await
    }

    async fn permits_with(&self, operation: &str, body: Bytes) -> Result<(), BrokerError> {
        let subject = self.subject(operation);
        match self.request(&subject, HeaderMap::new(), body).await {
            Ok(_) | Err(ApiError::Refused(..)) => Ok(()),
            Err(error) => Err(BrokerError::from(error).context(subject)),
        }
    }

    /// Calls an operation, and takes the error `missing` for `None`.
    async fn find(
        &self,
        operation: &str,
        body: &Value,
        missing: u64,
    ) -> Result<Option<Value>, ApiError> {
        match self.call(operation, body).await {
            Err(error) if error.is(missing) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// `None` if there is no such stream.
    pub(crate) async fn stream(&self, name: &str) -> Result<Option<Value>, ApiError> {
        let operation = format!("STREAM.INFO.{name}");
        self.find(&operation, &Value::Null, STREAM_NOT_FOUND).await
    }

    /// `None` if the stream has no such consumer.
    pub(crate) async fn consumer(
        &self,
        stream: &str,
        name: &str,
    ) -> Result<Option<Value>, ApiError> {
        let operation = format!("CONSUMER.INFO.{stream}.{name}");
        self.find(&operation, &Value::Null, CONSUMER_NOT_FOUND)
            .await
    }

    /// The first message on `subject` from `sequence` on.
    pub(crate) async fn message(
        &self,
        stream: &str,
        subject: &str,
        sequence: u64,
    ) -> Result<Option<Value>, ApiError> {
        let operation = format!("STREAM.MSG.GET.{stream}");
        let request = json!({ "seq": sequence, "next_by_subj": subject });
        self.find(&operation, &request, NO_MESSAGE_FOUND).await
    }

    /// The last message on `subject`.
    pub(crate) async fn last_message(
        &self,
        stream: &str,
        subject: &str,
    ) -> Result<Option<Value>, ApiError> {
        let (operation, request) = (
            format!("STREAM.MSG.GET.{stream}"),
            json!({ "last_by_subj": subject }),
        );
        self.find(&operation, &request, NO_MESSAGE_FOUND).await
    }

    /// How many messages a stream has on each subject that matches `filter`.
    pub(crate) async fn counts(
        &self,
        stream: &str,
        filter: &str,
    ) -> Result<Map<String, Value>, ApiError> {
        let request = json!({ "subjects_filter": filter });
        let info = self
            .call(&format!("STREAM.INFO.{stream}"), &request)
            .await?;
        let counts = info["state"]["subjects"].as_object();
        Ok(counts.cloned().unwrap_or_default())
    }

    /// The name of the stream that stores `subject`, if one does.
    pub(crate) async fn stream_of(&self, subject: &str) -> Result<Option<String>, ApiError> {
        match self
            .call("STREAM.NAMES", &json!({ "subject": subject }))
            .await
        {
            Err(error) if error.is_absent() && !self.is_passing(&error) => Ok(None),
            answer => Ok(answer?["streams"][0].as_str().map(str::to_owned)),
        }
    }

    /// The name and the description of the stream that stores `subject`, if one does.
    pub(crate) async fn stream_for(
        &self,
        subject: &str,
    ) -> Result<Option<(String, Value)>, ApiError> {
        let Some(name) = self.stream_of(subject).await? else {
            return Ok(None);
        };
        Ok(self.stream(&name).await?.map(|info| (name, info)))
    }

    /// Another replica making the same stream first is no error.
    pub(crate) async fn create_stream(
        &self,
        name: &str,
        mut config: Value,
    ) -> Result<(), ApiError> {
        config["name"] = name.into();
        match self.call(&format!("STREAM.CREATE.{name}"), &config).await {
            Err(error) if !error.is(STREAM_NAME_IN_USE) => Err(error),
            _ => Ok(()),
        }
    }
}

/// A numeric setting, unless it is absent or unlimited.
pub(crate) fn limit(config: &Value, field: &str) -> Option<u64> {
    config[field].as_u64().filter(|limit| *limit > 0)
}

/// The texts in a list that may be absent.
pub(crate) fn texts(list: &Value) -> Vec<&str> {
    let items = list.as_array().into_iter().flatten();
    items.filter_map(Value::as_str).collect()
}
