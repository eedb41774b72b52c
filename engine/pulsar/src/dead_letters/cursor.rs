//! Dead letters in a topic, for listing and replay.
//!
//! Only the topic's durable subscription knows which letters are left, so they are read through it.
//! Reading it exclusively keeps their order, and keeps a second replay away.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use callboard_core::{
    BrokerError, ErrorKind, Headers,
    broker::{BrokerFuture, BrokerSource, Found, LetterCursor, Plan, Signature},
};
use pulsar::proto::{ServerError, command_subscribe::InitialPosition};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::JAVA_HEADERS;
use crate::{
    PulsarSubscription, SubscriptionType,
    client::PulsarConnection,
    connection::{
        link::{Attachment, Incoming},
        lookup::Lookup,
        pool::Pool,
    },
    consumer::subscriber::{Subscriber, stats},
    protocol::{
        chunks::Chunks,
        entry::{Entry, EntryId, Origin},
        fault::{Fault, patiently, pause},
        frame,
        frame::Arrival,
    },
    source::{Topics, topic},
};

/// Entries asked for at once.
const PERMITS: u32 = 64;
/// How often a subscription that another reader holds is tried, over a few seconds.
const TRIES: u32 = 6;
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// A letter can be larger than its mount's `max_message_bytes`, which may be why it is one.
const MIN_LETTER_BYTES: usize = 128 << 20;

pub(crate) struct TopicCursor {
    topic: String,
    subscriber: Subscriber,
    arrivals: mpsc::Receiver<Vec<Incoming>>,
    consumer: Option<Attachment>,
    /// What the mount reads. Any topic may have the letters of others too.
    source: PulsarSubscription,
    /// Empty in a default topic, whose name says as much.
    signature: Signature,
    /// A default topic of a mount that names another, so the app may have no right to it.
    is_optional: bool,
    from: EntryId,
    /// Entries that the pass has yet to receive; `None` before it has begun.
    backlog: Option<u64>,
    permits: i64,
    inbox: VecDeque<Incoming>,
    chunks: Chunks,
    /// The other entries of each chunked letter that has been given.
    chunked: HashMap<EntryId, Vec<EntryId>>,
}

/// The topics and partitions that may have letters of `plan`.
pub(crate) async fn open(
    connection: &PulsarConnection,
    plan: &Plan,
    source: &PulsarSubscription,
) -> Result<Vec<Box<dyn LetterCursor>>, Fault> {
    let lookup = &connection.lookup;
    let defaults = default_topics(lookup, source).await?;
    let mut places: Vec<_> = defaults
        .into_iter()
        .map(|name| (name, Signature::default()))
        .collect();
    let own = plan.dead_letter.as_deref().map(topic::full);
    if let Some(own) = &own
        && places.iter().all(|(name, _)| name != own)
    {
        let signature = Signature::default()
            .with("handler", &plan.name)
            .with("source", &plan.source.to_string());
        places.push((own.clone(), signature));
    }
    let mut cursors = Vec::new();
    for (name, signature) in places {
        let is_optional = own.as_ref().is_some_and(|own| *own != name);
        let topics = match patiently(|| lookup.existing_partitions(&name)).await {
            Err(fault) if is_optional && is_denial(&fault) => {
                warn_of_denial(&name, &fault);
                continue;
            }
            topics => {
                topics.map_err(|it| it.during(format_args!("look up {:?}", topic::short(&name))))?
            }
        };
        for topic in topics {
            // Room for every permit, so that the link is never held up and answers get through.
            let (sender, arrivals) = mpsc::channel(PERMITS as usize * 2);
            let reading = PulsarSubscription::new(&topic, PulsarSubscription::DEAD_LETTERS);
            let mut reading = reading.subscription_type(SubscriptionType::Exclusive);
            reading.max_message_bytes = source
                .max_message_bytes
                .saturating_mul(2)
                .max(MIN_LETTER_BYTES);
            let subscriber = Subscriber {
                lookup: lookup.clone(),
                pool: Pool::new(lookup.pool.dialer.clone(), Some(sender)),
                source: reading,
                consumer_name: connection.consumer_name.clone(),
                makes_topics: false,
            };
            cursors.push(Box::new(TopicCursor {
                topic,
                subscriber,
                arrivals,
                consumer: None,
                source: source.clone(),
                signature: signature.clone(),
                is_optional,
                from: EntryId::default(),
                backlog: None,
                permits: 0,
                inbox: VecDeque::new(),
                chunks: Chunks::default(),
                chunked: HashMap::new(),
            }) as _);
        }
    }
    Ok(cursors)
}

