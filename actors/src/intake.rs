//! A subscription as its feed sees it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use callboard_core::{
    Packed,
    transport::{BacklogGauge, Concern, Delivery, Demand, Intake, Isolation, Lot, TimeLeft},
};
use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;

use crate::{
    mailbox::{Finished, Mailbox, is_untried},
    subscription::Subscription,
};

/// How many messages are fetched ahead at most, unless the mount sets a mailbox size.
const MAX_PREFETCH: usize = 8192;
const MAX_BYTES: usize = 256 << 20;

pub(crate) struct Inlet(pub(crate) Arc<Subscription>);

impl Inlet {
    fn max_bytes(&self) -> usize {
        self.0.settings.mailbox_bytes.unwrap_or(MAX_BYTES)
    }

    fn is_lone_request(&self, lot: &Lot) -> bool {
        lot.len() == 1 && lot.whole().any(|it| it.message.reply().is_some()) && {
            let mailbox = self.0.mailbox.lock();
            mailbox.queued() + mailbox.running() == 0
        }
    }

    /// Queues what fits, from a broker that cannot be told to slow down. Returns the rest.
    fn admit(&self, mailbox: &mut Mailbox, mut lot: Lot, mut weight: usize) -> Vec<Delivery> {
        let mut max_bytes = self
            .max_bytes()
            .saturating_sub(self.0.letter_bytes.load(Relaxed));
        let mut room = usize::MAX;
        if let Some(max_queued) = mailbox.gate.max_queued {
            mailbox.cut_runs();
            // What idle workers are about to take does not wait.
            let idle = mailbox.gate.workers().saturating_sub(mailbox.running());
            let most = max_queued.saturating_add(idle.saturating_mul(mailbox.gate.batch));
            room = most.saturating_sub(mailbox.queued() + mailbox.parked());
            // A length replaces the default bound on bytes, except for letters that cannot be stored.
            if self.0.settings.mailbox_bytes.is_none() && max_bytes > 0 {
                max_bytes = usize::MAX;
            }
        }
        // A mailbox that is full of messages which wait for a retry must let that retry in.
        let mut awaited = mailbox.awaited();
        let (mut bytes, mut refused) = (mailbox.queued_bytes(), Vec::new());
        if lot.len() > room || bytes.saturating_add(weight) > max_bytes {
            // Nor may retries keep out the message that could close the breaker.
            let mut lacks_probe = mailbox.lacks_probe();
            let is_refused = |delivery: &mut Delivery| {
                if room > 0 && bytes < max_bytes {
                    room -= 1;
                } else if delivery.is_copy && awaited > 0 {
                    awaited -= 1;
                } else if lacks_probe && is_untried(delivery) {
                    lacks_probe = false;
                } else {
                    weight -= delivery.weight;
                    return true;
                }
                bytes += delivery.weight;
                false
            };
            let mut deliveries = lot.open(usize::MAX);
            refused.extend(deliveries.extract_if(.., is_refused));
            deliveries.shrink_to_fit();
            lot = deliveries.into();
        }
        mailbox.push(lot, weight);
        refused
    }
}

/// A payload keeps its read buffer alive, and with it the neighbours that a full mailbox has dropped.
fn copy_payloads(lot: &mut Lot) {
    for delivery in lot.whole_mut() {
        if let Some(message) = Arc::get_mut(&mut delivery.message) {
            message.payload = message.payload.to_vec().into();
        }
    }
}

