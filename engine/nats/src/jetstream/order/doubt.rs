//! Getting back what a consumer has pending, and this feed neither holds nor waits for.
//!
//! The server says how many those are, but not which. A NAK of a message that is not pending does
//! nothing, so each sequence that could be one gets a NAK, and pulls follow until a new message comes.
//!
//! That would repeat what a rival is running: a replica of a release without leases, or another app.
//! So it is done only while no other reader shows.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    ops::Range,
    time::Duration,
};

use callboard_core::broker::Delivery;
use tokio::time::Instant;

use super::{Look, Order, RIVAL_QUIET, Step};
use crate::jetstream::leases::{Place, place};

/// How long no other reader must have shown, where none is expected.
const QUIET: Duration = Duration::from_millis(200);
/// Longer than a pull lasts, so another reader that shows for this long is alive.
const RIVAL_AFTER: Duration = Duration::from_secs(11);
/// How many sequences one round tries, from each end. Running calls are near the end, and a waiting
/// key's messages near the start.
const ROUND: usize = 32_768;
const MAX_PULL: usize = 4096;

pub(super) struct Doubt {
    pub(super) held: Vec<Delivery>,
    /// Retries that count as gone unless they come.
    pub(super) unsure: BTreeMap<Place, Instant>,
    since: Instant,
    notes: Notes,
    /// Nothing up to this stream sequence should be missing.
    complete: u64,
    /// The sequences that are still to be tried.
    untried: Range<u64>,
    round: Round,
    /// Whether the server may have a pull of this feed's that it does not know of.
    has_stray_pull: bool,
    arrivals: u64,
    /// At the last look, how many of the consumer's deliveries had not come here.
    missed: Option<u64>,
    quiet_since: Instant,
    /// Since when another reader has kept it from recalling.
    contested_since: Option<Instant>,
}

/// Which messages have notes that other owners wrote.
enum Notes {
    /// There has been no other owner.
    Known,
    Unlisted,
    Listing,
    /// `None` if any may.
    Listed(Option<BTreeSet<u64>>),
}

enum Round {
    None,
    Pulling {
        /// Later stream sequences are new messages.
        delivered: u64,
        missing: usize,
        batch: usize,
        /// Whether the last pull brought a message back.
        has_more: bool,
    },
    Done,
}

impl Doubt {
    pub(super) fn after(complete: u64, now: Instant) -> Self {
        Self {
            held: Vec::new(),
            unsure: BTreeMap::new(),
            since: now,
            notes: Notes::Known,
            complete,
            untried: 0..0,
            round: Round::None,
            has_stray_pull: true,
            arrivals: 0,
            missed: None,
            quiet_since: now,
            contested_since: None,
        }
    }

    pub(super) fn of_all(unsure: BTreeMap<Place, Instant>, now: Instant) -> Self {
        Self {
            unsure,
            notes: Notes::Unlisted,
            ..Self::after(0, now)
        }
    }

    pub(super) fn count(&mut self, sequence: u64) {
        self.arrivals += 1;
        match &mut self.round {
            Round::Pulling { delivered, .. } if sequence > *delivered => self.round = Round::Done,
            Round::Pulling {
                missing, has_more, ..
            } => (*missing, *has_more) = (missing.saturating_sub(1), true),
            Round::None | Round::Done => {}
        }
    }

    fn take_due(&mut self, waiting: &mut BTreeMap<Place, Instant>, now: Instant) {
        self.unsure
            .extend(waiting.extract_if(.., |_, due| *due <= now));
    }

    fn recall(&mut self, look: Look, missing: usize) -> BTreeSet<u64> {
        let mut sequences = BTreeSet::from_iter(self.unsure.keys().map(|it| it.0));
        if self.untried.is_empty() {
            // A second pass takes nothing for granted.
            self.untried = take(&mut self.complete).max(look.ack_floor) + 1..look.delivered + 1;
            if let Notes::Listed(Some(noted)) = &self.notes {
                sequences.extend(noted.range(look.ack_floor + 1..));
            }
        }
        sequences.extend(self.untried.by_ref().take(ROUND));
        sequences.extend(self.untried.by_ref().rev().take(ROUND));
        self.round = Round::Pulling {
            delivered: look.delivered,
            missing,
            batch: 1,
            has_more: true,
        };
        sequences
    }
}

impl Order {
    /// For how long order has been in doubt, if it is.
    pub(in crate::jetstream) fn doubted_for(&self) -> Option<Duration> {
        Some(self.doubt.as_ref()?.since.elapsed())
    }

    pub(in crate::jetstream) fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    pub(in crate::jetstream) fn is_taking_over(&self) -> bool {
        self.doubt
            .as_ref()
            .is_some_and(|it| !matches!(it.notes, Notes::Known))
    }

    /// The link or the consumer's leader has changed, which explains what has gone missing.
    pub(in crate::jetstream) fn disturbed(&mut self) {
        if let Some(doubt) = &mut self.doubt {
            (doubt.has_stray_pull, doubt.contested_since, doubt.missed) = (true, None, None);
            (doubt.round, doubt.untried) = (Round::None, 0..0);
        }
        self.is_still = false;
    }

