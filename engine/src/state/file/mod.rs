//! One instance's file of pending copies, `<instance>.copies`: a log of those that came and went.
//!
//! Its owner opens and locks it once, and no failure makes it let go. So only a file whose instance
//! has ended can be adopted.

mod compaction;
mod layout;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::{self, BufWriter, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use callboard_actors::Change;

pub(super) use self::compaction::DAMAGED_EXTENSION;
use self::{
    compaction::Compaction,
    layout::{Chunk, FIRST_RECORD, Header, Kind, Record},
};
use super::{
    StateFolder,
    orphan::{Label, Orphan, Result, Saved},
    waiting::Waiting,
};

pub(super) const EXTENSION: &str = "copies";
const DRAFT_EXTENSION: &str = "draft";

pub(super) struct CopyFile {
    file: File,
    path: PathBuf,
    /// Its length is where the next record goes.
    header: Header,
    sections: BTreeMap<u16, Section>,
    compaction: Option<Box<Compaction>>,
}

/// One subscription's part.
#[derive(Default)]
struct Section {
    /// As it is stored.
    label: Vec<u8>,
    waiting: Waiting,
}

impl CopyFile {
    pub(super) fn create(folder: &StateFolder, instance: &str) -> io::Result<Self> {
        let path = folder.path()?.join(format!("{instance}.{EXTENSION}"));
        let file = Self::draft(path)?;
        file.file.sync_all()?;
        super::publish(&file.path.with_extension(DRAFT_EXTENSION), &file.path)?;
        Ok(file)
    }

    /// An empty file, under another name until it is whole, so that nobody adopts it.
    fn draft(path: PathBuf) -> io::Result<Self> {
        let file = super::create(&path.with_extension(DRAFT_EXTENSION))?;
        let header = Header {
            is_damaged: false,
            is_closed: false,
            // Not from `fastrand`, which an app may have seeded.
            salt: std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) as u32,
            length: FIRST_RECORD,
        };
        file.try_lock()?;
        file.set_len(header.length)?;
        header.write(&file)?;
        Ok(Self::new(file, path, header))
    }

    fn new(file: File, path: PathBuf, header: Header) -> Self {
        Self {
            file,
            path,
            header,
            sections: BTreeMap::new(),
            compaction: None,
        }
    }

