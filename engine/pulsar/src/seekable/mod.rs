//! A source that is read by offset, for partitions and entities.
//!
//! Its named subscription is sent nothing. It keeps what the partitions' logs have not finished.

mod left_retries;
mod partition;
mod reader;
mod sequence;

use std::{cell::RefCell, rc::Rc};

use callboard_core::{
    BrokerError,
    broker::{BrokerFuture, Offset, Plan, Reader, Resume, Seekable},
};
use futures_util::future::try_join_all;
use tokio::task::{AbortHandle, spawn_local};

use self::{partition::Partition, reader::PartitionReader};
use crate::{
    PulsarSubscription,
    client::PulsarConnection,
    logs::source_name,
    position::{acknowledge, bounds, in_time},
    protocol::{fault::patiently, place::Place},
};

pub(crate) struct SeekableTopic {
    shared: Rc<Shared>,
    partitions: Vec<Rc<Partition>>,
    retry_watch: AbortHandle,
}

/// What its partitions have in common.
struct Shared {
    connection: PulsarConnection,
    source: PulsarSubscription,
    /// As the source spells it.
    topic: String,
    /// The full names of its partitions when it was opened.
    names: Vec<String>,
    /// What the broker has removed, until a reader has told it.
    loss: RefCell<Option<String>>,
}

impl Shared {
    fn lose(&self, text: String) {
        self.loss.replace(Some(text));
    }
}

fn check_count(plan: &Plan, topic: &str, count: usize) -> Result<(), BrokerError> {
    match plan.partitions.filter(|it| *it as usize != count) {
        None => Ok(()),
        Some(asked) => Err(BrokerError::invalid(format!(
            "partitions({asked}) differs from the {count} of {topic:?}; on Pulsar they are the \
             topic's own, so use partitions({count}), or a topic that has {asked}"
        ))),
    }
}

impl SeekableTopic {
    /// Its name and its count of partitions, unless the topic is yet to be made.
    pub(crate) async fn peek(
        connection: &PulsarConnection,
        plan: &Plan,
        source: &PulsarSubscription,
    ) -> Result<Option<(String, Option<u32>)>, BrokerError> {
        let topic = source.only_topic().map_err(BrokerError::invalid)?;
        let names = patiently(|| connection.lookup.existing_partitions(topic)).await;
        let count = names
            .map_err(|it| it.during(format_args!("look up {topic:?}")))?
            .len();
        if count == 0 {
            return Ok(None);
        }
        check_count(plan, topic, count)?;
        Ok(Some((source_name(topic, &source.name), Some(count as u32))))
    }

    pub(crate) async fn open(
        connection: &PulsarConnection,
        plan: &Plan,
        source: &PulsarSubscription,
    ) -> Result<Self, BrokerError> {
        let topic = source.only_topic().map_err(BrokerError::invalid)?;
        let names = patiently(|| connection.lookup.partitions(topic)).await;
        let names = names.map_err(|it| it.during(format_args!("look up {topic:?}")))?;
        check_count(plan, topic, names.len())?;
        let shared = Rc::new(Shared {
            connection: connection.clone(),
            source: source.clone(),
            topic: topic.to_owned(),
            names,
            loss: RefCell::default(),
        });
        let partitions = Vec::from_iter(shared.names.iter().map(|it| Partition::new(&shared, it)));
        connection.publisher.route_by(topic, source.key_hash);
        let watched = shared.clone();
        let retry_watch = spawn_local(async move { match left_retries::watch(&watched).await {} });
        Ok(Self {
            shared,
            partitions,
            retry_watch: retry_watch.abort_handle(),
        })
    }

    fn partition(&self, index: u32) -> &Rc<Partition> {
        &self.partitions[index as usize]
    }
}

impl Seekable for SeekableTopic {
    fn name(&self) -> String {
        source_name(&self.shared.topic, &self.shared.source.name)
    }

    fn origin(&self) -> Option<String> {
        Some(crate::source::topic::full(&self.shared.topic).to_string())
    }

    fn partitions(&self) -> Option<u32> {
        Some(self.partitions.len() as u32)
    }

    fn partition_of(&self, key: &[u8]) -> Option<u32> {
        let hash = self.shared.source.key_hash;
        Some(hash.partition_of(key, self.partitions.len()) as u32)
    }

    fn subscribe(&self, is_new: bool) -> BrokerFuture<'_, ()> {
        let each = self.partitions.iter().map(move |it| it.provide(is_new));
        Box::pin(async { try_join_all(each).await.map(drop) })
    }

    fn resume(&self, partition: u32, offset: Option<Offset>) -> BrokerFuture<'_, Resume> {
        let partition = self.partition(partition);
        Box::pin(async move {
            let kept = in_time(async { bounds(&*partition.join().await?).await }).await;
            let kept = kept.map_err(|it| partition.explain(it))?;
            let was_made = partition.was_made.take();
            let Some(offset) = offset else {
                return Ok(Resume::After(kept.acknowledged.offset()));
            };
            // Ledgers are numbered across the cluster, so offsets outlast a topic, but not a cluster.
            let (place, end) = (
                Place::through(offset),
                kept.last.max(Some(kept.acknowledged)),
            );
            if place.is_entry() && end < Some(place) {
                return Ok(Resume::Anew(format!(
                    "{:?} ends before entry {place}, which was read from it, so it is read from its start",
                    partition.short_name(),
                )));
            }
            if was_made {
                partition.report_deletion();
            }
            Ok(Resume::After(offset))
        })
    }

    fn reader(&self, partition: Option<u32>, after: Offset, is_again: bool) -> Box<dyn Reader> {
        let partition = self.partition(partition.unwrap_or_default());
        Box::new(PartitionReader::new(partition.clone(), after, is_again))
    }

    fn end(&self, partition: Option<u32>, after: Offset) -> BrokerFuture<'_, Offset> {
        let partition = self.partition(partition.unwrap_or_default());
        Box::pin(async move {
            let kept = in_time(async { bounds(&*partition.join().await?).await }).await;
            let last = kept.map_err(|it| partition.explain(it))?.last;
            let coming = last.filter(|_| last != partition.unsent_end.get());
            Ok(coming.map_or(after, Place::offset))
        })
    }

    fn release(&self, partition: u32, first: Offset) -> BrokerFuture<'_, ()> {
        let partition = self.partition(partition);
        Box::pin(async move {
            let place = Place::through(first.saturating_sub(1));
            let releasing = in_time(async {
                let durable = partition.join().await?;
                if place > bounds(&durable).await?.acknowledged {
                    acknowledge(&durable, place);
                    // Its answer comes after the acknowledgement has been taken.
                    bounds(&durable).await?;
                }
                Ok(())
            });
            releasing.await.map_err(|it| partition.explain(it))
        })
    }
}

impl Drop for SeekableTopic {
    fn drop(&mut self) {
        self.retry_watch.abort();
    }
}
