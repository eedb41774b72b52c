//! Which runs are noted after a replica has died.
//!
//! The broker does not count a delivery that a death has ended, or say that an entry was delivered
//! before. But it sends such entries ahead of newer ones. So they are among the first that a new
//! process gets, or they come out of order.

use callboard_core::{Position, broker::Delivery};
use foldhash::HashMap;

use crate::consumer::session::session_of;

/// If the message that kills is further on, the next process gets closer to it.
const FIRST: usize = 1000;

#[derive(Default)]
pub(super) struct Watch {
    seen: usize,
    /// The last message of each session, in its topic's order.
    last: HashMap<usize, (u64, u64, i32)>,
}

impl Watch {
    /// `death_found_at` is in milliseconds since the Unix epoch.
    pub(super) fn covers(&mut self, delivery: &Delivery, death_found_at: u64) -> bool {
        let Position::Entry {
            ledger,
            entry,
            index,
            published_at,
            ..
        } = delivery.message.position
        else {
            return false;
        };
        let (place, last) = (
            (ledger, entry, index),
            self.last.entry(session_of(delivery)).or_default(),
        );
        let is_out_of_order = place <= *last;
        *last = place.max(*last);
        self.seen += 1;
        self.seen <= FIRST || (is_out_of_order && published_at <= death_found_at)
    }
}
