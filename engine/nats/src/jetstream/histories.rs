//! The histories of the messages that this replica has sent back to the server.

use std::{collections::BTreeMap, time::Duration};

use callboard_core::{
    History, after,
    broker::{Delivery, Verdict},
};
use tokio::time::Instant;

use super::leases::{Place, place};

/// How long past its due time a retry is expected here. Another replica may have finished it.
const GRACE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Histories(BTreeMap<Place, (Instant, Box<History>)>);

impl Histories {
    /// Keeps the history of a delivery that is to come again.
    pub(super) fn keep(&mut self, delivery: &Delivery, verdict: Verdict) {
        let delay = match verdict {
            Verdict::Ack | Verdict::Terminate => return,
            Verdict::Retry(delay) | Verdict::Redeliver(delay) => delay,
            Verdict::HandBack => Duration::ZERO,
        };
        if let Some(history) = delivery.history.clone() {
            let until = after(Instant::now(), delay.saturating_add(GRACE));
            self.0
                .insert(place(delivery.message.position), (until, history));
        }
    }

    pub(super) fn take(&mut self, place: Place) -> Option<Box<History>> {
        Some(self.0.remove(&place)?.1)
    }

    /// One that `is_awaited` comes here however late.
    pub(super) fn trim(&mut self, ack_floor: u64, is_awaited: impl Fn(Place) -> bool) {
        let now = Instant::now();
        self.0.retain(|place, (until, _)| {
            place.0 > ack_floor && (*until > now || is_awaited(*place))
        });
    }
}
