//! A batch that is still in hand when its subscription is reset.
//!
//! The broker closes a consumer for a reset just as it does for a move. Only the `ack_set` with
//! which the batch comes again tells whether its finished messages still count as finished.

use std::mem;

use callboard_core::broker::Delivery;

use super::{Entry, Session, open::receipt};

impl Session {
    /// The broker has closed the consumer. Until a batch comes again, nothing is said of the
    /// messages that have finished so far.
    pub(crate) fn doubt_progress(&mut self) {
        self.to_ack
            .retain(|it| it.ack_set.is_empty() || !self.slots.contains_key(&it.into()));
        for (_, open) in &mut self.open {
            let size = open.batch_size.unwrap_or(0) as usize;
            if size <= open.unfinished as usize {
                continue;
            }
            open.unfinished_bits.resize(size.div_ceil(64), 0);
            let words = open.unfinished_bits.iter().zip((0..size).step_by(64));
            let finished = words.map(|(bits, first)| {
                !bits & (u64::MAX >> 64_usize.saturating_sub(size - first)) as i64
            });
            open.doubted_bits = finished.collect();
        }
    }

    /// Adds those doubted messages to `out` that the broker has as unacknowledged.
    pub(super) fn rerun_doubted(
        &mut self,
        slot: usize,
        entry: &Entry,
        ack_set: &[i64],
        out: &mut Vec<Delivery>,
    ) {
        let open = &mut self.open[slot];
        let doubted = mem::take(&mut open.doubted_bits);
        if doubted.is_empty() {
            return;
        }
        let receipt = receipt(self.number, slot);
        // It has been unpacked before, so that cannot fail.
        let _ = entry.unpack(
            &self.origin,
            self.rules.max_message_bytes,
            |index, message| {
                let (word, bit) = (index / 64, 1 << (index % 64));
                let has = |bits: &[i64]| bits.get(word).is_some_and(|it| it & bit != 0);
                if has(&doubted) && (ack_set.is_empty() || has(ack_set)) {
                    open.unfinished_bits[word] |= bit;
                    (open.unfinished, open.out) = (open.unfinished + 1, open.out + 1);
                    open.weight += message.weight();
                    self.out_bytes += message.weight();
                    out.push(Delivery::new(message, receipt | index as u64, 1));
                }
            },
        );
    }
}
