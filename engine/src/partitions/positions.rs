//! Where a subscription stands in its source, as an export carries that to another one.
//!
//! The old partitions stand at different offsets, and a new one has keys of several. So it starts
//! at the least of them, and skips what each key's old partition was done with.

use std::{collections::BTreeMap, num::NonZeroU64};

use callboard_core::{
    BrokerError, ErrorKind,
    broker::{Offset, Resume},
    one_line,
};
use serde::{Deserialize, Serialize};

use super::{
    Layout,
    entries::{self, IMPORTED, OPEN, OUTPUTS, OpenKey, REPEAT, SENDER},
    log::{Head, Restored, Table},
    senders::Senders,
};

/// Which inputs the exported entities of one partition hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SourcePosition {
    partition: u32,
    partitions: u32,
    /// See [`Seekable::origin`](callboard_core::broker::Seekable::origin).
    origin: Option<String>,
    /// The name and the id of its log, and how many outputs that had numbered.
    log: (String, u64),
    outputs: u64,
    done: Done,
    senders: Senders,
}

/// What one partition was done with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Done {
    through: Offset,
    /// By their hashes, the keys that were done only through an earlier offset.
    lagging: BTreeMap<u64, Offset>,
    /// What it had yet to skip, of an import of its own.
    imported: Imported,
}

/// The entry [`IMPORTED`]: the old partitions that a key may have been in, by their numbers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Imported {
    /// Nothing after this offset is skipped.
    end: Offset,
    parts: Vec<Done>,
}

impl Imported {
    pub(super) fn restore(table: &Table) -> Result<Self, BrokerError> {
        let stored = table.get(&[IMPORTED]).map(entries::decode).transpose()?;
        Ok(stored.unwrap_or_default())
    }

    /// Whether the imported states hold this input.
    #[inline]
    pub(super) fn has(&self, key: NonZeroU64, offset: Offset) -> bool {
        offset <= self.end && self.part_has(key, offset)
    }

    fn part_has(&self, key: NonZeroU64, offset: Offset) -> bool {
        let part = key.get().checked_rem(self.parts.len() as u64);
        part.map(|it| &self.parts[it as usize]).is_some_and(|it| {
            offset <= *it.lagging.get(&key.get()).unwrap_or(&it.through)
                || it.imported.has(key, offset)
        })
    }

    /// Nothing through `floor` is read again.
    pub(super) fn forget_through(&mut self, floor: Offset, table: &mut Table) {
        if self.end <= floor && !self.parts.is_empty() {
            *self = Self::default();
            table.remove(&[IMPORTED]);
        }
    }
}

fn refusal(cause: impl std::fmt::Display, remedy: &str) -> BrokerError {
    BrokerError::invalid(format!(
        "nothing is imported, as {cause}. {remedy}; or pass --states-only, and every message that \
         this subscription has yet to read is applied on top of the states"
    ))
}

const EXPORT_AGAIN: &str = "Stop the old replicas cleanly, and export again";

impl SourcePosition {
    /// Whether [`of`](Self::of) needs this entry.
    pub(crate) fn needs(key: &[u8]) -> bool {
        matches!(key.first(), Some(&(OPEN | IMPORTED | SENDER | REPEAT)))
    }

    pub(crate) async fn of(
        layout: &Layout,
        partition: u32,
        Restored { head, table, .. }: &Restored,
    ) -> Result<Self, BrokerError> {
        let head = head.unwrap_or_default();
        let through = match head.position {
            Some(position) => position,
            None if layout.source.partitions().is_some_and(|it| it <= partition) => 0,
            None => match layout.source.resume(partition, None).await? {
                Resume::After(start) => start,
                Resume::Anew(_) => 0,
            },
        };
        let mut lagging = BTreeMap::new();
        for (key, value) in table.of_kind(OPEN) {
            let (key, open) = (entries::number(key)?, entries::decode::<OpenKey>(value)?);
            let after = open.after.filter(|it| *it < through);
            lagging.extend(after.map(|it| (u64::from_be_bytes(key), it)));
        }
        Ok(Self {
            partition,
            partitions: layout.partitions,
            origin: layout.source.origin(),
            log: (layout.log(partition), head.log),
            outputs: head.outputs,
            done: Done {
                through,
                lagging,
                imported: Imported::restore(table)?,
            },
            senders: Senders::restore(table, head.judged)?,
        })
    }

    /// Refuses positions from which `layout` could not go on, with each input and output once.
    /// Otherwise it puts them in the order of their partitions.
    pub(crate) async fn check(all: &mut [Self], layout: &Layout) -> Result<(), BrokerError> {
        all.sort_by_key(|it| it.partition);
        let is_in_place = |(number, it): (usize, &Self)| {
            (it.partition as usize, it.partitions as usize) == (number, all.len())
        };
        if !all.iter().enumerate().all(is_in_place) {
            let cause = "it does not have one position for each of the exported partitions";
            return Err(refusal(cause, "Import one whole export"));
        }
        for one in &*all {
            one.check_source(layout).await?;
        }
        let has_sent = all.iter().any(|it| it.outputs > 0);
        for one in &*all {
            one.check_outputs(layout, has_sent).await?;
        }
        Ok(())
    }