impl Intake for Inlet {
    fn deliver(&self, mut lot: Lot) {
        let subscription = &self.0;
        subscription.free_spent();
        if subscription.is_virtual {
            subscription.changed.notify_one();
        }
        let has_dropped = {
            let mut counts = subscription.counts.lock();
            counts.received += lot.len() as u64;
            counts.dropped > 0
        };
        subscription.unsettled.fetch_add(lot.len(), Relaxed);
        if let Some(vigil) = subscription
            .vigil
            .as_ref()
            .filter(|_| self.is_lone_request(&lot))
        {
            vigil.begin();
        }
        if lot.whole().any(|it| it.defect.is_some()) {
            let mut deliveries = lot.open(usize::MAX);
            let defective = deliveries.extract_if(.., |it| it.defect.is_some());
            let finished = defective
                .filter_map(|mut it| it.defect.take().map(|defect| Finished::new(it, *defect)));
            subscription.settle(finished.collect::<Vec<_>>().into());
            lot = deliveries.into();
        }
        if subscription.abilities.keeps {
            return subscription.with_mailbox(|mailbox| mailbox.push(lot, 0));
        }
        let is_unsaved = |it: &Delivery| it.is_copy && it.receipt == 0;
        if lot.whole().any(is_unsaved) {
            let mut deliveries = lot.open(usize::MAX);
            let unsaved = deliveries.iter_mut().filter(|it| is_unsaved(it));
            subscription.pending.lock().keep(unsaved);
            lot = deliveries.into();
        }
        if has_dropped {
            copy_payloads(&mut lot);
        }
        let weight = lot.weigh();
        let refused = subscription.with_mailbox(|mailbox| self.admit(mailbox, lot, weight));
        subscription.overflow(refused);
    }

    fn demand(&self) -> Demand {
        let mailbox = self.0.mailbox.lock();
        let gate = &mailbox.gate;
        let max_queued = gate.max_queued.unwrap_or(MAX_PREFETCH);
        // Parked messages share the mailbox's limit, but must not count as work at hand.
        let parked = mailbox.parked().min(max_queued - 1);
        // Brokers hand out redeliveries first, so a probe may have to be fetched past them.
        let passed_over = if mailbox.lacks_probe() {
            mailbox.queued()
        } else {
            0
        };
        let letters = self.0.letters_waiting.load(Relaxed);
        Demand {
            paused: gate.is_paused || gate.is_stalled,
            workers: gate.workers().saturating_mul(gate.batch),
            max_queued: max_queued - parked,
            max_bytes: self.max_bytes(),
            set_aside: parked + letters.min(MAX_PREFETCH) + passed_over.min(MAX_PREFETCH),
            finished: self.0.finished.load(Relaxed),
        }
    }

    fn take_overdue(&self) -> usize {
        self.0.mailbox.lock().take_overdue()
    }

    fn set_backlog_gauge(&self, gauge: BacklogGauge) {
        *self.0.backlog.lock() = Some(gauge);
    }

    fn is_paused(&self) -> bool {
        self.0.abilities.keeps && self.0.mailbox.lock().gate.hands_back
    }

    fn hand_back_queue(&self, keeps_order: bool) {
        let can_go = |it: &Delivery| self.0.can_hand_back(it);
        let queued = self.0.with_mailbox(|mailbox| match () {
            () if !mailbox.gate.hands_back => Vec::new(),
            () if keeps_order => mailbox.take_queued(can_go),
            () => mailbox.take_unordered(can_go),
        });
        self.0.give_back(queued);
    }

    fn set_time_left(&self, time_left: TimeLeft) {
        *self.0.time_left.lock() = Some(time_left);
    }

    fn isolate(&self) -> LocalBoxFuture<'static, Option<Box<dyn Isolation>>> {
        Box::pin(crate::isolation::isolate(self.0.clone()))
    }

    fn count_disconnect(&self, cause: &'static str) {
        *self.0.disconnects.lock().entry(cause).or_default() += 1;
    }

    fn report(&self, concern: Concern, cause: Option<String>) {
        if concern == Concern::Connection {
            self.0.mailbox.lock().set_cut_off(cause.is_some());
        }
        self.0.set_trouble(concern, cause);
        self.0.changed.notify_one();
    }

    fn adopt(&self, copies: Vec<(Duration, Packed)>) -> bool {
        let subscription = &self.0;
        let has_room = subscription.pending.lock().bytes() < subscription.settings.retry_bytes;
        let adopts = has_room && !subscription.abilities.keeps && !subscription.is_stopping();
        if adopts {
            subscription.schedule(copies);
        }
        adopts
    }

    fn flush(&self) -> oneshot::Receiver<()> {
        self.0.pending.lock().flush()
    }
}
