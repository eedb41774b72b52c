//! The histories of unfinished messages, and their stored form. It does no I/O.

use callboard_core::{History, Message, Position};
use foldhash::{HashMap, HashSet};

use crate::protocol::entry::EntryId;

/// Past this, the notes that changed longest ago are forgotten.
pub(super) const MAX_NOTES: usize = 100_000;

/// A message. Ledgers are numbered across a cluster, so it needs no topic; the time tells one
/// cluster from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Key {
    entry: EntryId,
    index: i32,
    published_at: u64,
}

impl Key {
    pub(super) fn of(message: &Message) -> Self {
        match message.position {
            Position::Entry {
                ledger,
                entry,
                index,
                published_at,
                ..
            } => Self {
                entry: EntryId { ledger, entry },
                index,
                published_at,
            },
            _ => Self::default(),
        }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let [ledger, entry, index, published_at] = Vec::from_iter(text.split(':'))[..] else {
            return None;
        };
        Some(Self {
            entry: EntryId {
                ledger: ledger.parse().ok()?,
                entry: entry.parse().ok()?,
            },
            index: index.parse().ok()?,
            published_at: published_at.parse().ok()?,
        })
    }

    fn text(self) -> String {
        let EntryId { ledger, entry } = self.entry;
        format!("{ledger}:{entry}:{}:{}", self.index, self.published_at)
    }
}

struct Note {
    history: History,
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
    pub(super) fn len(&self) -> usize {
        self.notes.len()
    }

    pub(super) fn get(&self, key: Key) -> Option<&History> {
        self.notes.get(&key).map(|note| &note.history)
    }

    /// Says whether `history` has more failures than were known. The larger count always stands,
    /// since two replicas may hold one message.
    pub(super) fn raise(&mut self, key: Key, history: &History) -> bool {
        if history.failures <= self.get(key).map_or(0, |it| it.failures) {
            return false;
        }
        self.changes += 1;
        let note = Note {
            history: history.clone(),
            stored: self.notes.get(&key).and_then(|it| it.stored),
            changed: self.changes,
        };
        self.notes.insert(key, note);
        if self.notes.len() > MAX_NOTES {
            // A tenth at once, since finding them takes a walk over all.
            let mut ages = Vec::from_iter(self.notes.values().map(|it| it.changed));
            let oldest_kept = *ages.select_nth_unstable(MAX_NOTES / 10).1;
            self.notes.retain(|_, it| it.changed >= oldest_kept);
        }
        true
    }

    /// Says whether there was a note.
    pub(super) fn remove(&mut self, key: Key) -> bool {
        self.notes.remove(&key).is_some()
    }

    /// The message that stores what is known of `key`: its note, or that it has none.
    pub(super) fn message(&self, key: Key) -> Message {
        let json = self.get(key).map(History::to_json).unwrap_or_default();
        let mut message = Message::new("", json);
        message.details_mut().key = Some(key.text());
        message
    }

    /// Takes in such a message, which is stored at `place`.
    pub(super) fn read(&mut self, key: Key, payload: &[u8], place: EntryId) {
        if payload.is_empty() {
            self.remove(key);
        } else if let Some(mut history) = History::from_json(payload) {
            history.last_error =
                callboard_core::one_line(&history.last_error, History::MAX_ERROR_BYTES);
            self.raise(key, &history);
            let note = self.notes.get_mut(&key);
            if let Some(note) = note.filter(|it| it.history.failures == history.failures) {
                note.stored = Some(place);
            }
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
            table.raise(key(entry + 1), &failed(1));
            table.raise(key(0), &failed(entry as u32 / 1000 + 1));
            assert!(table.len() <= MAX_NOTES);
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
