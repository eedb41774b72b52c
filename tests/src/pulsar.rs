use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::SystemTime,
};

use bytes::Bytes;
use callboard::{Mount, prelude::*};
use futures_util::{SinkExt, StreamExt};
use prost::Message as _;
use pulsar::{
    Payload,
    message::{Codec, Message},
    proto::{self, BaseCommand, MessageMetadata, base_command::Type},
};
use serde_json::Value;
use test_brokers::Pulsar;
use tokio::{net::TcpStream, time::timeout};
use tokio_util::codec::Framed;

use crate::{Job, Letter, PATIENCE, Scripted, Step, eventually};

/// Entries sent before their receipts are read.
const WINDOW: usize = 256;

/// A topic or a partition on a real Pulsar broker. Each method makes its own connection, so it
/// works again after the broker restarts.
#[derive(Clone)]
pub struct Topic<'a> {
    pub broker: &'a Pulsar,
    /// `topic`, or `tenant/namespace/topic`.
    pub name: String,
}

impl Topic<'static> {
    /// A topic on the shared broker that no other test uses.
    pub fn fresh(prefix: &str) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let name = format!("{prefix}-{:04}", MADE.fetch_add(1, Relaxed));
        Self::on(Pulsar::shared(), name)
    }
}

impl<'a> Topic<'a> {
    /// The subscription of [`source`](Self::source).
    pub const WORKERS: &'static str = "workers";

    pub fn on(broker: &'a Pulsar, name: impl Into<String>) -> Self {
        let name = name.into();
        Self { broker, name }
    }

