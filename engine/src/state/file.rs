//! One instance's file of pending copies, `<instance>.copies`: a redb database, locked while open.
//!
//! Format 1 has a table `format`, whose key 0 holds the byte 1, and a table per subscription, named
//! by the app, the broker's address and the subscription on three lines. That maps a copy's number
//! to its due time (milliseconds since the Unix epoch, eight bytes, little-endian) followed by the
//! packed message.

use std::{
    collections::BTreeMap,
    error::Error,
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use callboard_core::Packed;
use redb::{
    Database, DatabaseError, ReadableDatabase, ReadableTable, ReadableTableMetadata,
    TableDefinition, TableHandle,
};

use super::StateFolder;

pub(super) const EXTENSION: &str = "copies";
const FORMAT: &[u8] = &[1];
/// The copies are in memory already, so a large cache would only hold them twice.
const CACHE_BYTES: usize = 2 << 20;

pub(super) type Result<T> = std::result::Result<T, Box<dyn Error>>;
/// By number, a copy to write or `None` to remove.
pub(super) type Edits = BTreeMap<u64, Option<(SystemTime, Packed)>>;

pub(super) struct CopyFile {
    database: Database,
    path: PathBuf,
}

fn table(name: &str) -> TableDefinition<'_, u64, &'static [u8]> {
    TableDefinition::new(name)
}

impl CopyFile {
    /// Opens this instance's file, making it if need be.
    pub(super) fn own(folder: &StateFolder, instance: &str) -> Result<Self> {
        let path = folder.path()?.join(format!("{instance}.{EXTENSION}"));
        if path.exists() {
            return Ok(Self::open(&path)?.ok_or("another instance is reading this one's file")?);
        }
        // Under another name until it is locked and whole, so that nobody adopts it.
        let (draft, _) = folder.create(Path::new(&format!("{instance}.draft")))?;
        let database = Database::builder()
            .set_cache_size(CACHE_BYTES)
            .create(&draft)?;
        let write = database.begin_write()?;
        write.open_table(table("format"))?.insert(0, FORMAT)?;
        write.commit()?;
        super::publish(&draft, &path)?;
        Ok(Self { database, path })
    }

    /// `None` if its instance is still running.
    pub(super) fn open(path: &Path) -> Result<Option<Self>> {
        let database = match Database::builder().set_cache_size(CACHE_BYTES).open(path) {
            Err(DatabaseError::DatabaseAlreadyOpen) => return Ok(None),
            // Another instance has just adopted it.
            Err(_) if !path.exists() => return Ok(None),
            opened => opened?,
        };
        let format = database.begin_read()?.open_table(table("format"))?;
        if format.get(0)?.is_none_or(|format| format.value() != FORMAT) {
            return Err("it was written by a later release".into());
        }
        Ok(Some(Self {
            database,
            path: path.to_owned(),
        }))
    }

    /// Applies all the edits or none, and returns once they are on disk.
    pub(super) fn write<'a>(
        &self,
        lanes: impl IntoIterator<Item = (&'a str, &'a Edits)>,
    ) -> Result<()> {
        let write = self.database.begin_write()?;
        let mut value = Vec::new();
        for (lane, edits) in lanes.into_iter().filter(|(_, edits)| !edits.is_empty()) {
            let mut table = write.open_table(table(lane))?;
            for (id, edit) in edits {
                let Some((due, copy)) = edit else {
                    table.remove(id)?;
                    continue;
                };
                // Rounded up, since a retry may be late but never early.
                let due = due
                    .duration_since(UNIX_EPOCH)
                    .unwrap_or_default()
                    .as_millis() as u64
                    + 1;
                value.clear();
                value.extend_from_slice(&due.to_le_bytes());
                value.extend_from_slice(copy.as_bytes());
                table.insert(id, &value[..])?;
            }
        }
        Ok(write.commit()?)
    }

    /// The tables that hold copies, and how many each.
    pub(super) fn lanes(&self) -> Result<Vec<(String, u64)>> {
        let read = self.database.begin_read()?;
        let mut lanes = Vec::new();
        for lane in read.list_tables()?.filter(|lane| lane.name() != "format") {
            lanes.push((
                lane.name().to_owned(),
                read.open_table(table(lane.name()))?.len()?,
            ));
        }
        lanes.retain(|(_, count)| *count > 0);
        Ok(lanes)
    }

    /// A lane's first few megabytes of copies.
    pub(super) fn read(&self, lane: &str) -> Result<Vec<(u64, SystemTime, Packed)>> {
        let (mut copies, mut bytes) = (Vec::new(), 0);
        for row in self
            .database
            .begin_read()?
            .open_table(table(lane))?
            .iter()?
        {
            let (id, value) = row?;
            let damaged = || format!("copy {} is damaged", id.value());
            let (due, copy) = value.value().split_first_chunk().ok_or_else(damaged)?;
            let due = UNIX_EPOCH.checked_add(Duration::from_millis(u64::from_le_bytes(*due)));
            copies.push((
                id.value(),
                due.ok_or_else(damaged)?,
                Packed::from_bytes(copy).ok_or_else(damaged)?,
            ));
            bytes += copy.len();
            if bytes > 4 << 20 {
                break;
            }
        }
        Ok(copies)
    }

    /// Closes the file, and deletes it if it holds nothing.
    pub(super) fn close(self) -> Result<()> {
        if self.lanes()?.is_empty() {
            // While it is still locked.
            fs::remove_file(&self.path)?;
        }
        Ok(())
    }
}
