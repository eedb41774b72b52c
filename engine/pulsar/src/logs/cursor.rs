//! One reading of a log.

use bytes::Bytes;
use callboard_core::broker::{BrokerFuture, LogCursor};

use super::{
    LogTopic,
    chain::{Chain, loss},
};
use crate::{
    position::{TopicReader, bounds, in_time},
    protocol::{fault::Fault, place::Place},
};

/// Entries that the broker may send ahead. Each can take megabytes.
const WINDOW: u32 = 200;
const BYTES_AT_ONCE: usize = 4 << 20;

pub(super) struct Cursor {
    topic: LogTopic,
    /// With the last entry to read. `None` for a log that was never written.
    reader: Option<(TopicReader, Place)>,
    chain: Chain,
    /// Once it has failed, it must not go on past what it could not read.
    fault: Option<Fault>,
}

impl Cursor {
    pub(super) async fn open(topic: &LogTopic) -> Result<Self, Fault> {
        let mut cursor = Self {
            topic: topic.clone(),
            reader: None,
            chain: Chain::default(),
            fault: None,
        };
        let Some((partition, durable)) = topic.find().await? else {
            return Ok(cursor);
        };
        let (connection, name) = (&topic.connection, &topic.subscription);
        let open = |after| TopicReader::open(connection, &partition, name, after, WINDOW);
        let Some(durable) = durable else {
            // A writer is making it, or someone has deleted it. The chain shows what is missing.
            let reader = open(Place::START).await?;
            let last = bounds(&reader.consumer).await?.last;
            cursor.reader = last.map(|last| (reader, last));
            return Ok(cursor);
        };
        let kept = bounds(&durable).await?;
        // A writer never trims its last entry.
        if kept.acknowledged.is_entry() && kept.last <= Some(kept.acknowledged) {
            return Err(loss(&topic.name));
        }
        if let Some(last) = kept.last {
            cursor.reader = Some((open(kept.acknowledged).await?, last));
        }
        Ok(cursor)
    }

    async fn read(&mut self) -> Result<Vec<Bytes>, Fault> {
        self.fault.clone().map_or(Ok(()), Err)?;
        let (mut records, mut bytes) = (Vec::new(), 0);
        let Some((reader, last)) = &mut self.reader else {
            return Ok(records);
        };
        while reader.place < *last && bytes < BYTES_AT_ONCE {
            let entry = match reader.try_next() {
                Some(entry) => entry,
                None if records.is_empty() => in_time(reader.next()).await?,
                None => break,
            };
            bytes += entry.payload.len() * usize::from(!records.is_empty());
            records.extend(self.chain.add(entry)?);
        }
        match reader.place < *last || self.chain.is_whole() {
            true => Ok(records),
            false => Err(loss(&self.topic.name)),
        }
    }
}

impl LogCursor for Cursor {
    fn next(&mut self) -> BrokerFuture<'_, Vec<Bytes>> {
        Box::pin(async {
            self.read().await.map_err(|fault| {
                self.fault = Some(fault.clone());
                self.topic.explain("read", fault)
            })
        })
    }
}
