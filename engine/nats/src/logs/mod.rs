//! The app's logs and channels: a subject for each, in two streams.
//!
//! A claim is an empty message. Each record expects the sequence of the message before it on its
//! subject, so a claim fails the next record of every earlier writer.

mod channel;
mod cursor;
mod stream;
mod writer;

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use async_nats::HeaderMap;
use bytes::Bytes;
use callboard_core::{
    BrokerError,
    broker::{BrokerFuture, Heard, LogCursor, LogStore, LogWriter},
};
use futures_util::stream::LocalBoxStream;
use tokio::sync::Semaphore;

use self::{cursor::Cursor, stream::OwnStream, writer::Writer};
use crate::{connection::streams::Content, dead_letters::stream::LetterStream};

/// It is stored with the record, and so also shows a reader whether one is missing.
const PREVIOUS: &str = "Nats-Expected-Last-Subject-Sequence";
/// What that header takes at most, and more.
const HEADER_ROOM: usize = 128;
/// How many logs are fetched at once. The server disconnects a client that falls 64 MiB behind.
const READERS: usize = 4;

pub(crate) struct NatsLogs {
    logs: Rc<OwnStream>,
    channels: Rc<OwnStream>,
    /// The sequence of this replica's claim to each log that it has not read since.
    claims: RefCell<HashMap<String, u64>>,
    readers: Rc<Semaphore>,
}

impl NatsLogs {
    pub(crate) fn new(letters: &LetterStream) -> Self {
        Self {
            logs: Rc::new(OwnStream::new(letters, Content::Logs)),
            channels: Rc::new(OwnStream::new(letters, Content::Channels)),
            claims: RefCell::default(),
            readers: Rc::new(Semaphore::new(READERS)),
        }
    }

    /// For channels, and for logs if asked: a subject that is published to, or why none can be.
    pub(crate) async fn review(&self, with_logs: bool) -> Vec<Result<String, BrokerError>> {
        let mut found = Vec::new();
        for stream in [&self.channels]
            .into_iter()
            .chain(with_logs.then_some(&self.logs))
        {
            found.push(stream.review().await.map(|()| stream.any_subject()));
        }
        found
    }
}

impl LogStore for NatsLogs {
    fn max_record(&self) -> usize {
        let streams = [&self.logs, &self.channels].map(|it| it.max_message.get());
        let most = streams
            .into_iter()
            .fold(self.logs.api.link.client.max_payload(), usize::min);
        most.saturating_sub(HEADER_ROOM)
    }

    fn claim<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogWriter>> {
        Box::pin(async move {
            let subject = self.logs.provide(log).await?;
            let claim = self.logs.store(&subject, HeaderMap::new(), Bytes::new());
            let sequence = claim.await.map_err(|error| self.logs.explain(error))?;
            self.claims.borrow_mut().insert(log.to_owned(), sequence);
            Ok(Box::new(Writer::new(self.logs.clone(), subject, sequence)) as _)
        })
    }

    fn read<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogCursor>> {
        Box::pin(async move {
            let claim = self.claims.borrow().get(log).copied().unwrap_or(0);
            let cursor = Cursor::open(&self.logs, log, claim, &self.readers).await;
            self.claims.borrow_mut().remove(log);
            Ok(Box::new(cursor?) as _)
        })
    }

    fn send<'a>(&'a self, channel: &'a str, payload: Bytes) -> BrokerFuture<'a, ()> {
        Box::pin(async move {
            let subject = self.channels.provide(channel).await?;
            let sent = self.channels.store(&subject, HeaderMap::new(), payload);
            sent.await
                .map(drop)
                .map_err(|error| self.channels.explain(error))
        })
    }

    fn listen<'a>(
        &'a self,
        channel: &'a str,
        with_recent: bool,
    ) -> BrokerFuture<'a, LocalBoxStream<'static, Heard>> {
        Box::pin(channel::listen(self.channels.clone(), channel, with_recent))
    }
}
