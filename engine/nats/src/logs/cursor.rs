//! Reading one log. A consumer brings its records from any replica, and the leader says where it ends.

use std::{mem::take, rc::Rc, time::Duration};

use bytes::Bytes;
use callboard_core::{
    BrokerError,
    broker::{BrokerFuture, LogCursor},
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{PREVIOUS, stream::OwnStream};
use crate::{
    connection::{api::STREAM_NOT_FOUND, link::PATIENCE, stored::Stored},
    jetstream::seek::Ordered,
};

/// About what one call returns.
const MAX_BYTES: usize = 4 << 20;
/// For how long a deposed leader may still answer.
const STALE_LEADER: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Cursor {
    stream: Rc<OwnStream>,
    subject: String,
    ordered: Ordered,
    readers: Rc<Semaphore>,
    /// The sequence of the last message that was read, and of the last that must be.
    read: u64,
    end: u64,
    /// Whether the end was asked for after the first record came. One from before that may lie
    /// within a snapshot whose predecessors have been trimmed since.
    is_end_final: bool,
    records: Vec<Bytes>,
    /// The sequence of a message that should have come, and has not.
    missing: Option<u64>,
}

impl Cursor {
    /// `claim` is a sequence that the log is known to have reached.
    pub(super) async fn open(
        stream: &Rc<OwnStream>,
        log: &str,
        claim: u64,
        readers: &Rc<Semaphore>,
    ) -> Result<Self, BrokerError> {
        let start = Instant::now();
        loop {
            let subject = stream.find(log).await?;
            let end = match &subject {
                Some(subject) => last_sequence(stream, subject).await?,
                None => 0,
            };
            if end < claim && start.elapsed() < STALE_LEADER {
                sleep(PAUSE).await;
                continue;
            } else if end < claim {
                // An owner that went on would write over the commits that it has not read.
                let cause = format!("log {log:?} is said to end before the claim just stored");
                return Err(stream.explain(BrokerError::unavailable(cause)));
            }
            let subject = subject.unwrap_or_default();
            return Ok(Self {
                stream: stream.clone(),
                ordered: stream.ordered(subject.clone()),
                subject,
                readers: readers.clone(),
                read: 0,
                end,
                is_end_final: end == 0,
                records: Vec::new(),
                missing: None,
            });
        }
    }

    async fn fetch(&mut self) -> Result<(), BrokerError> {
        let readers = self.readers.clone();
        let _turn = readers.acquire().await;
        let (mut deadline, mut bytes) = (Instant::now() + PATIENCE, 0);
        while bytes < MAX_BYTES {
            if let Some(missing) = self.missing {
                return Err(self.gap(missing).await);
            }
            if self.read > 0 && !self.is_end_final {
                self.end = self
                    .end
                    .max(last_sequence(&self.stream, &self.subject).await?);
                self.is_end_final = true;
            }
            if self.read >= self.end {
                self.ordered.close();
                break;
            }
            if deadline <= Instant::now() {
                self.ordered.close();
                let cause = format!("the rest of log {} did not come in time", self.subject);
                return Err(self.stream.explain(BrokerError::unavailable(cause)));
            }
            if !self.ordered.is_open() {
                self.ordered.open(self.read + 1).await?;
            }
            let before = self.read;
            let received = self
                .ordered
                .receive(usize::MAX, deadline, |message, arrival| {
                    if arrival.sequence <= self.read || self.missing.is_some() {
                        return;
                    }
                    let previous = message.headers.as_ref().and_then(|it| it.get(PREVIOUS));
                    let previous = previous.and_then(|it| it.as_str().parse().ok());
                    self.missing = previous.filter(|it| self.read > 0 && *it != self.read);
                    if self.missing.is_none() {
                        self.read = arrival.sequence;
                        bytes += message.payload.len();
                        let record = Some(take(&mut message.payload));
                        self.records.extend(record.filter(|it| !it.is_empty()));
                    }
                });
            received.await?;
            match self.read > before {
                true => deadline = Instant::now() + PATIENCE,
                false => sleep(PAUSE).await,
            }
        }
        Ok(())
    }

    /// A trim takes the records before the missing one too.
    async fn gap(&self, missing: u64) -> BrokerError {
        let (stream, subject) = (&self.stream, &self.subject);
        stream.explain(
            match Stored::get(&stream.api, &stream.name, subject, self.read).await {
                Ok(Some(last)) if last.sequence == self.read => BrokerError::invalid(format!(
                    "log {subject} is damaged, as its record at sequence {missing} was deleted"
                )),
                _ => BrokerError::unavailable(format!(
                    "log {subject} was compacted while it was read"
                )),
            },
        )
    }
}

/// 0 if the log is empty.
async fn last_sequence(stream: &OwnStream, subject: &str) -> Result<u64, BrokerError> {
    match stream.api.last_message(&stream.name, subject).await {
        Ok(last) => Ok(last
            .and_then(|it| it["message"]["seq"].as_u64())
            .unwrap_or(0)),
        Err(error) if error.is(STREAM_NOT_FOUND) => {
            stream.doubt();
            Ok(0)
        }
        Err(error) => Err(stream.explain(error)),
    }
}

impl LogCursor for Cursor {
    fn next(&mut self) -> BrokerFuture<'_, Vec<Bytes>> {
        Box::pin(async {
            self.fetch().await?;
            Ok(take(&mut self.records))
        })
    }
}
