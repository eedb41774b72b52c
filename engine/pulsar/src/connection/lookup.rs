//! Questions about topics: where one is served, how many partitions it has, which ones exist.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use pulsar::proto::{
    self, ServerError, base_command::Type, command_lookup_topic_response::LookupType,
};

use super::{
    dial::{Dialer, Route, Service},
    link::Link,
    pool::Pool,
};
use crate::{
    protocol::{fault::Fault, frame::command},
    source::topic,
};

const MAX_REDIRECTS: usize = 20;
/// A larger count is taken for a broken answer.
const MAX_PARTITIONS: usize = 1 << 16;

/// A `BaseCommand` that asks for a topic's partitions.
#[derive(prost::Message)]
struct PartitionsCommand {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(message, required, tag = "21")]
    question: PartitionsQuestion,
}

/// `CommandPartitionedTopicMetadata`, with a field that the `pulsar` crate lacks.
#[derive(prost::Message)]
struct PartitionsQuestion {
    #[prost(string, required, tag = "1")]
    topic: String,
    #[prost(uint64, required, tag = "2")]
    request_id: u64,
    #[prost(bool, required, tag = "6")]
    metadata_auto_creation_enabled: bool,
}

pub(crate) struct Lookup {
    /// These links carry no entries, so a full mailbox never holds them up.
    pub(crate) pool: Pool,
    /// The service's host that last answered.
    preferred: AtomicUsize,
    pub(super) schemas: super::schemas::Registry,
}

impl Lookup {
    pub(crate) fn new(dialer: Arc<Dialer>) -> Self {
        Self {
            preferred: fastrand::usize(..dialer.service.hosts.len()).into(),
            pool: Pool::new(dialer, None),
            schemas: Default::default(),
        }
    }

    /// A link to any host of the service's URL.
    pub(crate) async fn service(&self) -> Result<Arc<Link>, Fault> {
        let hosts = &self.pool.dialer.service.hosts;
        let first = self.preferred.load(Relaxed);
        let mut index = first;
        loop {
            let route = Route {
                host: hosts[index].clone(),
                behind: None,
            };
            let link = self.pool.link(&route).await;
            let next = (index + 1) % hosts.len();
            if link.is_ok() || next == first {
                self.preferred.store(index, Relaxed);
                return link;
            }
            index = next;
        }
    }

    /// The way to the broker that serves a topic. It makes no topic.
    pub(crate) async fn owner(&self, topic: &str) -> Result<Route, Fault> {
        let mut link = self.service().await?;
        let (proxy, mut authoritative) = (link.route.host.clone(), None);
        for _ in 0..MAX_REDIRECTS {
            let answer = link.request(|request_id| {
                command!(Lookup, lookup_topic: proto::CommandLookupTopic {
                    topic: topic.to_owned(),
                    request_id,
                    authoritative,
                    advertised_listener_name: self.pool.dialer.listener_name.clone(),
                    ..Default::default()
                })
            });
            let answer = answer.await?.lookup_topic_response.unwrap_or_default();
            let url = match self.pool.dialer.service.has_tls {
                true => answer.broker_service_url_tls(),
                false => answer.broker_service_url(),
            };
            let broker = Service::parse(url).ok().and_then(|mut it| it.hosts.pop());
            let broker = broker.ok_or_else(|| {
                Fault::connection("its broker has no address with the scheme of the service's URL")
            })?;
            let (host, behind) = match answer.proxy_through_service_url() {
                true => (proxy.clone(), Some(broker)),
                false => (broker, None),
            };
            let route = Route { host, behind };
            if answer.response() != LookupType::Redirect {
                return Ok(route);
            }
            authoritative = answer.authoritative;
            link = self.pool.link(&route).await?;
        }
        Err(Fault::connection("the brokers redirect in a circle"))
    }

    /// The full name of each partition of a topic, or its own if it has none. The broker may make
    /// a topic that does not exist.
    pub(crate) async fn partitions(&self, name: &str) -> Result<Vec<String>, Fault> {
        self.ask_for_partitions(name, true).await
    }

    /// The same, but none for a topic that does not exist, and it makes no topic.
    pub(crate) async fn existing_partitions(&self, name: &str) -> Result<Vec<String>, Fault> {
        match self.ask_for_partitions(name, false).await {
            Err(fault) if fault.code == Some(ServerError::TopicNotFound) => Ok(Vec::new()),
            answer => answer,
        }
    }

    /// Whether the broker would make a topic that does not exist. Asked about a partition, it says
    /// so without making anything.
    pub(crate) async fn would_make(&self, name: &str) -> Result<bool, Fault> {
        match self
            .ask(topic::partition(&topic::full(name), 0), true)
            .await
        {
            Err(fault) if fault.code == Some(ServerError::TopicNotFound) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    async fn ask_for_partitions(&self, name: &str, may_make: bool) -> Result<Vec<String>, Fault> {
        let name = topic::full(name);
        match topic::split(&name).1 {
            Some(_) => Ok(vec![name]),
            None => self.ask(name, may_make).await,
        }
    }

    async fn ask(&self, name: String, may_make: bool) -> Result<Vec<String>, Fault> {
        let answer = self
            .service()
            .await?
            .request(|request_id| PartitionsCommand {
                kind: Type::PartitionedMetadata.into(),
                question: PartitionsQuestion {
                    topic: name.clone(),
                    request_id,
                    metadata_auto_creation_enabled: may_make,
                },
            });
        let answer = answer.await?.partition_metadata_response;
        match answer.unwrap_or_default().partitions() {
            0 => Ok(vec![name]),
            count if count as usize > MAX_PARTITIONS => {
                Err(Fault::connection(format!("it has {count} partitions")))
            }
            count => Ok((0..count).map(|it| topic::partition(&name, it)).collect()),
        }
    }

    /// The full names of a namespace's persistent topics and partitions.
    pub(crate) async fn topics(&self, namespace: &str) -> Result<Vec<String>, Fault> {
        let question = |request_id| {
            command!(GetTopicsOfNamespace, get_topics_of_namespace: proto::CommandGetTopicsOfNamespace {
                namespace: namespace.to_owned(),
                request_id,
                ..Default::default()
            })
        };
        let answer = async { self.service().await?.request(question).await }.await;
        let answer = answer.map_err(|it| it.during(format_args!("list {namespace:?}")))?;
        let answer = answer.get_topics_of_namespace_response;
        Ok(answer.unwrap_or_default().topics)
    }
}
