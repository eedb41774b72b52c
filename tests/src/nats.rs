use std::ops::Deref;

use async_nats::{
    Client, ConnectOptions, HeaderMap, Request,
    jetstream::{
        self, consumer,
        context::GetStreamErrorKind,
        stream::{self, RawMessageErrorKind},
    },
};
use bytes::Bytes;
use callboard::{Mounts, prelude::*};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tempfile::TempDir;
use test_brokers::Nats;
use tokio::time::timeout;

use crate::{Job, Letter, PATIENCE, Step, eventually, ms};

/// A real NATS server or cluster, a client of the test's own, and a state folder for the app named `test`.
pub struct Server {
    pub nodes: Vec<Nats>,
    pub client: Client,
    pub jetstream: jetstream::Context,
    pub state: TempDir,
}

impl Server {
    pub const DEFAULT_STORE: &str = "CALLBOARD_DEAD_test";

    pub async fn start() -> Self {
        Self::on(Nats::start()).await
    }

    pub async fn on(nats: Nats) -> Self {
        Self::on_all(vec![nats]).await
    }

    pub async fn on_all(nodes: Vec<Nats>) -> Self {
        Self::with_options(nodes, ConnectOptions::new()).await
    }

    /// The test's own client signs in with `options`.
    pub async fn with_options(nodes: Vec<Nats>, options: ConnectOptions) -> Self {
        let urls: Vec<_> = nodes.iter().map(Nats::url).collect();
        let client = options.connect(urls).await.unwrap();
        Self {
            jetstream: jetstream::new(client.clone()),
            client,
            nodes,
            state: TempDir::new().unwrap(),
        }
    }

    /// Three nodes, with a replicated stream for [`jobs`](Self::jobs).
    pub async fn cluster() -> Self {
        Self::on_all(Nats::cluster(3)).await.and_jobs().await
    }

    /// A server with [`jobs`](Self::jobs) where the test's own client may do anything, and a broker
    /// for a user who has `permissions`.
    pub async fn restricted(permissions: &str) -> (Self, NatsBroker) {
        let users = format!(
            "[{{ user: admin, password: x }}, {{ user: app, password: x, permissions: {permissions} }}]"
        );
        let config = format!("authorization {{ users: {users} }}\nno_auth_user: admin");
        let server = Self::on(Nats::with_config(&config)).await.and_jobs().await;
        let broker = server.broker_as("app");
        (server, broker)
    }

    /// For a user whose password is `x`.
    pub fn broker_as(&self, user: &str) -> NatsBroker {
        NatsBroker::new(format!("nats://{user}:x@127.0.0.1:{}", self.port()))
    }

    /// Makes the durable that [`jobs`](Self::jobs) names, as an operator would.
    pub async fn add_workers(&self, mut config: Value) {
        (config["durable_name"], config["ack_policy"]) = ("workers".into(), "explicit".into());
        let request = json!({ "stream_name": "JOBS", "config": config });
        self.api("CONSUMER.CREATE.JOBS.workers", request).await;
    }

    /// Returns once a stream has the job.
    pub async fn store(&self, subject: &str, id: u64, steps: &[Step]) {
        eventually(async || {
            let sent = self
                .jetstream
                .publish(subject.to_owned(), Job::bytes(id, steps));
            let receipt = sent.await.map_err(|error| error.to_string())?;
            receipt.await.map_err(|error| error.to_string())
        })
        .await;
    }

    /// Waits until a stream has had this many messages.
    pub async fn filled(&self, stream: &str, count: u64) {
        eventually(async || {
            let state = self.stream(stream).await.cached_info().state.clone();
            (state.last_sequence >= count)
                .then_some(())
                .ok_or(format!("{state:?}"))
        })
        .await;
    }

    /// The address of every node.
    pub fn url(&self) -> String {
        let urls: Vec<_> = self.nodes.iter().map(Nats::url).collect();
        urls.join(",")
    }

    /// The node that leads the consumer of [`jobs`](Self::jobs).
    pub async fn leader(&self) -> &Nats {
        let leader = |info: &consumer::Info| info.cluster.clone()?.leader;
        let name = leader(&self.workers(|info| leader(info).is_some()).await);
        let mut nodes = self.nodes.iter();
        nodes.find(|it| Some(it.name()) == name.as_deref()).unwrap()
    }

