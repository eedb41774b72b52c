//! A subscription as its feed sees it.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use callboard_core::{
    Packed, Position,
    broker::{
        BacklogGauge, Concern, Deliveries, Delivery, Demand, Intake, Isolation, PartitionHealth,
        TimeLeft,
    },
};
use futures_util::future::LocalBoxFuture;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Standby, Subscription,
    restore::restore,
    settler::{forget_retries, hand_back, hand_back_queued, settle, settle_refused},
    siblings::isolate,
};
use crate::mailbox::Finished;

pub(crate) struct SubscriptionIntake(pub(crate) Arc<Subscription>);

/// Whether it needs no worker. One that has killed the process holds up its key, if the feed has
/// found that, until its letter is stored. One that is left to another replica holds up its own.
#[inline]
fn skips_mailbox(delivery: &Delivery, is_keyed: bool) -> bool {
    match delivery.defect.as_deref() {
        Some(callboard_core::Outcome::KilledProcess(_)) => delivery.key.is_none(),
        Some(callboard_core::Outcome::Unavailable(_)) => !is_keyed,
        defect => defect.is_some(),
    }
}

impl Intake for SubscriptionIntake {
    fn deliver(&self, mut deliveries: Deliveries) {
        let subscription = &self.0;
        if subscription.is_virtual {
            subscription.monitor.changed.notify_one();
        }
        subscription.monitor.stats.lock().counts.received += deliveries.len() as u64;
        subscription.feed.received(deliveries.len());
        let skips_mailbox = |it: &Delivery| skips_mailbox(it, subscription.settings.key.is_some());
        if deliveries.whole().any(skips_mailbox) {
            let mut all = deliveries.into_vec();
            forget_retries(subscription, all.iter().filter(|it| skips_mailbox(it)));
            let defective = all.extract_if(.., |it| skips_mailbox(it));
            let finished = defective
                .filter_map(|it| it.defect.clone().map(|defect| Finished::new(it, *defect)));
            settle(subscription, finished.collect());
            deliveries = all.into();
        }
        if subscription.feed.capabilities.keeps {
            return subscription.mailbox.push(deliveries);
        }
        let is_unsaved = |it: &Delivery| it.is_copy && it.receipt == 0;
        if deliveries.whole().any(is_unsaved) {
            let unsaved = deliveries.whole_mut().filter(|it| is_unsaved(it));
            subscription.retries.lock().keep(unsaved);
        }
        let refused = subscription
            .mailbox
            .admit(deliveries, subscription.letters.bytes());
        settle_refused(subscription, refused);
    }

    fn demand(&self) -> Demand {
        self.0.mailbox.demand(self.0.letters.count())
    }

    fn take_overdue(&self) -> usize {
        self.0.mailbox.take_overdue()
    }

    fn set_backlog_gauge(&self, gauge: BacklogGauge) {
        self.0.monitor.stats.lock().backlog = Some(gauge);
    }

    fn is_paused(&self) -> bool {
        self.0.feed.capabilities.keeps
            && self.0.mailbox.with(|it| match self.0.standby {
                // A paused owner keeps its messages until another replica wants them.
                Some(_) => it.gate.stands_by,
                None => it.gate.hands_back,
            })
    }

    fn hand_back_queue(&self, keeps_order: bool) {
        if self.is_paused() {
            hand_back_queued(&self.0, keeps_order);
        }
    }

    fn revoke(&self, is_lost: &dyn Fn(&Delivery) -> bool) {
        hand_back(&self.0, self.0.mailbox.with(|it| it.revoke(is_lost)));
    }

    fn take_keys(&self, keys: &[NonZeroU64], are_retried: bool) {
        hand_back(
            &self.0,
            self.0.mailbox.with(|it| it.take_keys(keys, are_retried)),
        );
    }

    fn forget_retries(&self, is_gone: &dyn Fn(Position, u64) -> bool) {
        (self.0.mailbox).with(|it| it.forget_retries(|it| is_gone(it.position, it.receipt)));
    }

    fn takeovers(&self) -> u64 {
        self.0.standby.as_ref().map_or(0, Standby::takeovers)
    }

    fn let_go(&self) {
        self.0.standby.iter().for_each(Standby::let_go);
    }

    fn is_blocked(&self, is_meant: &dyn Fn(u64) -> bool) -> bool {
        self.0
            .mailbox
            .with(|it| it.blocked_receipts().any(is_meant))
    }

    fn set_standing_by(&self, stands_by: bool) {
        self.0.monitor.stats.lock().stands_by = stands_by;
    }

    fn set_lease(&self, until: Option<Instant>) {
        self.0.mailbox.with(|it| it.gate.lease = until);
    }

    fn set_partitions(&self, partitions: Vec<PartitionHealth>) {
        self.0.monitor.stats.lock().partitions = partitions;
    }

    fn set_max_deliveries(&self, most: Option<u32>) {
        self.0.feed.set_max_deliveries(most);
    }

    fn set_time_left(&self, time_left: TimeLeft) {
        self.0.feed.set_time_left(time_left);
    }

    fn isolate(&self) -> LocalBoxFuture<'static, Option<Box<dyn Isolation>>> {
        Box::pin(isolate(self.0.clone()))
    }

    fn count_order_breaks(&self, messages: usize) {
        self.0.mailbox.with(|it| it.break_order(messages));
    }

    fn count_disconnect(&self, cause: &'static str) {
        *self
            .0
            .monitor
            .stats
            .lock()
            .disconnects
            .entry(cause)
            .or_default() += 1;
    }

    fn report(&self, concern: Concern, cause: Option<String>) {
        if self.0.monitor.report(concern, cause) {
            self.0.monitor.changed.notify_one();
        }
    }

    fn adopt(&self, mut copies: Vec<(Duration, Packed)>) -> bool {
        let Subscription { retries, feed, .. } = &*self.0;
        let adopts = retries.has_room(0) && !feed.capabilities.keeps && !self.0.is_stopping();
        if adopts {
            if self.0.settings.key.is_some() && !self.0.retries_elsewhere {
                restore(&self.0, &mut copies);
            }
            retries.schedule(copies);
        }
        adopts
    }

    fn flush(&self) -> oneshot::Receiver<()> {
        self.0.retries.lock().flush()
    }
}
