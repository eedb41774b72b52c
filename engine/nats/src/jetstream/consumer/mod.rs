//! A JetStream consumer at the server: making it, following it, and making it again.

pub(super) mod config;
pub(super) mod filters;
mod review;

use std::time::Duration;

use callboard_core::{BrokerError, broker::Plan};
use serde_json::{Value, json};

pub(super) use self::config::stored_subjects;
use self::config::{declared, set_start};
pub(crate) use self::{config::check, review::review};
use crate::{
    JetStreamSubject,
    connection::{
        api::{Api, ApiError, MAX_ACK_PENDING_TOO_HIGH, limit},
        streams::nanos,
    },
    source::Start,
};

/// How long the server keeps an unnamed consumer whose service died or lost its connection.
const ORPHAN_LIFE: Duration = Duration::from_secs(3600);
const CONSUMER_EXISTS: u64 = 10148;
/// A leader hears from its followers each second.
const FOLLOWER_SILENCE: Duration = Duration::from_secs(2);

pub(super) struct Consumer {
    pub(super) api: Api,
    pub(super) stream: String,
    pub(super) name: String,
    pub(super) is_durable: bool,
    /// The stream as it was when the consumer was last made or found. `Null` if this user may not look.
    pub(super) stream_info: Value,
    /// The consumer as the server last described it.
    pub(super) info: Value,
    /// The stream sequence up to which everything was settled when last read.
    pub(super) ack_floor: u64,
}

impl Consumer {
    /// Makes the consumer, or brings the declared settings of an existing one up to date.
    pub(super) async fn open(
        api: Api,
        source: &JetStreamSubject,
        siblings: &[Plan],
    ) -> Result<Self, BrokerError> {
        let stream_info = config::provide(&api, source, siblings).await?;
        let mut consumer = Self::new(api, source, stream_info);
        let mut existing = config::durable(&consumer.api, source).await?;
        if existing.is_none() {
            match consumer.create(source).await {
                // Another replica was first, and its filter must not be replaced unseen.
                Err(error) if error.is(CONSUMER_EXISTS) => {
                    let found = config::durable(&consumer.api, source).await?;
                    existing =
                        Some(found.ok_or_else(|| {
                            BrokerError::new(error.kind(), consumer.explain(&error))
                        })?);
                }
                made => {
                    made.map_err(|error| BrokerError::new(error.kind(), consumer.explain(&error)))?
                }
            }
        }
        if let Some(info) = existing {
            consumer.update(info, source).await?;
        }
        Ok(consumer)
    }

    pub(super) fn new(api: Api, source: &JetStreamSubject, stream_info: Value) -> Self {
        let unnamed = || format!("callboard-{:016x}", fastrand::u64(..));
        Self {
            api,
            stream: source.stream.clone(),
            name: source.durable.clone().unwrap_or_else(unnamed),
            is_durable: source.durable.is_some(),
            stream_info,
            info: Value::Null,
            ack_floor: 0,
        }
    }

    fn explain(&self, error: &ApiError) -> String {
        let (name, stream) = (&self.name, &self.stream);
        let is_queue = self.stream_info["config"]["retention"] == "workqueue";
        let advice = match is_queue && !self.is_durable {
            true => "; replicas and restarts share a work queue through `.durable(..)`",
            false => "",
        };
        format!("cannot set up consumer {name:?} of stream {stream:?}: {error}{advice}")
    }

