//! A broker that keeps messages, as seen by clients other than the engine.

use bytes::Bytes;
use callboard_tests::{Server, Topic};
use fastrand::Rng;
use serde_json::Value;
use test_brokers::{Nats, Proxy, Pulsar};

use crate::{Mode, cluster, jetstream, publisher::Publisher, service::SUBJECT};

pub enum Broker {
    JetStream(Box<Server>),
    Pulsar(Box<Pulsar>),
}

impl Broker {
    pub async fn jetstream() -> Self {
        Self::JetStream(Server::with_jobs().await.into())
    }

    pub async fn cluster() -> Self {
        Self::JetStream(cluster::start().await.into())
    }

    pub fn pulsar() -> Self {
        // What went to a silent link returns only when the keep-alive drops it: by default, after
        // up to a minute.
        let settings = ["keepAliveIntervalSeconds=10".to_owned()];
        Self::Pulsar(Pulsar::start(&settings).into())
    }

    pub fn mode(&self) -> Mode {
        match self {
            Self::JetStream(server) if server.nodes.len() > 1 => Mode::Cluster,
            Self::JetStream(_) => Mode::JetStream,
            Self::Pulsar(_) => Mode::Pulsar,
        }
    }

    /// The nodes, if there are several.
    pub fn as_cluster(&self) -> Option<&Server> {
        match self {
            Self::JetStream(server) if server.nodes.len() > 1 => Some(server),
            _ => None,
        }
    }

    /// A new proxy before each node, and the URL that names them all. A client stays behind them,
    /// since the nodes advertise no addresses and a standalone Pulsar keeps it on that URL.
    pub fn proxies(&self) -> (Vec<Proxy>, String) {
        let (scheme, ports) = match self {
            Self::JetStream(server) => ("nats", server.nodes.iter().map(Nats::port).collect()),
            Self::Pulsar(pulsar) => ("pulsar", vec![pulsar.port()]),
        };
        let proxies: Vec<_> = ports.into_iter().map(Proxy::start).collect();
        let url = |proxy: &Proxy| format!("{scheme}://127.0.0.1:{}", proxy.port());
        let urls: Vec<_> = proxies.iter().map(url).collect();
        (proxies, urls.join(","))
    }

    pub fn publisher(&self, dice: Rng) -> Publisher {
        match self {
            Self::JetStream(server) => Publisher::JetStream(server.client.clone()),
            Self::Pulsar(pulsar) => Publisher::Pulsar {
                port: pulsar.port(),
                wire: None,
                dice,
            },
        }
    }

    /// Kills one node, and returns once it is back.
    pub fn restart(&self, dice: &mut Rng) {
        match self {
            Self::JetStream(server) => server.nodes[dice.usize(..server.nodes.len())].restart(),
            Self::Pulsar(pulsar) => pulsar.restart(),
        }
    }

    /// Has Pulsar close every topic, as when they move to another broker.
    pub fn unload(&self) -> Result<(), String> {
        let Self::Pulsar(pulsar) = self else {
            return Err("this fault needs Pulsar".into());
        };
        let (_, list) = pulsar.admin("GET", "/admin/v2/persistent/public/default", "");
        let topics: Vec<String> = serde_json::from_str(&list).map_err(|_| list)?;
        for topic in topics {
            let path = format!("/admin/v2/{}/unload", topic.replace("://", "/"));
            match pulsar.admin("PUT", &path, "") {
                (204, _) => {}
                answer => return Err(format!("{path}: {answer:?}")),
            }
        }
        Ok(())
    }

    /// How many messages or entries are unacknowledged after `sent` messages, if it can say.
    pub async fn backlog(&self, sent: u64) -> Option<u64> {
        match self {
            Self::JetStream(server) => Some(jetstream::backlog(server, sent).await),
            Self::Pulsar(pulsar) => {
                let backlog =
                    |stats: Value| stats["subscriptions"][Topic::WORKERS]["msgBacklog"].as_u64();
                // In this order, since messages move from the first to the second.
                let topic = Topic::on(pulsar, SUBJECT);
                let fresh = backlog(topic.stats())?;
                match topic.retries().stats() {
                    Value::Null => Some(fresh),
                    stats => Some(fresh + backlog(stats)?),
                }
            }
        }
    }

    /// The payload of each dead letter. It panics if they cannot all be read.
    pub async fn letters(&self) -> Vec<Bytes> {
        match self {
            Self::JetStream(server) => jetstream::letters(server).await,
            Self::Pulsar(pulsar) => {
                let letters = Topic::on(pulsar, SUBJECT).dead().letters().await;
                letters.into_iter().map(|letter| letter.payload).collect()
            }
        }
    }
}
