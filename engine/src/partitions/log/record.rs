//! A commit as the records of a log, and a log as a table again. `docs/formats.md` has the layout.

use bytes::{Buf, BufMut, Bytes};
use callboard_core::{
    BrokerError,
    broker::{LogStore, Offset},
};
use serde::{Deserialize, Serialize};

use super::table::{self, Table};

const VERSION: u8 = 1;
/// Version, checksum, flags, the count of partitions and the record's number.
const HEADER: usize = 1 + 4 + 1 + 4 + 8;
const BEGINS: u8 = 1;
const ENDS: u8 = 2;

/// What every commit says, before its entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Head {
    /// Random, to tell this log from any other.
    pub(crate) log: u64,
    /// The number of the first record that is still needed.
    pub(super) first: u64,
    /// All of the source through here is done with, but for the open keys. `None` before the first read.
    pub(crate) position: Option<Offset>,
    /// Through here, other entities' outputs that came twice have been found.
    pub(crate) judged: Offset,
    /// How many outputs it has numbered.
    pub(crate) outputs: u64,
    /// The last id that it gave to a reminder.
    pub(crate) reminders: u64,
}

/// Cuts a commit into records of at most `most` bytes, numbered from `first`.
pub(super) fn records(commit: &[u8], first: u64, partitions: u32, most: usize) -> Vec<Bytes> {
    let parts = commit.chunks(most.saturating_sub(HEADER).max(1));
    let last = parts.len() - 1;
    let record = |(place, part): (usize, &[u8])| {
        let mut record = Vec::with_capacity(HEADER + part.len());
        record.extend([VERSION, 0, 0, 0, 0]);
        record.put_u8(u8::from(place == 0) * BEGINS + u8::from(place == last) * ENDS);
        record.put_u32_le(partitions);
        record.put_u64_le(first + place as u64);
        record.extend_from_slice(part);
        let checksum = crc32c::crc32c(&record[5..]);
        record[1..5].copy_from_slice(&checksum.to_le_bytes());
        record.into()
    };
    parts.enumerate().map(record).collect()
}

struct Record<'a> {
    flags: u8,
    partitions: u32,
    number: u64,
    part: &'a [u8],
}

fn parse(mut bytes: &[u8]) -> Result<Record<'_>, BrokerError> {
    if bytes.len() < HEADER {
        return Err(damaged("a record is cut short"));
    }
    let (version, checksum) = (bytes.get_u8(), bytes.get_u32_le());
    if checksum != crc32c::crc32c(bytes) {
        return Err(damaged("a record does not match its checksum"));
    }
    if version != VERSION {
        return Err(BrokerError::invalid(format!(
            "it has format {version}, which a later release wrote; this one reads format {VERSION}"
        )));
    }
    Ok(Record {
        flags: bytes.get_u8(),
        partitions: bytes.get_u32_le(),
        number: bytes.get_u64_le(),
        part: bytes,
    })
}

pub(crate) fn damaged(how: impl std::fmt::Display) -> BrokerError {
    BrokerError::invalid(format!(
        "it is damaged, as {how}; restore it from a backup, or start anew under another durable or subscription name"
    ))
}

/// The count of partitions that a log was written with, unless it is empty.
pub(crate) async fn partitions_of(
    logs: &dyn LogStore,
    log: &str,
) -> Result<Option<u32>, BrokerError> {
    let records = logs.read(log).await?.next().await?;
    let first = records.first().map(|it| parse(it)).transpose()?;
    Ok(first.map(|it| it.partitions))
}

/// What a log holds.
#[derive(Default)]
pub(crate) struct Restored {
    pub(crate) table: Table,
    /// `None` if no commit is complete.
    pub(crate) head: Option<Head>,
    pub(crate) partitions: Option<u32>,
    pub(super) next_record: u64,
    pub(super) bytes: usize,
    /// From this record on, every commit has been applied.
    whole_from: Option<u64>,
    commit: Option<Vec<u8>>,
}

impl Restored {
    /// Reads a whole log, and keeps the entries that are wanted.
    pub(crate) async fn read(
        logs: &dyn LogStore,
        log: &str,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Self, BrokerError> {
        let (mut this, mut cursor) = (Self::default(), logs.read(log).await?);
        loop {
            let records = cursor.next().await?;
            if records.is_empty() {
                return this.check().map(|()| this);
            }
            (records.iter()).try_for_each(|record| this.add(record, &is_wanted))?;
        }
    }

    pub(crate) fn add(
        &mut self,
        record: &[u8],
        is_wanted: &impl Fn(&[u8]) -> bool,
    ) -> Result<(), BrokerError> {
        let record = parse(record)?;
        if record.number + 1 == self.next_record {
            // It was sent again, after a receipt was lost.
            return Ok(());
        }
        if record.number != self.next_record {
            // No harm, if compaction has made all before it needless. `check` finds that out.
            *self = Self::default();
        }
        (self.next_record, self.partitions) = (record.number + 1, Some(record.partitions));
        self.bytes += record.part.len();
        if record.flags & BEGINS != 0 {
            // This drops a commit that its writer did not live to finish.
            self.commit = Some(Vec::new());
            self.whole_from.get_or_insert(record.number);
        }
        if let Some(commit) = &mut self.commit {
            commit.extend_from_slice(record.part);
        }
        match self.commit.take_if(|_| record.flags & ENDS != 0) {
            Some(commit) => (self.apply(&commit, is_wanted))
                .ok_or_else(|| damaged(format_args!("record {} cannot be read", record.number))),
            None => Ok(()),
        }
    }

    fn apply(&mut self, mut commit: &[u8], is_wanted: &impl Fn(&[u8]) -> bool) -> Option<()> {
        self.head = Some(rmp_serde::from_read(&mut commit).ok()?);
        while !commit.is_empty() {
            let (key, value) = (table::read(&mut commit)??, table::read(&mut commit)?);
            if is_wanted(key) {
                self.table.restore(key, value);
            }
        }
        Some(())
    }

    pub(super) fn check(&self) -> Result<(), BrokerError> {
        let needed = self.head.map_or(0, |it| it.first);
        match self.whole_from.unwrap_or(self.next_record) {
            from if from > needed => Err(damaged(format_args!(
                "it needs its records from number {needed}, and is whole only from {from}"
            ))),
            _ => Ok(()),
        }
    }
}