    async fn create(&mut self, source: &JetStreamSubject) -> Result<(), ApiError> {
        let mut config = json!({
            "name": self.name,
            "ack_policy": "explicit",
            // The cap is the engine's, so that a letter that cannot be stored is not stranded.
            "max_deliver": -1,
            // A waiting retry holds one of these, so the default of 1,000 would soon stop fresh work.
            "max_ack_pending": i32::MAX,
        });
        filters::set(&mut config, &source.subjects);
        set_start(&mut config, source.start);
        if self.is_durable {
            config["durable_name"] = self.name.as_str().into();
        } else {
            config["inactive_threshold"] = nanos(self.orphan_life()).into();
            // Unasked, the server keeps an unnamed consumer on one node.
            config["num_replicas"] = self.stream_info["config"]["num_replicas"].clone();
        }
        for (field, value) in declared(source) {
            config[field] = value;
        }
        // Server, account and stream may each have a limit, and only a refusal tells it.
        loop {
            let refusal = match self.send("create", &config).await {
                Err(error)
                    if error.is(MAX_ACK_PENDING_TOO_HIGH) && source.max_ack_pending.is_none() =>
                {
                    error
                }
                done => return done,
            };
            let limit = refusal.max_ack_pending();
            match limit.filter(|limit| Some(*limit) < config["max_ack_pending"].as_u64()) {
                Some(limit) => config["max_ack_pending"] = limit.into(),
                None => return Err(refusal),
            }
        }
    }

    fn orphan_life(&self) -> Duration {
        let limit = self.stream_info["config"]["consumer_limits"]["inactive_threshold"].as_u64();
        limit
            .map_or(ORPHAN_LIFE, Duration::from_nanos)
            .min(ORPHAN_LIFE)
    }

    async fn update(&mut self, info: Value, source: &JetStreamSubject) -> Result<(), BrokerError> {
        self.learn(info);
        let update = config::update(&self.api, &self.stream_info, &self.info, source).await?;
        let (Some((config, changes)), name) = (update, self.name.clone()) else {
            return Ok(());
        };
        self.send("update", &config).await.map_err(|error| {
            BrokerError::from(error).context(format!("durable {name:?} cannot change {changes}"))
        })?;
        tracing::info!("durable {name:?} changed {changes}");
        Ok(())
    }

    fn create_operation(&self, config: &Value) -> String {
        filters::create_operation(&self.stream, &self.name, config)
    }

    async fn send(&mut self, action: &str, config: &Value) -> Result<(), ApiError> {
        let request = json!({ "stream_name": self.stream, "config": config, "action": action });
        let info = self
            .api
            .call(&self.create_operation(config), &request)
            .await?;
        self.learn(info);
        Ok(())
    }

    /// Says whether it is still the same consumer.
    pub(super) fn learn(&mut self, info: Value) -> bool {
        let is_same = is_same(&info, &self.info);
        self.info = info;
        // A consumer that has settled nothing yet may report zero, wherever it started.
        let delivered = self.info["delivered"]["stream_seq"]
            .as_u64()
            .filter(|_| self.unacknowledged() == 0);
        let start = self.limit("opt_start_seq").map(|start| start - 1);
        let floors = [
            self.info["ack_floor"]["stream_seq"].as_u64(),
            delivered,
            start,
            is_same.then_some(self.ack_floor),
        ];
        self.ack_floor = floors.into_iter().max().flatten().unwrap_or(0);
        is_same
    }

    /// Makes a deleted consumer again with the settings that it had. It starts after the last ack
    /// floor that was read, so that waiting retries return too. Says where that is.
    pub(super) async fn recreate(&mut self) -> Result<u64, BrokerError> {
        let stream = self.api.stream(&self.stream).await;
        let stream = stream?.ok_or_else(|| {
            BrokerError::refused(format!(
                "stream {:?} has been deleted; create it again",
                self.stream
            ))
        })?;
        let is_same_stream = is_same(&stream, &self.stream_info);
        // A work queue holds only what is unfinished, and allows no other start.
        let resumes = is_same_stream && stream["config"]["retention"] != "workqueue";
        let start = if resumes { self.ack_floor + 1 } else { 1 };

        let mut config = self.config().clone();
        set_start(&mut config, Start::Sequence(start));
        // If another replica gets there first this fails, and the next inquiry finds its consumer.
        self.send("create", &config).await?;
        self.stream_info = stream;
        Ok(start)
    }

    /// Only ever for a consumer that the engine named itself.
    pub(super) async fn delete(&self) {
        let _ = self
            .api
            .call(
                &format!("CONSUMER.DELETE.{}.{}", self.stream, self.name),
                &Value::Null,
            )
            .await;
    }

