//! The subscription's feed, as the actors see it.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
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

    /// How much longer the broker keeps the message, if that is limited.
    pub(super) fn time_left(&self, delivery: &Delivery) -> Option<Duration> {
        self.time_left.lock().as_ref()?(&delivery.message)
    }

    /// Why a broker that keeps messages would not deliver this one again, if it would not.
    pub(crate) fn why_last(&self, delivery: &Delivery) -> Option<Cause> {
        if self.time_left(delivery) == Some(Duration::ZERO) {
            return Some(Cause::Expired);
        }
        let is_last = self.capabilities.keeps && !self.capabilities.can_hand_back(delivery.attempt);
        is_last.then_some(Cause::LastDelivery)
    }

    /// Whether the broker would deliver it again if it were handed back.
    pub(crate) fn can_hand_back(&self, delivery: &Delivery) -> bool {
        self.capabilities.keeps && self.why_last(delivery).is_none()
    }
}
