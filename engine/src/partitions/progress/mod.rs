//! Which of a partition's inputs are done with, without I/O.
//!
//! A key's inputs finish in order, so a position is one offset and, for the few keys that lag behind
//! it, where each goes on. What waits behind a key is kept only while that is cheap, since the source
//! still has it.

mod held;
mod suspects;

use std::{borrow::Cow, collections::VecDeque, num::NonZeroU64};

use callboard_core::{
    BrokerError, History,
    broker::{Delivery, Offset},
};
use foldhash::{HashMap, HashSet};

use self::held::HeldKeys;
pub(super) use self::suspects::{Need, Suspects};
use super::{
    entries::{self, OPEN, OpenKey, Place, Retry},
    log::{Table, damaged},
};

/// A receipt is an input's serial number and, in this many low bits, its partition.
const PARTITION_BITS: u32 = 12;
pub(crate) const MAX_PARTITIONS: u32 = 1 << PARTITION_BITS;
/// A key with this many inputs in a mailbox that moves slowly keeps other keys out of it.
const CROWD: usize = 256;

pub(super) fn partition_of(receipt: u64) -> u32 {
    receipt as u32 % MAX_PARTITIONS
}

/// When a message that was published with a delay is due, unless that has passed.
#[inline]
fn delayed_until(delivery: &Delivery) -> Option<u64> {
    let due = delivery.history.as_ref()?.due?.saturating_mul(1_000_000);
    (due > entries::now()).then_some(due)
}

/// What is known of an input apart from its delivery.
#[derive(Clone, Copy)]
pub(super) struct Input {
    /// An offset from which reading finds it, with no message of its key between.
    pub(super) before: Offset,
    pub(super) place: Place,
    pub(super) key: NonZeroU64,
}

/// An input that went to the mailbox.
struct Out {
    receipt: u64,
    input: Input,
    is_done: bool,
}

pub(super) struct Progress {
    /// The source has been read through here.
    pub(super) read: Offset,
    /// The furthest input that has had an outcome.
    furthest: Offset,
    next_receipt: u64,
    /// By receipt.
    out: VecDeque<Out>,
    /// Of those, the ones that are not done.
    running: usize,
    pub(super) held: HeldKeys,
    pub(super) suspects: Suspects,
    /// The keys that the last commit found open in `out`.
    were_out: HashSet<NonZeroU64>,
    /// The next receipt, when it last looked for crowds.
    looked_at: u64,
    pub(super) has_changed: bool,
    /// It is being handed over, and what was queued is better left beyond the position.
    pub(super) is_leaving: bool,
}

impl Progress {
    /// `first_receipt` follows every one that this partition has had in this run.
    pub(super) fn restore(
        table: &Table,
        position: Offset,
        first_receipt: u64,
        max_bytes: usize,
    ) -> Result<Self, BrokerError> {
        let mut held = HeldKeys::new(max_bytes);
        for (key, value) in table.of_kind(OPEN) {
            let key = NonZeroU64::new(u64::from_be_bytes(entries::number(key)?));
            let key = key.ok_or_else(|| damaged("a key cannot be read"))?;
            held.restore(key, entries::decode(value)?);
        }
        Ok(Self {
            read: position,
            furthest: position,
            next_receipt: first_receipt,
            out: VecDeque::new(),
            running: 0,
            held,
            suspects: Suspects::default(),
            were_out: HashSet::default(),
            looked_at: first_receipt,
            has_changed: false,
            is_leaving: false,
        })
    }

    pub(super) fn next_receipt(&self) -> u64 {
        self.next_receipt
    }

    /// How many inputs are in the mailbox.
    pub(super) fn running(&self) -> usize {
        self.running
    }

    /// Passes a new input on to `deliveries`, unless its key is held.
    #[inline]
    pub(super) fn add(&mut self, input: Input, delivery: Delivery, deliveries: &mut Vec<Delivery>) {
        match self.held.has(input.key) || delayed_until(&delivery).is_some() {
            true => self.held.keep(input, delivery),
            false => _ = self.send(input, delivery, deliveries),
        }
    }