    async fn check_source(&self, layout: &Layout) -> Result<(), BrokerError> {
        let (source, through) = (&layout.source, self.done.through);
        let name = one_line(self.origin.as_deref().unwrap_or("its source"), 200);
        let cause = if self.origin.is_none() || self.origin != source.origin() {
            format!("its positions are in {name:?}, and mean nothing in this source")
        } else if source.partitions().is_some_and(|it| self.partition >= it) {
            return Ok(());
        } else {
            match source.resume(self.partition, Some(through)).await? {
                Resume::After(offset) if offset == through => return Ok(()),
                _ => format!("{name:?} has lost its end or was made again, since the export"),
            }
        };
        Err(refusal(
            cause,
            "Import where the source is the one that was read",
        ))
    }

    /// An input that runs again sends its outputs under new ids, which no receiver takes for
    /// repeats. And one output may be in its receiver's state, and not yet in its sender's.
    async fn check_outputs(&self, layout: &Layout, has_sent: bool) -> Result<(), BrokerError> {
        let (name, id) = &self.log;
        let now = match Restored::read(&*layout.logs, name, |it| it.first() == Some(&OUTPUTS)).await
        {
            Err(error) if error.kind() == ErrorKind::Invalid => Restored::default(),
            now => now?,
        };
        let cause = match now.head.filter(|it| it.log == *id || *id == 0) {
            Some(head) if head.outputs != self.outputs => {
                "the exported entities have sent outputs since, which would be sent a second time"
            }
            Some(_) if now.table.of_kind(OUTPUTS).next().is_some() => {
                "the exported entities have outputs that are not sent yet, and would be lost"
            }
            None if has_sent && *id != 0 => {
                let cause = "the exported entities send outputs, and without their logs it is not \
                             known which would be lost or sent a second time";
                return Err(refusal(cause, "Import while those logs exist"));
            }
            _ => return Ok(()),
        };
        Err(refusal(cause, EXPORT_AGAIN))
    }
}

/// Where one partition starts after an import.
pub(crate) struct Start {
    /// `None` for one that goes on where it stands.
    position: Option<Offset>,
    imported: Vec<u8>,
    senders: Senders,
}

impl Start {
    /// `all` are [checked](SourcePosition::check), or none.
    pub(crate) fn new(all: &[SourcePosition], layout: &Layout, partition: u32) -> Self {
        let has_own = layout.source.partitions().is_some();
        let (mut imported, mut senders) = (Imported::default(), Senders::default());
        let mut offsets = Vec::new();
        for old in all
            .iter()
            .filter(|it| !has_own || it.partition == partition)
        {
            let mut done = old.done.clone();
            let count = u64::from(layout.partitions);
            (done.lagging).retain(|key, _| has_own || key % count == u64::from(partition));
            offsets.extend(done.lagging.values().chain([&done.through]));
            imported.end = imported.end.max(done.through).max(done.imported.end);
            imported.parts.push(done);
            senders.absorb(&old.senders);
        }
        Self {
            // A partition that the source has gained since is read from its beginning.
            position: (!all.is_empty()).then(|| offsets.into_iter().min().unwrap_or(0)),
            imported: entries::encode(&imported),
            senders,
        }
    }

    /// Whether [`check`](Self::check) needs this entry.
    pub(crate) fn needs(key: &[u8]) -> bool {
        key == [IMPORTED]
    }

    /// Refuses a log where an input would be applied a second time, or never.
    pub(crate) fn check(&self, head: &Head, table: &Table) -> Result<(), BrokerError> {
        // An import that failed part-way may be run again.
        let is_same = || table.get(&[IMPORTED]) == Some(&self.imported);
        match (self.position, head.position) {
            (Some(_), None) | (None, Some(_)) => Ok(()),
            (new, old) if new.is_some() && new == old && is_same() => Ok(()),
            (Some(_), Some(_)) => Err(refusal(
                "this subscription has run, and stands elsewhere in the source than the export",
                "Import under a new durable or subscription name, before a replica starts with it",
            )),
            (None, None) => Err(refusal(
                "this subscription has not run yet, and nothing says which of its source's \
                 messages the entities hold already",
                "Import a whole export, with its `position` lines",
            )),
        }
    }

    pub(crate) fn write(&self, head: &mut Head, table: &mut Table) {
        if self.position.is_some() && head.position.is_none() {
            (head.position, head.judged) = (self.position, self.senders.judged);
            table.put(&[IMPORTED], &self.imported);
            self.senders.clone().commit(table);
        }
    }
}

#[cfg(test)]
impl SourcePosition {
    /// For the fixtures, with the entry that its import leaves in a log.
    pub(crate) fn sample() -> (Self, Vec<u8>) {
        let done = Done {
            through: 25,
            lagging: BTreeMap::from([(0x0102, 22)]),
            imported: Imported::default(),
        };
        let (end, parts) = (done.through, vec![done.clone()]);
        let this = Self {
            partition: 0,
            partitions: 1,
            origin: Some("LEDGER".into()),
            log: ("LEDGER/accounts 0".into(), 0xCA11),
            outputs: 3,
            done,
            senders: Senders::default(),
        };
        (this, entries::encode(&Imported { end, parts }))
    }
}
