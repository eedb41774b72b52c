//! One subscription's table in a file of pending copies: a log of those that came and went.
//!
//! Copies leave in another order than they came, so taking each out of its row would rewrite a row
//! for each. A removal is appended instead. Rows go from the front of the log, and what still
//! waits in them moves to its end.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, BufMut};
use callboard_actors::Change;
use callboard_core::Packed;
use foldhash::HashMap;
use redb::{ReadableTable, Table};

use super::file::Result;

/// With the database's own bytes, a row then fills a page of 64 KiB.
const ROW_BYTES: usize = 65_000;
const HEAD_BYTES: usize = 20;
/// In place of a due time.
const REMOVED: u64 = u64::MAX;
/// A write moves at most this many times the bytes that it adds or frees, so that none takes long.
const EFFORT: usize = 4;
const DAMAGED: &str = "a copy in it is damaged";

pub(super) type Row = &'static [u8];

struct Record<'a> {
    id: u64,
    due: u64,
    length: usize,
    /// Empty in a removal.
    packed: &'a [u8],
}

impl<'a> Record<'a> {
    fn of(change: &'a Change) -> Self {
        let (id, due, length, packed) = match change {
            Change::Add { id, due, copy } => {
                let due = due.duration_since(UNIX_EPOCH).unwrap_or_default();
                // Rounded up, since a retry may be late but never early.
                let (due, packed) = (due.as_millis() as u64 + 1, copy.as_bytes());
                (*id, due, packed.len(), packed)
            }
            Change::Remove { id, length } => (*id, REMOVED, *length, &[][..]),
        };
        Self {
            id,
            due,
            length,
            packed,
        }
    }

    fn all_in(mut row: &'a [u8]) -> Result<Vec<Self>> {
        let mut records = Vec::new();
        while !row.is_empty() {
            let (id, due) = (row.try_get_u64()?, row.try_get_u64()?);
            let length = row.try_get_u32()? as usize;
            let stored = if due == REMOVED { 0 } else { length };
            records.push(Self {
                id,
                due,
                length,
                packed: row.split_off(..stored).ok_or(DAMAGED)?,
            });
        }
        Ok(records)
    }

    fn append_to(&self, row: &mut Vec<u8>) {
        row.put_u64(self.id);
        row.put_u64(self.due);
        row.put_u32(self.length as u32);
        row.put_slice(self.packed);
    }
}

/// What is known of a table without reading it.
#[derive(Default)]
pub(super) struct Log {
    /// The numbers of the copies that wait, as a bit for each.
    waiting: HashMap<u64, u64>,
    waiting_bytes: usize,
    bytes: usize,
    next_row: u64,
    /// Zero in the first write, which may follow one that found no room on the disk.
    effort: usize,
}

impl Log {
    pub(super) fn load(table: &impl ReadableTable<u64, Row>) -> Result<Self> {
        let mut log = Self::default();
        for row in table.iter()? {
            let (number, row) = row?;
            for record in Record::all_in(row.value())? {
                log.apply(&record);
            }
            log.bytes += row.value().len();
            log.next_row = number.value().checked_add(1).ok_or(DAMAGED)?;
        }
        Ok(log)
    }

    /// How many copies wait.
    pub(super) fn count(&self) -> usize {
        let words = self.waiting.values();
        words.map(|bits| bits.count_ones() as usize).sum()
    }

    /// The first few megabytes of them.
    pub(super) fn read(
        &self,
        table: &impl ReadableTable<u64, Row>,
    ) -> Result<Vec<(u64, SystemTime, Packed)>> {
        let (mut copies, mut bytes) = (Vec::new(), 0);
        for row in table.iter()? {
            for copy in self.waiting_in(row?.1.value())? {
                let due = UNIX_EPOCH.checked_add(Duration::from_millis(copy.due));
                let (due, packed) = due.zip(Packed::from_bytes(copy.packed)).ok_or(DAMAGED)?;
                copies.push((copy.id, due, packed));
                bytes += copy.length;
            }
            if bytes > 4 << 20 {
                break;
            }
        }
        copies.sort_by_key(|(id, ..)| *id);
        Ok(copies)
    }

    /// After an error, or if the table is not committed, this must be loaded anew.
    pub(super) fn write(&mut self, table: &mut Table<u64, Row>, changes: &[Change]) -> Result<()> {
        let (mut row, mut allowance) = (Vec::new(), 0);
        for record in changes.iter().map(Record::of) {
            // A write that reported an error may have reached the disk all the same.
            if self.apply(&record) {
                allowance += self.effort * (HEAD_BYTES + record.length);
                self.append(table, &mut row, &record)?;
            }
        }
        self.end_row(table, &mut row)?;
        self.effort = EFFORT;
        self.trim(table, allowance)
    }