/// The full names of a source's default dead-letter topics, which outlive the topics that it reads.
async fn default_topics(
    lookup: &Lookup,
    source: &PulsarSubscription,
) -> Result<BTreeSet<String>, Fault> {
    let suffix = source.letter_suffix();
    let whole = |name: &String| topic::full(topic::split(name).0);
    match &source.topics {
        Topics::Named(topics) => Ok(topics.iter().map(|it| whole(it) + &suffix).collect()),
        Topics::Matching(pattern) => {
            let names = patiently(|| lookup.topics(&pattern.namespace)).await?;
            let is_ours = |name: &String| {
                name.strip_suffix(&suffix)
                    .is_some_and(|it| source.reads(it))
            };
            Ok(names.iter().map(whole).filter(is_ours).collect())
        }
    }
}

fn is_denial(fault: &Fault) -> bool {
    fault.code == Some(ServerError::AuthorizationError)
}

fn warn_of_denial(name: &str, fault: &Fault) {
    tracing::warn!(
        "any letters in {:?} are left out: {}",
        topic::short(name),
        fault.text
    );
}

fn parse(key: &str) -> Option<EntryId> {
    let (ledger, entry) = key.split_once(':')?;
    Some(EntryId {
        ledger: ledger.parse().ok()?,
        entry: entry.parse().ok()?,
    })
}

impl TopicCursor {
    /// Subscribes, and returns how many entries there are.
    async fn begin(&mut self) -> Result<u64, BrokerError> {
        for tries in 1..=TRIES {
            let subscribe = || {
                self.subscriber
                    .subscribe(&self.topic, InitialPosition::Earliest)
            };
            match patiently(subscribe).await {
                Ok(consumer) => {
                    let backlog = stats(self.consumer.insert(consumer)).await;
                    let backlog = backlog.and_then(|it| it.msg_backlog);
                    return backlog
                        .ok_or_else(|| self.explain("the broker did not say how many it has"));
                }
                Err(fault) if fault.code == Some(ServerError::TopicNotFound) => return Ok(0),
                Err(fault) if self.is_optional && is_denial(&fault) => {
                    warn_of_denial(&self.topic, &fault);
                    return Ok(0);
                }
                Err(fault) if fault.code == Some(ServerError::ConsumerBusy) => {
                    sleep(pause(tries)).await
                }
                Err(fault) => return Err(fault.into()),
            }
        }
        Err(BrokerError::new(
            ErrorKind::Busy,
            format!(
                "another replay, purge or listing is reading {:?}; try again when it has ended",
                self.name()
            ),
        ))
    }

    fn explain(&self, cause: impl std::fmt::Display) -> BrokerError {
        BrokerError::unavailable(format!("the letters in {:?}: {cause}", self.name()))
    }

    fn consumer(&self) -> Result<&Attachment, BrokerError> {
        let consumer = self
            .consumer
            .as_ref()
            .ok_or_else(|| self.explain("it is closed"))?;
        consumer
            .end()
            .map_or(Ok(consumer), |fault| Err(self.explain(fault.text)))
    }

