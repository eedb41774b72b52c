//! The histories of unfinished messages, and their stored form. It does no I/O.

use callboard_core::{History, Message, Position};
use foldhash::{HashMap, HashSet};

use crate::{consumer::progress::ProgressNote, protocol::entry::EntryId};

/// Past this, the notes that changed longest ago are forgotten.
pub(super) const MAX_NOTES: usize = 100_000;

/// What an entry of so many bytes counts for when the topic is trimmed.
pub(super) fn size_of_entry(bytes: usize) -> usize {
    1 + bytes / 4096
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// Ledgers are numbered across a cluster, so it needs no topic; the time tells one cluster from
    /// another.
    Message {
        entry: EntryId,
        index: i32,
        published_at: u64,
    },
    /// A replica that has not stopped cleanly.
    Run(u64),
    /// The hash of a topic that has an owner.
    Progress(u64),
}

impl Key {
    pub(super) fn of(position: Position) -> Self {
        match position {
            Position::Entry {
                ledger,
                entry,
                index,
                published_at,
                ..
            } => Self::Message {
                entry: EntryId { ledger, entry },
                index,
                published_at,
            },
            _ => unreachable!("each message of a topic is in an entry"),
        }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        match Vec::from_iter(text.split(':'))[..] {
            ["run", id] => u64::from_str_radix(id, 16).ok().map(Self::Run),
            ["progress", hash] => u64::from_str_radix(hash, 16).ok().map(Self::Progress),
            [ledger, entry, index, published_at] => Some(Self::Message {
                entry: EntryId {
                    ledger: ledger.parse().ok()?,
                    entry: entry.parse().ok()?,
                },
                index: index.parse().ok()?,
                published_at: published_at.parse().ok()?,
            }),
            _ => None,
        }
    }

    pub(super) fn is_message(self) -> bool {
        matches!(self, Self::Message { .. })
    }

    fn text(self) -> String {
        match self {
            Self::Message {
                entry: EntryId { ledger, entry },
                index,
                published_at,
            } => {
                format!("{ledger}:{entry}:{index}:{published_at}")
            }
            Self::Run(id) => format!("run:{id:016x}"),
            Self::Progress(hash) => format!("progress:{hash:016x}"),
        }
    }
}

enum Content {
    History(History),
    Progress(ProgressNote),
}

struct Note {
    content: Content,
    /// The latest entry of the notes' topic that has it.
    stored: Option<EntryId>,
    /// The table's count of changes when it last changed.
    changed: u64,
}

#[derive(Default)]
pub(super) struct Table {
    notes: HashMap<Key, Note>,
    /// Notes, and removals of notes, that could not be written.
    unsaved: HashSet<Key>,
    changes: u64,
}

impl Table {
    /// The sum of [`size_of_entry`] over its notes, or a little more.
    pub(super) fn size(&self) -> usize {
        let sizes = self.notes.values().map(|it| match &it.content {
            Content::History(_) => 1,
            Content::Progress(note) => size_of_entry(note.weight()) + 1,
        });
        sizes.sum()
    }

    pub(super) fn get(&self, key: Key) -> Option<&History> {
        match &self.notes.get(&key)?.content {
            Content::History(history) => Some(history),
            Content::Progress(_) => None,
        }
    }

    pub(super) fn progress(&self, key: Key) -> Option<&ProgressNote> {
        match &self.notes.get(&key)?.content {
            Content::Progress(note) => Some(note),
            Content::History(_) => None,
        }
    }

    pub(super) fn has_messages(&self) -> bool {
        self.notes.keys().any(|it| it.is_message())
    }

    pub(super) fn runs(&self) -> impl Iterator<Item = u64> {
        self.notes.keys().filter_map(|key| match key {
            Key::Run(id) => Some(*id),
            _ => None,
        })
    }

    pub(super) fn set(&mut self, key: Key, history: Option<&History>) {
        self.put(key, history.cloned().map(Content::History));
    }

    /// Says whether it stands. Another replica may write an old one again, to trim the topic.
    pub(super) fn set_progress(&mut self, key: Key, note: Option<ProgressNote>) -> bool {
        let both = self.progress(key).zip(note.as_ref());
        let stands = both.is_none_or(|(old, new)| old.version <= new.version);
        if stands {
            self.put(key, note.map(Content::Progress));
        }
        stands
    }

    fn put(&mut self, key: Key, content: Option<Content>) {
        let Some(content) = content else {
            self.notes.remove(&key);
            // Looking for a key walks over all the room.
            if self.notes.capacity() > 1024.max(self.notes.len() * 16) {
                self.notes.shrink_to_fit();
            }
            return;
        };
        self.changes += 1;
        let note = Note {
            content,
            stored: self.notes.get(&key).and_then(|it| it.stored),
            changed: self.changes,
        };
        self.notes.insert(key, note);
        if self.notes.len() > MAX_NOTES {
            // A tenth at once, since finding them takes a walk over all.
            let mut ages = Vec::from_iter(self.notes.values().map(|it| it.changed));
            let oldest_kept = *ages.select_nth_unstable(MAX_NOTES / 10).1;
            self.notes
                .retain(|key, it| it.changed >= oldest_kept || !key.is_message());
        }
    }

