//! One instance's file of pending copies, `<instance>.copies`: a redb database, locked while open.
//!
//! Format 1 has a table `format`, whose key 0 holds the byte 1, and a table per subscription, named
//! by the app, the broker's address and the subscription on three lines. The rows there, in the
//! order of their keys, are a log of records. A copy is its number (eight bytes), its due time in
//! milliseconds since the Unix epoch (eight), its length (four), all big-endian, and the packed
//! message. Its removal has the same number and length, all ones for a time, and no message.

use std::{
    collections::BTreeMap,
    error::Error,
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use callboard_actors::Change;
use callboard_core::Packed;
use redb::{
    Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition, TableHandle,
};

use super::{
    StateFolder,
    log::{Log, Row},
};

pub(super) const EXTENSION: &str = "copies";
const FORMAT: &[u8] = &[1];
/// The copies are in memory already, so a large cache would only hold them twice.
const CACHE_BYTES: usize = 2 << 20;

pub(super) type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub(super) struct CopyFile {
    database: Database,
    path: PathBuf,
    /// By table.
    logs: BTreeMap<String, Log>,
}

fn table(name: &str) -> TableDefinition<'_, u64, Row> {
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
        Self::load(database, path)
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
        Self::load(database, path.to_owned()).map(Some)
    }

    fn load(database: Database, path: PathBuf) -> Result<Self> {
        let (read, mut logs) = (database.begin_read()?, BTreeMap::new());
        for lane in read.list_tables()?.filter(|lane| lane.name() != "format") {
            let log = Log::load(&read.open_table(table(lane.name()))?)?;
            logs.insert(lane.name().to_owned(), log);
        }
        Ok(Self {
            database,
            path,
            logs,
        })
    }

    /// Makes all the changes, or none, and returns once they are on disk. After an error the file
    /// must be opened anew.
    pub(super) fn write<'a>(
        mut self,
        lanes: impl IntoIterator<Item = (&'a str, &'a [Change])>,
    ) -> Result<Self> {
        let write = self.database.begin_write()?;
        for (lane, changes) in lanes.into_iter().filter(|(_, it)| !it.is_empty()) {
            let log = self.logs.entry(lane.to_owned()).or_default();
            log.write(&mut write.open_table(table(lane))?, changes)?;
        }
        write.commit()?;
        Ok(self)
    }

    /// The tables that hold copies, and how many each.
    pub(super) fn lanes(&self) -> Vec<(String, usize)> {
        let lanes = (self.logs.iter()).map(|(lane, log)| (lane.clone(), log.count()));
        lanes.filter(|(_, count)| *count > 0).collect()
    }

    /// The first few megabytes of copies in one of its [`lanes`](Self::lanes).
    pub(super) fn read(&self, lane: &str) -> Result<Vec<(u64, SystemTime, Packed)>> {
        self.logs[lane].read(&self.database.begin_read()?.open_table(table(lane))?)
    }

    /// Closes the file, and deletes it if it holds nothing.
    pub(super) fn close(self) -> Result<()> {
        if self.lanes().is_empty() {
            // While it is still locked.
            fs::remove_file(&self.path)?;
        }
        Ok(())
    }
}
