//! A subscription's logs, and which of them has a key.

use std::rc::Rc;

use callboard_core::{
    BrokerError, ErrorKind,
    broker::{Connection, LogStore, Plan, Seekable},
    key_hash,
};

use super::{
    entries,
    log::{Committer, Head, Restored, Writer, damaged, partitions_of},
    store::Data,
};
use crate::schedule::Schedule;

pub(crate) const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) logs: Rc<dyn LogStore>,
    pub(crate) source: Rc<dyn Seekable>,
    pub(crate) name: Rc<str>,
    pub(crate) partitions: u32,
    /// Whether it had no logs when it was opened.
    is_new: bool,
}

impl Layout {
    /// Refuses a count of partitions that the source or the logs do not have.
    pub(crate) async fn open(
        connection: &dyn Connection,
        plan: &Plan,
        siblings: &[Plan],
    ) -> Result<Self, BrokerError> {
        let (this, stored) = Self::find(connection, plan, siblings).await?;
        check_count(stored, this.partitions).map(|()| this)
    }

    /// With the count that the logs have, only to read them. A topic's may have grown for good.
    pub(crate) async fn open_stored(
        connection: &dyn Connection,
        plan: &Plan,
        siblings: &[Plan],
    ) -> Result<Self, BrokerError> {
        let (this, stored) = Self::find(connection, plan, siblings).await?;
        let partitions = stored.unwrap_or(this.partitions);
        Ok(Self { partitions, ..this })
    }

    /// Also returns the count of partitions that the logs were written with.
    async fn find(
        connection: &dyn Connection,
        plan: &Plan,
        siblings: &[Plan],
    ) -> Result<(Self, Option<u32>), BrokerError> {
        let source = match plan.source.get::<Schedule>() {
            Some(schedule) => schedule.open(&plan.name)?,
            None => connection.seekable(plan, siblings).await?,
        };
        let no_logs = || BrokerError::invalid("this broker cannot keep logs");
        let mut this = Self {
            is_new: false,
            logs: connection.logs().ok_or_else(no_logs)?,
            name: source.name().into(),
            partitions: source.partitions().or(plan.partitions).unwrap_or(1),
            source,
        };
        if let Some(asked) = plan.partitions.filter(|it| *it != this.partitions) {
            return Err(BrokerError::invalid(format!(
                "partitions({asked}) is set, and the source has {} of its own; remove it",
                this.partitions
            )));
        }
        if this.partitions > super::MAX_PARTITIONS {
            let (has, most) = (this.partitions, super::MAX_PARTITIONS);
            return Err(BrokerError::invalid(format!(
                "it has {has} partitions, and the most is {most}"
            )));
        }
        let stored = stored_count(&*this.logs, &this.name).await?;
        this.is_new = stored.is_none();
        Ok((this, stored))
    }

    /// Has the source keep its messages for these logs.
    pub(crate) async fn subscribe(&self) -> Result<(), BrokerError> {
        self.source.subscribe(self.is_new).await
    }

    /// Finds the count of partitions that [`open`](Self::open) would refuse, and changes nothing.
    pub(crate) async fn review(
        connection: &dyn Connection,
        plan: &Plan,
    ) -> Result<(), BrokerError> {
        // A schedule always has one.
        if plan.source.get::<Schedule>().is_some() {
            return Ok(());
        }
        let Some(((name, own), logs)) = connection.peek(plan).await?.zip(connection.logs()) else {
            return Ok(());
        };
        let count = own.or(plan.partitions).unwrap_or(1);
        check_count(stored_count(&*logs, &name).await?, count)
    }

    pub(crate) fn log(&self, partition: u32) -> String {
        log_name(&self.name, partition)
    }

    /// Has a record once every partition's log has one, after which none can rightly be empty.
    fn marker(&self) -> String {
        format!("{} begun", self.name)
    }

    #[inline]
    pub(crate) fn partition_of(&self, key: &[u8]) -> u32 {
        let by_hash = || (key_hash(key).get() % u64::from(self.partitions)) as u32;
        self.source.partition_of(key).unwrap_or_else(by_hash)
    }