    /// The message that stores what is known of `key`: its note, or that it has none.
    pub(super) fn message(&self, key: Key) -> Message {
        let json = match self.notes.get(&key).map(|it| &it.content) {
            Some(Content::History(history)) => history.to_json().into_bytes(),
            Some(Content::Progress(note)) => note.to_json(),
            None => Vec::new(),
        };
        let mut message = Message::new("", json);
        message.details_mut().key = Some(key.text());
        message
    }

    /// Takes in such a message of another process, which is stored at `place`. The larger counts
    /// stand, since two replicas may hold one message.
    pub(super) fn read(&mut self, key: Key, payload: &[u8], place: EntryId) {
        if payload.is_empty() {
            self.set(key, None);
        } else if let Key::Progress(_) = key {
            if ProgressNote::from_json(payload).is_some_and(|it| self.set_progress(key, Some(it))) {
                self.place(key, place);
            }
        } else if let Some(mut history) = History::from_json(payload)
            && self
                .get(key)
                .is_none_or(|it| (it.failures, it.attempts) <= (history.failures, history.attempts))
        {
            history.last_error =
                callboard_core::one_line(&history.last_error, History::MAX_ERROR_BYTES);
            self.set(key, Some(&history));
            self.place(key, place);
        }
    }

    /// Says where a note is stored.
    pub(super) fn place(&mut self, key: Key, place: EntryId) {
        if let Some(note) = self.notes.get_mut(&key) {
            note.stored = Some(place);
        }
    }

    pub(super) fn mark_unsaved(&mut self, key: Key) {
        if self.unsaved.len() < MAX_NOTES {
            self.unsaved.insert(key);
        }
    }

    pub(super) fn take_unsaved(&mut self, most: usize) -> Vec<Key> {
        self.unsaved.extract_if(|_| true).take(most).collect()
    }

    /// Where each note is stored.
    pub(super) fn places(&self) -> impl Iterator<Item = (Key, EntryId)> {
        (self.notes.iter()).filter_map(|(key, note)| Some((*key, note.stored?)))
    }

    /// Forgets the notes that others have removed and trimmed while this replica was away.
    pub(super) fn forget_before(&mut self, first: EntryId) {
        self.notes.retain(|key, note| {
            note.stored.take_if(|place| *place < first).is_none() || self.unsaved.contains(key)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(entry: u64) -> Key {
        Key::parse(&format!("7:{entry}:-1:1800000000000")).unwrap()
    }

    fn place(entry: u64) -> EntryId {
        EntryId { ledger: 9, entry }
    }

    fn failed(failures: u32) -> History {
        History {
            failures,
            ..History::default()
        }
    }

    #[test]
    fn the_stored_form_is_fixed() {
        let mut table = Table::default();
        table.read(
            key(3),
            br#"{"failures":2,"last_error":"no","new":1}"#,
            place(0),
        );
        let message = table.message(key(3));
        assert_eq!(message.key().unwrap(), b"7:3:-1:1800000000000");
        assert!(
            message
                .payload
                .starts_with(br#"{"failures":2,"last_error":"no""#)
        );
        table.read(key(3), b"", place(1));
        assert_eq!(table.message(key(3)).payload, "");
    }

    #[test]
    fn a_late_or_malformed_note_lowers_no_count() {
        let mut table = Table::default();
        table.read(key(1), failed(3).to_json().as_bytes(), place(0));
        table.read(key(1), failed(2).to_json().as_bytes(), place(1));
        table.read(key(1), b"{", place(2));
        assert_eq!(table.get(key(1)), Some(&failed(3)));
        assert_eq!(Vec::from_iter(table.places()), [(key(1), place(0))]);
    }

    #[test]
    fn a_full_table_forgets_what_failed_longest_ago() {
        let mut table = Table::default();
        for entry in 0..2 * MAX_NOTES as u64 {
            table.set(key(entry + 1), Some(&failed(1)));
            table.set(key(0), Some(&failed(entry as u32 / 1000 + 1)));
            assert!(table.notes.len() <= MAX_NOTES);
        }
        assert_eq!(
            (table.get(key(0)), table.get(key(1))),
            (Some(&failed(200)), None)
        );
    }

    #[test]
    fn what_was_trimmed_is_forgotten_unless_it_is_yet_to_be_written() {
        let mut table = Table::default();
        for entry in 0..3 {
            table.read(key(entry), failed(1).to_json().as_bytes(), place(entry));
        }
        table.mark_unsaved(key(1));
        table.forget_before(place(2));
        let is_known = [0, 1, 2].map(|it| table.get(key(it)).is_some());
        assert_eq!(is_known, [false, true, true]);
    }
}
