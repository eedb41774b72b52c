//! Every delivery of one subscription that is queued, running, or finished and not yet settled.

use std::{collections::VecDeque, mem, sync::Arc, task::Waker, time::Duration};

use callboard_core::{Message, Outcome, transport::Delivery};
use tokio::time::Instant;

/// Kept under one lock, which a worker takes once per message and the feed once per batch.
#[derive(Default)]
pub(crate) struct Mailbox {
    queued: VecDeque<Queued>,
    queued_bytes: usize,
    running: Vec<Option<Running>>,
    free_slots: Vec<usize>,
    finished: Vec<Finished>,
    started: u64,
    paused: bool,
    consumer: Option<Waker>,
    consumer_waits: bool,
}

struct Queued {
    delivery: Delivery,
    weight: usize,
}

struct Running {
    delivery: Delivery,
    serial: u64,
    /// Set by the supervisor's watch, which spares each call a look at the clock.
    seen_at: Option<Instant>,
}

/// A worker's claim on a running delivery. It is void once the supervisor has taken that back.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    slot: usize,
    serial: u64,
}

/// What a worker needs to make a call.
pub(crate) struct Call {
    pub(crate) ticket: Ticket,
    pub(crate) message: Arc<Message>,
    pub(crate) attempt: u32,
}

/// How a call ended.
pub(crate) struct Ending {
    pub(crate) outcome: Outcome,
    /// When it first had to wait, if it did.
    pub(crate) since: Option<Instant>,
}

pub(crate) struct Finished {
    pub(crate) delivery: Delivery,
    pub(crate) ending: Ending,
}

impl Mailbox {
    /// `weight` counts toward [`queued_bytes`](Self::queued_bytes) until the delivery leaves.
    #[inline]
    pub(crate) fn push(&mut self, delivery: Delivery, weight: usize) {
        self.queued_bytes += weight;
        self.queued.push_back(Queued { delivery, weight });
    }

    /// Moves the next delivery to running.
    #[inline]
    pub(crate) fn start(&mut self) -> Option<Call> {
        if self.paused {
            return None;
        }
        let delivery = loop {
            let Queued {
                mut delivery,
                weight,
            } = self.queued.pop_front()?;
            self.queued_bytes -= weight;
            let Some(defect) = delivery.defect.take() else {
                break delivery;
            };
            let ending = Ending {
                outcome: *defect,
                since: None,
            };
            self.finished.push(Finished { delivery, ending });
        };
        self.started += 1;
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.running.push(None);
            self.running.len() - 1
        });
        let call = Call {
            ticket: Ticket {
                slot,
                serial: self.started,
            },
            message: delivery.message.clone(),
            attempt: delivery.attempt,
        };
        self.running[slot] = Some(Running {
            delivery,
            serial: self.started,
            seen_at: None,
        });
        Some(call)
    }

    /// Moves a running delivery to finished. The ending of a void ticket is ignored.
    #[inline]
    pub(crate) fn finish(&mut self, ticket: Ticket, ending: Ending) {
        let slot = &mut self.running[ticket.slot];
        if let Some(Running { delivery, .. }) = slot.take_if(|call| call.serial == ticket.serial) {
            self.free_slots.push(ticket.slot);
            self.finished.push(Finished { delivery, ending });
        }
    }

    /// Whether a worker would find something. If not, `consumer` is woken when one would.
    pub(crate) fn has_work(&mut self, consumer: &Waker) -> bool {
        self.consumer_waits = self.paused || self.queued.is_empty();
        match &mut self.consumer {
            Some(known) => known.clone_from(consumer),
            None => self.consumer = Some(consumer.clone()),
        }
        !self.consumer_waits
    }

    /// The consumer, if it waits for work. Wake it after unlocking.
    pub(crate) fn waiting_consumer(&mut self) -> Option<Waker> {
        mem::take(&mut self.consumer_waits).then(|| self.consumer.clone())?
    }

    /// Swaps the finished deliveries with an empty vector, whose room is then used again.
    pub(crate) fn take_finished(&mut self, empty: Vec<Finished>) -> Vec<Finished> {
        if self.queued.is_empty() {
            // A burst must not hold its memory for good.
            self.queued.shrink_to(16 * 1024);
        }
        mem::replace(&mut self.finished, empty)
    }

    pub(crate) fn take_queued(&mut self, wanted: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        let mut taken = Vec::new();
        self.queued_bytes = 0;
        for Queued { delivery, weight } in mem::take(&mut self.queued) {
            if wanted(&delivery) {
                taken.push(delivery);
            } else {
                self.push(delivery, weight);
            }
        }
        taken
    }

    /// Voids every ticket, and returns those deliveries in the order that they started.
    pub(crate) fn take_running(&mut self) -> Vec<Delivery> {
        let mut calls: Vec<_> = self.running.iter_mut().filter_map(Option::take).collect();
        self.free_slots = (0..self.running.len()).collect();
        calls.sort_by_key(|call| call.serial);
        calls.into_iter().map(|call| call.delivery).collect()
    }

    /// Puts what a dead consumer was running back at the head of the queue.
    pub(crate) fn requeue_running(&mut self) {
        for delivery in self.take_running().into_iter().rev() {
            self.queued.push_front(Queued {
                delivery,
                weight: 0,
            });
        }
    }

    /// Notes the age of each running call, and ends those older than `limit` plus `grace`.
    pub(crate) fn age_calls(&mut self, now: Instant, limit: Option<Duration>, grace: Duration) {
        for slot in 0..self.running.len() {
            let Some(call) = &mut self.running[slot] else {
                continue;
            };
            let since = *call.seen_at.get_or_insert(now);
            let ticket = Ticket {
                slot,
                serial: call.serial,
            };
            if let Some(limit) = limit.filter(|limit| now - since > *limit + grace) {
                self.finish(
                    ticket,
                    Ending {
                        outcome: Outcome::TimedOut(limit),
                        since: Some(since),
                    },
                );
            }
        }
    }

    /// The call that has run longest, and since when, as far as the watch has seen.
    pub(crate) fn oldest_call(&self) -> Option<(Instant, Arc<Message>)> {
        let calls = self.running.iter().flatten();
        let oldest = calls.min_by_key(|call| call.serial)?;
        Some((oldest.seen_at?, oldest.delivery.message.clone()))
    }

    pub(crate) fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.paused
    }

    pub(crate) fn queued(&self) -> usize {
        self.queued.len()
    }

    pub(crate) fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    pub(crate) fn running(&self) -> usize {
        self.running.len() - self.free_slots.len()
    }

    /// How many calls have ever started.
    pub(crate) fn started(&self) -> u64 {
        self.started
    }
}
