//! What a session does with its messages while the subscription is paused.
//!
//! Permits cannot be taken back, and asking for a redelivery counts as an attempt. Closing the
//! consumer ends the first and counts nothing, but would have running calls repeated elsewhere. So
//! messages that are handed back wait here until no call runs.

use std::mem;

use callboard_core::{History, broker::Delivery};
use foldhash::HashMap;
use tokio::time::Instant;

use super::{MAX_MEMOS, Memo, Session, place};

/// A retry that went back to the broker before it ran.
pub(super) struct Retry {
    due: Instant,
    history: Option<Box<History>>,
}

impl Session {
    /// Whether the engine has any of its messages.
    pub(crate) fn has_deliveries_out(&self) -> bool {
        self.open.iter().any(|(_, open)| open.out > 0)
    }

    /// Adds what was handed back and is still here to `out`, in the topic's order.
    pub(crate) fn resume(&mut self, out: &mut Vec<Delivery>) {
        let mut deliveries = mem::take(&mut self.handed_back);
        deliveries.sort_by_key(|it| (self.open[place(it).0].id, place(it).1));
        for delivery in deliveries {
            let (open, weight) = (
                &mut self.open[place(&delivery).0],
                delivery.message.weight(),
            );
            open.out += 1;
            open.weight += weight;
            self.out_bytes += weight;
            out.push(delivery);
        }
    }

    /// Has the broker redeliver the entries that were handed back whole. While permits could bring
    /// one straight back, that is done only once.
    pub(crate) fn redeliver_handed_back(&mut self) {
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
                self.give_back(slot);
            } else {
                self.handed_back.extend(deliveries);
            }
        }
    }

    /// The consumer is closed with no delivery out, so the broker has every entry again. Those that
    /// come back here go on with their attempts and delays.
    pub(crate) fn release(&mut self, now: Instant) {
        let handed_back = mem::take(&mut self.handed_back).into_iter();
        let mut left: Vec<_> = handed_back.map(|it| (now, it.attempt, it)).collect();
        let waiting = std::iter::from_fn(|| self.waiting.pop()).map(|(due, it)| (due, it.delivery));
        let expired = (self.open.iter_mut()).flat_map(|(_, open)| mem::take(&mut open.expired));
        let again = waiting.chain(expired.map(|it| (now, it)));
        left.extend(again.map(|(due, it)| (due, it.attempt.saturating_add(1), it)));
        for (due, attempt, delivery) in left {
            let (slot, index) = place(&delivery);
            let open = &self.open[slot];
            if attempt == 1 && open.batch_size.is_none() {
                continue;
            }
            let memo = self.memos.entry(open.id).or_insert_with(|| Memo {
                redeliveries: open.redeliveries,
                reruns: HashMap::default(),
                retries: HashMap::default(),
                is_complete: false,
            });
            let reruns = (attempt - 1).saturating_sub(open.redeliveries);
            memo.reruns.insert(index, reruns);
            if attempt > 1 {
                let history = delivery.history;
                memo.retries.insert(index, Retry { due, history });
            }
        }
        let mut excess = self.memos.len().saturating_sub(MAX_MEMOS);
        self.memos.retain(|_, memo| {
            let stays = excess == 0 || memo.retries.values().any(|it| it.due > now);
            excess -= usize::from(!stays);
            stays
        });
        self.open.clear();
        self.slots.clear();
        self.chunks = Default::default();
        (self.permits, self.to_grant, self.waiting_bytes) = (0, 0, 0);
    }

    /// Gives an entry's deliveries, which are `out[start..]`, back their histories, and holds those
    /// that are not due.
    pub(super) fn restore(
        &mut self,
        slot: usize,
        mut retries: HashMap<usize, Retry>,
        out: &mut Vec<Delivery>,
        start: usize,
    ) {
        let now = Instant::now();
        for mut delivery in out.split_off(start) {
            let Some(Retry { due, history }) = retries.remove(&place(&delivery).1) else {
                out.push(delivery);
                continue;
            };
            delivery.history = history;
            if due <= now {
                out.push(delivery);
            } else {
                // It is counted again when it wakes.
                delivery.attempt -= 1;
                self.open[slot].out -= 1;
                self.hold(delivery, false, due);
            }
        }
    }
}
