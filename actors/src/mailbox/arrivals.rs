//! Deliveries as the feed handed them over, not yet unpacked.
//!
//! The feed then holds the mailbox's lock for a moment only, and never writes to memory that the
//! consumer's core has in its cache.

use std::collections::VecDeque;

use callboard_core::broker::{Deliveries, Delivery};

use super::timings::Stamp;

#[derive(Default)]
pub(super) struct Arrivals {
    groups: VecDeque<(Stamp, Deliveries)>,
    pub(super) len: usize,
}

impl Arrivals {
    pub(super) fn push(&mut self, group: Deliveries, arrived: Stamp) {
        self.len += group.len();
        if !group.is_empty() {
            self.groups.push_back((arrived, group));
        }
    }

    /// Whether any is like this. Those that travel as bytes are taken to be.
    pub(super) fn any(&self, is_like: impl Fn(&Delivery) -> bool) -> bool {
        let mut groups = self.groups.iter();
        groups.any(|(_, group)| group.whole().filter(|it| !is_like(it)).count() < group.len())
    }

    /// Moves the first `count` to the back of `queue`.
    pub(super) fn unpack(&mut self, count: usize, queue: &mut VecDeque<Delivery>) {
        let mut left = count.min(self.len);
        self.len -= left;
        while let Some((arrived, group)) = self.groups.front_mut().filter(|_| left > 0) {
            let count = left.min(group.len());
            left -= count;
            group.unpack(count, queue);
            // Apart from the move, which would otherwise wait for each of these writes.
            (queue.range_mut(queue.len() - count..)).for_each(|it| it.arrived = *arrived);
            if group.is_empty() {
                self.groups.pop_front();
            }
        }
        // A trickle that piled up must not hold its memory for good.
        if self.groups.capacity() > 256.max(self.groups.len() * 16) {
            self.groups.shrink_to_fit();
        }
    }
}
