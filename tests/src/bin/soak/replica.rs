//! One replica of the service, with a journal and a network of its own.

use std::time::{Duration, Instant};

use callboard_tests::Process;
use tempfile::TempDir;
use test_brokers::Proxy;
use tokio::time::sleep;

use crate::{Options, Result, broker::Broker, journal::Journal, service::Orders};

pub struct Replica {
    process: Process,
    orders: Orders,
    proxies: Vec<Proxy>,
    journal: Journal,
    pub credited: Journal,
    /// The highest number that it has handled.
    pub newest: Option<u64>,
    pub last_progress: Instant,
    _folder: TempDir,
}

impl Replica {
    pub async fn start(broker: &Broker, options: &Options) -> Result<Self> {
        let (folder, (proxies, url)) = (TempDir::new()?, broker.proxies());
        let orders = Orders {
            mode: broker.mode(),
            url,
            folder: folder.path().into(),
            seed: options.seed,
            is_keyed: options.keyed,
            has_bank: options.bank,
            partitions: options.partitions,
        };
        Ok(Self {
            process: orders.start().await?,
            orders,
            proxies,
            journal: Journal::open(folder.path(), Journal::HANDLED)?,
            credited: Journal::open(folder.path(), Journal::CREDITED)?,
            newest: None,
            last_progress: Instant::now(),
            _folder: folder,
        })
    }

    /// Sends a signal such as `KILL`, and returns once a new process has started.
    pub async fn restart(&mut self, signal: &str) -> Result<()> {
        self.process.signal(signal);
        self.process.exit().await;
        self.process = self.orders.start().await?;
        Ok(())
    }

    /// It wakes with the partitions that it had, which others have taken since.
    pub async fn stop(&self, length: Duration) {
        self.process.signal("STOP");
        sleep(length).await;
        self.process.signal("CONT");
    }

    pub fn cut(&self) {
        self.proxies.iter().for_each(Proxy::cut);
    }

    /// Afterwards new connections work. The old ones stay open and dead, for the service to notice.
    pub async fn silence(&self, length: Duration) {
        self.proxies.iter().for_each(Proxy::swallow);
        sleep(length).await;
        self.proxies.iter().for_each(Proxy::restore);
    }

    /// The numbers handled since the last call. It is an error if the process has ended.
    pub fn news(&mut self) -> Result<Vec<u64>> {
        if let Some(status) = self.process.ended() {
            return Err(format!("a replica ended by itself ({status}). {}", self.log()).into());
        }
        let numbers: Vec<_> = self.journal.news()?.into_iter().map(|it| it.0).collect();
        if let Some(&highest) = numbers.iter().max() {
            self.newest = self.newest.max(Some(highest));
            self.last_progress = Instant::now();
        }
        Ok(numbers)
    }

    /// What it has noted for the check of key order.
    pub fn order(&self) -> Result<Vec<(u64, Duration)>> {
        Ok(Journal::open(&self.orders.folder, Journal::ORDER)?.news()?)
    }

    pub fn log(&self) -> String {
        let lines = self.process.lines();
        let tail = lines[lines.len().saturating_sub(30)..].join("\n");
        format!("Its log ends:\n{tail}")
    }
}