    pub(super) fn config(&self) -> &Value {
        &self.info["config"]
    }

    /// A numeric setting, unless it is absent or unlimited.
    pub(super) fn limit(&self, field: &str) -> Option<u64> {
        limit(self.config(), field)
    }

    pub(super) fn max_deliveries(&self) -> Option<u32> {
        Some(self.limit("max_deliver")?.try_into().unwrap_or(u32::MAX))
    }

    /// The least time that the server waits for an acknowledgement.
    pub(super) fn lease(&self) -> Duration {
        let backoff = self.config()["backoff"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_u64);
        backoff
            .chain(self.limit("ack_wait"))
            .min()
            .map_or(Duration::from_secs(30), Duration::from_nanos)
    }

    /// Messages that any replica holds, or that wait for a retry.
    pub(super) fn unacknowledged(&self) -> u64 {
        self.info["num_ack_pending"].as_u64().unwrap_or(0)
    }

    /// Messages that have never been delivered.
    pub(super) fn backlog(&self) -> u64 {
        self.info["num_pending"].as_u64().unwrap_or(0)
    }

    /// The last stream sequence that it has delivered or passed over.
    pub(super) fn delivered(&self) -> u64 {
        self.info["delivered"]["stream_seq"].as_u64().unwrap_or(0)
    }

    /// How many deliveries it has made, to all replicas.
    pub(super) fn deliveries(&self) -> u64 {
        self.info["delivered"]["consumer_seq"].as_u64().unwrap_or(0)
    }

    /// It changes when the consumer gets another leader.
    pub(super) fn leadership(&self) -> [Value; 2] {
        ["leader", "leader_since"].map(|it| self.info["cluster"][it].clone())
    }

    /// Whether it has a leader that most of its replicas follow. Without that nothing is delivered.
    pub(super) fn has_quorum(&self) -> bool {
        let cluster = &self.info["cluster"];
        let Some(followers) = cluster["replicas"].as_array() else {
            return true;
        };
        let is_heard = |it: &&Value| {
            it["offline"] != true && it["active"].as_u64() < Some(nanos(FOLLOWER_SILENCE))
        };
        cluster["leader"].is_string()
            && 2 * (1 + followers.iter().filter(is_heard).count()) > 1 + followers.len()
    }

    /// An operator's pause at the server, in words.
    pub(super) fn pause(&self) -> Option<String> {
        let (name, stream) = (&self.name, &self.stream);
        (self.info["paused"] == true).then(|| {
            let until = self.config()["pause_until"].as_str().unwrap_or_default();
            format!(
                "consumer {name:?} is paused at the server until {until}; \
                 `nats consumer resume {stream} {name}` ends that"
            )
        })
    }

    pub(super) fn pull_subject(&self) -> String {
        self.api
            .subject(&format!("CONSUMER.MSG.NEXT.{}.{}", self.stream, self.name))
    }

    /// How its acknowledgement subjects begin, in the form that every server takes.
    pub(super) fn ack_prefix(&self) -> String {
        format!("$JS.ACK.{}.{}.", self.stream, self.name)
    }

    /// Finds out whether this user may pull and acknowledge.
    pub(super) fn rehearse(
        &self,
        ack_prefix: &str,
    ) -> impl Future<Output = Result<(), BrokerError>> + use<> {
        let (link, pull) = (self.api.link.clone(), self.pull_subject());
        let ack_prefix = ack_prefix.to_owned();
        async move { link.rehearse(&pull, &ack_prefix).await }
    }
}

/// Whether two descriptions are of one stream or consumer. After its first restart, a 2.10 server
/// gives the time at which it stored one, which is a moment after it made it.
fn is_same(one: &Value, other: &Value) -> bool {
    let created = |it: &Value| it["created"].as_str()?.parse::<jiff::Timestamp>().ok();
    let apart = created(one)
        .zip(created(other))
        .map(|(a, b)| a.duration_since(b).unsigned_abs());
    apart.is_some_and(|it| it < Duration::from_millis(20))
}
