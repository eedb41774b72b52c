//! What a keyed mount does when another consumer may get a topic's messages.
//!
//! The broker gives the next consumer all that is unacknowledged, in order. So whatever has not
//! started here must not start, and no key may go on waiting for a retry that is held here.

use std::time::Duration;

use callboard_core::broker::{Delivery, Dispatcher, Intake, Settlement, Verdict};
use foldhash::HashSet;
use tokio::time::Instant;

use super::{PulsarFeed, TICK};
use crate::{
    SubscriptionType,
    consumer::{
        owner::Stage,
        reader::Reader,
        session::{session_in, session_of},
    },
};

/// How long the process may stand still. By default a broker waits 30 s or more for a sign of life.
const LEASE: Duration = Duration::from_secs(20);

impl PulsarFeed {
    /// A `Shared` subscription has no order across replicas, and keeps its own best by going on.
    pub(super) fn follows_owner(&self) -> bool {
        self.rules.is_keyed() && self.subscriber.kind != SubscriptionType::Shared
    }

    /// Does as [`disown`](Self::disown), for readers whose consumers have ended.
    pub(super) fn disown_ended(&mut self, numbers: &[usize], intake: &dyn Intake) {
        if self.follows_owner() {
            numbers
                .iter()
                .for_each(|it| self.readers[*it].session.void());
            self.disown(numbers, intake);
        }
    }

    /// Lets go of all but the running calls of these readers.
    pub(super) fn disown(&mut self, numbers: &[usize], intake: &dyn Intake) {
        if numbers.is_empty() || !self.follows_owner() {
            return;
        }
        let is_lost = |receipt| numbers.contains(&session_in(receipt));
        let unsent = Vec::from_iter(self.ready.extract_if(.., |it| is_lost(it.receipt)));
        intake.revoke(&|it| is_lost(it.receipt));
        intake.forget_retries(&|_, receipt| is_lost(receipt));
        self.admits_lost |= self.notes.as_ref().is_some_and(|it| it.is_busy());
        for number in numbers {
            let Reader { session, owner, .. } = &mut self.readers[*number];
            if let Some(owner) = owner.as_mut().filter(|it| it.stage == Stage::Working) {
                owner.stage = Stage::Leaving;
            }
            session.stand_by();
        }
        self.hand_back(unsent, intake);
    }

    /// Lets go of what was waiting for a note or a trial when its reader was disowned. `passed` have
    /// just finished that wait.
    pub(super) fn drop_lost(&mut self, passed: &mut Vec<Delivery>, intake: &dyn Intake) {
        let Some(notes) = self.notes.as_mut().filter(|_| self.admits_lost) else {
            return;
        };
        let is_lost = |it: &Delivery| self.readers[session_of(it)].session.is_taken(it);
        let mut lost = notes.take_lost(is_lost);
        lost.extend(passed.extract_if(.., |it| is_lost(it)));
        self.admits_lost = notes.is_busy();
        self.hand_back(lost, intake);
    }

    fn hand_back(&mut self, deliveries: Vec<Delivery>, intake: &dyn Intake) {
        let verdict = Verdict::HandBack;
        let settlements = deliveries
            .into_iter()
            .map(|delivery| Settlement { delivery, verdict });
        self.note_and_settle(settlements.collect(), intake);
    }

    /// Lets the keys go on whose retries, among `settlements`, the sessions are about to drop.
    pub(super) fn forget_taken(&self, settlements: &[Settlement], intake: &dyn Intake) {
        if !self.rules.is_keyed() {
            return;
        }
        let retries = settlements
            .iter()
            .filter(|it| matches!(it.verdict, Verdict::Retry(_) | Verdict::Redeliver(_)));
        let retries = retries.map(|it| &it.delivery);
        let taken = retries.filter(|it| self.readers[session_of(it)].session.is_taken(it));
        let taken = HashSet::from_iter(taken.map(|it| it.receipt));
        if !taken.is_empty() {
            intake.forget_retries(&|_, receipt| taken.contains(&receipt));
        }
    }

    /// At each tick, which was `due` then. A process that was frozen wakes with its queue full, and
    /// must start none of it.
    pub(super) fn renew_lease(&mut self, due: Instant, dispatcher: &Dispatcher) {
        if !self.follows_owner() {
            return;
        }
        if due.elapsed() >= LEASE {
            for (_, reader) in &mut self.readers {
                reader.flush();
                reader.session.detach();
                reader.consumer = None;
            }
            self.by_consumer.clear();
            let all = Vec::from_iter(self.readers.iter().map(|(number, _)| number));
            self.disown_ended(&all, &**dispatcher.intake());
        }
        (dispatcher.intake()).set_lease(Some(Instant::now() + TICK + LEASE));
    }
}
