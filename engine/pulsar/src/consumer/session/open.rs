//! An entry with unfinished messages, and how a delivery names it.

use std::mem;

use callboard_core::broker::Delivery;
use pulsar::proto::MessageIdData;

use crate::protocol::entry::{EntryId, MEMBER_BITS};

/// A receipt is a session's number, a slot in that session, and an index in that slot's entry.
const SLOT_BITS: u32 = 30;
pub(crate) const MAX_SESSIONS: usize = 1 << (64 - SLOT_BITS - MEMBER_BITS);

pub(super) struct Open {
    pub(super) id: EntryId,
    pub(super) other_ids: Vec<EntryId>,
    pub(super) redeliveries: u32,
    /// The attempt that another process would begin with.
    pub(super) stored_attempt: u32,
    /// A bit for each unfinished message of a batch, which is the broker's `ack_set`.
    pub(super) unfinished_bits: Vec<i64>,
    /// A bit for each finished one that a reset may have brought back.
    pub(super) doubted_bits: Vec<i64>,
    pub(super) batch_size: Option<i32>,
    /// Whether a payload of it keeps much more alive than itself.
    pub(super) shares_memory: bool,
    pub(super) has_advanced: bool,
    pub(super) unfinished: u32,
    /// Of the unfinished: those with the engine or on their way to the retry topic, and those that
    /// wait for their `ack_timeout`.
    pub(super) out: u32,
    pub(super) expiring: u32,
    /// Past their `ack_timeout`, and waiting for the others. Each has its next attempt's number.
    pub(super) expired: Vec<Delivery>,
    /// The broker has given it to another consumer, so none of its messages is retried here.
    pub(super) is_taken: bool,
    /// It is taken, and none of it may be acknowledged either.
    pub(super) is_void: bool,
    pub(super) weight: usize,
}

impl Open {
    pub(super) fn ids(&self) -> impl Iterator<Item = EntryId> + Clone {
        self.other_ids.iter().copied().chain([self.id])
    }

    /// The acknowledgement of its finished messages, if the broker has not had it.
    pub(super) fn progress(&mut self) -> Option<MessageIdData> {
        (mem::take(&mut self.has_advanced) && !self.is_void).then(|| MessageIdData {
            ack_set: (self.unfinished_bits.iter().enumerate())
                .map(|(word, bits)| bits | self.doubted_bits.get(word).unwrap_or(&0))
                .collect(),
            batch_size: self.batch_size,
            ..self.id.into()
        })
    }
}

/// The receipt of the first message in a slot.
#[inline]
pub(super) fn receipt(session: usize, slot: usize) -> u64 {
    ((session as u64) << SLOT_BITS | slot as u64) << MEMBER_BITS
}

/// The number of the session that made a delivery.
#[inline]
pub(crate) fn session_of(delivery: &Delivery) -> usize {
    session_in(delivery.receipt)
}

#[inline]
pub(crate) fn session_in(receipt: u64) -> usize {
    (receipt >> (SLOT_BITS + MEMBER_BITS)) as usize
}

#[inline]
fn slot_in(receipt: u64) -> usize {
    (receipt >> MEMBER_BITS & ((1 << SLOT_BITS) - 1)) as usize
}

/// A delivery's slot, and its index in that slot's entry.
#[inline]
pub(super) fn place(delivery: &Delivery) -> (usize, usize) {
    let index = delivery.receipt & ((1 << MEMBER_BITS) - 1);
    (slot_in(delivery.receipt), index as usize)
}