    async fn next_entry(&mut self) -> Result<Entry, BrokerError> {
        loop {
            while let Some(incoming) = self.inbox.pop_front() {
                let Incoming::Entry(Arrival {
                    command,
                    entry,
                    schema,
                }) = incoming
                else {
                    continue;
                };
                let entry =
                    Entry::parse(EntryId::from(&command.message_id), 0, entry).with_schema(schema);
                self.permits -= i64::from(entry.metadata.num_messages_in_batch().max(1));
                return Ok(entry);
            }
            let consumer = self.consumer()?;
            if self.permits <= 0 {
                let more = (i64::from(PERMITS) - self.permits) as u32;
                consumer.link.send(&frame::flow(consumer.id, more));
                self.permits = PERMITS.into();
            }
            let arrivals = timeout(MAX_SILENCE, self.arrivals.recv())
                .await
                .ok()
                .flatten();
            self.inbox = arrivals
                .ok_or_else(|| self.explain("the broker stopped sending them"))?
                .into();
        }
    }

    fn is_ours(&self, headers: &Headers) -> bool {
        let get = |name| headers.get_str(name);
        let is_read = |name| get(name).is_some_and(|it| self.source.reads(it));
        get("REAL_SUBSCRIPTION") == Some(&self.source.name)
            && is_read("REAL_TOPIC")
            // This names the partition, if the mount reads only one.
            && is_read("x-callboard-original-subject")
            && self.signature.is_on(headers)
    }

    /// The letter in an entry, unless another client or another mount stored it.
    fn open(&mut self, entry: Entry) -> Option<Found> {
        if entry.id < self.from || entry.metadata.num_messages_in_batch() > 1 {
            return None;
        }
        let origin = Origin::new(&self.topic, self.name());
        let (mut message, max_bytes) = (None, self.subscriber.source.max_message_bytes);
        if let Err(cause) = entry.unpack(&origin, max_bytes, |_, it| {
            message = Some(Arc::unwrap_or_clone(it))
        }) {
            tracing::warn!("an entry of {:?} is skipped: {cause}", self.name());
        }
        let mut message = message?;
        let headers = &mut message.headers;
        if !self.is_ours(headers) {
            return None;
        }
        for name in JAVA_HEADERS {
            headers.remove(name);
        }
        if !entry.other_ids.is_empty() {
            self.chunked.insert(entry.id, entry.other_ids);
        }
        let key = format!("{}:{}", entry.id.ledger, entry.id.entry);
        Some(Found { key, message })
    }
}

impl LetterCursor for TopicCursor {
    fn name(&self) -> &str {
        topic::short(&self.topic)
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.from = parse(key)?;
        Some(())
    }

    fn next(&mut self) -> BrokerFuture<'_, Option<Found>> {
        Box::pin(async {
            if self.backlog.is_none() {
                self.backlog = Some(self.begin().await?);
            }
            while let Some(left) = self.backlog.and_then(|it| it.checked_sub(1)) {
                let entry = self.next_entry().await?;
                self.backlog = Some(left);
                let entries = match Chunks::is_chunk(&entry) {
                    true => self
                        .chunks
                        .add(entry, self.subscriber.source.max_message_bytes),
                    false => vec![entry],
                };
                if let Some(found) = entries.into_iter().find_map(|entry| self.open(entry)) {
                    return Ok(Some(found));
                }
            }
            Ok(None)
        })
    }

    fn remove<'a>(&'a mut self, key: &'a str) -> BrokerFuture<'a, ()> {
        Box::pin(async move {
            let id = parse(key).ok_or_else(|| self.explain("that is no entry"))?;
            let chunks = self.chunked.remove(&id).unwrap_or_default();
            let ids = chunks.into_iter().chain([id]).map(Into::into).collect();
            let consumer = self.consumer()?;
            consumer.link.send(&frame::ack(consumer.id, ids));
            Ok(())
        })
    }

    fn close(&mut self) -> BrokerFuture<'_, ()> {
        Box::pin(async {
            self.arrivals.close();
            match self.consumer.as_ref().and_then(Attachment::close) {
                Some(answer) => answer
                    .await
                    .map(drop)
                    .map_err(|fault| self.explain(fault.text)),
                None => Ok(()),
            }
        })
    }
}
