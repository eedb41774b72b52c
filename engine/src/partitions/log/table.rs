//! All that a partition stores, as keys and values. A commit carries the changes.

use rmp::encode::{write_bin, write_nil};

use super::places::PlacedMap;

/// Roughly what a commit adds to an entry's key and value.
const FRAMING: usize = 4;

#[derive(Default)]
pub(crate) struct Table {
    entries: PlacedMap<Entry>,
    /// Places in `entries`, which keeps removed ones until the next commit so that these hold.
    changed: Vec<usize>,
    bytes: usize,
    /// How many at the front a compaction has yet to copy.
    uncopied: usize,
}

struct Entry {
    value: Vec<u8>,
    is_changed: bool,
    is_removed: bool,
}

impl Table {
    #[inline]
    pub(crate) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let (_, entry) = self.entries.at(self.entries.place_of(key)?);
        (!entry.is_removed).then_some(&entry.value)
    }

    /// The entries whose key starts with `kind`.
    pub(crate) fn of_kind(&self, kind: u8) -> impl Iterator<Item = (&[u8], &[u8])> {
        let entries = self.entries.iter();
        let entries = entries.filter(move |(key, it)| key.first() == Some(&kind) && !it.is_removed);
        entries.map(|(key, it)| (key, &*it.value))
    }

    #[inline]
    pub(crate) fn put(&mut self, key: &[u8], value: &[u8]) {
        let Some(place) = self.entries.place_of(key) else {
            self.changed.push(self.entries.len());
            return self.insert(key, value, true);
        };
        let (_, entry) = self.entries.at_mut(place);
        if std::mem::take(&mut entry.is_removed) {
            self.bytes += key.len() + FRAMING;
        } else if entry.value == value {
            return;
        }
        self.bytes = self.bytes + value.len() - entry.value.len();
        if (value.len()..=value.len() * 2).contains(&entry.value.capacity()) {
            value.clone_into(&mut entry.value);
        } else {
            entry.value = value.to_vec();
        }
        if !std::mem::replace(&mut entry.is_changed, true) {
            self.changed.push(place);
        }
    }

    fn insert(&mut self, key: &[u8], value: &[u8], is_changed: bool) {
        let entry = Entry {
            value: value.to_vec(),
            is_changed,
            is_removed: false,
        };
        self.bytes += key.len() + value.len() + FRAMING;
        if let Some(old) = self.entries.insert(key, entry) {
            self.bytes -= key.len() + old.value.len() + FRAMING;
        }
    }

    pub(crate) fn remove(&mut self, key: &[u8]) {
        if let Some(place) = self.entries.place_of(key)
            && let (_, entry) = self.entries.at_mut(place)
            && !std::mem::replace(&mut entry.is_removed, true)
        {
            self.bytes -= key.len() + std::mem::take(&mut entry.value).len() + FRAMING;
            if !std::mem::replace(&mut entry.is_changed, true) {
                self.changed.push(place);
            }
        }
    }

    /// Takes an entry from the log. There must be no changes yet.
    pub(super) fn restore(&mut self, key: &[u8], value: Option<&[u8]>) {
        match value {
            Some(value) => self.insert(key, value, false),
            None => {
                let place = self.entries.place_of(key);
                let old = place.map(|it| self.entries.swap_remove(it));
                self.bytes -= old.map_or(0, |it| key.len() + it.value.len() + FRAMING);
            }
        }
    }

    /// What it would take in a commit.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    pub(super) fn write_changes(&mut self, commit: &mut Vec<u8>) {
        let mut removed = Vec::new();
        for place in self.changed.drain(..) {
            let (key, entry) = self.entries.at_mut(place);
            entry.is_changed = false;
            write(commit, key, entry);
            removed.extend(entry.is_removed.then_some(place));
        }
        // The last entry moves into each gap. It is copied already, or stays among the uncopied.
        removed.sort_unstable();
        for place in removed.into_iter().rev() {
            self.entries.swap_remove(place);
        }
        self.uncopied = self.uncopied.min(self.entries.len());
    }

    pub(super) fn begin_copy(&mut self) {
        self.uncopied = self.entries.len();
    }

    /// Appends about `bytes` of entries, right after the changes. Says whether all are now copied.
    pub(super) fn copy(&mut self, commit: &mut Vec<u8>, bytes: usize) -> bool {
        let end = commit.len() + bytes;
        while self.uncopied > 0 && commit.len() < end {
            self.uncopied -= 1;
            let (key, entry) = self.entries.at(self.uncopied);
            write(commit, key, entry);
        }
        if self.uncopied == 0 && self.entries.capacity() > 1024.max(self.entries.len() * 4) {
            self.entries.shrink_to_fit();
        }
        self.uncopied == 0
    }
}

#[inline]
fn write(commit: &mut Vec<u8>, key: &[u8], entry: &Entry) {
    // Writing to a `Vec` cannot fail.
    let _ = write_bin(commit, key);
    match entry.is_removed {
        true => _ = write_nil(commit),
        false => _ = write_bin(commit, &entry.value),
    }
}

/// Takes the next key or value off `rest`: `Some(None)` for a removal, and `None` for neither.
#[inline]
pub(super) fn read<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    if rest.first() == Some(&rmp::Marker::Null.to_u8()) {
        return rest.split_off_first().map(|_| None);
    }
    let length = rmp::decode::read_bin_len(rest).ok()?;
    rest.split_off(..length as usize).map(Some)
}