    /// `None` if its instance is still running, or another is adopting it.
    pub(super) fn open(path: &Path) -> Result<Option<Self>> {
        let file = File::options().read(true).write(true).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked.map_err(io::Error::from)?,
        }
        // Whoever had the lock may have deleted or replaced it since it was opened.
        if is_deleted(&file, path) {
            return Ok(None);
        }
        let (header, end) = (Header::read(&file)?, file.metadata()?.len());
        let mut this = Self::new(file, path.to_owned(), header);
        let mut at = FIRST_RECORD;
        loop {
            let chunk = Chunk::read(&this.file, header.salt, at..end)?;
            let (records, length) = chunk.records(&mut this.header.is_damaged);
            if length == 0 {
                break;
            }
            records.iter().for_each(|record| this.apply(record));
            at += length;
        }
        this.header.is_damaged |= at.min(end) < header.length;
        this.header.length = at;
        Ok(Some(this))
    }

    /// Returns once the changes are on disk. After an error they can be written again.
    pub(super) fn write(&mut self, sections: &[(u16, Label, &[Change])]) -> io::Result<()> {
        let mut labels = Vec::new();
        for (section, label, changes) in sections {
            let label = serde_json::to_vec(label)?;
            let known = self.sections.get(section).filter(|it| it.waiting.count > 0);
            if !changes.is_empty() || known.is_some_and(|it| it.label != label) {
                labels.push((*section, label));
            }
        }
        if labels.is_empty() {
            return Ok(());
        }
        let changes = |kind| {
            let all = sections.iter().flat_map(|(section, _, changes)| {
                changes.iter().map(|change| Record::of(*section, change))
            });
            all.filter(move |record| record.kind == kind)
        };
        // A write that is cut short must not remove a copy and lack the one that replaces it.
        let written = self.append(&labels, changes(Kind::Add).chain(changes(Kind::Remove)));
        // On a full disk, nothing else would ever free the room.
        if written.is_err()
            && !self.header.is_damaged
            && changes(Kind::Remove).filter(|it| self.holds(it)).count() == self.count()
        {
            self.clear()?;
        }
        written
    }

    /// The labels go before and after, so that damage to one orphans no copy.
    fn append<'a>(
        &mut self,
        labels: &'a [(u16, Vec<u8>)],
        records: impl Iterator<Item = Record<'a>> + Clone,
    ) -> io::Result<()> {
        let labels = labels
            .iter()
            .map(|(section, it)| Record::label(*section, it));
        let records = labels.clone().chain(records).chain(labels);
        let write = || {
            let mut length = self.header.length;
            // What lies beyond is left of a write that failed or was cut short.
            self.file.set_len(length)?;
            let mut out = BufWriter::with_capacity(64 << 10, &self.file);
            out.seek(SeekFrom::Start(length))?;
            for record in records.clone() {
                length += record.write(self.header.salt, &mut out)?;
            }
            out.flush()?;
            self.file.sync_data().map(|()| length)
        };
        let length = write().inspect_err(|_| _ = self.file.set_len(self.header.length))?;
        self.header.length = length;
        records.for_each(|record| self.apply(&record));
        // The records count without it, and the next write syncs it.
        let _ = self.header.write(&self.file);
        Ok(())
    }

    /// Notes that its instance ends in order.
    pub(super) fn sign_off(&mut self) -> io::Result<()> {
        self.header.is_closed = true;
        self.header.write(&self.file)
    }

    fn clear(&mut self) -> io::Result<()> {
        let header = Header {
            length: FIRST_RECORD,
            ..self.header
        };
        header.write(&self.file)?;
        self.file.sync_data()?;
        self.file.set_len(header.length)?;
        (self.header, self.sections) = (header, BTreeMap::new());
        self.abandon_compaction();
        Ok(())
    }

    fn apply(&mut self, record: &Record) {
        let section = self.sections.entry(record.section).or_default();
        match record.kind {
            Kind::Label => record.body.clone_into(&mut section.label),
            Kind::Add => section.waiting.add(record.id, record.length),
            Kind::Remove => section.waiting.remove(record.id, record.length),
        }
    }

    /// Whether the copy that `record` is about still waits.
    fn holds(&self, record: &Record) -> bool {
        (self.sections.get(&record.section)).is_some_and(|section| section.waiting.has(record.id))
    }

    fn count(&self) -> usize {
        self.sections
            .values()
            .map(|section| section.waiting.count)
            .sum()
    }

    fn label(&self, section: u16) -> Option<Label> {
        serde_json::from_slice(&self.sections.get(&section)?.label).ok()
    }
}

impl Orphan for CopyFile {
    fn sections(&self) -> Vec<(u16, Label, usize)> {
        let sections = self.sections.iter().filter(|(_, it)| it.waiting.count > 0);
        let sections = sections
            .filter_map(|(section, it)| Some((*section, self.label(*section)?, it.waiting.count)));
        sections.collect()
    }

    fn read(&self, section: u16, place: &mut u64) -> Result<Option<Vec<Saved>>> {
        let part = FIRST_RECORD + *place..self.header.length;
        let chunk = Chunk::read(&self.file, self.header.salt, part)?;
        let (mut records, length) = chunk.records(&mut false);
        *place += length;
        records.retain(|it| it.kind == Kind::Add && it.section == section && self.holds(it));
        let copies = records.iter().map(|it| Saved::new(it.id, it.due, it.body));
        (length > 0).then(|| copies.collect()).transpose()
    }

    fn remove(&mut self, section: u16, removals: &[Change]) -> Result<()> {
        // A failed write may have emptied the file.
        let Some(label) = self.label(section) else {
            return Ok(());
        };
        Ok(self.write(&[(section, label, removals)])?)
    }

    fn is_damaged(&self) -> bool {
        self.header.is_damaged
    }

    fn was_killed(&self) -> bool {
        !self.header.is_closed
    }

    fn close(mut self: Box<Self>) -> io::Result<()> {
        self.abandon_compaction();
        if self.count() > 0 || self.header.is_damaged {
            self.file.sync_data()
        } else if is_deleted(&self.file, &self.path) {
            Ok(())
        } else {
            // While it is still locked.
            fs::remove_file(&self.path)
        }
    }
}

fn is_deleted(file: &File, path: &Path) -> bool {
    #[cfg(unix)]
    if let (Ok(open), Ok(named)) = (file.metadata(), path.metadata()) {
        use std::os::unix::fs::MetadataExt;
        return open.ino() != named.ino();
    }
    path.try_exists().is_ok_and(|exists| !exists)
}
