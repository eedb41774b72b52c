//! How calls end, and what waits to be settled.

use std::{collections::VecDeque, vec};

use callboard_core::{
    HandlerOutcome, Outcome,
    publish::Outgoing,
    spares,
    transport::{Delivery, Settlement, Verdict},
};
use tokio::time::Instant;

use super::keys::Keys;
use crate::since::Since;

/// How a call ended.
pub(crate) struct Ending {
    /// By place in the call, the messages that never reached the handler.
    pub(crate) early: Vec<(usize, Outcome)>,
    /// Of the other messages.
    pub(crate) outcome: HandlerOutcome,
    pub(crate) reply: Option<Box<Outgoing>>,
    /// When it first had to wait, if it did.
    pub(crate) since: Option<Since>,
}

impl Ending {
    pub(crate) fn new(outcome: HandlerOutcome, since: Option<Since>) -> Self {
        Self {
            early: Vec::new(),
            outcome,
            reply: None,
            since,
        }
    }

    /// Whether all that it has to say is an acknowledgement.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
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

/// What is finished and not yet settled.
#[derive(Default)]
pub(crate) struct Outcomes {
    /// How many local deliveries were acknowledged, of which no more need be known.
    pub(crate) finished: usize,
    /// The usual case, already in the form that the feed takes.
    pub(crate) acked: Vec<Settlement>,
    pub(crate) others: Vec<Finished>,
}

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

/// Lets the next message of its key go on. A delivery that keeps its key still holds that up.
#[inline]
pub(super) fn release(
    delivery: &mut Delivery,
    keys: &mut Option<Box<Keys>>,
    ready: &mut VecDeque<Delivery>,
) {
    if let (Some(key), Some(keys)) = (delivery.key.take(), keys) {
        keys.release(key, ready);
    }
}

impl Outcomes {
    #[inline]
    pub(super) fn acknowledge(
        &mut self,
        deliveries: vec::Drain<'_, Delivery>,
        keys: &mut Option<Box<Keys>>,
        ready: &mut VecDeque<Delivery>,
    ) {
        let verdict = Verdict::Ack;
        spares::with_local(|spares| {
            for mut delivery in deliveries {
                release(&mut delivery, keys, ready);
                if delivery.is_local {
                    // At once, so that the next run finds it in the cache.
                    spares.keep(delivery.message);
                    self.finished += 1;
                } else {
                    self.acked.push(Settlement { delivery, verdict });
                }
            }
        });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.finished == 0 && self.acked.is_empty() && self.others.is_empty()
    }
}

impl From<Vec<Finished>> for Outcomes {
    fn from(others: Vec<Finished>) -> Self {
        Self {
            others,
            ..Self::default()
        }
    }
}
