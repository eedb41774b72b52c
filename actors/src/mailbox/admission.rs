//! How much the mailbox takes.

use std::sync::Arc;

use callboard_core::broker::{Deliveries, Delivery, Demand};

use super::{Mailbox, gate::has_lapsed, probes::is_untried};

/// How many messages are fetched ahead at most, unless the mount sets a mailbox size.
const MAX_PREFETCH: usize = 8192;
pub(super) const MAX_BYTES: usize = 256 << 20;

impl Mailbox {
    pub(super) fn demand(&self, letters: usize) -> Demand {
        let gate = &self.gate;
        let max_queued = gate.max_queued.unwrap_or(MAX_PREFETCH);
        // Parked messages share the mailbox's length, but must not count as work at hand. Those of
        // a key that is held up count toward its bytes alone, so that the other keys go on.
        let parked = (self.parked() - self.set_aside()).min(max_queued - 1);
        // Brokers hand out redeliveries first, so a probe may have to be fetched past them.
        let passed_over = if self.lacks_probe() { self.queued() } else { 0 };
        Demand {
            paused: gate.is_paused || gate.is_stalled || gate.stands_by || has_lapsed(gate.lease),
            workers: gate.workers().saturating_mul(gate.batch),
            max_queued: max_queued - parked,
            max_bytes: self.max_bytes.unwrap_or(MAX_BYTES),
            set_aside: parked
                + self.set_aside()
                + letters.min(MAX_PREFETCH)
                + passed_over.min(MAX_PREFETCH),
            in_hand: self.queued() + self.running(),
        }
    }

    pub(super) fn is_still_overflowing(&mut self) -> bool {
        self.is_overflowing &= self.queued() + self.parked() > 0;
        self.is_overflowing
    }

    /// See [`SharedMailbox::admit`](super::SharedMailbox::admit).
    pub(super) fn admit(
        &mut self,
        mut deliveries: Deliveries,
        mut weight: usize,
        letter_bytes: usize,
    ) -> Vec<Delivery> {
        let mut max_bytes = self
            .max_bytes
            .unwrap_or(MAX_BYTES)
            .saturating_sub(letter_bytes);
        let mut room = usize::MAX;
        if let Some(max_queued) = self.gate.max_queued {
            self.cut_runs();
            // What idle workers are about to take does not wait.
            let idle = self.gate.workers().saturating_sub(self.running());
            let most = max_queued.saturating_add(idle.saturating_mul(self.gate.batch));
            room = most.saturating_sub(self.queued() + self.parked() - self.set_aside());
            // A length replaces the default bound on bytes, except for what it does not count.
            if self.max_bytes.is_none() && max_bytes > 0 && self.set_aside() == 0 {
                max_bytes = usize::MAX;
            }
        }
        // A mailbox that is full of messages which wait for a retry must let that retry in.
        let mut awaited = self.keys.as_ref().map_or(0, |keys| keys.awaited);
        let (mut bytes, mut refused) = (self.queued_bytes, Vec::new());
        if deliveries.len() > room || bytes.saturating_add(weight) > max_bytes {
            // Nor may retries keep out the message that could close the breaker.
            let mut lacks_probe = self.lacks_probe();
            let is_refused = |delivery: &mut Delivery| {
                if room > 0 && bytes < max_bytes {
                    room -= 1;
                } else if delivery.is_copy && awaited > 0 {
                    awaited -= 1;
                } else if lacks_probe && is_untried(delivery) {
                    lacks_probe = false;
                } else {
                    weight -= delivery.weight;
                    return true;
                }
                bytes += delivery.weight;
                false
            };
            let mut kept = deliveries.into_vec();
            refused.extend(kept.extract_if(.., is_refused));
            kept.shrink_to_fit();
            deliveries = kept.into();
            self.is_overflowing |= !refused.is_empty();
        }
        self.push(deliveries, weight);
        refused
    }
}

/// A payload keeps its read buffer alive, and with it the neighbours that a full mailbox has dropped.
pub(super) fn copy_payloads(deliveries: &mut Deliveries) {
    for delivery in deliveries.whole_mut() {
        if let Some(message) = Arc::get_mut(&mut delivery.message) {
            message.payload = message.payload.to_vec().into();
        }
    }
}