    async fn has_begun(&self) -> Result<bool, BrokerError> {
        Ok(!self
            .logs
            .read(&self.marker())
            .await?
            .next()
            .await?
            .is_empty())
    }

    /// Writes the marker if it is time, and says whether it is there.
    pub(super) async fn mark_begun(&self) -> Result<bool, BrokerError> {
        if self.has_begun().await? {
            return Ok(true);
        }
        for partition in 0..self.partitions {
            if partitions_of(&*self.logs, &self.log(partition))
                .await?
                .is_none()
            {
                return Ok(false);
            }
        }
        let mut marker = self.logs.claim(&self.marker()).await?;
        marker.append("1".into()).await.map(|_| true)
    }

    async fn check(&self, restored: &Restored) -> Result<(), BrokerError> {
        check_count(restored.partitions, self.partitions)?;
        match restored.partitions.is_none() && self.has_begun().await? {
            true => Err(damaged("all its records are gone")),
            false => Ok(()),
        }
    }

    /// Becomes a partition's writer, and restores it.
    pub(crate) async fn claim(&self, partition: u32) -> Result<(Writer, Restored), BrokerError> {
        let (writer, restored) = Writer::claim(&*self.logs, &self.log(partition)).await?;
        self.check(&restored).await?;
        Ok((writer, restored))
    }

    /// Changes a partition in one commit, from outside. A running owner then starts again from the log.
    pub(crate) async fn amend<T>(
        &self,
        partition: u32,
        change: impl Fn(&mut Head, &mut Data) -> Result<T, BrokerError>,
    ) -> Result<T, BrokerError> {
        let attempt = async || {
            let (mut writer, restored) = self.claim(partition).await?;
            let (id, most) = (entries::random(), self.logs.max_record());
            let (mut committer, table) = Committer::new(restored, id, self.partitions, most);
            let mut data = Data::restore(table, committer.head.reminders)?;
            let result = change(&mut committer.head, &mut data)?;
            committer.head.reminders = data.last_id();
            let mut commit = committer.commit(&mut data.table, tokio::time::Instant::now());
            writer.write(&mut commit).await.map(|()| result)
        };
        let mut result = attempt().await;
        // The owner may have claimed its log back.
        for _ in 0..8 {
            if (result.as_ref()).is_err_and(|it| it.kind() == ErrorKind::Busy) {
                result = attempt().await;
            }
        }
        result.map_err(|it| it.context(format!("partition {partition}")))
    }

    /// Reads what is committed of the wanted entries, while its owner goes on.
    pub(crate) async fn read(
        &self,
        partition: u32,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Restored, BrokerError> {
        let log = self.log(partition);
        let mut result = Restored::read(&*self.logs, &log, &is_wanted).await;
        // A compaction may have removed records while they were read.
        for _ in 0..3 {
            if result.is_err() {
                result = Restored::read(&*self.logs, &log, &is_wanted).await;
            }
        }
        let restored = result?;
        self.check(&restored).await.map(|()| restored)
    }
}

fn log_name(source: &str, partition: u32) -> String {
    format!("{source} {partition}")
}

async fn stored_count(logs: &dyn LogStore, source: &str) -> Result<Option<u32>, BrokerError> {
    match partitions_of(logs, &log_name(source, 0)).await {
        // Damage keeps only its own partition from working.
        Err(error) if error.kind() == ErrorKind::Invalid => Ok(None),
        stored => stored,
    }
}

fn check_count(stored: Option<u32>, count: u32) -> Result<(), BrokerError> {
    match stored.filter(|it| *it != count) {
        None => Ok(()),
        Some(stored) => Err(BrokerError::invalid(format!(
            "its logs have {stored} partitions, and it now has {count}. Keep {stored}, or move to a \
             new durable or subscription name. With entities, stop the replicas, run `entity export`, \
             and then `entity import` with the new name. Without, stop the producers until the lag \
             is 0, and have the new name start at the latest message"
        ))),
    }
}
