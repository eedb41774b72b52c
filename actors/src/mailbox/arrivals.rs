//! Deliveries as the feed handed them over, in whole batches.
//!
//! The feed then holds the mailbox's lock for a moment only, and never writes to memory that the
//! consumer's core has in its cache.

use std::{collections::VecDeque, hint::black_box, sync::Arc, vec};

use callboard_core::transport::Delivery;

use super::{Queued, timings::Stamp};

pub(super) struct Arrivals {
    batches: VecDeque<(Stamp, vec::IntoIter<Delivery>)>,
    pub(super) len: usize,
    /// Whether the mailbox counts its bytes.
    are_weighed: bool,
}

impl Arrivals {
    pub(super) fn new(are_weighed: bool) -> Self {
        Self {
            batches: VecDeque::new(),
            len: 0,
            are_weighed,
        }
    }

    pub(super) fn push(&mut self, deliveries: Vec<Delivery>, arrived: Stamp) {
        self.len += deliveries.len();
        if !deliveries.is_empty() {
            self.batches.push_back((arrived, deliveries.into_iter()));
        }
    }

    /// Moves the first `count` to the back of `queue`.
    pub(super) fn unpack(&mut self, count: usize, queue: &mut VecDeque<Queued>) {
        let mut left = count.min(self.len);
        self.len -= left;
        while let Some((arrived, batch)) = self.batches.front_mut().filter(|_| left > 0) {
            for delivery in batch.by_ref().take(left) {
                let message = &delivery.message;
                // Read here, their cache misses overlap, while each would stall a call of its own.
                black_box((
                    delivery.loan.is_none().then(|| Arc::strong_count(message)),
                    message.payload.first().copied(),
                    message.payload.last().copied(),
                ));
                let weight = if self.are_weighed {
                    message.weight()
                } else {
                    0
                };
                queue.push_back(Queued {
                    delivery,
                    key: None,
                    arrived: *arrived,
                    weight,
                    is_alone: false,
                });
                left -= 1;
            }
            if batch.len() == 0 {
                self.batches.pop_front();
            }
        }
    }
}
