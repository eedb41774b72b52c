//! A log's only writer.
//!
//! It never reconnects: the broker would evict the rightful writer before it looked at the epoch,
//! and a record without a receipt may or may not be stored. Its owner claims and restores instead.

use std::time::Duration;

use bytes::Bytes;
use callboard_core::{
    BrokerError, ErrorKind,
    broker::{BrokerFuture, Concern, LogWriter, Offset},
};
use pulsar::proto::{self, ProducerAccessMode};
use tokio::{
    sync::mpsc,
    task::{AbortHandle, spawn_local},
    time::sleep,
};

use super::{
    LogTopic,
    chain::{Step, loss},
};
use crate::{
    Compression,
    connection::{
        link::{Attachment, Role, SendResult, abandoned},
        pool::Pool,
    },
    position::{TopicReader, acknowledge, bounds, in_time},
    protocol::{
        fault::{Fault, patiently},
        frame::command,
        outgoing::{self, Envelope},
        place::Place,
    },
    retention::{
        Content,
        policies::{self, Action},
    },
};

/// A topic's epoch is at least this once it has an entry. It outlasts the entries, so it tells a
/// log that has lost them all from a new one.
const WRITTEN: u64 = 1 << 32;
/// Spares the entries from a message TTL, where the broker goes by publish time.
const POSTDATE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
const POLICY_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Writer {
    topic: LogTopic,
    partition: String,
    durable: Attachment,
    /// `None` once it has ended, and during a write, so that a cancelled one ends it.
    producer: Option<Exclusive>,
    /// Its own last entry.
    last: Place,
    max_record: usize,
    guard: Option<AbortHandle>,
}

/// A producer on a connection of its own, since the broker hangs up on one that it has fenced.
struct Exclusive {
    attachment: Attachment,
    results: mpsc::UnboundedReceiver<SendResult>,
    entries: outgoing::Writer,
    sequence_id: u64,
    epoch: u64,
}

impl Exclusive {
    /// Without an `epoch` it evicts any other producer.
    async fn attach(topic: &LogTopic, partition: &str, epoch: Option<u64>) -> Result<Self, Fault> {
        let (connection, lookup) = (&topic.connection, &topic.connection.lookup);
        let pool = Pool::for_producers(lookup.pool.dialer.clone());
        let link = pool.link(&lookup.owner(partition).await?).await?;
        let name = format!("{}-{:016x}", connection.consumer_name, fastrand::u64(..));
        let attachment = Attachment::new(link.clone(), Role::Producer);
        let mode = match epoch {
            Some(_) => ProducerAccessMode::Exclusive,
            None => ProducerAccessMode::ExclusiveWithFencing,
        };
        let answer = link.request(|request_id| {
            command!(Producer, producer: proto::CommandProducer {
                topic: partition.to_owned(),
                producer_id: attachment.id,
                request_id,
                producer_name: Some(name.clone()),
                producer_access_mode: Some(mode.into()),
                topic_epoch: epoch,
                ..Default::default()
            })
        });
        let epoch = answer.await?.producer_success.and_then(|it| it.topic_epoch);
        Ok(Self {
            results: attachment.send_results(),
            entries: outgoing::Writer {
                producer_id: attachment.id,
                producer_name: name,
                compression: Compression::None,
                limit: link.max_message_bytes,
                makes_chunks: false,
                postdate: Some(POSTDATE),
                batch: Vec::new(),
            },
            attachment,
            sequence_id: 0,
            epoch: epoch.unwrap_or_default(),
        })
    }

    async fn send(&mut self, step: Step, previous: Place) -> Result<Place, Fault> {
        self.sequence_id += 1;
        let envelope = Envelope {
            sequence_id: self.sequence_id,
            schema_version: None,
            deliver_at: None,
        };
        let message = step.message(previous);
        let write = |out: &mut Vec<u8>| self.entries.write(out, envelope, [&message].into_iter());
        (self.attachment.write(write)?)
            .map_err(|error| Fault::new(Concern::Subscription, error.to_string()))?;
        match self.results.recv().await {
            Some((_, stored)) => stored.map(Place::from),
            None => Err(self.attachment.end().unwrap_or_else(abandoned)),
        }
    }
}

