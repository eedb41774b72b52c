//! Which of a partition's inputs may have killed the process, without I/O.
//!
//! An owner marks its log before its first call, and takes the mark away as it leaves. The next
//! one that finds the mark notes its first inputs in the log before they run. A note that outlasts
//! its owner makes the input a suspect, which gets a [`Trial`](callboard_core::broker::Trial).

use std::{collections::BTreeMap, time::Duration};

use callboard_core::{
    BrokerError, History,
    broker::{FATAL_RUNS, Offset},
};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::partitions::{
    entries::{self, Place, WATCH},
    log::Table,
};

/// How many inputs are noted after a death, and for how long at least. That reaches past what ran
/// after the last commit. If the one that kills is further on, the next owner gets closer to it.
const WATCHED: u32 = 1000;
const WATCHED_FOR: Duration = Duration::from_secs(1);

/// The entry [`WATCH`].
#[derive(Default, Serialize, Deserialize)]
struct Watch {
    /// The replica that is at work, unless it has left.
    owner: Option<String>,
    /// What holds if that replica dies now.
    notes: Vec<(Place, Deaths)>,
}

/// As in a [`History`].
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Deaths {
    all: u32,
    alone: u32,
}

#[derive(Clone, Copy, Default)]
struct Window {
    count: u32,
    since: Option<Instant>,
}

/// What must happen before an input goes to the mailbox.
pub(in crate::partitions) enum Need {
    Nothing,
    Note,
    Trial(History),
    /// It has killed the process this often, while it ran alone.
    Letter(u32),
}

#[derive(Default)]
pub(in crate::partitions) struct Suspects {
    owner: Option<String>,
    /// By [identity](Place::identity), what earlier owners have noted.
    known: BTreeMap<Place, Deaths>,
    /// After a death, the position then, and a window each for what lags behind it, for what follows
    /// it and for reminders. Any of these may begin long after the others.
    windows: Option<(Offset, [Window; 3])>,
    /// By receipt, the inputs that are out and need a note, with that note once it is made.
    runs: HashMap<u64, (Place, Option<Deaths>)>,
    pub(in crate::partitions) has_changed: bool,
}

impl Suspects {
    /// `owner` is this replica, if the mount has a cap, and it is among those `alive`. `exists` says
    /// whether an input may still come.
    pub(in crate::partitions) fn restore(
        table: &Table,
        owner: Option<&str>,
        alive: &[String],
        position: Offset,
        exists: impl Fn(Place) -> bool,
    ) -> Result<Self, BrokerError> {
        let watch = table.get(&[WATCH]).map(entries::decode::<Watch>);
        let watch = watch.transpose()?.unwrap_or_default();
        let mut this = Self {
            owner: owner.map(str::to_owned),
            has_changed: watch.owner.as_deref() != owner || !watch.notes.is_empty(),
            ..Self::default()
        };
        // The notes of one that has only lost its log prove nothing.
        if owner.is_some() && watch.owner.as_ref().is_none_or(|it| !alive.contains(it)) {
            (this.known).extend(watch.notes.into_iter().filter(|it| exists(it.0)));
            this.windows = watch.owner.map(|_| (position, Default::default()));
        }
        Ok(this)
    }

    /// An input is about to go out.
    #[inline]
    pub(super) fn begin(&mut self, receipt: u64, place: Place) {
        if (self.windows.is_some() || !self.known.is_empty())
            && (self.is_watched(place) || self.known.contains_key(&place.identity()))
        {
            self.runs.insert(receipt, (place.identity(), None));
        }
    }

    fn is_watched(&mut self, place: Place) -> bool {
        let Some((position, [behind, beyond, reminders])) = &mut self.windows else {
            return false;
        };
        let window = match place.is_local() {
            true => reminders,
            false if place.offset <= *position => behind,
            false => beyond,
        };
        if window.count < WATCHED {
            window.count += 1;
            window.since.get_or_insert_with(Instant::now);
        } else {
            window.since.take_if(|it| it.elapsed() >= WATCHED_FOR);
        }
        window.since.is_some()
    }

    pub(in crate::partitions) fn has_runs(&self) -> bool {
        !self.runs.is_empty()
    }

    pub(in crate::partitions) fn is_out(&self, receipt: u64) -> bool {
        self.runs.contains_key(&receipt)
    }

    pub(in crate::partitions) fn need(&self, receipt: u64) -> Need {
        let Some((place, None)) = self.runs.get(&receipt) else {
            return Need::Nothing;
        };
        match self.known.get(place) {
            None => Need::Note,
            Some(deaths) if deaths.alone >= FATAL_RUNS => Need::Letter(deaths.alone),
            Some(deaths) => Need::Trial(History {
                deaths: deaths.all,
                deaths_alone: deaths.alone,
                ..History::default()
            }),
        }
    }

    /// Notes what holds of an input that is out, if the process dies.
    pub(in crate::partitions) fn note(&mut self, receipt: u64, all: u32, alone: u32) {
        if let Some((_, note)) = self.runs.get_mut(&receipt) {
            (*note, self.has_changed) = (Some(Deaths { all, alone }), true);
        }
    }

    /// An input is back. If it `has_run`, it is no suspect any more.
    #[inline]
    pub(super) fn end(&mut self, receipt: u64, has_run: bool) {
        if self.has_runs()
            && let Some((place, note)) = self.runs.remove(&receipt)
        {
            let was_known = has_run && self.known.remove(&place).is_some();
            self.has_changed |= note.is_some() || was_known;
        }
    }

    /// The owner leaves, and none of its calls runs.
    pub(in crate::partitions) fn close(&mut self) {
        self.has_changed |= self.owner.take().is_some();
        self.runs.clear();
    }

    pub(super) fn commit(&mut self, table: &mut Table) {
        if !std::mem::take(&mut self.has_changed) {
            return;
        }
        let mut notes = self.known.clone();
        notes.extend((self.runs.values()).filter_map(|(place, note)| Some((*place, (*note)?))));
        let (owner, notes) = (self.owner.clone(), Vec::from_iter(notes));
        match owner.is_some() || !notes.is_empty() {
            true => table.put(&[WATCH], &entries::encode(&Watch { owner, notes })),
            false => table.remove(&[WATCH]),
        }
    }
}
