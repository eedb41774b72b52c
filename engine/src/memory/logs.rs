//! The memory broker's logs and channels.

use std::{
    collections::{HashMap, VecDeque},
    future::ready,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use callboard_core::{
    BrokerError, ErrorKind,
    broker::{BrokerFuture, Heard, LogCursor, LogStore, LogWriter, Offset},
    since_epoch,
};
use futures_util::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::Instant};

/// As on a NATS server with its defaults, less room for headers.
const MAX_RECORD: usize = (1 << 20) - 4096;
const RECENT: Duration = Duration::from_secs(10);
const RECORDS_AT_ONCE: usize = 64;

/// What the replicas of one app share.
pub(super) struct Space {
    logs: HashMap<String, Arc<Mutex<Log>>>,
    channels: HashMap<String, Channel>,
    connections: u64,
    /// One moment, on tokio's clock and since the epoch.
    origin: (Instant, Duration),
}

#[derive(Default)]
struct Log {
    records: VecDeque<Bytes>,
    trimmed: usize,
    claims: u64,
}

#[derive(Default)]
struct Channel {
    /// The last message of each connection that has none in `recent`, oldest first.
    older: Vec<(u64, Heard)>,
    recent: VecDeque<(u64, Heard)>,
    listeners: Vec<mpsc::UnboundedSender<Heard>>,
}

impl Default for Space {
    fn default() -> Self {
        Self {
            logs: HashMap::new(),
            channels: HashMap::new(),
            connections: 0,
            origin: (Instant::now(), since_epoch()),
        }
    }
}

/// One connection's way to a [`Space`].
pub(super) struct MemoryLogs {
    space: Arc<Mutex<Space>>,
    connection: u64,
}

impl MemoryLogs {
    pub(super) fn new(space: Arc<Mutex<Space>>) -> Self {
        let connection = {
            let mut space = space.lock();
            space.connections += 1;
            space.connections
        };
        Self { space, connection }
    }
}

impl LogStore for MemoryLogs {
    fn max_record(&self) -> usize {
        MAX_RECORD
    }

    fn claim<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogWriter>> {
        Box::pin(async {
            let log = (self.space.lock().logs.entry(log.to_owned()).or_default()).clone();
            let claim = {
                let mut log = log.lock();
                log.claims += 1;
                log.claims
            };
            Ok(Box::new(Writer { log, claim }) as _)
        })
    }

    fn read<'a>(&'a self, log: &'a str) -> BrokerFuture<'a, Box<dyn LogCursor>> {
        Box::pin(async {
            let log = self.space.lock().logs.get(log).cloned();
            let records = log.map(|it| it.lock().records.clone());
            Ok(Box::new(Cursor(records.unwrap_or_default())) as _)
        })
    }

    fn send<'a>(&'a self, channel: &'a str, payload: Bytes) -> BrokerFuture<'a, ()> {
        Box::pin(async {
            check_size(&payload)?;
            let mut space = self.space.lock();
            let at = space.origin.1 + space.origin.0.elapsed();
            let channel = space.channels.entry(channel.to_owned()).or_default();
            channel.send(self.connection, Heard { at, payload });
            Ok(())
        })
    }

    fn listen<'a>(
        &'a self,
        channel: &'a str,
        with_recent: bool,
    ) -> BrokerFuture<'a, LocalBoxStream<'static, Heard>> {
        Box::pin(async move {
            let (listener, mut heard) = mpsc::unbounded_channel();
            let mut space = self.space.lock();
            let channel = space.channels.entry(channel.to_owned()).or_default();
            if with_recent {
                for (_, message) in channel.older.iter().chain(&channel.recent) {
                    let _ = listener.send(message.clone());
                }
            }
            channel.listeners.retain(|it| !it.is_closed());
            channel.listeners.push(listener);
            let heard = stream::poll_fn(move |context| heard.poll_recv(context));
            Ok(heard.chain(stream::pending()).boxed_local())
        })
    }

    fn is_local(&self) -> bool {
        true
    }
}

impl Channel {
    fn send(&mut self, sender: u64, heard: Heard) {
        self.listeners.retain(|it| it.send(heard.clone()).is_ok());
        let is_old = |(_, it): &mut (u64, Heard)| it.at + RECENT < heard.at;
        while let Some(old) = self.recent.pop_front_if(is_old) {
            self.older.retain(|(earlier, _)| *earlier != old.0);
            self.older.push(old);
        }
        self.older.retain(|(earlier, _)| *earlier != sender);
        self.recent.push_back((sender, heard));
    }
}

struct Writer {
    log: Arc<Mutex<Log>>,
    claim: u64,
}

impl LogWriter for Writer {
    fn append(&mut self, record: Bytes) -> BrokerFuture<'_, Offset> {
        Box::pin(async {
            check_size(&record)?;
            let mut log = self.log.lock();
            if log.claims != self.claim {
                let text = "another replica has claimed the log";
                return Err(BrokerError::new(ErrorKind::Busy, text));
            }
            log.records.push_back(record);
            Ok((log.trimmed + log.records.len()) as Offset)
        })
    }

    fn trim(&mut self, first: Offset) -> BrokerFuture<'_, ()> {
        Box::pin(async move {
            let mut log = self.log.lock();
            let count = (first as usize).saturating_sub(log.trimmed + 1);
            log.trimmed += {
                let count = count.min(log.records.len());
                log.records.drain(..count).len()
            };
            Ok(())
        })
    }
}

struct Cursor(VecDeque<Bytes>);

impl LogCursor for Cursor {
    fn next(&mut self) -> BrokerFuture<'_, Vec<Bytes>> {
        let count = self.0.len().min(RECORDS_AT_ONCE);
        Box::pin(ready(Ok(self.0.drain(..count).collect())))
    }
}

fn check_size(bytes: &[u8]) -> Result<(), BrokerError> {
    match bytes.len() {
        ..=MAX_RECORD => Ok(()),
        size => Err(BrokerError::refused(format!(
            "{size} bytes are more than the {MAX_RECORD} that a record may have"
        ))),
    }
}
