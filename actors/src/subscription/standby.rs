//! One replica works on a keyed source, and the others stand by.
//!
//! The owner holds the lease of a single partition. It gives that up only once its calls have
//! ended and the broker knows, so a healthy change of owner repeats nothing.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use callboard_core::{
    broker::{Concern, Leases, Membership, Tenure},
    until,
};
use tokio::{sync::Notify, time::Instant};

use super::{Subscription, hand_back_queued};

/// What the feed and the keeper of the lease tell each other.
#[derive(Default)]
pub(crate) struct Standby {
    takeovers: AtomicU64,
    /// Whether the feed may hold messages, or settlements that the broker does not have.
    is_holding: AtomicBool,
    changed: Notify,
}

impl Standby {
    pub(super) fn takeovers(&self) -> u64 {
        self.takeovers.load(Relaxed)
    }

    pub(super) fn let_go(&self) {
        if self.is_holding.swap(false, Relaxed) {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        self.changed.notify_one();
    }
}

/// Runs `feed`, which is paused but while this replica has the lease. It leaves once that has closed.
pub(crate) async fn run_as_owner(
    subscription: Arc<Subscription>,
    feed: impl Future<Output = ()>,
    mut membership: Membership,
) {
    let Some(standby) = &subscription.standby else {
        return feed.await;
    };
    subscription.change_gate(|gate| gate.stands_by = true);
    let mut feed = pin!(feed);
    loop {
        review(&subscription, standby, &mut membership.leases);
        (subscription.monitor).report(Concern::Lease, membership.trouble());
        let lapses_at = membership.leases.until().filter(|it| *it > Instant::now());
        tokio::select! {
            biased;
            () = until(lapses_at) => {}
            () = membership.changed() => {}
            () = standby.changed.notified() => {}
            () = &mut feed => break,
        }
    }
    membership.leave().await;
}

fn review(subscription: &Subscription, standby: &Standby, leases: &mut Leases) {
    let (now, mailbox) = (Instant::now(), &subscription.mailbox);
    let (is_paused, mut works, lease) =
        mailbox.with(|it| (it.gate.hands_back, !it.gate.stands_by, it.gate.lease));
    let is_stopping = subscription.is_stopping();
    // Handing back costs deliveries, so a pause does it only for another replica's sake.
    leases.set_willing(
        match works {
            true => is_stopping || !is_paused || !leases.has_willing_peer(),
            false => !is_stopping && !is_paused,
        },
        now,
    );
    let holds = leases.tenure(0) == Some(Tenure::Held) && leases.until().is_none_or(|it| it > now);
    // Also if it has been renewed since: another replica may have worked in between.
    if works && (!holds || lease.is_some_and(|it| it <= now)) {
        subscription.change_gate(|gate| gate.stands_by = true);
        tracing::info!(subscription = subscription.name(), "standing by");
        works = false;
    }
    if !works {
        hand_back_queued(subscription, true);
    }
    mailbox.with(|it| it.gate.lease = leases.until());
    if holds && !works {
        standby.takeovers.fetch_add(1, Relaxed);
        standby.is_holding.store(true, Relaxed);
        subscription.change_gate(|gate| gate.stands_by = false);
        tracing::info!(
            subscription = subscription.name(),
            "this replica is the owner"
        );
    }
    if leases.tenure(0) == Some(Tenure::Leaving)
        && !standby.is_holding.load(Relaxed)
        && !mailbox.with(|it| it.has_blocked_keys())
    {
        leases.release(0, now);
    }
    describe(subscription, leases);
}

fn describe(subscription: &Subscription, leases: &mut Leases) {
    let backlog = subscription.monitor.backlog().map_or(0, |it| it.total);
    leases.set_lag(0, backlog + subscription.feed.unsettled() as u64);
    let mut partitions = leases.health();
    for unowned in partitions.iter_mut().filter(|it| it.owner.is_none()) {
        unowned.lag = backlog;
    }
    subscription.monitor.stats.lock().partitions = partitions;
}
