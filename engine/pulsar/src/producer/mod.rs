//! Publishing. Each topic has a task, which ends when the topic falls out of use.

pub(crate) mod batch;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use callboard_core::{Message, broker::Concern, one_line};
use parking_lot::Mutex;
use pulsar::proto::{self, MessageMetadata};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
    time::{Instant, timeout},
};

use crate::{
    PulsarSubscription,
    connection::{
        link::{Answer, Attachment, Role, abandoned, new_id},
        lookup::Lookup,
    },
    protocol::{
        fault::{Fault, patiently},
        frame::command,
        outgoing,
    },
    source::topic,
};

/// Longer than any receipt is waited for.
const IDLE: Duration = Duration::from_secs(60);
/// How long the number of a topic's partitions is trusted.
const PARTITIONS_LAST: Duration = Duration::from_secs(20);
/// How long a letter topic's subscription is trusted to exist. Making a producer restores it.
const SUBSCRIPTION_LASTS: Duration = Duration::from_secs(1);
const JOBS_PER_TURN: usize = 1024;

/// Publishes to any topic of one cluster, from any thread.
#[derive(Clone)]
pub(crate) struct Producer(Arc<Inner>);

struct Inner {
    lookup: Arc<Lookup>,
    runtime: Handle,
    is_for_letters: bool,
    lanes: Mutex<HashMap<String, mpsc::UnboundedSender<ErasedHandler>>>,
}

struct ErasedHandler {
    metadata: MessageMetadata,
    payload: Bytes,
    receipt: oneshot::Sender<Answer>,
}

impl Producer {
    /// Its work is done on the runtime that this is called on.
    pub(crate) fn new(lookup: Arc<Lookup>) -> Self {
        Self::with(lookup, Handle::current(), false)
    }

    /// One that gives each topic the letters' subscription first, and cuts what is too large into
    /// chunks.
    pub(crate) fn for_letters(&self) -> Self {
        Self::with(self.0.lookup.clone(), self.0.runtime.clone(), true)
    }

    fn with(lookup: Arc<Lookup>, runtime: Handle, is_for_letters: bool) -> Self {
        Self(Arc::new(Inner {
            lookup,
            runtime,
            is_for_letters,
            lanes: Mutex::default(),
        }))
    }

    /// Queues a message at once, behind those of earlier calls with the same `topic`. The future
    /// only waits for the broker's receipt; the caller bounds how many it has in flight.
    ///
    /// Nothing is sent twice. After an error the message may or may not be stored, and later ones
    /// may be. The message's own subject is ignored.
    pub(crate) fn send(
        &self,
        topic: &str,
        message: Message,
        delay: Option<Duration>,
    ) -> impl Future<Output = Result<(), String>> + Send + use<> {
        let (receipt, answer) = oneshot::channel();
        let job = ErasedHandler {
            metadata: outgoing::metadata(&message, delay),
            payload: message.payload,
            receipt,
        };
        let name = topic::short(topic).to_owned();
        let checked = topic::check(topic).map(|()| self.enqueue(&name, job));
        async move {
            let cause = match checked {
                Err(fault) => format!("the name {fault}"),
                Ok(()) => match answer.await {
                    Ok(Ok(_)) => return Ok(()),
                    Ok(Err(fault)) => fault.text,
                    Err(_) => abandoned().text,
                },
            };
            let name = one_line(&name, 256);
            Err(format!("cannot publish to {name:?}: {cause}"))
        }
    }

    fn enqueue(&self, topic: &str, job: ErasedHandler) {
        let mut lanes = self.0.lanes.lock();
        if let Some(lane) = lanes.get(topic) {
            let _ = lane.send(job);
            return;
        }
        let (sender, jobs) = mpsc::unbounded_channel();
        let _ = sender.send(job);
        lanes.insert(topic.to_owned(), sender);
        let lane = Lane {
            topic: topic.to_owned(),
            lookup: self.0.lookup.clone(),
            is_for_letters: self.0.is_for_letters,
            partitions: Vec::new(),
            recount_at: Instant::now(),
            turn: fastrand::usize(..1024),
        };
        self.0
            .runtime
            .spawn(lane.run(jobs, Arc::downgrade(&self.0)));
    }
}

/// The task of one topic.
struct Lane {
    topic: String,
    lookup: Arc<Lookup>,
    is_for_letters: bool,
    partitions: Vec<(String, Option<Attached>)>,
    recount_at: Instant,
    /// For messages without a key, which take the partitions in turn.
    turn: usize,
}

struct Attached {
    producer: Attachment,
    name: String,
    since: Instant,
}

impl Lane {
    async fn run(mut self, mut jobs: mpsc::UnboundedReceiver<ErasedHandler>, owner: Weak<Inner>) {
        let mut batch = Vec::new();
        loop {
            match timeout(IDLE, jobs.recv_many(&mut batch, JOBS_PER_TURN)).await {
                Ok(0) => return,
                Ok(_) => self.publish_all(&mut batch).await,
                Err(_) => {
                    let Some(owner) = owner.upgrade() else { return };
                    // Under the lock, no job can come between the look and the removal.
                    let mut lanes = owner.lanes.lock();
                    if jobs.is_empty() {
                        lanes.remove(&self.topic);
                    }
                }
            }
        }
    }

