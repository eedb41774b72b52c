//! The subscription's feed, as the actors see it.

use std::{
    sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use callboard_core::{
    Cause,
    broker::{Delivery, Instruction, Settlement, TimeLeft},
    settle::Capabilities,
};
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub(crate) struct FeedHandle {
    pub(crate) capabilities: Capabilities,
    instructions: mpsc::UnboundedSender<Instruction>,
    unsettled: AtomicUsize,
    time_left: Mutex<Option<TimeLeft>>,
    /// The broker's limit as it is now, or 0.
    max_deliveries: AtomicU32,
}

impl FeedHandle {
    pub(crate) fn new(
        capabilities: Capabilities,
        instructions: mpsc::UnboundedSender<Instruction>,
    ) -> Self {
        Self {
            capabilities,
            instructions,
            unsettled: AtomicUsize::new(0),
            time_left: Mutex::default(),
            max_deliveries: capabilities.max_deliveries.unwrap_or(0).into(),
        }
    }

    pub(crate) fn instruct(&self, instruction: Instruction) {
        // A feed that is gone has had the broker take back all that it held.
        let _ = self.instructions.send(instruction);
    }

    /// Deliveries that are received and not yet settled.
    pub(crate) fn unsettled(&self) -> usize {
        self.unsettled.load(Relaxed)
    }

    pub(super) fn received(&self, count: usize) {
        self.unsettled.fetch_add(count, Relaxed);
    }

    /// Ends `count` deliveries. Those that travelled as bytes have no settlement.
    pub(super) fn settle(&self, settlements: Vec<Settlement>, count: usize) {
        if !settlements.is_empty() {
            self.instruct(Instruction::Settle(settlements));
        }
        self.unsettled.fetch_sub(count, Relaxed);
    }

    pub(super) fn set_time_left(&self, time_left: TimeLeft) {
        *self.time_left.lock() = Some(time_left);
    }

    pub(super) fn set_max_deliveries(&self, most: Option<u32>) {
        self.max_deliveries.store(most.unwrap_or(0), Relaxed);
    }

    /// With what an operator has changed since the start.
    #[inline]
    pub(super) fn capabilities_now(&self) -> Capabilities {
        Capabilities {
            max_deliveries: Some(self.max_deliveries.load(Relaxed)).filter(|it| *it > 0),
            ..self.capabilities
        }
    }

    /// How much longer the broker keeps the message, if that is limited.
    pub(super) fn time_left(&self, delivery: &Delivery) -> Option<Duration> {
        self.time_left.lock().as_ref()?(&delivery.message)
    }

    /// Why a broker that keeps messages would not deliver this one again, if it would not.
    pub(crate) fn why_last(&self, delivery: &Delivery) -> Option<Cause> {
        if self.time_left(delivery) == Some(Duration::ZERO) {
            return Some(Cause::Expired);
        }
        let is_last =
            self.capabilities.keeps && !self.capabilities_now().can_hand_back(delivery.attempt);
        is_last.then_some(Cause::LastDelivery)
    }

    /// Whether the broker would deliver it again if it were handed back.
    pub(crate) fn can_hand_back(&self, delivery: &Delivery) -> bool {
        self.capabilities.keeps && self.why_last(delivery).is_none()
    }
}
