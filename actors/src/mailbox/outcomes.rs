//! How calls end, and what waits to be settled.

use callboard_core::{HandlerOutcome, Outcome, broker::Delivery, publish::Outgoing};
use tokio::time::Instant;

use super::Mailbox;

/// How a call ended.
pub(crate) struct CallResult {
    /// By place in the call, the messages that never reached the handler.
    pub(crate) early: Vec<(usize, Outcome)>,
    /// Of the other messages.
    pub(crate) outcome: HandlerOutcome,
    pub(crate) reply: Option<Box<Outgoing>>,
    /// When it first had to wait, if it did.
    pub(crate) since: Option<Instant>,
}

impl CallResult {
    pub(crate) fn new(outcome: HandlerOutcome, since: Option<Instant>) -> Self {
        Self {
            early: Vec::new(),
            outcome,
            reply: None,
            since,
        }
    }

    /// Whether all that it has to say is an acknowledgement.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.outcome.is_ack() && self.early.is_empty() && self.reply.is_none()
    }
}

/// The deliveries of a call that reach its handler: all but those that ended `early`.
pub(crate) fn reached<'a>(
    deliveries: &'a [Delivery],
    early: &[(usize, Outcome)],
) -> impl Iterator<Item = &'a Delivery> {
    let is_early = |place| early.binary_search_by_key(&place, |(it, _)| *it).is_ok();
    let places = deliveries.iter().enumerate();
    places.filter_map(move |(place, delivery)| (!is_early(place)).then_some(delivery))
}

/// A delivery that waits to be settled.
pub(crate) struct Finished {
    pub(crate) delivery: Delivery,
    pub(crate) outcome: Outcome,
    pub(crate) reply: Option<Box<Outgoing>>,
    pub(crate) since: Option<Instant>,
}

impl Finished {
    pub(crate) fn new(delivery: Delivery, outcome: Outcome) -> Self {
        Self {
            delivery,
            outcome,
            reply: None,
            since: None,
        }
    }
}

impl Mailbox {
    /// A success lets the next message of its key go on. A reply holds that up until it is
    /// confirmed, and any other outcome until it is settled.
    #[inline(always)]
    pub(super) fn push_finished(&mut self, mut finished: Finished) {
        if matches!(finished.outcome, Outcome::Ack)
            && let Some(keys) = &mut self.keys
            && finished.reply.is_none()
            && let Some(key) = finished.delivery.key.take()
        {
            keys.release(key, &mut self.ready);
        }
        // A feed may bring this very delivery back for a retry.
        finished.delivery.is_alone = false;
        self.finished.push(finished);
    }
}