    #[inline]
    fn send(
        &mut self,
        input: Input,
        mut delivery: Delivery,
        deliveries: &mut Vec<Delivery>,
    ) -> u64 {
        let receipt = self.begin(input);
        self.suspects.begin(receipt, input.place);
        (delivery.receipt, delivery.key) = (receipt, Some(input.key));
        deliveries.push(delivery);
        receipt
    }

    /// Counts an input as out, and returns its receipt.
    #[inline]
    pub(super) fn begin(&mut self, input: Input) -> u64 {
        let receipt = self.next_receipt;
        self.next_receipt += u64::from(MAX_PARTITIONS);
        self.out.push_back(Out {
            receipt,
            input,
            is_done: false,
        });
        self.running += 1;
        receipt
    }

    /// Passes on the inputs of held keys that may go on, until `deliveries` has `room`.
    pub(super) fn release(&mut self, room: usize, deliveries: &mut Vec<Delivery>) {
        while deliveries.len() < room
            && let Some((key, mut inputs)) = self.held.take_ready(room - deliveries.len())
        {
            let early = inputs.iter().position(|it| delayed_until(&it.1).is_some());
            let rest = early.map(|it| inputs.split_off(it));
            let sent = inputs
                .into_iter()
                .map(|it| self.send(it.0, it.1, deliveries));
            let last = sent.reduce(u64::max);
            match rest {
                Some(rest) => self.delay(key, rest),
                None => self.held.await_receipt(key, last),
            }
        }
    }

    /// Holds inputs of which the first is delayed. It waits as a retry does, but only once its key's
    /// earlier inputs are done, since a retry goes first.
    fn delay(&mut self, key: NonZeroU64, inputs: Vec<(Input, Delivery)>) {
        let earlier = self
            .out
            .iter()
            .rfind(|it| !it.is_done && it.input.key == key);
        let (input, delivery) = &inputs[0];
        match earlier {
            Some(earlier) => self.held.wait_behind(key, earlier.receipt),
            None => {
                self.furthest = self.furthest.max(input.place.offset);
                let retry = Retry {
                    place: input.place,
                    attempt: delivery.attempt,
                    due: delayed_until(delivery).unwrap_or_default(),
                    history: None,
                };
                self.held.wait(*input, retry);
            }
        }
        inputs.into_iter().for_each(|it| self.held.keep(it.0, it.1));
    }

    /// Takes an input out of the mailbox's care. `None` if that has happened already.
    #[inline]
    fn end(&mut self, receipt: u64, has_run: bool) -> Option<Input> {
        let guess = receipt.checked_sub(self.out.front()?.receipt)? >> PARTITION_BITS;
        let place = match self.out.get(guess as usize) {
            Some(out) if out.receipt == receipt => guess as usize,
            _ => (self.out.binary_search_by_key(&receipt, |it| it.receipt)).ok()?,
        };
        let out = &mut self.out[place];
        if std::mem::replace(&mut out.is_done, true) {
            return None;
        }
        let input = out.input;
        while self.out.pop_front_if(|it| it.is_done).is_some() {}
        self.suspects.end(receipt, has_run);
        self.running -= 1;
        self.has_changed = true;
        Some(input)
    }

    /// The input needs no more attempts.
    #[inline]
    pub(super) fn finish(&mut self, receipt: u64) -> Option<Input> {
        let input = self.end(receipt, true)?;
        if !input.place.is_local() {
            self.furthest = self.furthest.max(input.place.offset);
        }
        self.held.finished(input, receipt);
        Some(input)
    }

    /// The inputs that are still out, although a later one of their key has this receipt.
    pub(super) fn overtaken(&self, receipts: &[u64]) -> Vec<u64> {
        let last = receipts.iter().max().copied().unwrap_or(0);
        let (mut open, mut overtaken) = (HashMap::<_, Vec<u64>>::default(), Vec::new());
        let mut sorted = None;
        for out in self.out.iter().take_while(|it| it.receipt <= last) {
            if !out.is_done {
                open.entry(out.input.key).or_default().push(out.receipt);
            } else if !open.is_empty() && open.contains_key(&out.input.key) {
                let sorted: &HashSet<_> = sorted.get_or_insert_with(|| receipts.iter().collect());
                if sorted.contains(&out.receipt) {
                    overtaken.extend(open.remove(&out.input.key).unwrap_or_default());
                }
            }
        }
        overtaken
    }

