//! What the workers on one thread share.

use std::{cell::Cell, sync::Arc, time::Duration};

use callboard_core::{HandlerOutcome, Outcome};
use tokio::time::Instant;

use crate::{
    activity::{Activity, Place},
    mailbox::{Call, Ending, Ticket, reached},
    since::{Pass, Since},
    subscription::Subscription,
};

/// Outcomes are settled in groups, since each group wakes another thread.
const MAX_GROUP: usize = 2048;

/// A turn lasts from one settling of outcomes to the next.
pub struct Crew {
    pub(crate) subscription: Arc<Subscription>,
    pub(crate) seat: usize,
    pub(crate) activity: Arc<Activity>,
    pub(crate) pass: Pass,
    turn_began: Cell<Instant>,
    /// Messages whose calls have ended in this turn.
    ended: Cell<usize>,
    visits: Cell<usize>,
    look_at_clock_after: Cell<usize>,
    turn_is_over: Cell<bool>,
}

impl Crew {
    pub(crate) fn new(
        subscription: Arc<Subscription>,
        seat: usize,
        activity: Arc<Activity>,
    ) -> Self {
        Self {
            subscription,
            seat,
            activity,
            pass: Pass::default(),
            turn_began: Cell::new(Instant::now()),
            ended: Cell::new(0),
            visits: Cell::new(0),
            look_at_clock_after: Cell::new(0),
            turn_is_over: Cell::new(false),
        }
    }

    /// Notes that this call is about to be polled. Says whether it may be.
    #[inline]
    pub(crate) fn enter(&self, call: &Call) -> bool {
        self.activity.enter(Place::Call(call.ticket().serial));
        !self.is_cancelled(call)
    }

    #[inline]
    fn is_cancelled(&self, call: &Call) -> bool {
        self.activity.is_replaced() && self.is_void(call.ticket())
    }

    #[cold]
    fn is_void(&self, ticket: Ticket) -> bool {
        !self.subscription.mailbox.lock().is_valid(ticket)
    }

    /// If `outcome` is a timeout, moves `since` on by the time that others blocked the call's
    /// thread. Says whether the call goes on.
    #[inline]
    pub(crate) fn extend(&self, call: &Call, outcome: &HandlerOutcome, since: &mut Since) -> bool {
        if !matches!(outcome.outcomes(), [Outcome::TimedOut(_)]) {
            return false;
        }
        let more = self.subscription.mailbox.lock().grant_time(call.ticket());
        if !more.is_zero() {
            *since = (since.get() + more).into();
        }
        !more.is_zero()
    }

    /// Hands in a call, and makes `call` the next one. Without one the worker ends. It leaves
    /// `ending` ready for the next.
    #[inline]
    pub(crate) fn exchange(&self, call: &mut Call, ending: &mut Ending) -> bool {
        self.count(call.deliveries().len());
        let is_plain = ending.is_plain();
        if (!is_plain || self.subscription.handled.is_some()) && !self.is_cancelled(call) {
            self.note(call, ending);
        }
        // A handler that never waits would otherwise never give the thread back.
        let goes_on = ending.since.is_some() || !self.turn_is_over.get();
        let has_next = (is_plain && goes_on && call.advance()) || self.visit(call, ending, goes_on);
        ending.since = None;
        has_next
    }

    fn visit(&self, call: &mut Call, ending: &mut Ending, goes_on: bool) -> bool {
        self.visits.set(self.visits.get() + 1);
        let ticket = call.end();
        let mut mailbox = self.subscription.mailbox.lock();
        mailbox.finish(ticket, ending);
        let next = goes_on.then(|| mailbox.start(self.seat)).flatten();
        drop(mailbox);
        ending.early.clear();
        ending.reply = None;
        next.map(|next| *call = next).is_some()
    }

    fn note(&self, call: &Call, ending: &Ending) {
        let reached = || reached(call.deliveries(), &ending.early);
        if let Some(handled) = &self.subscription.handled {
            let outcomes = reached().enumerate();
            let done = outcomes.filter(|(index, _)| *ending.outcome.of(*index) == Outcome::Ack);
            done.for_each(|(_, delivery)| handled.lock().end(&delivery.message, true));
        }
    }

    #[inline]
    fn count(&self, messages: usize) {
        let ended = self.ended.get() + messages;
        self.ended.set(ended);
        // Reading the clock costs as much as a small decode, so fast handlers do it ever more rarely.
        if ended >= self.look_at_clock_after.get() {
            self.look_at_clock_after.set((ended * 2).min(MAX_GROUP));
            self.turn_is_over
                .set(ended >= MAX_GROUP || self.turn_time() >= self.subscription.linger);
        }
    }

    pub(crate) fn turn_time(&self) -> Duration {
        self.turn_began.get().elapsed()
    }

    pub(crate) fn turn_is_over(&self) -> bool {
        self.turn_is_over.get()
    }

    pub(crate) fn ended(&self) -> usize {
        self.ended.get()
    }

    /// How often this turn has needed the mailbox. A key is sorted and released there, too.
    pub(crate) fn visits(&self) -> usize {
        let is_keyed = self.subscription.settings.key.is_some();
        self.visits.get() + if is_keyed { self.ended() * 2 } else { 0 }
    }

    pub(crate) fn begin_turn(&self) {
        self.turn_began.set(Instant::now());
        self.ended.set(0);
        self.visits.set(0);
        self.look_at_clock_after.set(0);
        self.turn_is_over.set(false);
    }
}
