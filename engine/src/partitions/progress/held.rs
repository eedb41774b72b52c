//! The keys whose inputs cannot go straight to the mailbox: they wait for a retry, or lag behind.

use std::{
    collections::{BTreeSet, VecDeque},
    num::NonZeroU64,
    sync::Arc,
};

use callboard_core::broker::{Delivery, Offset};
use foldhash::{HashMap, HashSet};

use super::Input;
use crate::partitions::entries::{self, OpenKey, Place, Retry};

/// How many messages of one key are kept. The rest are read again.
const KEPT: usize = 2048;
/// The least room for what is read again, since each such reading has a price.
const REREAD_BYTES: usize = 4 << 20;

pub(in crate::partitions) struct HeldKeys {
    keys: HashMap<NonZeroU64, Held>,
    bytes: usize,
    max_bytes: usize,
    /// About how many inputs wait, kept or not.
    waiting: u64,
    timers: BTreeSet<(u64, NonZeroU64)>,
    /// Those that may have an input to pass on.
    ready: VecDeque<NonZeroU64>,
    /// Those that need the source read again, and those for which that is under way.
    behind: HashSet<NonZeroU64>,
    rereading: HashSet<NonZeroU64>,
    changed: HashSet<NonZeroU64>,
    /// Retries whose message the source no longer has.
    pub(in crate::partitions) expired: usize,
}

#[derive(Default)]
struct Held {
    /// By place.
    kept: VecDeque<(Input, Delivery)>,
    /// How many of those are the source's, and so can be dropped and read again.
    droppable: usize,
    /// Its messages after this offset are only in the source.
    unread: Option<Offset>,
    /// About how many those are.
    skipped: u64,
    retry: Option<Box<Retry>>,
    is_due: bool,
    is_ready: bool,
    /// The receipt of the last input that it passed on, until that is back.
    awaits: Option<u64>,
}

impl Held {
    /// Where in `kept` the inputs are that may go next.
    fn next(&self) -> std::ops::Range<usize> {
        match &self.retry {
            Some(retry) => {
                let place = self.kept.iter().position(|it| it.0.place.is(retry.place));
                place.map_or(0..0, |it| it..it + 1)
            }
            None => {
                let unread = self.unread.unwrap_or(Offset::MAX);
                0..self.kept.partition_point(|it| it.0.place.offset <= unread)
            }
        }
    }
}