    /// Holds the input's key until `due`. The delivery has the number of its next attempt.
    pub(super) fn retry(&mut self, delivery: Delivery, due: u64) {
        let Some(input) = self.end(delivery.receipt, true) else {
            return;
        };
        // The position must pass it, or a new owner would take it for one that has expired.
        self.furthest = self.furthest.max(input.place.offset);
        let retry = Retry {
            place: input.place,
            attempt: delivery.attempt,
            due,
            history: delivery.history.as_deref().map(History::to_json),
        };
        self.held.wait(input, retry);
        self.held.keep(input, delivery);
    }

    /// No handler has finished with it. It goes out again in its turn.
    pub(super) fn take_back(&mut self, delivery: Delivery) {
        if let Some(input) = self.end(delivery.receipt, false) {
            self.held.keep(input, delivery);
        }
    }

    pub(super) fn may_have_crowds(&self) -> bool {
        self.running >= CROWD
    }

    /// The keys that fill the mailbox, if an input has been there since the last call.
    pub(super) fn crowds(&mut self) -> Vec<NonZeroU64> {
        let before = std::mem::replace(&mut self.looked_at, self.next_receipt);
        if !self.may_have_crowds() || self.out.front().is_none_or(|it| it.receipt >= before) {
            return Vec::new();
        }
        let mut counts = HashMap::<_, usize>::default();
        for out in self.out.iter().filter(|it| !it.is_done) {
            *counts.entry(out.input.key).or_default() += 1;
        }
        counts.retain(|key, count| *count >= CROWD && !self.held.has(*key));
        counts.into_keys().collect()
    }

    /// After the next commit, nothing through here is read again.
    pub(super) fn floor(&self) -> Offset {
        let out = self.out.iter().filter(|it| !it.is_done);
        let position = match self.running == 0 && !self.is_leaving {
            true => self.read,
            false => self.furthest,
        };
        (out.map(|it| it.input.before).chain(self.held.floor())).fold(position, Offset::min)
    }

    /// Writes the open keys that have changed, and returns the position that goes with them.
    pub(super) fn commit(&mut self, table: &mut Table) -> Offset {
        self.has_changed = false;
        self.suspects.commit(table);
        if self.out.len() > 2 * self.running {
            self.out.retain(|it| !it.is_done);
        }
        // Those that have merely not had their turn are left beyond the position.
        let (mut open, mut is_all_open) = (HashMap::<_, Offset>::default(), true);
        for Out { input, .. } in (self.out.iter()).filter(|it| !it.is_done) {
            if input.place.is_local() {
                continue;
            } else if input.place.offset > self.furthest {
                is_all_open = false;
            } else {
                let after = open.entry(input.key).or_insert(input.before);
                *after = input.before.min(*after);
            }
        }
        if is_all_open {
            let taken_back = self.is_leaving.then(|| self.held.floor()).flatten();
            self.furthest = self
                .furthest
                .max(taken_back.unwrap_or(self.read).min(self.read));
        }
        let mut keys = std::mem::replace(&mut self.were_out, open.keys().copied().collect());
        keys.extend(open.keys().copied().chain(self.held.take_changed()));
        for key in keys {
            let (after, retry) = self.held.standing(key);
            let after = after.into_iter().chain(open.get(&key).copied()).min();
            let name = entries::key(OPEN, key.get().to_be_bytes());
            if retry.is_some() || after.is_some_and(|it| it < self.furthest) {
                let retry = retry.map(Cow::Borrowed);
                table.put(&name, &entries::encode(&OpenKey { after, retry }));
            } else {
                table.remove(&name);
                // It is open as soon as the position passes it.
                self.were_out.extend(after.map(|_| key));
            }
        }
        self.furthest
    }
}
