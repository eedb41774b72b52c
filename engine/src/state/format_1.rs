//! Adopting a `*.copies` file of the first release: a redb database, locked while open.
//!
//! It has a table `format`, whose key 0 holds the byte 1, and a table per subscription, named by
//! the app, the broker's address and the subscription on three lines. The rows there, in the order
//! of their keys, are a log of records. A copy is its number (eight bytes), its due time in
//! milliseconds since the Unix epoch (eight), its length (four), all big-endian, and the packed
//! message. Its removal has the same number and length, all ones for a time, and no message.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut};
use callboard_actors::Change;
use callboard_core::broker::Origin;
use redb::{
    Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition, TableHandle,
};

use super::{
    orphan::{Label, Orphan, Result, Saved},
    waiting::Waiting,
};

pub(super) const MAGIC: &[u8] = b"redb";
/// In place of a due time.
const REMOVED: u64 = u64::MAX;
/// Each row is read only twice.
const CACHE_BYTES: usize = 2 << 20;
const DAMAGED: &str = "the file is damaged";

pub(super) struct Format1 {
    database: Database,
    path: PathBuf,
    sections: Vec<Section>,
    is_damaged: bool,
}

struct Section {
    table: String,
    label: Label,
    waiting: Waiting,
}

struct Record<'a> {
    id: u64,
    due: u64,
    packed: &'a [u8],
}

fn table(name: &str) -> TableDefinition<'_, u64, &'static [u8]> {
    TableDefinition::new(name)
}

fn records(mut row: &[u8]) -> Result<Vec<Record<'_>>> {
    let mut records = Vec::new();
    while !row.is_empty() {
        let (id, due, length) = (row.try_get_u64()?, row.try_get_u64()?, row.try_get_u32()?);
        let stored = if due == REMOVED { 0 } else { length as usize };
        let packed = row.split_off(..stored).ok_or(DAMAGED)?;
        records.push(Record { id, due, packed });
    }
    Ok(records)
}

fn label(table: &str) -> Option<Label> {
    let (rest, subscription) = table.rsplit_once('\n')?;
    let (app, address) = rest.rsplit_once('\n')?;
    Some(Label {
        app: app.to_owned(),
        subscription: subscription.to_owned(),
        broker: Origin {
            address: address.to_owned(),
            servers: Vec::new(),
        },
    })
}

/// `None` if its instance is still running.
pub(super) fn open(path: &Path) -> Result<Option<Format1>> {
    let mut database = match Database::builder().set_cache_size(CACHE_BYTES).open(path) {
        Err(DatabaseError::DatabaseAlreadyOpen) => return Ok(None),
        opened => opened?,
    };
    // Records have no checksums, and the database's own are not read otherwise.
    let is_damaged = !database.check_integrity()?;
    let (read, mut sections) = (database.begin_read()?, Vec::new());
    let format = read.open_table(table("format"))?;
    if format.get(0)?.is_none_or(|format| format.value() != [1]) {
        return Err(DAMAGED.into());
    }
    for name in read.list_tables()?.filter(|it| it.name() != "format") {
        let mut waiting = Waiting::default();
        for row in read.open_table(table(name.name()))?.iter()? {
            for record in records(row?.1.value())? {
                match record.due {
                    REMOVED => waiting.remove(record.id, 0),
                    _ => waiting.add(record.id, 0),
                }
            }
        }
        sections.push(Section {
            table: name.name().to_owned(),
            label: label(name.name()).ok_or(DAMAGED)?,
            waiting,
        });
    }
    Ok(Some(Format1 {
        database,
        path: path.to_owned(),
        sections,
        is_damaged,
    }))
}

impl Orphan for Format1 {
    fn sections(&self) -> Vec<(u16, Label, usize)> {
        let sections = (0..)
            .zip(&self.sections)
            .filter(|(_, it)| it.waiting.count > 0);
        let sections = sections.map(|(section, it)| (section, it.label.clone(), it.waiting.count));
        sections.collect()
    }

    fn read(&self, section: u16, place: &mut u64) -> Result<Option<Vec<Saved>>> {
        let section = &self.sections[usize::from(section)];
        let rows = self
            .database
            .begin_read()?
            .open_table(table(&section.table))?;
        let (mut copies, mut bytes) = (Vec::new(), 0);
        for row in rows.range(*place..)? {
            let (number, row) = row?;
            *place = number.value().checked_add(1).ok_or(DAMAGED)?;
            for record in records(row.value())? {
                if record.due != REMOVED && section.waiting.has(record.id) {
                    copies.push(Saved::new(record.id, record.due, record.packed)?);
                    bytes += record.packed.len();
                }
            }
            if bytes > 4 << 20 {
                break;
            }
        }
        // The first release moved copies from the front of its log to the end.
        copies.sort_by_key(|copy| copy.id);
        Ok(Some(copies).filter(|it| !it.is_empty()))
    }

    fn remove(&mut self, section: u16, removals: &[Change]) -> Result<()> {
        let section = &mut self.sections[usize::from(section)];
        let removals = removals.iter().filter_map(|change| match change {
            Change::Remove { id, length } => Some((*id, *length)),
            Change::Add { .. } => None,
        });
        let mut row = Vec::new();
        for (id, length) in removals.clone() {
            row.put_u64(id);
            row.put_u64(REMOVED);
            row.put_u32(length as u32);
        }
        let write = self.database.begin_write()?;
        let mut rows = write.open_table(table(&section.table))?;
        let next = rows.last()?.map_or(0, |(last, _)| last.value() + 1);
        rows.insert(next, &row[..])?;
        drop(rows);
        write.commit()?;
        removals.for_each(|(id, _)| section.waiting.remove(id, 0));
        Ok(())
    }

    fn is_damaged(&self) -> bool {
        self.is_damaged
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        if self.sections().is_empty() && !self.is_damaged {
            // While it is still locked.
            fs::remove_file(&self.path)?;
        }
        Ok(())
    }
}