    /// The node that leads a stream.
    pub async fn leader_of(&self, stream: &str) -> &Nats {
        eventually(async || {
            let info = self
                .api(&format!("STREAM.INFO.{stream}"), Value::Null)
                .await;
            let leads = |it: &&Nats| info["cluster"]["leader"] == it.name();
            self.nodes.iter().find(leads).ok_or(info.to_string())
        })
        .await
    }

    /// Calls an operation of JetStream's API, such as `STREAM.INFO.JOBS`, until it succeeds.
    pub async fn api(&self, operation: &str, body: Value) -> Value {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        eventually(async || {
            let request = Request::new()
                .payload(body.clone().into())
                .timeout(Some(ms(2000)));
            let answer = self
                .client
                .send_request(format!("$JS.API.{operation}"), request);
            let answer = answer.await.map_err(|error| error.to_string())?;
            let answer: Value = serde_json::from_slice(&answer.payload).unwrap();
            match answer.get("error") {
                Some(error) => Err(format!("{operation}: {error}")),
                None => Ok(answer),
            }
        })
        .await
    }

    /// Makes a stream from its JSON configuration, with a replica on each node unless that says otherwise.
    pub async fn create_stream(&self, name: &str, mut config: Value) {
        config["name"] = name.into();
        if config["num_replicas"].is_null() {
            config["num_replicas"] = self.nodes.len().into();
        }
        self.api(&format!("STREAM.CREATE.{name}"), config).await;
    }

    /// A server with the stream that [`jobs`](Self::jobs) reads.
    pub async fn with_jobs() -> Self {
        Self::start().await.and_jobs().await
    }

    pub async fn and_jobs(self) -> Self {
        self.add_stream("JOBS", "jobs").await;
        self
    }

    pub fn jobs() -> JetStreamSubject {
        JetStreamSubject::new("jobs", "JOBS").durable("workers")
    }

    pub fn engine(&self) -> Engine {
        Engine::new(AppInfo::new("test", "1")).state_dir(self.state.path())
    }

    pub fn app(&self, mount: impl FnOnce(&mut Mounts<()>)) -> Engine {
        self.engine()
            .with_broker(NatsBroker::new(self.url()), mount)
    }

    pub async fn run(&self, mount: impl FnOnce(&mut Mounts<()>)) -> RunningApp {
        self.app(mount).start().await.unwrap()
    }

    pub async fn add_stream(&self, name: &str, subject: &str) -> stream::Stream {
        self.create_stream(name, json!({ "subjects": [subject] }))
            .await;
        self.stream(name).await
    }

    /// A stream that exists, with its settings and state as they are now in `cached_info`.
    pub async fn stream(&self, name: &str) -> stream::Stream {
        let stream = async || self.jetstream.get_stream(name).await;
        eventually(async || stream().await.map_err(|error| error.to_string())).await
    }

    /// Returns once the server has the message.
    pub async fn send_with(
        &self,
        subject: &str,
        headers: &[(&str, &str)],
        payload: impl Into<Bytes>,
    ) {
        let mut map = HeaderMap::new();
        headers
            .iter()
            .for_each(|(name, value)| map.append(*name, *value));
        self.client
            .publish_with_headers(subject.to_owned(), map, payload.into())
            .await
            .unwrap();
        self.round_trip().await;
    }

    pub async fn send(&self, subject: &str, id: u64, steps: &[Step]) {
        self.send_with(subject, &[], Job::bytes(id, steps)).await;
    }

    pub async fn send_all(&self, subject: &str, ids: std::ops::Range<u64>, steps: &[Step]) {
        for id in ids {
            self.client
                .publish(subject.to_owned(), Job::bytes(id, steps))
                .await
                .unwrap();
            if id % 2000 == 1999 {
                self.round_trip().await;
            }
        }
        self.round_trip().await;
    }

    pub async fn round_trip(&self) {
        eventually(async || {
            match self
                .client
                .request(self.client.new_inbox(), "".into())
                .await
            {
                Err(error) if error.kind() == async_nats::RequestErrorKind::NoResponders => Ok(()),
                other => Err(format!("{other:?}")),
            }
        })
        .await;
    }

