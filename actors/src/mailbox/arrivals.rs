//! Deliveries as the feed handed them over, in whole lots.
//!
//! The feed then holds the mailbox's lock for a moment only, and never writes to memory that the
//! consumer's core has in its cache.

use std::collections::VecDeque;

use callboard_core::transport::{Delivery, Lot};

use super::timings::Stamp;

#[derive(Default)]
pub(super) struct Arrivals {
    lots: VecDeque<(Stamp, Lot)>,
    pub(super) len: usize,
}

impl Arrivals {
    pub(super) fn push(&mut self, lot: Lot, arrived: Stamp) {
        self.len += lot.len();
        if !lot.is_empty() {
            self.lots.push_back((arrived, lot));
        }
    }

    /// Whether any is like this. Those that travel as bytes are taken to be.
    pub(super) fn any(&self, is_like: impl Fn(&Delivery) -> bool) -> bool {
        let mut lots = self.lots.iter();
        lots.any(|(_, lot)| lot.whole().filter(|it| !is_like(it)).count() < lot.len())
    }

    /// Moves the first `count` to the back of `queue`.
    pub(super) fn unpack(&mut self, count: usize, queue: &mut VecDeque<Delivery>) {
        let mut left = count.min(self.len);
        self.len -= left;
        while let Some((arrived, lot)) = self.lots.front_mut().filter(|_| left > 0) {
            let count = left.min(lot.len());
            left -= count;
            lot.unpack(count, queue);
            // Apart from the move, which would otherwise wait for each of these writes.
            (queue.range_mut(queue.len() - count..)).for_each(|it| it.arrived = *arrived);
            if lot.is_empty() {
                self.lots.pop_front();
            }
        }
        // A trickle that piled up must not hold its memory for good.
        if self.lots.capacity() > 256.max(self.lots.len() * 16) {
            self.lots.shrink_to_fit();
        }
    }
}
