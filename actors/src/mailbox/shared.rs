//! The mailbox's lock, and the only ways past it.
//!
//! [`SharedMailbox::with`] first cuts every [run](super::runs), so that its caller sees exact counts
//! and need not know of runs. The other methods are each message's own path, and leave runs alone.

use std::{mem, sync::Arc, task::Waker, time::Duration};

use callboard_core::{
    Message,
    broker::{Deliveries, Delivery, Demand},
};
use parking_lot::Mutex;

use super::{
    Mailbox, Step,
    admission::copy_payloads,
    consumers::{Consumers, Load},
    keys::FoundKey,
    outcomes::{CallResult, Finished},
    runs::Call,
};
use crate::settings::Settings;

pub(crate) struct SharedMailbox(Mutex<Mailbox>);

/// What a consumer learns at the end of a time slice.
pub(crate) struct SliceEnd {
    pub(crate) finished: Vec<Finished>,
    /// Whether messages may still wait behind a call of a run.
    pub(crate) has_runs: bool,
    /// Whether the calls could be spread over more threads, so that their load is worth measuring.
    pub(crate) may_spread: bool,
    /// The number of a helper that needs an actor.
    pub(crate) new_helper: Option<usize>,
}

impl SharedMailbox {
    pub(crate) fn new(settings: &Settings, consumers: Consumers) -> Self {
        Self(Mutex::new(Mailbox::new(settings, consumers)))
    }

    /// Reads or changes the mailbox, and wakes each consumer that then has something to do.
    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut Mailbox) -> T) -> T {
        self.with_runs(|mailbox| {
            mailbox.cut_runs();
            change(mailbox)
        })
    }

    fn with_runs<T>(&self, change: impl FnOnce(&mut Mailbox) -> T) -> T {
        let mut mailbox = self.0.lock();
        let result = change(&mut mailbox);
        let consumers = mailbox.consumers_to_wake();
        drop(mailbox);
        consumers.into_iter().for_each(Waker::wake);
        result
    }

    /// Queues what was fetched according to [`demand`](Self::demand).
    pub(crate) fn push(&self, deliveries: Deliveries) {
        self.with_runs(|mailbox| mailbox.push(deliveries, 0));
    }

    /// Queues what fits, from a broker that cannot be told to slow down. Returns the rest.
    /// `letter_bytes` are taken by dead letters that are not stored yet.
    pub(crate) fn admit(&self, mut deliveries: Deliveries, letter_bytes: usize) -> Vec<Delivery> {
        if self.0.lock().is_still_overflowing() {
            copy_payloads(&mut deliveries);
        }
        let weight = deliveries.weigh();
        self.with_runs(|mailbox| mailbox.admit(deliveries, weight, letter_bytes))
    }

    /// Queues what an earlier run had accepted, whether or not it fits.
    pub(crate) fn restore(&self, mut deliveries: Deliveries) {
        let weight = deliveries.weigh();
        self.with_runs(|mailbox| mailbox.push(deliveries, weight));
    }

    /// What it can take while this many dead letters are not stored yet.
    pub(crate) fn demand(&self, letters: usize) -> Demand {
        self.0.lock().demand(letters)
    }

    /// See [`Intake::take_overdue`](callboard_core::broker::Intake::take_overdue).
    pub(crate) fn take_overdue(&self) -> usize {
        let keys = &mut self.0.lock().keys;
        keys.as_mut().map_or(0, |keys| mem::take(&mut keys.overdue))
    }

    pub(crate) fn next_step(&self, consumer: usize, waker: &Waker) -> Step {
        self.with_runs(|mailbox| mailbox.next_step(consumer, waker))
    }

    /// Takes the keys for [`Step::FindKeys`]. Says whether the feed must hear of it: because that
    /// parked a message, or a pause can now hand some back.
    pub(crate) fn set_keys(
        &self,
        consumer: usize,
        messages: &[Arc<Message>],
        keys: Vec<FoundKey>,
    ) -> bool {
        self.with_runs(|mailbox| {
            mailbox.consumers.end_keys(consumer);
            mailbox.set_keys(messages, keys)
        })
    }

    /// Ends `call` with `result`, which it leaves empty. If the worker `goes_on`, makes `call` its
    /// next one, and says whether there is one.
    #[inline]
    pub(crate) fn finish(&self, call: &mut Call, result: &mut CallResult, goes_on: bool) -> bool {
        (goes_on && result.is_plain() && call.advance())
            || self.finish_locked(call, result, goes_on)
    }

    fn finish_locked(&self, call: &mut Call, result: &mut CallResult, goes_on: bool) -> bool {
        let id = call.end();
        let mut mailbox = self.0.lock();
        mailbox.finish(id, result);
        let next = goes_on.then(|| mailbox.start(id.consumer)).flatten();
        drop(mailbox);
        result.early.clear();
        result.reply = None;
        next.map(|next| *call = next).is_some()
    }

    /// Takes what is finished, and frees the messages behind a call that has taken `slice` or more.
    pub(crate) fn end_slice(&self, consumer: usize, load: Load, slice: Duration) -> SliceEnd {
        self.with_runs(|mailbox| {
            let has_runs = mailbox.cut_runs_older_than(slice);
            let (workers, has_backlog) = (mailbox.gate.workers(), mailbox.queued() > 0);
            SliceEnd {
                has_runs,
                may_spread: mailbox.consumers.max_active(workers) > 1,
                new_helper: mailbox
                    .consumers
                    .balance(consumer, load, workers, has_backlog),
                finished: mailbox.take_finished(),
            }
        })
    }
}