/// Overrides the policies that would remove records, and fails on one that it may not override.
async fn protect(topic: &LogTopic) -> Result<(), Fault> {
    match policies::threats(
        &topic.connection,
        &topic.name,
        Content::Log,
        Action::Override,
    )
    .await
    {
        Ok(threats) => (threats.into_iter().next())
            .map_or(Ok(()), |it| Err(Fault::new(Concern::Subscription, it.text))),
        // Work does not depend on the admin API.
        Err(fault) => {
            tracing::warn!("{}", fault.text);
            Ok(())
        }
    }
}

/// For policies that are set later.
async fn keep_protecting(topic: LogTopic) {
    loop {
        sleep(POLICY_INTERVAL).await;
        if let Err(fault) = protect(&topic).await {
            tracing::error!("{}", fault.text);
        }
    }
}

impl Writer {
    pub(super) async fn claim(topic: &LogTopic, max_record: usize) -> Result<Self, Fault> {
        let (partition, durable) = topic.provide().await?;
        if let Ok(protected) = tokio::time::timeout(Duration::from_secs(5), protect(topic)).await {
            protected?;
        }
        let mut producer = patiently(|| Exclusive::attach(topic, &partition, None)).await?;
        let previous = bounds(&durable).await?.last;
        if previous.is_none() && producer.epoch >= WRITTEN {
            return Err(loss(&topic.name));
        }
        let last = producer
            .send(Step::Claim, previous.unwrap_or_default())
            .await?;
        if producer.epoch < WRITTEN {
            if let Some(closed) = producer.attachment.close() {
                closed.await?;
            }
            producer = Exclusive::attach(topic, &partition, Some(WRITTEN)).await?;
        }
        let guard = || spawn_local(keep_protecting(topic.clone())).abort_handle();
        Ok(Self {
            topic: topic.clone(),
            partition,
            durable,
            producer: Some(producer),
            last,
            max_record,
            guard: topic.connection.admin.is_some().then(guard),
        })
    }

    /// Returns the place before the new entry.
    async fn write(&mut self, step: Step) -> Result<Place, BrokerError> {
        let writing = in_time(async {
            let mut producer = self.producer.take().ok_or_else(abandoned)?;
            let place = producer.send(step, self.last).await?;
            if place.before() != self.last {
                self.check_next_is(place).await?;
            }
            self.producer = Some(producer);
            Ok(std::mem::replace(&mut self.last, place))
        });
        writing.await.map_err(|fault| {
            BrokerError::new(ErrorKind::Busy, self.topic.explain("go on writing", fault))
        })
    }

    /// A receipt that is not for the next entry means a new ledger, or another writer.
    async fn check_next_is(&self, place: Place) -> Result<(), Fault> {
        let (connection, name) = (&self.topic.connection, &self.topic.subscription);
        let mut reader = TopicReader::open(connection, &self.partition, name, self.last, 1).await?;
        match Place::from(reader.next().await?.id) == place {
            true => Ok(()),
            false => Err(Fault::new(
                Concern::Subscription,
                "another has written to it",
            )),
        }
    }
}

impl LogWriter for Writer {
    fn append(&mut self, record: Bytes) -> BrokerFuture<'_, Offset> {
        Box::pin(async move {
            let (size, limit) = (record.len(), self.max_record);
            if size > limit {
                let text = format!("a record of {size} bytes is over the limit of {limit}");
                return Err(BrokerError::refused(text));
            }
            Ok(self.write(Step::Record(record)).await?.offset())
        })
    }

    fn trim(&mut self, first: Offset) -> BrokerFuture<'_, ()> {
        Box::pin(async move {
            let place = Place::through(first).min(self.last);
            // Noted first, so that readers can tell it from what a policy removes.
            self.write(Step::Trim(place)).await?;
            let trimming = in_time(async {
                if self.durable.end().is_some() {
                    self.durable = self.topic.join(&self.partition).await?;
                }
                acknowledge(&self.durable, place);
                bounds(&self.durable).await.map(drop)
            });
            trimming.await.map_err(|it| self.topic.explain("trim", it))
        })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.guard.iter().for_each(AbortHandle::abort);
    }
}
