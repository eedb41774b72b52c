//! What is finished of a topic that one replica reads in key order. It does no I/O.
//!
//! A broker forgets the finished messages of an unfinished batch when the topic moves, or never keeps
//! them. They would then run again behind later messages of their keys. So no acknowledgement passes
//! such a batch until a note says what is finished, and the next owner skips what the note says.

mod note;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
};

use pulsar::proto::MessageIdData;

use self::note::Run;
pub(crate) use self::note::{AckSet, FINISHED, ProgressNote};
use crate::protocol::entry::EntryId;

/// Why an entry cannot be taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rewind {
    /// The broker has begun again, since another consumer was active meanwhile.
    Repeat,
    /// It was acknowledged, so the subscription has been reset and the note no longer holds.
    Reset,
}

/// That of one owner, from its first entry on.
#[derive(Default)]
pub(crate) struct Progress {
    last_read: Option<EntryId>,
    unfinished: BTreeMap<EntryId, AckSet>,
    /// The batches that have come further than the note says.
    unnoted: BTreeSet<EntryId>,
    /// Their acknowledgements, until the next save.
    batch_acks: BTreeMap<EntryId, MessageIdData>,
    /// The first and the last entry of each chunked message, which are acknowledged together.
    chunked: BTreeMap<EntryId, EntryId>,
    /// Finished entries behind an unnoted batch.
    held: BTreeSet<EntryId>,
    /// The acknowledgements that wait for the note being written. Later ones wait behind them.
    saving: Option<Vec<MessageIdData>>,
    /// Finished entries that the broker may not have heard of, oldest first.
    unconfirmed: Vec<EntryId>,
    /// How far the stored note goes.
    noted: Option<EntryId>,
    /// Whether the broker has since confirmed an entry in that part.
    is_outdated: bool,
    /// What the last owner's note says of entries that have not come yet.
    unread: VecDeque<Run>,
    /// Up to here, that note lists all that should come.
    listed: Option<EntryId>,
    version: u64,
}

