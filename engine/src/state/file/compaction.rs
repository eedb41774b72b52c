//! Rewriting a file without the copies that have left it.
//!
//! It goes a megabyte at a time, between writes that still go to the old file. So no copy waits long
//! to be saved, and a crash at any point leaves the old file whole.

use std::{fs, io};

use super::{
    CopyFile, DRAFT_EXTENSION, is_deleted,
    layout::{Chunk, FIRST_RECORD, HEAD_BYTES, Kind},
};

/// Of a file that was found damaged while its instance ran. Nothing adopts it.
pub(in crate::state) const DAMAGED_EXTENSION: &str = "damaged";
/// A smaller file is not worth rewriting.
const SLACK: u64 = 4 << 20;
/// For each byte that the old file gains, this many are read.
const EFFORT: u64 = 4;

pub(super) struct Compaction {
    draft: CopyFile,
    /// How far the old file has been read, and how long it was then.
    read: u64,
    length: u64,
}

impl CopyFile {
    /// Takes a step if most of the file is waste, or if someone has deleted it. Says whether more
    /// steps are to come.
    pub(in crate::state) fn compact(&mut self) -> io::Result<bool> {
        let sections = self.sections.values().map(|it| &it.waiting);
        let needed: usize = sections.map(|it| it.bytes + it.count * HEAD_BYTES).sum();
        let is_wasteful = self.header.length > 2 * needed as u64 + SLACK;
        if self.compaction.is_none() && !is_wasteful && !self.is_deleted() {
            return Ok(false);
        }
        self.step().inspect_err(|_| self.abandon_compaction())
    }

    pub(in crate::state) fn is_deleted(&self) -> bool {
        is_deleted(&self.file, &self.path)
    }

    fn step(&mut self) -> io::Result<bool> {
        let end = self.header.length;
        let mut work = match self.compaction.take() {
            Some(work) => work,
            None => Box::new(Compaction {
                draft: Self::draft(self.path.clone())?,
                read: if self.count() > 0 { FIRST_RECORD } else { end },
                length: end,
            }),
        };
        let labels = self
            .sections
            .iter()
            .map(|(section, it)| (*section, it.label.clone()));
        let labels: Vec<_> = labels.collect();
        let goal = work.read + EFFORT * (end - work.length);
        work.length = end;
        loop {
            let chunk = Chunk::read(&self.file, self.header.salt, work.read..end)?;
            let (mut records, length) = chunk.records(&mut self.header.is_damaged);
            records.retain(|record| match record.kind {
                Kind::Label => false,
                Kind::Add => self.holds(record),
                Kind::Remove => work.draft.holds(record),
            });
            work.read += length;
            let is_last = length == 0 || work.read == end;
            if is_last || !records.is_empty() {
                work.draft.append(&labels, records.into_iter())?;
            }
            if is_last {
                self.header.is_damaged |= work.read < end;
                return self.replace_with(work.draft).map(|()| false);
            }
            if work.read > goal {
                self.compaction = Some(work);
                return Ok(true);
            }
        }
    }

    fn replace_with(&mut self, draft: Self) -> io::Result<()> {
        if self.header.is_damaged && !self.is_deleted() {
            let name = format!("{:08x}.{DAMAGED_EXTENSION}", self.header.salt);
            fs::copy(&self.path, self.path.with_extension(name))?;
        }
        fs::rename(self.path.with_extension(DRAFT_EXTENSION), &self.path)?;
        *self = draft;
        crate::state::sync_folder_of(&self.path)
    }

    /// Also removes the draft of an instance that was killed.
    pub(super) fn abandon_compaction(&mut self) {
        self.compaction = None;
        let _ = fs::remove_file(self.path.with_extension(DRAFT_EXTENSION));
    }
}
