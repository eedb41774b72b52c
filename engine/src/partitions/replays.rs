//! What a partition notes of dead letters, so that each message counts once through replays.

use callboard_core::{Message, Position, key_hash};

use super::{
    entries::{self, LETTER},
    store::Data,
};

pub(super) const UNKNOWN_LETTER: &str = "its entity has no record of it as a dead letter, so another \
    run has handled the message, or it is older than the entity; purge it, or publish it again";

/// The keys in the table for a letter that is being replayed.
#[derive(Clone)]
pub(crate) struct Replayed {
    /// Says that its position has a letter.
    note: Vec<u8>,
    /// Says that this message has run. A stream that is made again gives others the same position.
    mark: Vec<u8>,
}

impl Replayed {
    pub(super) fn new(position: &str, message: &Message) -> Self {
        let hash = key_hash(&[message.subject.as_bytes(), b" ", &message.payload].concat());
        Self {
            note: entries::key(LETTER, position),
            mark: entries::key(LETTER, format!("{position} {hash:016x}")),
        }
    }
}

impl Data {
    /// Notes that the message at `position` is a dead letter, and so has had no effect.
    pub(super) fn note_letter(&mut self, position: &str) {
        (self.table).put(&entries::key(LETTER, position), &entries::encode(&()));
    }

    /// Its letter is purged, so nobody asks for its replay any more.
    pub(super) fn forget_letter(&mut self, position: &str) {
        self.table.remove(&entries::key(LETTER, position));
    }

    /// Whether the message at `position` is known to have had no effect in `partition`, which this is.
    pub(super) fn knows_letter(&self, position: &str, partition: u32) -> bool {
        let is_noted = |position: &str| self.table.get(&entries::key(LETTER, position)).is_some();
        let mut whole = Position::parse_entry(position).unwrap_or_default();
        let Position::Entry {
            partition: read_by,
            index,
            ..
        } = &mut whole
        else {
            return is_noted(position);
        };
        // One that came on another partition than its key's has reached no handler.
        let is_misrouted = u32::try_from(*read_by).is_ok_and(|it| it != partition);
        // A batch that could not be read is one letter.
        *index = -1;
        is_misrouted || is_noted(position) || is_noted(&whole.to_string())
    }

    pub(super) fn note_replay(&mut self, letter: &Replayed) {
        let now = entries::encode(&entries::now());
        self.table.put(&letter.mark, &now);
        if self.table.get(&letter.note).is_some() {
            self.table.put(&letter.note, &now);
        }
    }

    pub(super) fn was_replayed(&self, letter: &Replayed) -> bool {
        self.table.get(&letter.mark).is_some()
    }

    /// A letter is removed right after its replay, unless that is cut short.
    pub(super) fn forget_replays(&mut self) {
        let week_ago = entries::now().saturating_sub(7 * 86_400 * 1_000_000_000);
        let is_old = |value| entries::decode::<u64>(value).is_ok_and(|time| time < week_ago);
        let old = self.table.of_kind(LETTER).filter(|it| is_old(it.1));
        for key in Vec::from_iter(old.map(|it| it.0.to_vec())) {
            self.table.remove(&key);
        }
    }
}
