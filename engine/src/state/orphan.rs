//! The file of an instance that has ended, in whichever format.

use std::{
    error::Error,
    fs::File,
    io::{self, Read},
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use callboard_actors::Change;
use callboard_core::{Packed, broker::Origin};
use serde::{Deserialize, Serialize};

use super::{file::CopyFile, format_1};

pub(super) type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Whose copies some are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Label {
    pub(super) app: String,
    pub(super) subscription: String,
    pub(super) broker: Origin,
}

#[derive(Debug, PartialEq)]
pub(super) struct Saved {
    pub(super) id: u64,
    pub(super) due: SystemTime,
    pub(super) copy: Packed,
}

impl Saved {
    /// `due` is in milliseconds since the Unix epoch.
    pub(super) fn new(id: u64, due: u64, packed: &[u8]) -> Result<Self> {
        let due = UNIX_EPOCH.checked_add(Duration::from_millis(due));
        let (due, copy) = (due.zip(Packed::from_bytes(packed))).ok_or("a copy in it is damaged")?;
        Ok(Self { id, due, copy })
    }
}

/// It is locked until it is dropped.
pub(super) trait Orphan: Send {
    /// Each subscription that has copies here: its number in this file, and how many it has.
    fn sections(&self) -> Vec<(u16, Label, usize)>;

    /// The next few of one's copies, or `None` after the last. `place` starts at zero.
    fn read(&self, section: u16, place: &mut u64) -> Result<Option<Vec<Saved>>>;

    /// Returns once the removals are on disk.
    fn remove(&mut self, section: u16, removals: &[Change]) -> Result<()>;

    /// Whether it may have held more than can be read.
    fn is_damaged(&self) -> bool;

    /// Whether its instance is known to have ended without a shutdown.
    fn was_killed(&self) -> bool {
        false
    }

    /// Deletes it if it is undamaged and holds nothing.
    fn close(self: Box<Self>) -> io::Result<()>;
}

/// `None` if its instance is still running, or another is adopting it or has done so.
pub(super) fn open(path: &Path) -> Result<Option<Box<dyn Orphan>>> {
    let open = || -> Result<Option<Box<dyn Orphan>>> {
        let mut start = Vec::new();
        // Where locks keep readers out, this fails while the owner lives.
        let _ = File::open(path)?.take(16).read_to_end(&mut start);
        Ok(match start.starts_with(format_1::MAGIC) {
            true => format_1::open(path)?.map(|it| Box::new(it) as _),
            false => CopyFile::open(path)?.map(|it| Box::new(it) as _),
        })
    };
    open().or_else(|error| if path.exists() { Err(error) } else { Ok(None) })
}
