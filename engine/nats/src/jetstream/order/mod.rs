//! Whether a keyed feed's messages have come in the stream's order. It does no I/O.
//!
//! The consumer numbers its deliveries, so one that was lost or went to another reader leaves a gap.
//! After a gap, and on becoming the owner, order is in [`Doubt`]: what arrives is held until all that
//! the consumer has pending is back, and then goes on sorted.

mod doubt;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, mem::take, time::Duration};

use callboard_core::broker::Delivery;
use tokio::time::Instant;

use self::doubt::Doubt;
use super::leases::{Place, place};

/// A retry that is this late is asked for, in case it is no longer pending.
const OVERDUE: Duration = Duration::from_secs(2);
/// How long a rival must have been gone. Its calls may be slow, and it shows only when it pulls.
const RIVAL_QUIET: Duration = Duration::from_secs(5);

/// The consumer at one look.
#[derive(Clone, Copy, Default)]
pub(super) struct Look {
    /// Delivered and not acknowledged.
    pub(super) pending: u64,
    pub(super) deliveries: u64,
    pub(super) ack_floor: u64,
    /// The last stream sequence that it has delivered.
    pub(super) delivered: u64,
    pub(super) backlog: u64,
    /// Open pulls that are not this feed's.
    pub(super) other_pulls: u64,
    /// How many messages up to there this feed holds.
    pub(super) leased: usize,
    /// Whether this feed would fetch a retry that is due.
    pub(super) is_fetching: bool,
    /// Whether no delivery or settlement waits for a note.
    pub(super) is_settled: bool,
}

/// What the feed is to do after a look.
pub(super) enum Step {
    /// Find out which messages have notes, and tell [`Order::listed`].
    List,
    /// Have these sequences delivered again, but for those that it holds.
    Recall(Vec<u64>),
    /// Let go of these, which the consumer will deliver again in their places.
    SendBack(Vec<Delivery>),
    /// Stop waiting for the retries that it no longer [awaits](Order::awaits), and pass these on,
    /// each with whether it may have a note.
    Release(Vec<(Delivery, bool)>),
}

pub(super) struct Order {
    /// The consumer sequence of the last arrival.
    seen: u64,
    /// The consumer's count at the last look.
    deliveries: u64,
    /// The stream sequence up to which nothing is missing.
    complete: u64,
    /// The retries that are left to the server, with their due times. The mailbox holds their keys.
    waiting: BTreeMap<Place, Instant>,
    doubt: Option<Doubt>,
    /// While a rival reads the consumer without the lease, when that last showed.
    rival_at: Option<Instant>,
    /// Whether there may be one that has not shown yet.
    expects_rival: bool,
    /// Whether no pull was open when the running look began, and nothing has come since.
    pub(super) is_still: bool,
    /// What health has not heard of.
    pub(super) breaks: usize,
}

impl Order {
    /// It `expects_rival` on a durable that no owner has read before.
    pub(super) fn new(expects_rival: bool) -> Self {
        Self {
            seen: 0,
            deliveries: 0,
            complete: 0,
            waiting: BTreeMap::new(),
            doubt: None,
            rival_at: None,
            expects_rival,
            is_still: false,
            breaks: 0,
        }
    }

    /// Others may have worked since, so nothing counts as known. Returns what it held.
    pub(super) fn take_over(&mut self, now: Instant) -> Vec<Delivery> {
        let held = self.give_up();
        self.doubt = Some(Doubt::of_all(take(&mut self.waiting), now));
        self.is_still = false;
        held
    }

    /// Ends a doubt unresolved, since nothing more will run here. Returns what it held.
    pub(super) fn give_up(&mut self) -> Vec<Delivery> {
        self.rival_at = None;
        self.doubt.take().map_or(Vec::new(), |it| it.held)
    }

    /// Counts a delivery that has come, whatever becomes of it.
    #[inline]
    pub(super) fn count(&mut self, consumer_sequence: u64, sequence: u64) {
        let last = std::mem::replace(&mut self.seen, consumer_sequence);
        self.is_still = false;
        if consumer_sequence != last + 1 && self.doubt.is_none() {
            match &mut self.rival_at {
                Some(at) => (*at, self.breaks) = (Instant::now(), self.breaks + 1),
                None => self.doubt = Some(Doubt::after(self.complete, Instant::now())),
            }
        }
        if let Some(doubt) = &mut self.doubt {
            doubt.count(sequence);
        }
    }

    /// Returns a new delivery unless it must be held.
    #[inline]
    pub(super) fn admit(&mut self, delivery: Delivery) -> Option<Delivery> {
        let place = place(delivery.message.position);
        let is_retry = self.waiting.remove(&place).is_some();
        if let Some(doubt) = &mut self.doubt {
            doubt.unsure.remove(&place);
            doubt.held.push(delivery);
            return None;
        }
        self.breaks += usize::from(place.0 <= self.complete && !is_retry);
        self.complete = self.complete.max(place.0);
        Some(delivery)
    }

    /// Notes that a message is left to the server until `due`.
    pub(super) fn wait(&mut self, place: Place, due: Instant) {
        self.waiting.insert(place, due);
    }

    /// It came early, and was sent back.
    pub(super) fn deferred(&mut self, place: Place) {
        let unsure = self
            .doubt
            .as_mut()
            .and_then(|it| it.unsure.remove_entry(&place));
        self.waiting.extend(unsure);
    }

    /// The stream has dropped it.
    pub(super) fn dropped(&mut self, place: Place) {
        self.deferred(place);
        self.waiting.remove(&place);
    }

    #[inline]
    pub(super) fn awaits(&self, place: Place) -> bool {
        self.waiting.contains_key(&place)
            || self
                .doubt
                .as_ref()
                .is_some_and(|it| it.unsure.contains_key(&place))
    }

    /// The consumer is another one, which starts after `ack_floor`.
    pub(super) fn restart(&mut self, ack_floor: u64) {
        self.complete = ack_floor;
        self.disturbed();
    }

    pub(super) fn has_rival(&self) -> bool {
        self.rival_at.is_some()
    }

    pub(super) fn look(&mut self, look: Look, now: Instant) -> Option<Step> {
        let before = std::mem::replace(&mut self.deliveries, look.deliveries);
        if self.doubt.is_some() {
            // A cluster may count a delivery only after it has sent it.
            let is_current = look.deliveries >= self.seen || look.deliveries == before;
            return (self.is_still && is_current).then(|| self.resolve(look, now))?;
        }
        // They have had the time between two looks to arrive.
        let has_missed = before.min(look.deliveries) > self.seen;
        let is_overdue = |due: &Instant, by| look.is_fetching && now - *due >= by;
        let Some(rival_at) = &mut self.rival_at else {
            if has_missed || self.waiting.values().any(|due| is_overdue(due, OVERDUE)) {
                self.doubt = Some(Doubt::after(self.complete, now));
            }
            return None;
        };
        if has_missed || look.other_pulls > 0 {
            (*rival_at, self.seen) = (now, self.seen.max(before));
        } else if now - *rival_at >= RIVAL_QUIET {
            self.take_over(now);
            return None;
        }
        // The rival has them.
        let taken = self
            .waiting
            .extract_if(.., |_, due| is_overdue(due, RIVAL_QUIET))
            .count();
        self.breaks += taken;
        (taken > 0).then(|| Step::Release(Vec::new()))
    }
}
