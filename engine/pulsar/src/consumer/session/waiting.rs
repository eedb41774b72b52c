//! Messages that are to run later: here, or after a wait in the retry topic.

use std::{iter, mem, sync::Arc, time::Duration};

use bytes::Bytes;
use callboard_core::{after, broker::Delivery, since_epoch};
use tokio::time::Instant;

use super::{SHORT_WAIT, Session, hand_back::Memo, open::place};
use crate::consumer::retry_copy;

/// Its delivery has the number of the attempt that comes next.
pub(super) struct Waiting {
    pub(super) delivery: Delivery,
    pub(super) wait: Wait,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    /// To run again. It moves to the retry topic if that is far off, or when the consumer closes.
    Retry,
    /// The same, but the retry topic would not keep it.
    Here,
    /// For its `ack_timeout`, to go back to the broker.
    Expiry,
}

impl Session {
    /// Gives the deliveries of an entry that is delayed, or has run before, their attempts and
    /// histories. It holds those that are early, and returns the others.
    pub(super) fn schedule(
        &mut self,
        slot: usize,
        deliveries: Vec<Delivery>,
        mut memo: Option<Memo>,
        deliver_at: i64,
    ) -> Vec<Delivery> {
        let (today, now) = (since_epoch(), Instant::now());
        let until = |millis| Duration::from_millis(millis).saturating_sub(today);
        // Exclusive and Failover get a delayed entry at once, and the others up to a tick early.
        let delay = until(deliver_at.max(0) as u64);
        let open = &mut self.open[slot];
        let counted = memo.as_ref().map_or(0, |it| it.redeliveries);
        let uncounted = open.redeliveries.saturating_sub(counted);
        // The broker forgets its count when the topic moves.
        open.redeliveries = open.redeliveries.max(counted);
        let mut ready = Vec::new();
        for mut delivery in deliveries {
            let (mut left, mut wait) = (delay, Wait::Retry);
            if let Some(subscription) = self
                .copies_of
                .as_ref()
                .filter(|_| delivery.defect.is_none())
            {
                if !retry_copy::is_for(&delivery.message, subscription) {
                    self.open[slot].out -= 1;
                    self.finish(delivery, now);
                    continue;
                }
                left = retry_copy::read(&mut delivery).map_or(delay, until);
                self.open[slot].stored_attempt = delivery.attempt;
                // It would only come straight back.
                if left <= SHORT_WAIT || delay > SHORT_WAIT {
                    wait = Wait::Here;
                }
            }
            if let Some(next) = memo
                .as_mut()
                .and_then(|it| it.unfinished.remove(&place(&delivery).1))
            {
                (delivery.attempt, delivery.history) = (next.attempt, next.history);
                left = left.max(next.due - now);
            }
            delivery.attempt = delivery.attempt.saturating_add(uncounted);
            if left.is_zero() || delivery.defect.is_some() {
                ready.push(delivery);
            } else {
                self.open[slot].out -= 1;
                self.hold(delivery, wait, after(now, left), now);
            }
        }
        ready
    }

    /// Takes a delivery that does not count as out.
    pub(super) fn hold(&mut self, mut delivery: Delivery, wait: Wait, due: Instant, now: Instant) {
        let open = &mut self.open[place(&delivery).0];
        open.expiring += u32::from(wait == Wait::Expiry);
        if open.shares_memory {
            let message = Arc::make_mut(&mut delivery.message);
            message.payload = Bytes::copy_from_slice(&message.payload);
        }
        self.waiting_bytes += weight(&delivery);
        let queue = match wait == Wait::Retry && self.rules.moves(due - now) {
            true => &mut self.leaving,
            false => &mut self.waiting,
        };
        queue.push(due, Waiting { delivery, wait });
    }