    /// Drops the first rows as far as nothing waits in them, and further while most of the log is
    /// waste. Their removals go too, since each is of a copy that came before it.
    fn trim(&mut self, table: &mut Table<u64, Row>, mut allowance: usize) -> Result<()> {
        let mut row = Vec::new();
        loop {
            let first = table.first()?;
            let Some((number, first)) = first.map(|(key, row)| (key.value(), row.value().to_vec()))
            else {
                break;
            };
            let waiting = self.waiting_in(&first)?;
            if !waiting.is_empty() && (self.bytes <= self.waiting_bytes * 2 || allowance == 0) {
                break;
            }
            table.remove(number)?;
            self.bytes -= first.len();
            for copy in waiting {
                allowance = allowance.saturating_sub(HEAD_BYTES + copy.length);
                self.append(table, &mut row, &copy)?;
            }
        }
        self.end_row(table, &mut row)
    }

    fn append(
        &mut self,
        table: &mut Table<u64, Row>,
        row: &mut Vec<u8>,
        record: &Record,
    ) -> Result<()> {
        let size = HEAD_BYTES + record.packed.len();
        if row.len() + size > ROW_BYTES {
            self.end_row(table, row)?;
        }
        record.append_to(row);
        self.bytes += size;
        Ok(())
    }

    fn end_row(&mut self, table: &mut Table<u64, Row>, row: &mut Vec<u8>) -> Result<()> {
        if !row.is_empty() {
            table.insert(self.next_row, &row[..])?;
            self.next_row += 1;
            row.clear();
        }
        Ok(())
    }

    fn waiting_in<'a>(&self, row: &'a [u8]) -> Result<Vec<Record<'a>>> {
        let mut records = Record::all_in(row)?;
        records.retain(|it| it.due != REMOVED && self.waits(it.id));
        Ok(records)
    }

    fn waits(&self, id: u64) -> bool {
        (self.waiting.get(&(id / 64))).is_some_and(|bits| bits >> (id % 64) & 1 == 1)
    }

    /// Says whether the record changes anything.
    fn apply(&mut self, record: &Record) -> bool {
        let is_removal = record.due == REMOVED;
        if self.waits(record.id) != is_removal {
            return false;
        }
        let word = self.waiting.entry(record.id / 64).or_default();
        *word ^= 1 << (record.id % 64);
        if *word == 0 {
            self.waiting.remove(&(record.id / 64));
        }
        let size = HEAD_BYTES + record.length;
        self.waiting_bytes = match is_removal {
            true => self.waiting_bytes.saturating_sub(size),
            false => self.waiting_bytes + size,
        };
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use callboard_core::Message;
    use redb::{Database, TableDefinition, backends::InMemoryBackend};

    use super::*;

    fn add(id: u64, size: usize) -> Change {
        let copy = Packed::new(&Message::new("a", vec![id as u8; size]), 1);
        let due = UNIX_EPOCH + Duration::from_secs(id);
        Change::Add { id, due, copy }
    }

    fn with_table(test: impl FnOnce(&mut Table<u64, Row>)) {
        let database = Database::builder().create_with_backend(InMemoryBackend::new());
        let write = database.unwrap().begin_write().unwrap();
        test(&mut write.open_table(TableDefinition::new("a")).unwrap());
    }

    #[test]
    fn it_holds_exactly_what_waits_and_little_else_whatever_order_copies_leave_in() {
        for seed in 0..8 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut log, mut model, mut ids) = (Log::default(), BTreeMap::new(), 0..);
            with_table(|table| {
                for round in 0..60 {
                    let mut changes = Vec::new();
                    // The first few stay at the front of the log to the end.
                    let leaves =
                        |id: &u64, _: &mut _| round == 59 || (*id > 3 && random.u8(..4) == 0);
                    for (id, copy) in model.extract_if(.., leaves) {
                        let length = Packed::as_bytes(&copy).len();
                        changes.push(Change::Remove { id, length });
                    }
                    for id in ids.by_ref().take(if round < 50 { 20 } else { 0 }) {
                        let most = 1 << random.u32(..17);
                        changes.push(add(id, random.usize(..most)));
                        if let Some(Change::Add { copy, .. }) = changes.last() {
                            model.insert(id, copy.clone());
                        }
                    }
                    log.write(table, &changes).unwrap();
                    if round % 7 == 0 {
                        log = Log::load(table).unwrap();
                        log.write(table, &changes).unwrap();
                    }

                    let loaded = Log::load(table).unwrap();
                    let copies = loaded.read(table).unwrap();
                    assert!(copies.iter().map(|(id, _, it)| (id, it)).eq(&model));
                    assert_eq!((log.count(), log.bytes), (model.len(), loaded.bytes));
                    assert!(
                        log.bytes <= log.waiting_bytes * 3,
                        "seed {seed}, round {round}"
                    );
                }
            });
        }
    }

    #[test]
    fn removing_a_copy_from_each_row_rewrites_none() {
        with_table(|table| {
            let (mut log, copies) = (
                Log::default(),
                Vec::from_iter((0..4000).map(|id| add(id, 200))),
            );
            log.write(table, &copies).unwrap();
            let (rows, bytes) = (log.next_row, log.bytes);
            let removals = (0..40).map(|it| Change::Remove {
                id: it * 100,
                length: 207,
            });
            log.write(table, &Vec::from_iter(removals)).unwrap();
            assert_eq!(
                (log.next_row, log.bytes),
                (rows + 1, bytes + 40 * HEAD_BYTES)
            );
            assert_eq!(log.count(), 3960);
        });
    }
}