    /// Changes the durable `workers`, as an operator would.
    pub async fn change_workers(&self, change: impl FnOnce(&mut consumer::Config)) {
        let mut config = self.workers(|_| true).await.config;
        change(&mut config);
        self.stream("JOBS")
            .await
            .update_consumer(config)
            .await
            .unwrap();
    }

    /// Waits until an app has asked about a consumer this often. It asks again only once it has an answer.
    pub async fn await_inquiries(&self, count: usize) {
        let inquiries = self.client.subscribe("$JS.API.CONSUMER.INFO.>").await;
        let asked = inquiries.unwrap().take(count).count();
        timeout(PATIENCE, asked).await.expect("no app asks");
    }

    /// Returns once this client's node knows of all that was subscribed to on the others. A route
    /// keeps its order, so it is enough to see a later subscription from each.
    pub async fn await_interest(&self) {
        for node in self.nodes.iter().filter(|_| self.nodes.len() > 1) {
            let other = async_nats::connect(node.url()).await.unwrap();
            let inbox = other.new_inbox();
            let mut marks = other.subscribe(inbox.clone()).await.unwrap();
            eventually(async || {
                self.client.publish(inbox.clone(), "".into()).await.unwrap();
                let mark = tokio::time::timeout(ms(20), marks.next()).await;
                mark.map_err(|_| format!("nothing reaches {}", node.name()))
            })
            .await;
        }
    }

    /// The consumer that [`jobs`](Self::jobs) names, once it satisfies `is_met`.
    pub async fn workers(&self, is_met: impl Fn(&consumer::Info) -> bool) -> consumer::Info {
        eventually(async || {
            let stream = self
                .jetstream
                .get_stream_no_info("JOBS")
                .await
                .map_err(|error| error.to_string())?;
            let info = stream
                .consumer_info("workers")
                .await
                .map_err(|error| error.to_string())?;
            if is_met(&info) {
                Ok(info)
            } else {
                Err(format!("{info:#?}"))
            }
        })
        .await
    }

    /// Waits until the first `count` messages of the stream are settled.
    pub async fn settled(&self, count: u64) -> consumer::Info {
        self.workers(|info| info.delivered.stream_sequence >= count && info.num_ack_pending == 0)
            .await
    }

    /// The messages that a stream holds; none if it does not exist.
    pub async fn stored(&self, stream: &str) -> Vec<Letter> {
        eventually(async || self.try_stored(stream).await).await
    }

    async fn try_stored(&self, stream: &str) -> Result<Vec<Letter>, String> {
        let stream = match self
            .jetstream
            .get_stream(stream)
            .await
            .map_err(|it| it.kind())
        {
            Ok(stream) => stream,
            Err(GetStreamErrorKind::JetStream(error)) if error.code() == 404 => {
                return Ok(Vec::new());
            }
            Err(error) => {
                return Err(error.to_string());
            }
        };
        let stream::Info { state, cluster, .. } = stream.cached_info();
        // A replica that has not heard of the leader yet answers too, with what it has so far.
        if cluster.as_ref().is_some_and(|it| it.leader.is_none()) {
            return Err(format!("no leader: {cluster:?}"));
        }
        let mut letters = Vec::new();
        for sequence in state.first_sequence.max(1)..=state.last_sequence {
            let message = match stream.get_raw_message(sequence).await {
                Ok(message) => message,
                Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => {
                    continue;
                }
                Err(error) => {
                    return Err(error.to_string());
                }
            };
            let headers = message
                .headers
                .iter()
                .flat_map(|(name, values)| values.iter().map(|it| (name.to_string(), it.as_str())));
            letters.push(Letter {
                headers: headers.collect(),
                payload: message.payload,
            });
        }
        Ok(letters)
    }

    /// Waits until a stream holds at least `count` dead letters.
    pub async fn letters(&self, stream: &str, count: usize) -> Vec<Letter> {
        eventually(async || {
            let mut letters = self.stored(stream).await;
            letters.retain(|letter| !letter.fact("cause").is_empty());
            if letters.len() >= count {
                Ok(letters)
            } else {
                Err(format!("{} of {count} letters", letters.len()))
            }
        })
        .await
    }
}

impl Deref for Server {
    type Target = Nats;

    fn deref(&self) -> &Nats {
        &self.nodes[0]
    }
}