impl Progress {
    /// `now` is in microseconds, so that an owner's versions are above those of all before it.
    pub(crate) fn new(note: Option<ProgressNote>, now: u64) -> Self {
        let last = note.as_ref().map(ProgressNote::last);
        Self {
            noted: last,
            listed: last,
            version: note.as_ref().map_or(now, |it| it.version.max(now)),
            unread: note.map(|it| it.runs).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Takes the next entry. Returns its `ack_set`, less what the note has as finished.
    pub(crate) fn receive(&mut self, id: EntryId, ack_set: &[i64]) -> Result<AckSet, Rewind> {
        if self.last_read >= Some(id) {
            return Err(Rewind::Repeat);
        }
        let mut ack_set = ack_set.to_vec();
        if self.last_read < self.listed {
            let noted = self.take_unread(id)?;
            if ack_set.is_empty() {
                ack_set = noted;
            } else if !noted.is_empty() {
                ack_set = Vec::from_iter(ack_set.iter().zip(noted).map(|(a, b)| a & b));
            }
        }
        self.last_read = Some(id);
        self.unfinished.insert(id, ack_set.clone());
        Ok(ack_set)
    }

    fn take_unread(&mut self, id: EntryId) -> Result<AckSet, Rewind> {
        let passed = self.unread.partition_point(|it| it.last() < id);
        self.unread.drain(..passed);
        self.is_outdated |= passed > 0;
        match self.unread.front_mut().filter(|it| it.first() <= id) {
            Some(run) if run.last() > id => {
                run.start_after(id);
                Ok(run.3.clone())
            }
            Some(_) => Ok(self.unread.pop_front().map(|it| it.3).unwrap_or_default()),
            None if Some(id) <= self.listed => Err(Rewind::Reset),
            None => Ok(AckSet::new()),
        }
    }

    /// Takes all that has finished since the last call, and leaves in `acks` what may be sent.
    pub(crate) fn filter(&mut self, acks: &mut Vec<MessageIdData>) {
        for ack in acks.drain(..) {
            let id = EntryId::from(&ack);
            if ack.ack_set.is_empty() {
                self.unfinished.remove(&id);
                self.unnoted.remove(&id);
                self.batch_acks.remove(&id);
                self.held.insert(id);
            } else if let Some(ack_set) = self.unfinished.get_mut(&id) {
                ack_set.clone_from(&ack.ack_set);
                self.unnoted.insert(id);
                self.batch_acks.insert(id, ack);
            }
        }
        if self.saving.is_none() {
            let later = self.first_to_hold().map(|it| self.held.split_off(&it));
            let free = mem::replace(&mut self.held, later.unwrap_or_default());
            self.unconfirmed.extend(&free);
            acks.extend(free.into_iter().map(MessageIdData::from));
        }
    }

    fn first_to_hold(&mut self) -> Option<EntryId> {
        (self.chunked).retain(|it, _| self.unfinished.contains_key(it) || self.held.contains(it));
        let batch = *self.unnoted.first()?;
        let earlier = self.chunked.range(..batch).rev();
        Some(earlier.fold(
            batch,
            |held, (first, last)| if *last > held { *first } else { held },
        ))
    }

    /// Says which entries are the chunks of one message.
    pub(crate) fn join(&mut self, chunks: impl Iterator<Item = EntryId> + Clone) {
        self.chunked.extend(chunks.clone().min().zip(chunks.max()));
    }

    /// Whether a save would tell the broker or the note anything.
    pub(crate) fn is_unsaved(&self) -> bool {
        self.is_outdated || self.holds_acks()
    }

    pub(crate) fn holds_acks(&self) -> bool {
        !self.held.is_empty() || !self.batch_acks.is_empty()
    }

    /// Returns the note that must be stored before [`end_save`](Self::end_save), or `Some(None)` if
    /// the stored one must be removed. What a full note has no room for goes on waiting, or if this
    /// save `is_last` will run again.
    pub(crate) fn begin_save(&mut self, is_last: bool) -> Option<Option<ProgressNote>> {
        let is_needed = mem::take(&mut self.is_outdated) || !self.held.is_empty();
        let last = self.noted.max(self.held.last().copied());
        let note = last.filter(|_| is_needed).map(|last| self.note(last));
        let end = note.as_ref().map(ProgressNote::last);
        let limit = end.filter(|it| Some(*it) < last);
        let fits = |id: &EntryId| limit.is_none_or(|it| *id <= it);
        let batches = self.batch_acks.extract_if(.., |id, _| fits(id));
        let mut acks = Vec::from_iter(batches.map(|(_, ack)| ack));
        for id in self.held.extract_if(.., fits) {
            self.unconfirmed.push(id);
            acks.push(id.into());
        }
        if is_last {
            self.held.clear();
            self.batch_acks.clear();
        }
        acks.sort_by_key(|it| EntryId::from(it));
        self.saving = Some(acks);
        let note = note?;
        self.unnoted.retain(|id| Some(*id) > end);
        let note = Some(note).filter(|it| it.runs.iter().any(|run| !run.3.is_empty()));
        self.noted = end.filter(|_| note.is_some());
        Some(note)
    }

    fn note(&mut self, last: EntryId) -> ProgressNote {
        let unfinished = self.unfinished.range(..=last);
        let unfinished = unfinished.map(|(id, ack_set)| Run::of(*id, ack_set));
        let finished = self.held.iter().chain(&self.unconfirmed);
        let finished = finished.map(|id| Run::of(*id, FINISHED));
        let runs = unfinished.chain(finished).chain(self.unread.clone());
        self.version += 1;
        ProgressNote::new(self.version, last, runs.collect())
    }

    /// Returns the acknowledgements to send. The count is for [`confirm`](Self::confirm).
    pub(crate) fn end_save(&mut self) -> (Vec<MessageIdData>, usize) {
        let acks = self.saving.take().unwrap_or_default();
        (acks, self.unconfirmed.len())
    }

    pub(crate) fn is_confirmed(&self) -> bool {
        self.unconfirmed.is_empty()
    }

    /// The broker has acted on so many of the acknowledgements.
    pub(crate) fn confirm(&mut self, count: usize) {
        let mut confirmed = self.unconfirmed.drain(..count.min(self.unconfirmed.len()));
        self.is_outdated |= confirmed.any(|it| Some(it) <= self.noted);
    }
}
