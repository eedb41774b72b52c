//! The app's logs and channels, each in a topic of its own.

mod chain;
mod channel;
mod cursor;
mod writer;

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use bytes::Bytes;
use callboard_core::{
    BrokerError,
    broker::{BrokerFuture, Heard, LogCursor, LogStore, LogWriter},
};
use futures_util::stream::LocalBoxStream;
use pulsar::proto::ServerError;

use self::{channel::Channel, cursor::Cursor, writer::Writer};
use crate::{
    client::{LogSettings, PulsarConnection},
    connection::link::Attachment,
    position::in_time,
    protocol::fault::{Fault, patiently},
    retention::{Content, provide},
    source::topic,
};

/// Room for an entry's metadata.
const RESERVE: usize = 1024;
const MAX_READABLE_NAME: usize = 100;

pub(crate) struct TopicLogs {
    connection: PulsarConnection,
    channels: RefCell<HashMap<String, Rc<Channel>>>,
}

/// The topic of a log or a channel.
#[derive(Clone)]
struct LogTopic {
    connection: PulsarConnection,
    name: String,
    /// The durable one that keeps its entries.
    subscription: String,
}

/// How the names of a source's logs and channels begin, or what they contain.
pub(crate) fn source_name(topic: &str, subscription: &str) -> String {
    format!("{}\t{subscription}\t", topic::full(topic))
}

/// The topic and the subscription for `name`.
///
/// A source's are beside its topic and named after its subscription, so they need no other
/// namespace's permissions and outlast a new name for the app.
fn locate(settings: &LogSettings, name: &str, suffix: &str) -> (String, String) {
    let of_source = || {
        let (before, rest) = name.split_once("persistent://")?;
        let (source, rest) = rest.split_once('\t')?;
        let (subscription, after) = rest.split_once('\t')?;
        let (namespace, local) = source.rsplit_once('/')?;
        let words = format!("{local} {subscription} {before} {after}");
        topic::check(source).ok()?;
        Some((namespace, subscription, words, name.to_owned()))
    };
    let (namespace, owner, words, identity) = of_source().unwrap_or_else(|| {
        let identity = format!("{}\0{name}", settings.app);
        (
            &settings.namespace,
            &settings.app,
            identity.clone(),
            identity,
        )
    });
    let words = words.split(|it: char| !it.is_ascii_alphanumeric());
    // The broker takes that word for the mark of a partition.
    let words = words.filter(|it| !it.is_empty() && *it != "partition");
    let mut readable = Vec::from_iter(words).join("-");
    readable.truncate(MAX_READABLE_NAME);
    // FNV-1a, which must never change.
    let hash = identity
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
    (
        format!("persistent://{namespace}/{readable}-{hash:016x}{suffix}"),
        format!("{owner}-callboard"),
    )
}

impl TopicLogs {
    pub(crate) fn new(connection: &PulsarConnection) -> Self {
        Self {
            connection: connection.clone(),
            channels: RefCell::default(),
        }
    }

    fn topic(&self, name: &str, suffix: &str) -> LogTopic {
        let (name, subscription) = locate(&self.connection.logs, name, suffix);
        LogTopic {
            connection: self.connection.clone(),
            name,
            subscription,
        }
    }

    fn channel(&self, name: &str) -> Rc<Channel> {
        let make = || Rc::new(Channel::new(self.topic(name, topic::CHANNEL)));
        let mut channels = self.channels.borrow_mut();
        channels.entry(name.to_owned()).or_insert_with(make).clone()
    }
}

impl LogTopic {
    /// Joins the durable subscription, on the first partition if the broker has made several.
    async fn join(&self, partition: &str) -> Result<Attachment, Fault> {
        let command = Content::Log.subscription(partition, &self.subscription);
        self.connection.subscribe_durably(&command).await
    }

    /// The partition in use if the topic exists, and its durable subscription if that does. It makes
    /// neither, which is for a writer to do.
    async fn find(&self) -> Result<Option<(String, Option<Attachment>)>, Fault> {
        let connection = &self.connection;
        let partitions = patiently(|| connection.lookup.existing_partitions(&self.name));
        let Some(partition) = partitions.await?.into_iter().next() else {
            return Ok(None);
        };
        let durable = match connection.try_name(&partition, &self.subscription).await {
            Err(fault) if fault.is_name_of_durable() => Some(self.join(&partition).await?),
            Err(fault) if fault.code == Some(ServerError::TopicNotFound) => return Ok(None),
            // That is another reader, which tries the name too.
            Err(fault) if fault.code != Some(ServerError::ConsumerBusy) => return Err(fault),
            _ => None,
        };
        Ok(Some((partition, durable)))
    }

    /// Both, which it makes if need be.
    async fn provide(&self) -> Result<(String, Attachment), Fault> {
        let provided = provide(
            &self.connection,
            &self.name,
            &self.subscription,
            Content::Log,
        );
        let partition = provided.await?.partitions.swap_remove(0);
        let durable = self.join(&partition).await?;
        Ok((partition, durable))
    }

    fn explain(&self, action: &str, fault: Fault) -> BrokerError {
        let name = topic::short(&self.name);
        fault.during(format_args!("{action} {name:?}")).into()
    }
}

impl LogStore for TopicLogs {
    fn max_record(&self) -> usize {
        (self.connection.logs.max_message_bytes).saturating_sub(RESERVE)
    }

    fn claim<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogWriter>> {
        Box::pin(async {
            let topic = self.topic(log, topic::LOG);
            match in_time(Writer::claim(&topic, self.max_record())).await {
                Ok(writer) => Ok(Box::new(writer) as _),
                Err(fault) => Err(topic.explain("claim", fault)),
            }
        })
    }

    fn read<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogCursor>> {
        Box::pin(async {
            let topic = self.topic(log, topic::LOG);
            match in_time(Cursor::open(&topic)).await {
                Ok(cursor) => Ok(Box::new(cursor) as _),
                Err(fault) => Err(topic.explain("read", fault)),
            }
        })
    }

    fn send<'a>(&'a self, channel: &'a str, payload: Bytes) -> BrokerFuture<'a, ()> {
        Box::pin(async { self.channel(channel).send(payload).await })
    }

    fn listen<'a>(
        &'a self,
        channel: &'a str,
        with_recent: bool,
    ) -> BrokerFuture<'a, LocalBoxStream<'static, Heard>> {
        Box::pin(channel::listen(
            self.topic(channel, topic::CHANNEL),
            with_recent,
        ))
    }
}
