//! The faults of logs, channels and seekable sources.

use std::{
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use callboard_core::{
    BrokerError,
    broker::{
        Batch, BrokerFuture, Heard, LogCursor, LogStore, LogWriter, Offset, Reader, Resume,
        Seekable,
    },
};
use futures_util::{StreamExt, future::LocalBoxFuture, stream::LocalBoxStream};
use tokio::time::sleep;

use super::{
    Fault,
    broker::{Proxy, Shared},
};

/// How long the app waits for an answer that never comes.
const SILENCE: Duration = Duration::from_secs(1);

impl Shared {
    /// Makes a call to the broker. In seeded mode it, or its answer, is sometimes lost.
    async fn call<T>(
        &self,
        call: impl Future<Output = Result<T, BrokerError>>,
    ) -> Result<T, BrokerError> {
        if !self.has_started.load(Relaxed) {
            return call.await;
        }
        self.link.check()?;
        self.lose_if(self.faults.is_unlucky()).await?;
        let answer = call.await?;
        self.lose_if(self.faults.is_unlucky()).await?;
        Ok(answer)
    }

    async fn lose_if(&self, is_lost: bool) -> Result<(), BrokerError> {
        if is_lost {
            sleep(SILENCE).await;
            return Err(BrokerError::unavailable("the test has lost the answer"));
        }
        self.link.check()
    }

    fn strikes_log(&self, fault: Fault, log: &str) -> bool {
        let sources = self.seekables.lock();
        let source = sources.iter().find(|(name, _)| log.contains(name));
        (self.faults).strikes_commit(fault, log, source.map(|(_, source)| source))
    }
}

impl LogStore for Proxy<Rc<dyn LogStore>> {
    fn max_record(&self) -> usize {
        self.0.max_record()
    }

    fn claim<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogWriter>> {
        Box::pin(async move {
            let writer = self.1.call(async { self.0.claim(log).await }).await?;
            Ok(Box::new(Proxy((writer, log.to_owned()), self.1.clone())) as _)
        })
    }

    fn read<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogCursor>> {
        Box::pin(async move {
            let cursor = self.1.call(async { self.0.read(log).await }).await?;
            Ok(Box::new(Proxy(cursor, self.1.clone())) as _)
        })
    }

    fn send<'a>(&'a self, channel: &'a str, payload: Bytes) -> BrokerFuture<'a, ()> {
        Box::pin(self.1.call(async { self.0.send(channel, payload).await }))
    }

    fn listen<'a>(
        &'a self,
        channel: &'a str,
        with_recent: bool,
    ) -> BrokerFuture<'a, LocalBoxStream<'static, Heard>> {
        Box::pin(async move {
            let listening = async { self.0.listen(channel, with_recent).await };
            let (heard, link) = (self.1.call(listening).await?, self.1.link.clone());
            let hold_back = move |heard| {
                let link = link.clone();
                async move {
                    link.until_up().await;
                    heard
                }
            };
            Ok(heard.then(hold_back).boxed_local())
        })
    }

    fn is_local(&self) -> bool {
        self.0.is_local()
    }

    fn until_cut(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(self.1.link.until_upset())
    }
}

/// A writer, and its log's name.
impl LogWriter for Proxy<(Box<dyn LogWriter>, String)> {
    fn append(&mut self, record: Bytes) -> BrokerFuture<'_, Offset> {
        let Self((writer, log), shared) = self;
        Box::pin(async {
            shared.link.check()?;
            (shared.lose_if(shared.strikes_log(Fault::LostCommit, log))).await?;
            let offset = writer.append(record).await?;
            (shared.lose_if(shared.strikes_log(Fault::LostCommitReceipt, log))).await?;
            Ok(offset)
        })
    }

    fn trim(&mut self, first: Offset) -> BrokerFuture<'_, ()> {
        let Self((writer, _), shared) = self;
        Box::pin(shared.call(async move { writer.trim(first).await }))
    }
}

impl LogCursor for Proxy<Box<dyn LogCursor>> {
    fn next(&mut self) -> BrokerFuture<'_, Vec<Bytes>> {
        let Self(cursor, shared) = self;
        Box::pin(async {
            // With no answer lost, since that would skip its records.
            if shared.has_started.load(Relaxed) {
                shared.lose_if(shared.faults.is_unlucky()).await?;
            }
            cursor.next().await
        })
    }
}

impl Seekable for Proxy<Rc<dyn Seekable>> {
    fn name(&self) -> String {
        self.0.name()
    }

    fn origin(&self) -> Option<String> {
        self.0.origin()
    }

    fn partitions(&self) -> Option<u32> {
        self.0.partitions()
    }

    fn partition_of(&self, key: &[u8]) -> Option<u32> {
        self.0.partition_of(key)
    }

    fn subscribe(&self, is_new: bool) -> BrokerFuture<'_, ()> {
        self.0.subscribe(is_new)
    }

    fn resume(&self, partition: u32, offset: Option<Offset>) -> BrokerFuture<'_, Resume> {
        Box::pin((self.1).call(async move { self.0.resume(partition, offset).await }))
    }

    fn reader(&self, partition: Option<u32>, after: Offset, is_again: bool) -> Box<dyn Reader> {
        Box::new(ProxyReader {
            reader: self.0.reader(partition, after, is_again),
            shared: self.1.clone(),
            held: None,
        })
    }

    fn end(&self, partition: Option<u32>, after: Offset) -> BrokerFuture<'_, Offset> {
        Box::pin((self.1).call(async move { self.0.end(partition, after).await }))
    }

    fn release(&self, partition: u32, first: Offset) -> BrokerFuture<'_, ()> {
        Box::pin((self.1).call(async move { self.0.release(partition, first).await }))
    }
}

struct ProxyReader {
    reader: Box<dyn Reader>,
    shared: Arc<Shared>,
    /// What was read and has not got through.
    held: Option<Batch>,
}

impl Reader for ProxyReader {
    fn next(&mut self, room: usize) -> BrokerFuture<'_, Batch> {
        Box::pin(async move {
            let shared = &self.shared;
            shared.link.check()?;
            if self.held.is_none() {
                self.held = Some(tokio::select! {
                    biased;
                    // Only the memory broker's reader is known to be safe to cancel.
                    cause = shared.link.until_down(), if shared.substitute.is_some() => return Err(cause),
                    batch = self.reader.next(room) => batch?,
                });
            }
            shared.lose_if(shared.faults.is_unlucky()).await?;
            Ok(self.held.take().unwrap_or_default())
        })
    }
}
