//! One pass over the entries of a letter topic's partition.
//!
//! Only the topic's durable subscription knows which letters are left, so they are read through it.

use std::{collections::VecDeque, fmt::Display, time::Duration};

use callboard_core::{BrokerError, ErrorKind};
use pulsar::proto::ServerError;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::with_subscription;
use crate::{
    PulsarSubscription,
    client::{PulsarConnection, stats},
    connection::{
        link::{Attachment, Incoming},
        pool::Pool,
    },
    protocol::{
        entry::{Entry, EntryId},
        fault::{Fault, patiently, pause},
        frame::{self, Arrival},
    },
    retention::Content,
    source::topic,
};

/// Entries asked for at once.
const PERMITS: u32 = 64;
/// How often a subscription that another reader holds is tried, over a few seconds.
const TRIES: u32 = 6;
/// In seconds.
const MAX_SILENCE: u32 = 30;

pub(super) struct LetterReader {
    name: String,
    consumer: Attachment,
    arrivals: mpsc::Receiver<Vec<Incoming>>,
    inbox: VecDeque<Incoming>,
    /// Entries that the pass has yet to receive.
    left: u64,
    /// Entries that it has received and not removed.
    held: u64,
    permits: i64,
}

impl LetterReader {
    /// `None` if the topic is gone.
    pub(super) async fn open(
        connection: &PulsarConnection,
        source: &PulsarSubscription,
        partition: &str,
    ) -> Result<Option<Self>, BrokerError> {
        // Room for every permit, so that the link is never held up and answers get through.
        let (sender, arrivals) = mpsc::channel(PERMITS as usize * 2);
        let (pool, name) = (
            Pool::new(connection.lookup.pool.dialer.clone(), Some(sender)),
            topic::short(partition),
        );
        let attach = async |subscription: &str| {
            let command = Content::Letters.subscription(partition, subscription);
            patiently(|| connection.read(&pool, &command)).await
        };
        for tries in 1..=TRIES {
            match with_subscription(connection, source, Some(partition), &attach)
                .await
                .1
            {
                Ok(consumer) => {
                    let mut reader = Self {
                        name: name.to_owned(),
                        consumer,
                        arrivals,
                        inbox: VecDeque::new(),
                        left: 0,
                        held: 0,
                        permits: 0,
                    };
                    reader.left = reader.backlog().await?;
                    return Ok(Some(reader));
                }
                Err(fault) if fault.code == Some(ServerError::TopicNotFound) => return Ok(None),
                Err(fault) if fault.code == Some(ServerError::ConsumerBusy) => {
                    sleep(pause(tries)).await
                }
                Err(fault) => return Err(fault.during(format_args!("read {name:?}")).into()),
            }
        }
        let text = format!(
            "another replay, purge or listing is reading {name:?}; try again when it has ended"
        );
        Err(BrokerError::new(ErrorKind::Busy, text))
    }

    fn explain(&self, cause: impl Display) -> BrokerError {
        BrokerError::unavailable(format!("the letters in {:?}: {cause}", self.name))
    }

    fn check(&self) -> Result<(), BrokerError> {
        self.consumer
            .end()
            .map_or(Ok(()), |fault| Err(self.explain(fault.text)))
    }

    async fn backlog(&self) -> Result<u64, BrokerError> {
        let backlog = stats(&self.consumer).await.and_then(|it| it.msg_backlog);
        backlog.ok_or_else(|| self.explain("the broker did not say how many it has"))
    }

    pub(super) async fn next(&mut self) -> Result<Option<Entry>, BrokerError> {
        let mut silence = 0;
        while self.left > 0 {
            if let Some(incoming) = self.inbox.pop_front() {
                if let Incoming::Entry(Arrival {
                    command,
                    entry,
                    schema,
                }) = incoming
                {
                    let entry = Entry::parse(EntryId::from(&command.message_id), 0, entry)
                        .with_schema(schema);
                    self.permits -= i64::from(entry.metadata.num_messages_in_batch().max(1));
                    (self.left, self.held) = (self.left - 1, self.held + 1);
                    return Ok(Some(entry));
                }
                continue;
            }
            self.check()?;
            if self.permits <= 0 {
                let more = (i64::from(PERMITS) - self.permits) as u32;
                self.consumer
                    .link
                    .send(&frame::flow(self.consumer.id, more));
                self.permits = PERMITS.into();
            }
            match timeout(Duration::from_secs(1), self.arrivals.recv()).await {
                Ok(Some(arrivals)) => self.inbox = arrivals.into(),
                // The count included what has expired since, or geo-replication's markers.
                _ if self.backlog().await? <= self.held => self.left = 0,
                _ if silence >= MAX_SILENCE => {
                    return Err(self.explain("the broker stopped sending them"));
                }
                _ => silence += 1,
            }
        }
        Ok(None)
    }

    pub(super) fn remove(&mut self, entries: &[EntryId]) -> Result<(), BrokerError> {
        self.check()?;
        self.held = self.held.saturating_sub(entries.len() as u64);
        let ids = entries.iter().map(|it| (*it).into()).collect();
        self.consumer.link.send(&frame::ack(self.consumer.id, ids));
        Ok(())
    }

    pub(super) async fn close(&mut self) -> Result<(), BrokerError> {
        self.arrivals.close();
        match self.consumer.close() {
            Some(answer) => answer
                .await
                .map(drop)
                .map_err(|fault: Fault| self.explain(fault.text)),
            None => Ok(()),
        }
    }
}