impl HeldKeys {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self {
            keys: HashMap::default(),
            bytes: 0,
            max_bytes,
            waiting: 0,
            timers: BTreeSet::new(),
            ready: VecDeque::new(),
            behind: HashSet::default(),
            rereading: HashSet::default(),
            changed: HashSet::default(),
            expired: 0,
        }
    }

    pub(super) fn restore(&mut self, key: NonZeroU64, open: OpenKey) {
        let held = Held {
            unread: open.after,
            skipped: 1,
            retry: open.retry.map(|it| Box::new(it.into_owned())),
            ..Held::default()
        };
        self.waiting += 1;
        self.timers
            .extend(held.retry.as_ref().map(|it| (it.due, key)));
        self.keys.insert(key, held);
        self.review(key);
    }

    #[inline]
    pub(super) fn has(&self, key: NonZeroU64) -> bool {
        !self.keys.is_empty() && self.keys.contains_key(&key)
    }

    pub(in crate::partitions) fn waiting(&self) -> u64 {
        self.waiting
    }

    /// Of the keys that wait for a retry, the one with the most behind it: how many, and its retry.
    pub(in crate::partitions) fn worst(&self) -> Option<(u64, &Retry, Option<String>)> {
        let waiting = self.keys.values().filter(|it| it.retry.is_some());
        let held = waiting.max_by_key(|it| it.kept.len() as u64 + it.skipped)?;
        let label = held
            .kept
            .get(held.next().start)
            .map(|it| it.1.message.label());
        let count = (held.kept.len() as u64 + held.skipped).saturating_sub(1);
        Some((count, held.retry.as_ref()?, label))
    }

    /// The keys that wait for a retry, each with the place of its input.
    pub(in crate::partitions) fn retried(&self) -> impl Iterator<Item = (NonZeroU64, Place)> {
        (self.keys.iter()).filter_map(|(key, it)| Some((*key, it.retry.as_ref()?.place)))
    }

    /// Holds an input until its turn.
    pub(super) fn keep(&mut self, input: Input, mut delivery: Delivery) {
        let held = self.keys.entry(input.key).or_default();
        held.awaits.take_if(|it| *it == delivery.receipt);
        self.waiting += 1;
        if !input.place.is_local() && held.unread.is_some_and(|it| input.place.offset > it) {
            held.skipped += 1;
            return self.review(input.key);
        }
        // A payload would keep its whole read buffer alive.
        if let Some(message) = Arc::get_mut(&mut delivery.message) {
            message.payload = message.payload.to_vec().into();
        }
        self.bytes += delivery.message.weight();
        let place = held.kept.partition_point(|it| it.0.place < input.place);
        held.kept.insert(place, (input, delivery));
        held.droppable += usize::from(!input.place.is_local());

        // A key that may go on gets its share even when waiting ones have taken all the room.
        let (least, max_bytes) = match self.rereading.contains(&input.key) {
            true => (
                1,
                self.max_bytes
                    .saturating_add(self.max_bytes.max(REREAD_BYTES)),
            ),
            false => (0, self.max_bytes),
        };
        while held.droppable > KEPT || (self.bytes > max_bytes && held.droppable > least) {
            let last = held.kept.iter().rposition(|it| !it.0.place.is_local());
            let Some((dropped, delivery)) = last.and_then(|it| held.kept.remove(it)) else {
                break;
            };
            self.bytes -= delivery.message.weight();
            held.droppable -= 1;
            (held.unread, held.skipped) = (Some(dropped.before), held.skipped + 1);
            self.rereading.remove(&input.key);
        }
        self.review(input.key);
    }

    /// Lets nothing of a key go on until this receipt is back.
    pub(super) fn wait_behind(&mut self, key: NonZeroU64, receipt: u64) {
        self.keys.entry(key).or_default().awaits = Some(receipt);
    }

    /// Makes `input` the one that its key waits for, unless an earlier one is.
    pub(super) fn wait(&mut self, input: Input, retry: Retry) {
        let held = self.keys.entry(input.key).or_default();
        let is_earlier = |it: &Retry| !it.place.is(input.place) && it.place < input.place;
        if !held.retry.as_deref().is_some_and(is_earlier) {
            self.timers.insert((retry.due, input.key));
            (held.retry, held.is_due) = (Some(Box::new(retry)), false);
            self.behind.remove(&input.key);
        }
    }

    #[inline]
    pub(super) fn finished(&mut self, input: Input, receipt: u64) {
        if !self.keys.is_empty()
            && let Some(held) = self.keys.get_mut(&input.key)
        {
            held.awaits.take_if(|it| *it == receipt);
            held.retry.take_if(|it| it.place.is(input.place));
            self.review(input.key);
        }
    }

    /// Works out what a key needs next, after any change to it.
    fn review(&mut self, key: NonZeroU64) {
        self.changed.insert(key);
        let Some(held) = self.keys.get_mut(&key) else {
            return;
        };
        if held.awaits.is_some() || held.is_ready || (held.retry.is_some() && !held.is_due) {
            return;
        }
        let unread = held.unread.unwrap_or(Offset::MAX);
        let is_passed = |it: &mut Box<Retry>| it.place.is_local() || it.place.offset <= unread;
        if held.next().is_empty() && held.retry.take_if(is_passed).is_some() {
            self.expired += 1;
        }
        if !held.next().is_empty() {
            held.is_ready = true;
            self.ready.push_back(key);
        } else if held.unread.is_none() {
            self.keys.remove(&key);
        } else if !self.rereading.contains(&key) {
            self.behind.insert(key);
        }
    }

    pub(in crate::partitions) fn next_due(&self) -> Option<u64> {
        self.timers.first().map(|it| it.0)
    }

    /// Lets the keys go on whose retries are due.
    pub(in crate::partitions) fn wake(&mut self) {
        while self.next_due().is_some_and(|due| due <= entries::now())
            && let Some((due, key)) = self.timers.pop_first()
        {
            if let Some(held) = self.keys.get_mut(&key)
                && held.retry.as_ref().is_some_and(|it| it.due == due)
            {
                held.is_due = true;
                self.review(key);
            }
        }
    }

    pub(in crate::partitions) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next key's inputs that may go on, at most `room` of them.
    pub(super) fn take_ready(
        &mut self,
        room: usize,
    ) -> Option<(NonZeroU64, Vec<(Input, Delivery)>)> {
        let key = self.ready.pop_front()?;
        let held = self.keys.get_mut(&key).expect("a ready key is kept");
        held.is_ready = false;
        let next = held.next();
        let is_waiting = held.retry.is_some() && !held.is_due;
        let end = if is_waiting {
            next.start
        } else {
            next.end.min(next.start + room)
        };
        let mut inputs = Vec::from_iter(held.kept.drain(next.start..end));
        held.droppable -= inputs.iter().filter(|it| !it.0.place.is_local()).count();
        if let (Some(retry), Some((_, first))) = (&held.retry, inputs.first_mut()) {
            (first.attempt, first.history) = (retry.attempt, retry.history());
        }
        self.bytes -= inputs.iter().map(|it| it.1.message.weight()).sum::<usize>();
        self.waiting -= inputs.len() as u64;
        Some((key, inputs))
    }

    /// A key with nothing more to pass on is let go. Another waits for this receipt first, so that it
    /// does not fill the mailbox.
    pub(super) fn await_receipt(&mut self, key: NonZeroU64, receipt: Option<u64>) {
        if let Some(held) = self.keys.get_mut(&key) {
            let has_more = held.retry.is_some() || held.unread.is_some() || !held.kept.is_empty();
            held.awaits = receipt.filter(|_| has_more);
        }
        self.review(key);
    }

    /// The earliest offset from which a key needs the source read again.
    pub(in crate::partitions) fn first_behind(&self) -> Option<Offset> {
        (self
            .behind
            .iter()
            .filter_map(|it| self.keys.get(it)?.unread))
        .min()
    }

    /// Lets the keys take part in a reading that has come to `position`, unless it is past their need.
    pub(in crate::partitions) fn join_rereading(&mut self, position: Offset) {
        let unread = |key: &NonZeroU64| self.keys.get(key).and_then(|it| it.unread);
        self.behind.retain(|key| unread(key).is_some());
        let joins = self.behind.extract_if(|key| unread(key) >= Some(position));
        self.rereading.extend(joins);
    }

    pub(in crate::partitions) fn is_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    pub(in crate::partitions) fn is_rereading(&self) -> bool {
        !self.rereading.is_empty()
    }

    /// Whether a message that was read again is the next that its key lacks.
    #[inline]
    pub(in crate::partitions) fn lacks(&self, key: NonZeroU64, offset: Offset) -> bool {
        self.rereading.contains(&key) && self.keys[&key].unread.is_some_and(|it| offset > it)
    }

    /// Takes one that it [lacks](Self::lacks).
    pub(in crate::partitions) fn keep_reread(&mut self, input: Input, delivery: Delivery) {
        if let Some(held) = self.keys.get_mut(&input.key) {
            held.unread = Some(input.place.offset);
            self.waiting -= held.skipped.min(1);
            held.skipped = held.skipped.saturating_sub(1);
        }
        self.keep(input, delivery);
    }

    /// Ends the reading. If it `has_caught_up` with the first one, its keys lack nothing any more.
    pub(in crate::partitions) fn end_rereading(&mut self, has_caught_up: bool) {
        for key in std::mem::take(&mut self.rereading) {
            if let Some(held) = self.keys.get_mut(&key).filter(|_| has_caught_up) {
                held.unread = None;
                self.waiting -= std::mem::take(&mut held.skipped);
            }
            self.review(key);
        }
    }

    pub(super) fn take_changed(&mut self) -> HashSet<NonZeroU64> {
        std::mem::take(&mut self.changed)
    }

    pub(in crate::partitions) fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// The earliest offset after which any key's held messages begin.
    pub(super) fn floor(&self) -> Option<Offset> {
        self.keys
            .keys()
            .filter_map(|key| self.standing(*key).0)
            .min()
    }

    /// After which offset a key's held messages begin, and what it waits for.
    pub(super) fn standing(&self, key: NonZeroU64) -> (Option<Offset>, Option<&Retry>) {
        let Some(held) = self.keys.get(&key) else {
            return (None, None);
        };
        let first = held.kept.iter().find(|it| !it.0.place.is_local());
        (
            first.map(|it| it.0.before).or(held.unread),
            held.retry.as_deref(),
        )
    }
}