    /// Whether the feed must now make the server drop its pulls, which would look like a rival's.
    pub(in crate::jetstream) fn take_stray_pull(&mut self) -> bool {
        self.doubt
            .as_mut()
            .is_some_and(|it| take(&mut it.has_stray_pull))
    }

    /// Takes the stream sequences that have notes, or `None` if they are not known.
    pub(in crate::jetstream) fn listed(&mut self, noted: Option<BTreeSet<u64>>) {
        if let Some(doubt) = self
            .doubt
            .as_mut()
            .filter(|it| matches!(it.notes, Notes::Listing))
        {
            doubt.notes = Notes::Listed(noted);
        }
    }

    /// During a round of recalling, how many messages the next short pull is to ask for. Zero ends it.
    pub(in crate::jetstream) fn next_pull(&mut self) -> Option<usize> {
        let round = &mut self.doubt.as_mut()?.round;
        let Round::Pulling {
            missing,
            batch,
            has_more,
            ..
        } = round
        else {
            return None;
        };
        if !take(has_more) {
            *round = Round::Done;
            return Some(0);
        }
        self.is_still = false;
        // What it brings beyond the missing ones is held too, whatever room there is.
        let size = (*batch).min(*missing + 1);
        *batch = MAX_PULL.min(*batch * 8);
        Some(size)
    }

    pub(super) fn resolve(&mut self, look: Look, now: Instant) -> Option<Step> {
        let doubt = self.doubt.as_mut().filter(|it| !it.has_stray_pull)?;
        let missed = look.deliveries.wrapping_sub(doubt.arrivals);
        let before = doubt.missed.replace(missed);
        if look.other_pulls > 0 || before.is_some_and(|it| it != missed) {
            doubt.contested_since.get_or_insert(now);
            (doubt.quiet_since, doubt.round, doubt.untried) = (now, Round::None, 0..0);
        } else if before.is_none() {
            doubt.quiet_since = now;
        }
        match doubt.notes {
            Notes::Unlisted if look.pending > 0 => {
                doubt.notes = Notes::Listing;
                return Some(Step::List);
            }
            Notes::Listing => return None,
            _ => {}
        }
        // A server that was killed may be behind them, with earlier ones that never came.
        let is_early = |it: &mut Delivery| place(it.message.position).0 > look.delivered;
        if look.backlog > 0 && doubt.held.iter_mut().any(is_early) {
            let early = Vec::from_iter(doubt.held.extract_if(.., is_early));
            // A key may be waiting for one.
            (self.waiting).extend(early.iter().map(|it| (place(it.message.position), now)));
            return Some(Step::SendBack(early));
        }
        // One that falls due after its round has not been asked for, and so cannot count as gone.
        if look.pending == 0 || !matches!(doubt.round, Round::Done) {
            doubt.take_due(&mut self.waiting, now);
        }
        let waiting = self.waiting.range(..=(look.delivered, u64::MAX)).count();
        let missing = (look.pending as usize).saturating_sub(look.leased + waiting);
        // The count alone could mislead, since the stream may have dropped one that is known.
        let is_checked = look.pending == 0
            || matches!(doubt.round, Round::Done)
            || doubt.contested_since.is_some();
        if missing == 0 && is_checked {
            if !look.is_settled {
                return None;
            }
            self.expects_rival &= doubt.contested_since.is_some();
            return self.release(look, now);
        }
        if now - doubt.quiet_since
            < if self.expects_rival {
                RIVAL_QUIET
            } else {
                QUIET
            }
        {
            if doubt
                .contested_since
                .is_none_or(|it| now - it < RIVAL_AFTER)
                || doubt.quiet_since < now
            {
                return None;
            }
            (self.rival_at, self.expects_rival) = (Some(now), true);
            self.waiting.append(&mut doubt.unsure);
            self.breaks += missing;
            return self.release(look, now);
        }
        doubt.contested_since = None;
        doubt.take_due(&mut self.waiting, now);
        let is_waiting = |it: &u64| {
            self.waiting
                .range((*it, 0)..=(*it, u64::MAX))
                .next()
                .is_some()
        };
        let sequences = doubt.recall(look, missing).into_iter();
        Some(Step::Recall(
            sequences.filter(|it| !is_waiting(it)).collect(),
        ))
    }

    fn release(&mut self, look: Look, now: Instant) -> Option<Step> {
        let Doubt {
            mut held,
            unsure,
            notes,
            ..
        } = self.doubt.take()?;
        (self.seen, self.complete) = (look.deliveries, look.delivered);
        for (place, due) in unsure {
            // A consumer that was made again has yet to get there.
            if place.0 > look.delivered && look.backlog > 0 {
                self.waiting.insert(place, due.max(now));
            } else {
                self.breaks += usize::from(matches!(notes, Notes::Known));
            }
        }
        held.sort_by_key(|it| place(it.message.position));
        let with_note = |delivery: Delivery| {
            let may_have_note = match &notes {
                Notes::Listed(Some(noted)) => noted.contains(&place(delivery.message.position).0),
                Notes::Listed(None) => delivery.attempt > 1,
                _ => false,
            };
            (delivery, may_have_note)
        };
        Some(Step::Release(held.into_iter().map(with_note).collect()))
    }
}
