//! What a key waits for besides its turn: a retry, or a call that blocks past its timeout. No time
//! limit ends either wait.

use std::{collections::VecDeque, mem, num::NonZeroU64, time::Duration};

use callboard_core::{Position, after, broker::Delivery};
use tokio::time::Instant;

use super::Keys;
use crate::{health::HeldKey, mailbox::CallId};

/// How often a retry that is due and has not come is asked for, at first.
const ASK_EVERY: Duration = Duration::from_millis(200);

/// One message's hold on its key, over all its retries.
pub(super) struct Hold {
    since: Instant,
    message: String,
    attempts: u32,
}

/// The retry that a key waits for.
pub(crate) struct Retry {
    pub(crate) identity: u64,
    pub(crate) position: Position,
    pub(crate) receipt: u64,
    due: Instant,
    /// Tells this wait from an earlier one, whose check may still be queued.
    number: u64,
}

impl Retry {
    /// Without a position, a first delivery with the same bytes is another message.
    pub(super) fn is(&self, delivery: &Delivery) -> bool {
        match self.position {
            Position::Nowhere => {
                delivery.attempt > 1 && self.identity == delivery.message.identity()
            }
            position => position == delivery.message.position,
        }
    }
}

/// A call that has had its outcome, and may still be running.
pub(super) struct BlockedCall {
    id: CallId,
    keys: Vec<NonZeroU64>,
    receipts: Vec<u64>,
}

impl Keys {
    pub(in crate::mailbox) fn await_retry(
        &mut self,
        key: NonZeroU64,
        delivery: &Delivery,
        due: Instant,
    ) {
        let hold = self.holds.entry(key).or_insert_with(|| Hold {
            since: Instant::now(),
            message: delivery.message.label(),
            attempts: 0,
        });
        hold.attempts = delivery.attempt;
        self.waits_begun += 1;
        self.awaited += 1;
        let retry = Retry {
            identity: delivery.message.identity(),
            position: delivery.message.position,
            receipt: delivery.receipt,
            due,
            number: self.waits_begun,
        };
        self.queues.entry(key).or_default().retry = Some(Box::new(retry));
        self.checks
            .push(after(due, ASK_EVERY), (key, self.waits_begun));
        self.put_aside(key);
    }

    /// Says whether that has made room.
    pub(in crate::mailbox) fn put_aside(&mut self, key: NonZeroU64) -> bool {
        let Some(queue) = self.queues.get_mut(&key).filter(|it| !it.is_set_aside) else {
            return false;
        };
        queue.is_set_aside = true;
        self.set_aside += queue.parked.len();
        !queue.parked.is_empty()
    }

    pub(in crate::mailbox) fn forget_retries(
        &mut self,
        is_gone: impl Fn(&Retry) -> bool,
        ready: &mut VecDeque<Delivery>,
    ) {
        let is_forgotten = |key: &NonZeroU64| {
            let queue = self.queues.get_mut(key);
            queue.is_some_and(|it| it.retry.take_if(|it| is_gone(it)).is_some())
        };
        for key in Vec::from_iter(self.holds.keys().copied().filter(is_forgotten)) {
            self.awaited -= 1;
            self.release(key, ready);
        }
    }

    /// Keeps the keys of a call's `deliveries` from going on until [`unblock`](Self::unblock).
    pub(in crate::mailbox) fn block(&mut self, id: CallId, deliveries: &[Delivery]) {
        let keys = Vec::from_iter(deliveries.iter().filter_map(|it| it.key));
        for key in &keys {
            self.queues.entry(*key).or_default().is_blocked = true;
            self.put_aside(*key);
        }
        let receipts = Vec::from_iter(deliveries.iter().map(|it| it.receipt));
        self.blocked_calls.push(BlockedCall { id, keys, receipts });
    }

    /// Has a delivery of a blocked call run again once that has returned. Returns one with no key.
    pub(in crate::mailbox) fn rerun(&mut self, delivery: Delivery) -> Option<Delivery> {
        let Some(queue) = delivery.key.and_then(|key| self.queues.get_mut(&key)) else {
            return Some(delivery);
        };
        queue.parked.push_front(delivery);
        queue.is_next_due = true;
        self.parked += 1;
        self.set_aside += 1;
        None
    }

    pub(in crate::mailbox) fn unblock(
        &mut self,
        has_returned: impl Fn(CallId) -> bool,
        ready: &mut VecDeque<Delivery>,
    ) {
        let calls = self.blocked_calls.extract_if(.., |it| has_returned(it.id));
        for key in Vec::from_iter(calls.flat_map(|it| it.keys)) {
            if let Some(queue) = self.queues.get_mut(&key) {
                queue.is_blocked = false;
                if mem::take(&mut queue.is_next_due) {
                    self.release(key, ready);
                }
            }
        }
    }

    pub(in crate::mailbox) fn blocked_receipts(&self) -> impl Iterator<Item = u64> {
        self.blocked_calls
            .iter()
            .flat_map(|it| it.receipts.iter().copied())
    }

    /// Of the keys that have messages parked behind a retried one, that with the most if the
    /// mailbox `is_full`, and otherwise that which has waited longest.
    pub(in crate::mailbox) fn held(&self, is_full: bool, now: Instant) -> Option<HeldKey> {
        if self.parked == 0 {
            return None;
        }
        let holds = self.holds.iter();
        let holds = holds.map(|(key, hold)| (self.parked_behind(*key), hold));
        let holds = holds.filter(|it| it.0 > 0);
        let (parked, hold) = match is_full {
            true => holds.max_by_key(|it| it.0),
            false => holds.min_by_key(|it| it.1.since),
        }?;
        Some(HeldKey {
            message: hold.message.clone(),
            attempts: hold.attempts,
            time: now - hold.since,
            parked,
        })
    }

    pub(in crate::mailbox) fn next_check(&self) -> Option<Instant> {
        self.checks.next_due()
    }

    /// Says whether more retries are overdue.
    pub(in crate::mailbox) fn check_awaited(&mut self) -> bool {
        if self.checks.is_empty() {
            return false;
        }
        let (now, overdue) = (Instant::now(), self.overdue);
        while let Some((key, number)) = self.checks.pop_due(now) {
            let retry = self.queues.get(&key).and_then(|it| it.retry.as_ref());
            if let Some(retry) = retry.filter(|it| it.number == number) {
                self.overdue = (self.overdue + 1).min(self.awaited);
                // Ever more seldom, since a pause may last.
                let wait = ASK_EVERY.max((now - retry.due) / 8);
                self.checks.push(after(now, wait), (key, number));
            }
        }
        self.overdue > overdue
    }
}
