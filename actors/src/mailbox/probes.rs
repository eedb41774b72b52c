//! Which message an open circuit breaker tries. One that has failed before may fail again for
//! reasons of its own, and so keep the breaker open for all the others.

use callboard_core::broker::Delivery;

use super::Mailbox;

/// Lower is better.
fn rank(delivery: &Delivery) -> (u32, u32) {
    (delivery.failures(), delivery.attempt)
}

/// Whether it is as good a probe as any can be.
pub(super) fn is_untried(delivery: &Delivery) -> bool {
    rank(delivery) <= (0, 1)
}

impl Mailbox {
    /// Whether the breaker is open and every queued message has been tried before.
    pub(super) fn lacks_probe(&self) -> bool {
        let mut unkeyed = self.keys.iter().flat_map(|keys| &keys.unkeyed);
        self.gate.breaker_is_open()
            && !self.ready.iter().any(is_untried)
            && !unkeyed.any(is_untried)
            && !self.arrivals.any(is_untried)
    }

    /// Moves the best probe to the head of the queue, to run by itself.
    #[cold]
    pub(super) fn choose_probe(&mut self) {
        let mut found = self.ready.iter().position(is_untried);
        while found.is_none() && self.keys.is_none() && self.arrivals.len > 0 {
            self.arrivals.unpack(1, &mut self.ready);
            found = Some(self.ready.len() - 1).filter(|last| is_untried(&self.ready[*last]));
        }
        let least = || (0..self.ready.len()).min_by_key(|it| rank(&self.ready[*it]));
        if let Some(mut probe) = found.or_else(least).and_then(|it| self.ready.remove(it)) {
            probe.is_alone = true;
            self.ready.push_front(probe);
        }
    }
}
