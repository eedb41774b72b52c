//! What the actors, the feed and the app's handles share about one subscription.
//!
//! # Lock order
//!
//! 1. [`Subscription::settling`]
//! 2. The mailbox, or the unconfirmed [`Replies`], or the [`PendingRetries`], never two of them
//! 3. The monitor's causes, and then the app's events
//!
//! Every other lock is held alone, or last. No handler runs under any of them.

mod dead_letters;
mod failures;
mod feed;
mod history;
mod intake;
mod pending;
mod replies;
mod restore;
mod sampler;
mod settler;
mod siblings;
mod snapshot;
mod standby;
mod tuner;

use std::{sync::Arc, time::Duration};

use actix::Recipient;
use callboard_core::{
    Codec, CrashBudget, Handled, Outcome, SubscriptionInfo,
    broker::{Concern, Delivery, Instruction},
    settle::Action,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use self::{
    dead_letters::{LetterQueue, LetterWriter},
    feed::FeedHandle,
    intake::SubscriptionIntake,
    pending::{PendingCopy, PendingRetries},
    replies::Replies,
    restore::run_after_restore,
    sampler::run_sampler,
    settler::{hand_back, hand_back_queued, settle},
    siblings::Siblings,
    snapshot::snapshot,
    standby::{Standby, run_as_owner},
};
pub use self::{
    pending::{Change, CopyStore},
    replies::ReplyRoute,
    tuner::{TuneError, Tuner},
};
use crate::{
    health::Monitor,
    mailbox::{Gate, SharedMailbox},
    messages::Shutdown,
    settings::Settings,
};

/// Told of each attempt: the subscription's name, the delivery, its outcome and what follows.
pub type Observer = Arc<dyn Fn(&Arc<str>, &Delivery, &Outcome, Action) + Send + Sync>;

/// The rest of the app, as a subscription needs it.
pub(crate) struct AppHandle {
    pub(crate) name: Arc<str>,
    pub(crate) supervisor: Recipient<Shutdown>,
    pub(crate) siblings: Siblings,
    pub(crate) observer: Option<Observer>,
}

pub(crate) struct Subscription {
    pub(crate) info: SubscriptionInfo,
    /// What it reads, for people.
    pub(crate) source: Arc<str>,
    pub(crate) settings: Settings,
    pub(crate) codec: Codec,
    /// Whether its actors share their caller's thread and clock.
    pub(crate) is_virtual: bool,
    pub(crate) app: AppHandle,

    pub(crate) feed: FeedHandle,
    pub(crate) mailbox: SharedMailbox,
    pub(crate) retries: PendingRetries,
    /// Whether another subscription runs them, so that no key can wait for one.
    pub(crate) retries_elsewhere: bool,
    /// Where one replica works at a time.
    pub(crate) standby: Option<Standby>,
    pub(crate) replies: Replies,
    pub(crate) letters: LetterQueue,
    pub(crate) monitor: Monitor,
    pub(crate) dedupe: Option<Mutex<Handled>>,
    pub(crate) budget: Mutex<CrashBudget>,

    /// Held from taking outcomes to settling them, so that replies keep their order.
    pub(crate) settling: Mutex<()>,
    /// Notified when a delivery is settled, or a batch of copies is no longer on its way.
    pub(crate) progress: Notify,
}

impl Subscription {
    pub(crate) fn name(&self) -> &str {
        &self.info.name
    }

    pub(crate) fn is_stopping(&self) -> bool {
        *self.info.stopping.borrow()
    }

    /// Where a call is cancelled.
    pub(crate) fn time_limit(&self) -> Option<Duration> {
        self.feed.capabilities.time_limit(self.settings.timeout)
    }

    /// How long an outcome or a due copy may wait for others to go with. Zero on virtual time.
    pub(crate) fn linger(&self) -> Duration {
        Duration::from_millis((!self.is_virtual).into())
    }

    /// Changes the limits on starting a call, and tells the feed and the sampler.
    pub(crate) fn change_gate<T>(&self, change: impl FnOnce(&mut Gate) -> T) -> T {
        let result = self.mailbox.with(|mailbox| change(&mut mailbox.gate));
        self.feed.instruct(Instruction::Recheck);
        self.monitor.changed.notify_one();
        self.standby.iter().for_each(Standby::wake);
        result
    }

    pub(crate) fn set_paused(&self, paused: bool) {
        self.change_gate(|gate| (gate.is_paused, gate.hands_back) = (paused, paused));
        if !paused {
            self.monitor.report(Concern::Budget, None);
        }
    }

    /// Shuts the app down with an error.
    pub(crate) fn stop_app(&self, failure: String) {
        let failure = Some(failure);
        self.app.supervisor.do_send(Shutdown { failure });
    }

    /// Resolves once `is_met`, which must depend only on what notifies `progress`.
    pub(crate) async fn until(&self, is_met: impl Fn() -> bool) {
        loop {
            let progress = self.progress.notified();
            if is_met() {
                return;
            }
            progress.await;
        }
    }
}
