//! A place between the entries of a topic, as one number.

use std::fmt;

use callboard_core::broker::Offset;

use super::entry::EntryId;

const INDEX_BITS: u32 = 20;
const ENTRY_BITS: u32 = 44;
const WHOLE: Offset = (1 << INDEX_BITS) - 1;

/// Just after an entry, or at the start of a ledger, which the broker writes as entry -1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    ledger: u64,
    /// How many of that ledger's entries are before it.
    entries: u64,
}

impl From<EntryId> for Place {
    fn from(id: EntryId) -> Self {
        match id.ledger {
            u64::MAX => Self::START,
            ledger => Self {
                ledger,
                entries: id.entry.wrapping_add(1),
            },
        }
    }
}

impl Place {
    pub(crate) const START: Self = Self {
        ledger: 0,
        entries: 0,
    };

    pub(crate) fn id(self) -> EntryId {
        EntryId {
            ledger: if self == Self::START {
                u64::MAX
            } else {
                self.ledger
            },
            entry: self.entries.wrapping_sub(1),
        }
    }

    pub(crate) fn is_entry(self) -> bool {
        self.entries > 0
    }

    /// Just before its entry.
    pub(crate) fn before(self) -> Self {
        Self {
            entries: self.entries.saturating_sub(1),
            ..self
        }
    }

    /// The ledger in the high 64 bits, then 44 for the entry plus one, then 20 that are all set.
    pub(crate) fn offset(self) -> Offset {
        Offset::from(self.ledger) << 64 | Offset::from(self.entries) << INDEX_BITS | WHOLE
    }

    /// The offset of a message in its entry of `count`. The last has the place's own, and the
    /// others have their index in the low bits.
    #[inline]
    pub(crate) fn offset_of(self, index: usize, count: usize) -> Offset {
        match index + 1 < count {
            true => self.offset() - WHOLE + index as Offset,
            false => self.offset(),
        }
    }

    /// How many entries follow `earlier`, if that is in the same ledger.
    pub(crate) fn entries_since(self, earlier: Self) -> Option<u64> {
        (self.ledger == earlier.ledger).then(|| self.entries.saturating_sub(earlier.entries))
    }

    /// The last place with nothing after `offset` before it.
    pub(crate) fn through(offset: Offset) -> Self {
        let place = Self {
            ledger: (offset >> 64) as u64,
            entries: (offset >> INDEX_BITS) as u64 & ((1 << ENTRY_BITS) - 1),
        };
        match offset & WHOLE {
            WHOLE => place,
            _ => place.before(),
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (ledger, entry) = text.split_once(':')?;
        Some(Self::from(EntryId {
            ledger: ledger.parse::<i64>().ok()? as u64,
            entry: entry.parse::<i64>().ok()? as u64,
        }))
    }
}

/// As the broker writes a message id.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.id().ledger as i64, self.id().entry as i64)
    }
}