    async fn publish_all(&mut self, jobs: &mut Vec<ErasedHandler>) {
        // One fault fails all that were waiting for the same thing, or each would wait for its own.
        let counted = self.count_partitions().await;
        let mut faults = HashMap::new();
        for job in jobs.drain(..) {
            let index = counted.clone().map(|count| {
                self.turn = self.turn.wrapping_add(1);
                let key = job.metadata.partition_key.as_ref();
                key.map_or(self.turn % count, |key| outgoing::partition_of(key, count))
            });
            let fault = match index {
                Err(fault) => fault,
                Ok(index) if faults.contains_key(&index) => Fault::clone(&faults[&index]),
                Ok(index) => match self.attach(index).await {
                    Ok(attached) => {
                        let attached = self.partitions[index].1.insert(attached);
                        attached.publish(job, self.is_for_letters).await;
                        continue;
                    }
                    Err(fault) => faults.entry(index).or_insert(fault).clone(),
                },
            };
            let _ = job.receipt.send(Err(fault));
        }
        if !faults.is_empty() {
            // The topic may have been made again, with other partitions.
            self.recount_at = Instant::now();
        }
    }

    async fn count_partitions(&mut self) -> Result<usize, Fault> {
        if Instant::now() >= self.recount_at {
            let names = patiently(|| self.lookup.partitions(&self.topic)).await?;
            let mut known: HashMap<_, _> = self.partitions.drain(..).collect();
            let partitions = names.into_iter();
            let partitions = partitions.map(|it| known.remove_entry(&it).unwrap_or((it, None)));
            self.partitions = partitions.collect();
            self.recount_at = Instant::now() + PARTITIONS_LAST;
        }
        Ok(self.partitions.len())
    }

    /// Takes a partition's producer, or makes one.
    async fn attach(&mut self, index: usize) -> Result<Attached, Fault> {
        let is_for_letters = self.is_for_letters;
        let (topic, attached) = &mut self.partitions[index];
        let is_stale = |it: &Attached| {
            is_for_letters && it.since.elapsed() >= SUBSCRIPTION_LASTS && it.producer.is_idle()
        };
        if let Some(attached) = attached.take()
            && attached.producer.end().is_none()
            && !is_stale(&attached)
        {
            return Ok(attached);
        }
        let (topic, lookup) = (&*topic, &self.lookup);
        patiently(|| async {
            let link = lookup.pool.link(&lookup.owner(topic).await?).await?;
            let producer = Attachment::new(link, Role::Producer);
            let answer = producer.link.request(|request_id| {
                command!(Producer, producer: proto::CommandProducer {
                    topic: topic.clone(),
                    producer_id: producer.id,
                    request_id,
                    user_provided_producer_name: Some(false),
                    initial_subscription_name: is_for_letters
                        .then(|| PulsarSubscription::DEAD_LETTERS.to_owned()),
                    ..Default::default()
                })
            });
            let answer = answer.await?.producer_success.unwrap_or_default();
            Ok(Attached {
                producer,
                name: answer.producer_name,
                since: Instant::now(),
            })
        })
        .await
    }
}

impl Attached {
    async fn publish(&self, job: ErasedHandler, is_letter: bool) {
        let ErasedHandler {
            mut metadata,
            mut payload,
            receipt,
        } = job;
        metadata.producer_name.clone_from(&self.name);
        let limit = self.producer.link.max_message_bytes;
        let sent = match outgoing::chunk_size(&metadata, payload.len(), limit, is_letter) {
            Ok(None) => Ok(()),
            Ok(Some(size)) => self.lead_chunks(&mut metadata, &mut payload, size).await,
            Err(text) => Err(Fault::new(Concern::Flow, text)),
        };
        match sent {
            Ok(()) => self.producer.publish(&mut metadata, &payload, receipt),
            Err(fault) => _ = receipt.send(Err(fault)),
        }
    }

    /// Stores all chunks but the last, and leaves that one in `metadata` and `payload`.
    async fn lead_chunks(
        &self,
        metadata: &mut MessageMetadata,
        payload: &mut Bytes,
        size: usize,
    ) -> Result<(), Fault> {
        metadata.uuid = Some(format!("{:016x}-{}", fastrand::u64(..), new_id()));
        metadata.total_chunk_msg_size = Some(payload.len() as i32);
        metadata.num_chunks_from_msg = Some(payload.len().div_ceil(size) as i32);
        metadata.chunk_id = Some(0);
        while payload.len() > size {
            let (receipt, answer) = oneshot::channel();
            (self.producer).publish(metadata, &payload.split_to(size), receipt);
            answer.await.map_err(|_| abandoned())??;
            metadata.chunk_id = Some(metadata.chunk_id() + 1);
        }
        Ok(())
    }
}