    /// When [`wake`](Self::wake) next has something to do.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.waiting
            .next_due()
            .into_iter()
            .chain(self.leaving.next_due())
            .min()
    }

    /// Adds the retries that are due to `out`, and gives back the entries that have expired.
    pub(crate) fn wake(&mut self, now: Instant, out: &mut Vec<Delivery>) {
        while let Some(Waiting { delivery, wait }) = self
            .waiting
            .pop_due(now)
            .or_else(|| self.leaving.pop_due(now))
        {
            let slot = place(&delivery).0;
            self.waiting_bytes -= weight(&delivery);
            if wait != Wait::Expiry {
                out.push(self.lend(delivery));
                continue;
            }
            let open = &mut self.open[slot];
            open.expiring -= 1;
            open.expired.push(delivery);
            if open.out == 0 {
                self.rest(slot, now);
            }
        }
    }

    /// Counts a delivery as out.
    pub(super) fn lend(&mut self, delivery: Delivery) -> Delivery {
        let (open, weight) = (&mut self.open[place(&delivery).0], weight(&delivery));
        open.out += 1;
        open.weight += weight;
        self.out_bytes += weight;
        delivery
    }

    /// How many messages wait to run again.
    pub(crate) fn waiting(&self) -> usize {
        self.waiting.len() + self.leaving.len()
    }

    /// How many of those are for the retry topic.
    pub(crate) fn leaving(&self) -> usize {
        self.leaving.len()
    }

    /// The next of those, with its due time. It is out until it is acknowledged or put back.
    pub(crate) fn take_leaving(&mut self) -> Option<(Delivery, Instant)> {
        let (due, Waiting { delivery, .. }) = self.leaving.pop()?;
        self.waiting_bytes -= weight(&delivery);
        Some((self.lend(delivery), due))
    }

    /// Takes back one that has not moved. It is offered again if it `may_move`.
    pub(crate) fn put_back(&mut self, delivery: Delivery, due: Instant, may_move: bool) {
        let slot = place(&delivery).0;
        self.open[slot].out -= 1;
        if self.open[slot].is_taken {
            self.forget(slot);
        } else {
            self.waiting_bytes += weight(&delivery);
            match may_move {
                true => self.leaving.push(
                    due,
                    Waiting {
                        delivery,
                        wait: Wait::Retry,
                    },
                ),
                false => self.waiting.push(
                    due,
                    Waiting {
                        delivery,
                        wait: Wait::Here,
                    },
                ),
            }
        }
        if self.open[slot].out == 0 {
            self.rest(slot, Instant::now());
        }
    }

    /// Marks for the retry topic every message whose attempts would be lost with the consumer.
    pub(crate) fn move_all(&mut self, now: Instant) {
        if self.rules.is_keyed() {
            return;
        }
        let is_unsaved = |it: &mut Delivery| it.attempt > self.open[place(it).0].stored_attempt;
        let mut due_now = Vec::from_iter(self.handed_back.extract_if(.., is_unsaved));
        due_now.extend(
            self.open
                .iter_mut()
                .flat_map(|(_, it)| mem::take(&mut it.expired)),
        );
        for delivery in due_now {
            self.hold(delivery, Wait::Retry, now, now);
        }
        let mut all = mem::take(&mut self.waiting);
        for (due, Waiting { delivery, wait }) in iter::from_fn(|| all.pop()) {
            let open = &mut self.open[place(&delivery).0];
            if wait == Wait::Here || delivery.attempt <= open.stored_attempt {
                self.waiting.push(due, Waiting { delivery, wait });
            } else {
                open.expiring -= u32::from(wait == Wait::Expiry);
                self.leaving.push(
                    due,
                    Waiting {
                        delivery,
                        wait: Wait::Retry,
                    },
                );
            }
        }
    }

    /// Empties it of all that waits or was handed back, each with its due time.
    pub(super) fn take_unfinished(&mut self, now: Instant) -> Vec<(Instant, Delivery)> {
        self.waiting_bytes = 0;
        let expired = self
            .open
            .iter_mut()
            .flat_map(|(_, it)| mem::take(&mut it.expired));
        let due_now = expired
            .chain(mem::take(&mut self.handed_back))
            .map(|it| (now, it));
        let waiting = iter::from_fn(|| self.waiting.pop().or_else(|| self.leaving.pop()));
        due_now
            .chain(waiting.map(|(due, it)| (due, it.delivery)))
            .collect()
    }
}

fn weight(delivery: &Delivery) -> usize {
    let history = delivery.history.as_deref();
    delivery.message.weight() + history.map_or(0, |it| size_of_val(it) + it.last_error.capacity())
}
