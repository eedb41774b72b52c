//! Adding to one log, for as long as nobody else has claimed it.

use std::{rc::Rc, time::Duration};

use async_nats::{HeaderMap, HeaderName};
use bytes::Bytes;
use callboard_core::{
    BrokerError, ErrorKind, Headers,
    broker::{BrokerFuture, LogWriter, Offset},
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{PREVIOUS, stream::OwnStream};
use crate::connection::{
    api::{ApiError, STREAM_NOT_FOUND},
    stored::{Stored, add_headers},
};

const WRONG_LAST_SEQUENCE: u64 = 10071;
/// On a cluster: an earlier message on the subject is still being replicated.
const WRITE_IN_FLIGHT: u64 = 10164;
const STORE_FAILED: u64 = 10077;
const IN_FLIGHT_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Writer {
    stream: Rc<OwnStream>,
    subject: String,
    /// The sequence of its claim, or of its last record.
    last: u64,
}

impl Writer {
    pub(super) fn new(stream: Rc<OwnStream>, subject: String, claim: u64) -> Self {
        Self {
            stream,
            subject,
            last: claim,
        }
    }

    async fn add(&mut self, record: Bytes) -> Result<u64, BrokerError> {
        let start = Instant::now();
        loop {
            let mut headers = HeaderMap::new();
            let mut last = itoa::Buffer::new();
            headers.insert(HeaderName::from_static(PREVIOUS), last.format(self.last));
            let error = match self
                .stream
                .store(&self.subject, headers, record.clone())
                .await
            {
                Ok(sequence) => return Ok(sequence),
                Err(error) => error,
            };
            if error.is(WRONG_LAST_SEQUENCE) {
                match self.own_successor().await? {
                    Some(own) if own.payload == record => return Ok(own.sequence),
                    Some(own) => self.last = own.sequence,
                    None => {}
                }
            } else if !error.is(WRITE_IN_FLIGHT) {
                return Err(self.failure(error).await);
            }
            if start.elapsed() > IN_FLIGHT_WAIT {
                let cause = BrokerError::unavailable("an earlier write is still on its way");
                return Err(self.stream.explain(cause));
            }
            sleep(start.elapsed() / 2).await;
        }
    }

    /// Asks the leader why the last message is not the expected one. A lost receipt gives this
    /// writer's own record, and `None` means that the expectation holds after all.
    async fn own_successor(&self) -> Result<Option<Stored>, BrokerError> {
        let (api, name) = (&self.stream.api, &self.stream.name);
        let Some(next) = Stored::get(api, name, &self.subject, self.last + 1).await? else {
            let own = Stored::get(api, name, &self.subject, self.last).await?;
            return own.map(|_| None).ok_or_else(|| self.lost("was purged"));
        };
        let mut headers = Headers::default();
        add_headers(&mut headers, &next.headers);
        // Only this writer expects that sequence.
        match headers.get_str(PREVIOUS).and_then(|it| it.parse().ok()) == Some(self.last) {
            true => Ok(Some(next)),
            false => Err(self.lost("was claimed by another owner")),
        }
    }

    async fn failure(&self, error: ApiError) -> BrokerError {
        let stream = &self.stream;
        match error {
            ApiError::Failed(_) if matches!(stream.api.stream(&stream.name).await, Ok(None)) => {
                self.lost("was deleted with its stream")
            }
            error if error.is(STREAM_NOT_FOUND) => self.lost("was deleted with its stream"),
            error if error.is(STORE_FAILED) => stream.explain(BrokerError::refused(format!(
                "{error}; give it more room with `nats stream edit`"
            ))),
            error => stream.explain(error),
        }
    }

    fn lost(&self, how: &str) -> BrokerError {
        BrokerError::new(ErrorKind::Busy, format!("log {} {how}", self.subject))
    }
}

impl LogWriter for Writer {
    fn append(&mut self, record: Bytes) -> BrokerFuture<'_, Offset> {
        Box::pin(async move {
            self.last = self.add(record).await?;
            Ok(self.last.into())
        })
    }

    fn trim(&mut self, first: Offset) -> BrokerFuture<'_, ()> {
        Box::pin(async move {
            // The server takes a sequence under 2 for all of the subject.
            let first = first.min(self.last.into()) as u64;
            if first < 2 {
                return Ok(());
            }
            let operation = format!("STREAM.PURGE.{}", self.stream.name);
            let request = json!({ "filter": self.subject, "seq": first });
            let purged = self.stream.api.call(&operation, &request).await;
            purged.map(drop).map_err(|error| self.stream.explain(error))
        })
    }
}