    /// The topic whose name is this one's and then `suffix`.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        Self::on(self.broker, format!("{}{suffix}", self.name))
    }

    pub fn partition(&self, index: u32) -> Self {
        self.with_suffix(&format!("-partition-{index}"))
    }

    /// Where the dead letters of [`source`](Self::source) go by default.
    pub fn dead(&self) -> Self {
        self.with_suffix("-workers-DLQ")
    }

    /// Where the long retries of [`source`](Self::source) wait.
    pub fn retries(&self) -> Self {
        self.with_suffix("-workers-RETRY")
    }

    /// The topic `jobs` of a new namespace, which has each of `policies`: a path and its value.
    pub fn in_namespace(broker: &'a Pulsar, namespace: &str, policies: &[(&str, &str)]) -> Self {
        let path = format!("/admin/v2/namespaces/public/{namespace}");
        assert!(broker.admin("PUT", &path, "{}").0 < 300);
        for (policy, value) in policies {
            let (status, answer) = broker.admin("POST", &format!("{path}/{policy}"), value);
            assert!(status < 300, "{policy}: {status} {answer}");
        }
        Self::on(broker, format!("public/{namespace}/jobs"))
    }

    pub fn source(&self) -> PulsarSubscription {
        PulsarSubscription::new(&self.name, Self::WORKERS)
    }

    /// Starts an app on this topic's broker.
    pub async fn run(
        &self,
        handler: &Scripted,
        source: PulsarSubscription,
        configure: impl FnOnce(&mut Mount),
    ) -> RunningApp {
        let broker = PulsarBroker::new(self.broker.url());
        let app = Engine::new(AppInfo::new("test", "1"))
            .with_broker(broker, |b| configure(b.include(handler.on(source))));
        app.start().await.unwrap()
    }

    fn path(&self, action: &str) -> String {
        let namespace = if self.name.contains('/') {
            ""
        } else {
            "public/default/"
        };
        format!("/admin/v2/persistent/{namespace}{}{action}", self.name)
    }

    /// An admin request about this topic, as in `("PUT", "/unload", "")`. It must succeed.
    #[track_caller]
    pub fn admin(&self, method: &str, action: &str, body: &str) {
        let (status, answer) = self.broker.admin(method, &self.path(action), body);
        assert!(status < 300, "{method} {action}: {status} {answer}");
    }

    /// What the admin API says of this topic at `action`; null if that is nothing.
    pub fn get(&self, action: &str) -> Value {
        let (status, answer) = self.broker.admin("GET", &self.path(action), "");
        assert!(status < 300, "{action}: {status} {answer}");
        serde_json::from_str(&answer).unwrap_or_default()
    }

    /// The broker's statistics; null if there is no such topic.
    pub fn stats(&self) -> Value {
        let path = self.path("/stats?getPreciseBacklog=true");
        match self.broker.admin("GET", &path, "") {
            (200, stats) => serde_json::from_str(&stats).unwrap(),
            (404, _) => Value::Null,
            other => panic!("{other:?}"),
        }
    }

    /// Waits until [`source`](Self::source) has exactly this many unacknowledged entries.
    pub async fn backlog_is(&self, entries: u64) {
        eventually(
            async || match self.broker.backlog(&self.name, Self::WORKERS) {
                backlog if backlog == entries => Ok(()),
                backlog => Err(format!("the backlog is {backlog}, not {entries}")),
            },
        )
        .await;
    }

    pub async fn send(&self, id: u64, steps: &[Step]) {
        self.send_with(&[], Job::bytes(id, steps)).await;
    }

    pub async fn send_with(&self, headers: &[(&str, &str)], payload: impl Into<Bytes>) {
        let properties = headers.iter().map(|(key, value)| proto::KeyValue {
            key: key.to_string(),
            value: value.to_string(),
        });
        let metadata = MessageMetadata {
            properties: properties.collect(),
            ..Default::default()
        };
        let data = payload.into().into();
        self.send_entries([Payload { metadata, data }]).await;
    }

    /// Sends jobs with the same steps, in producer batches of `per_entry`.
    pub async fn send_all(&self, ids: Range<u64>, steps: &[Step], per_entry: usize) {
        let payloads = ids.map(|id| Job::bytes(id, steps));
        self.send_payloads(payloads, per_entry).await;
    }

    /// Sends in producer batches of `per_entry`, or unbatched if that is 1.
    pub async fn send_payloads(&self, payloads: impl IntoIterator<Item = Bytes>, per_entry: usize) {
        let mut payloads = payloads.into_iter();
        let entries = std::iter::from_fn(|| {
            let members: Vec<_> = payloads.by_ref().take(per_entry).collect();
            let mut entry = Payload {
                metadata: MessageMetadata::default(),
                data: members.first()?.to_vec(),
            };
            if per_entry > 1 {
                entry.metadata.num_messages_in_batch = Some(members.len() as i32);
                entry.data = members.iter().flat_map(|it| batched(it, None)).collect();
            }
            Some(entry)
        });
        self.send_entries(entries).await;
    }

    /// Sends entries as they are, and returns once the broker has stored them all.
    pub async fn send_entries(&self, entries: impl IntoIterator<Item = Payload>) {
        let mut wire = Wire::connect(self).await;
        wire.send(Type::Producer, |it| {
            it.producer.get_or_insert_default().topic = self.name.clone();
        })
        .await;
        let success = wire.expect(Type::ProducerSuccess).await.command;
        let name = success.producer_success.unwrap().producer_name;
        let mut entries = entries.into_iter().zip(0..).peekable();
        while entries.peek().is_some() {
            let mut sent = 0;
            for (mut entry, sequence_id) in entries.by_ref().take(WINDOW) {
                let metadata = &mut entry.metadata;
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
                metadata.publish_time = now.as_millis() as u64;
                (metadata.producer_name, metadata.sequence_id) = (name.clone(), sequence_id);
                let mut message = command(Type::Send, |it| {
                    let send = it.send.get_or_insert_default();
                    send.sequence_id = sequence_id;
                    send.num_messages = metadata.num_messages_in_batch;
                });
                message.payload = Some(entry);
                wire.0.feed(message).await.unwrap();
                sent += 1;
            }
            wire.0.flush().await.unwrap();
            for _ in 0..sent {
                wire.expect(Type::SendReceipt).await;
            }
        }
    }

    /// The entries that this dead-letter topic's durable subscription keeps; none if there is no
    /// such topic. It acknowledges nothing.
    pub async fn kept(&self) -> Vec<Payload> {
        let (stats, subscription) = (self.stats(), PulsarSubscription::DEAD_LETTERS);
        if stats.is_null() {
            return Vec::new();
        }
        let count = stats["subscriptions"][subscription]["msgBacklog"].as_u64();
        let count = count.expect("a dead-letter topic has its subscription");
        let mut wire = Wire::connect(self).await;
        // A running app attaches for a moment now and then.
        eventually(async || {
            wire.send(Type::Subscribe, |it| {
                let subscribe = it.subscribe.get_or_insert_default();
                (subscribe.topic, subscribe.subscription) =
                    (self.name.clone(), subscription.into());
            })
            .await;
            let error = wire.next().await.unwrap().command.error;
            error.map_or(Ok(()), |it| Err(it.message))
        })
        .await;
        wire.send(Type::Flow, |it| {
            it.flow.get_or_insert_default().message_permits = count.max(1) as u32;
        })
        .await;
        let mut entries = Vec::new();
        for _ in 0..count {
            entries.extend(wire.expect(Type::Message).await.payload);
        }
        wire.send(Type::CloseConsumer, |it| {
            it.close_consumer.get_or_insert_default().request_id = 1;
        })
        .await;
        while wire.next().await.unwrap().command.r#type() != Type::Success {}
        entries
    }

    /// What [`kept`](Self::kept) gives, as letters.
    pub async fn letters(&self) -> Vec<Letter> {
        let letters = self.kept().await.into_iter().map(|entry| {
            let properties = entry.metadata.properties.into_iter();
            Letter {
                payload: entry.data.into(),
                headers: properties.map(|it| (it.key, it.value)).collect(),
            }
        });
        letters.collect()
    }
}

