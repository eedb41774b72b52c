//! A partition's log: its commits, and their compaction.
//!
//! There is no snapshot apart from the commits. To compact, each of the next few also carries a
//! part of the table, and once all of it has been carried the records before them are removed.

mod places;
mod record;
mod table;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use callboard_core::{
    BrokerError,
    broker::{LogStore, LogWriter, Offset},
};
use tokio::time::Instant;

pub(crate) use self::{
    record::{Head, Restored, damaged, partitions_of},
    table::Table,
};

/// A log is compacted once it is this much larger than twice its table.
const SLACK: usize = 64 << 10;
/// Removing records costs a broker far more than adding them.
const COMPACT_EVERY: Duration = Duration::from_secs(2);
/// A log that is this much larger than four times its table does not wait for that.
const URGENT: usize = 2 << 20;
/// The least that a commit copies. Handlers wait for the table meanwhile.
const COPY_BYTES: usize = 128 << 10;

/// Makes commits, without I/O.
pub(crate) struct Committer {
    pub(crate) head: Head,
    partitions: u32,
    max_record: usize,
    next_record: u64,
    /// Of the records that are still needed.
    bytes: usize,
    /// The first record of the compaction that is under way, and the bytes before it.
    compaction: Option<(u64, usize)>,
    compact_at: Instant,
}

/// One commit, ready to be written.
pub(crate) struct Commit {
    pub(super) records: VecDeque<Bytes>,
    begins_compaction: bool,
    ends_compaction: bool,
}

impl Committer {
    /// Goes on from `restored`, and takes its table out. An empty log gets `new_id`.
    pub(crate) fn new(
        restored: Restored,
        new_id: u64,
        partitions: u32,
        max_record: usize,
    ) -> (Self, Table) {
        let head = restored.head.unwrap_or(Head {
            log: new_id,
            ..Head::default()
        });
        let this = Self {
            head,
            partitions,
            max_record,
            next_record: restored.next_record,
            bytes: restored.bytes,
            compaction: None,
            compact_at: Instant::now(),
        };
        (this, restored.table)
    }

    /// When it wants a commit for compaction's sake alone, if it does.
    pub(crate) fn compaction_due(&self, table: &Table) -> Option<Instant> {
        let is_wanted = self.compaction.is_some() || self.bytes > 2 * table.bytes() + SLACK;
        is_wanted.then_some(self.compact_at)
    }

    pub(crate) fn commit(&mut self, table: &mut Table, now: Instant) -> Commit {
        let mut entries = Vec::new();
        table.write_changes(&mut entries);
        let is_due = self.compaction_due(table).is_some_and(|due| due <= now)
            || self.bytes > 4 * table.bytes() + URGENT;
        let begins_compaction = is_due && self.compaction.is_none();
        if begins_compaction {
            self.compaction = Some((self.next_record, self.bytes));
            self.compact_at = now;
            table.begin_copy();
        }
        // Faster than the changes come, so that the log does not grow much meanwhile.
        let share = COPY_BYTES.max(2 * entries.len());
        let ended = self.compaction.take_if(|_| table.copy(&mut entries, share));
        if let Some((first, bytes_before)) = ended {
            (self.head.first, self.compact_at) = (first, now + COMPACT_EVERY);
            self.bytes -= bytes_before;
        }
        let mut commit = rmp_serde::to_vec(&self.head).expect("numbers can always be written");
        commit.append(&mut entries);
        let records = record::records(&commit, self.next_record, self.partitions, self.max_record);
        self.next_record += records.len() as u64;
        self.bytes += commit.len();
        Commit {
            records: records.into(),
            begins_compaction,
            ends_compaction: ended.is_some(),
        }
    }
}

/// Writes commits.
pub(crate) struct Writer {
    log: Box<dyn LogWriter>,
    /// Where the latest compaction began.
    compacted_from: Offset,
    needs_trim: bool,
}

impl Writer {
    /// Stops the log's last writer, and reads all that it wrote.
    pub(crate) async fn claim(
        logs: &dyn LogStore,
        log: &str,
    ) -> Result<(Self, Restored), BrokerError> {
        let this = Self {
            log: logs.claim(log).await?,
            compacted_from: 0,
            needs_trim: false,
        };
        Ok((this, Restored::read(logs, log, |_| true).await?))
    }

    /// After an error, `commit` has what is left to write.
    pub(crate) async fn write(&mut self, commit: &mut Commit) -> Result<(), BrokerError> {
        while let Some(record) = commit.records.front() {
            let offset = self.log.append(record.clone()).await?;
            if std::mem::take(&mut commit.begins_compaction) {
                self.compacted_from = offset;
            }
            commit.records.pop_front();
        }
        self.needs_trim = commit.ends_compaction;
        Ok(())
    }

    pub(crate) fn needs_trim(&self) -> bool {
        self.needs_trim
    }

    /// If it fails, the next compaction's makes up for it.
    pub(crate) async fn trim(&mut self) -> Result<(), BrokerError> {
        self.needs_trim = false;
        self.log.trim(self.compacted_from).await
    }
}
