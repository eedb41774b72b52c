//! Entries that go back to the broker unfinished, and what is remembered in case they return.
//!
//! Permits cannot be taken back, and asking for a redelivery counts as an attempt. Closing the
//! consumer ends the first and counts nothing, but would have running calls repeated elsewhere. So
//! during a pause, messages that are handed back wait here until no call runs.

use std::mem;

use callboard_core::{History, broker::Delivery};
use foldhash::HashMap;
use pulsar::proto::MessageIdData;
use tokio::time::Instant;

use super::{Session, open::place};

/// How many entries are remembered after they went back to the broker, maybe for another replica.
const MAX_MEMOS: usize = 4096;

/// What is needed if an entry comes back.
pub(super) struct Memo {
    /// The broker's count, unless another replica raises it meanwhile.
    pub(super) redeliveries: u32,
    /// By their index.
    pub(super) unfinished: HashMap<usize, NextRun>,
    /// Whether the others are known to be finished. After a pause, only the broker can tell.
    pub(super) is_complete: bool,
}

pub(super) struct NextRun {
    pub(super) attempt: u32,
    pub(super) due: Instant,
    pub(super) history: Option<Box<History>>,
}

impl Memo {
    fn new(redeliveries: u32, is_complete: bool) -> Self {
        Self {
            redeliveries,
            unfinished: HashMap::default(),
            is_complete,
        }
    }

    fn add(&mut self, delivery: Delivery, due: Instant) {
        let (index, attempt) = (place(&delivery).1, delivery.attempt);
        self.unfinished.insert(
            index,
            NextRun {
                attempt,
                due,
                history: delivery.history,
            },
        );
    }
}

impl Session {
    /// Whether the engine has any of its messages, or a copy of one is on its way.
    pub(crate) fn has_deliveries_out(&self) -> bool {
        self.open.iter().any(|(_, open)| open.out > 0)
    }

    /// Adds what was handed back and is still here to `out`, in the topic's order.
    pub(crate) fn resume(&mut self, out: &mut Vec<Delivery>) {
        if self.handed_back.is_empty() {
            return;
        }
        let mut deliveries = mem::take(&mut self.handed_back);
        deliveries.sort_by_key(|it| (self.open[place(it).0].id, place(it).1));
        out.extend(deliveries.into_iter().map(|it| self.lend(it)));
    }

    /// Has the broker redeliver an entry whose unfinished messages have all expired.
    pub(super) fn redeliver(&mut self, slot: usize, now: Instant) {
        let mut open = self.close(slot);
        self.to_ack.extend(open.progress());
        self.to_redeliver
            .extend(open.ids().map(MessageIdData::from));
        let mut memo = Memo::new(open.redeliveries.saturating_add(1), true);
        open.expired.into_iter().for_each(|it| memo.add(it, now));
        if self.memos.len() >= MAX_MEMOS {
            self.memos.pop_first();
        }
        self.memos.insert(open.id, memo);
    }

    /// Has the broker redeliver the entries that were handed back whole. While permits could bring
    /// one straight back, that is done only once.
    pub(crate) fn redeliver_handed_back(&mut self, now: Instant) {
        let mut by_slot = HashMap::<_, Vec<_>>::default();
        for delivery in mem::take(&mut self.handed_back) {
            by_slot
                .entry(place(&delivery).0)
                .or_default()
                .push(delivery);
        }
        for (slot, deliveries) in by_slot {
            let open = &mut self.open[slot];
            let may_loop = self.permits > 0 && open.redeliveries > 0;
            if deliveries.len() == open.unfinished as usize && !may_loop {
                open.expired = deliveries;
                self.redeliver(slot, now);
            } else {
                self.handed_back.extend(deliveries);
            }
        }
    }

    /// The consumer is closed with no delivery out, so the broker has every entry again. Those that
    /// come back here go on with their attempts and delays.
    pub(crate) fn release(&mut self, now: Instant) {
        for (due, delivery) in self.take_unfinished(now) {
            let open = &self.open[place(&delivery).0];
            // Under key order its note does this, and has it hold its key meanwhile.
            if delivery.attempt > open.stored_attempt && !self.rules.is_keyed() {
                let memo = self.memos.entry(open.id);
                memo.or_insert_with(|| Memo::new(open.redeliveries, false))
                    .add(delivery, due);
            }
        }
        let mut excess = self.memos.len().saturating_sub(MAX_MEMOS);
        self.memos.retain(|_, memo| {
            let stays = excess == 0 || memo.unfinished.values().any(|it| it.due > now);
            excess -= usize::from(!stays);
            stays
        });
        self.open.clear();
        self.slots.clear();
        self.chunks = Default::default();
        (self.permits, self.to_grant) = (0, 0);
    }

    /// Whether the broker may have given its entry to another consumer.
    pub(crate) fn is_taken(&self, delivery: &Delivery) -> bool {
        self.open[place(delivery).0].is_taken
    }

    /// The last acknowledgements may have been lost with the consumer. Were later ones sent, those
    /// messages would run again behind later ones of their keys. So all run again, in order.
    pub(crate) fn void(&mut self) {
        self.to_ack.clear();
        self.progress = None;
        self.slots.clear();
        self.open.iter_mut().for_each(|(_, it)| it.is_void = true);
    }

    /// Another consumer is active, and gets all that was not acknowledged.
    pub(crate) fn stand_by(&mut self) {
        let now = Instant::now();
        self.chunks = Default::default();
        for (_, delivery) in self.take_unfinished(now) {
            self.forget(place(&delivery).0);
        }
        let mut idle = Vec::new();
        for (slot, open) in &mut self.open {
            (open.is_taken, open.expiring) = (true, 0);
            idle.extend((open.out == 0).then_some(slot));
        }
        for slot in idle {
            self.rest(slot, now);
        }
    }
}