/// One message in the form that it has inside a batch.
pub fn batched(payload: &[u8], key: Option<&str>) -> Vec<u8> {
    let metadata = proto::SingleMessageMetadata {
        partition_key: key.map(str::to_owned),
        payload_size: payload.len() as i32,
        ..Default::default()
    };
    let metadata = metadata.encode_to_vec();
    [
        &(metadata.len() as u32).to_be_bytes()[..],
        &metadata,
        payload,
    ]
    .concat()
}

fn command(kind: Type, fill: impl FnOnce(&mut BaseCommand)) -> Message {
    let mut command = BaseCommand::default();
    command.set_type(kind);
    fill(&mut command);
    Message {
        command,
        payload: None,
    }
}

/// Either end of a Pulsar connection, through the `pulsar` crate's codec and not the engine's.
pub struct Wire(pub Framed<TcpStream, Codec>);

impl Wire {
    pub fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        Self(Framed::new(socket, Codec))
    }

    async fn connect(Topic { broker, name }: &Topic<'_>) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", broker.port())).await;
        let mut wire = Self::new(socket.unwrap());
        wire.send(Type::Connect, |it| {
            let connect = it.connect.get_or_insert_default();
            connect.protocol_version = Some(12);
            connect.auth_method_name = broker.token().map(|_| "token".to_owned());
            connect.auth_data = broker.token().map(Vec::from);
        })
        .await;
        wire.expect(Type::Connected).await;
        // The broker takes charge of a topic only when it is looked up.
        wire.send(Type::Lookup, |it| {
            it.lookup_topic.get_or_insert_default().topic = name.clone();
        })
        .await;
        wire.expect(Type::LookupResponse).await;
        wire
    }

    pub async fn send(&mut self, kind: Type, fill: impl FnOnce(&mut BaseCommand)) {
        // The next read shows a closed connection.
        let _ = self.0.send(command(kind, fill)).await;
    }

    /// The next frame that is not a ping, unless the connection ends.
    pub async fn next(&mut self) -> Option<Message> {
        loop {
            let message = self.0.next().await?.ok()?;
            if message.command.r#type() != Type::Ping {
                return Some(message);
            }
            self.send(Type::Pong, |it| it.pong = Some(proto::CommandPong {}))
                .await;
        }
    }

    async fn expect(&mut self, kind: Type) -> Message {
        let message = timeout(PATIENCE, self.next()).await.ok().flatten();
        let message = message.unwrap_or_else(|| panic!("the broker sent no {kind:?}"));
        let (error, send_error) = (&message.command.error, &message.command.send_error);
        assert_eq!(message.command.r#type(), kind, "{error:?} {send_error:?}");
        message
    }
}
