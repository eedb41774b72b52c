//! What a session has to tell the broker: acknowledgements, redeliveries and permits.

use std::mem;

use pulsar::proto::{BaseCommand, CommandRedeliverUnacknowledgedMessages, MessageIdData};

use super::{Session, open::Open};
use crate::protocol::frame::{self, command};

const IDS_PER_COMMAND: usize = 4096;
/// Each request for a chunk may bring another entry instead, for which there is no room.
const BEYOND_ROOM: usize = 64 << 20;
/// What an entry counts for at least, so that this is no more than 256 of them.
pub(super) const LEAST_ENTRY: usize = BEYOND_ROOM / 256;

impl Session {
    /// Acknowledges the finished messages of unfinished batches, so that no replica repeats them.
    /// A broker that does not keep such acknowledgements ignores them.
    pub(crate) fn save_progress(&mut self) {
        self.progress_due = None;
        for slot in self.advanced.drain(..) {
            self.to_ack
                .extend(self.open.get_mut(slot).and_then(Open::progress));
        }
    }

    /// Lets the broker send `wanted` messages, unless it may already send half as many.
    pub(crate) fn grant(&mut self, wanted: usize) {
        let wanted = wanted.min(i32::MAX as usize) as i64;
        if wanted > 0 && self.permits * 2 <= wanted {
            let more = (wanted - self.permits).min(i64::from(i32::MAX as u32 - self.to_grant));
            self.permits += more;
            self.to_grant += more as u32;
        }
    }

    /// Whether a message lacks a chunk that is still worth asking for.
    pub(crate) fn expects_chunk(&self) -> bool {
        self.chunks.bytes() > 0 && self.beyond_room < BEYOND_ROOM
    }

    /// What to make of the broker's backlog: how many of its entries are here, and how many
    /// messages each of the others stands for. That is none if the broker has left permits unused,
    /// since the others are then delayed or with other consumers.
    pub(crate) fn backlog_terms(&mut self) -> (u64, f64) {
        let has_more = mem::take(&mut self.used_permits) || !self.has_permits();
        let (entries, messages) = self.received;
        let size = (messages as f64 / entries.max(1) as f64).max(1.0);
        // Most of a retry topic's backlog is not due.
        let has_more = has_more && self.copies_of.is_none();
        (self.open.len() as u64, if has_more { size } else { 0.0 })
    }

    pub(crate) fn has_permits(&self) -> bool {
        self.permits > 0
    }

    pub(crate) fn has_acks(&self) -> bool {
        !self.to_ack.is_empty()
    }

    /// Whether it wants messages that the broker has not been asked for.
    pub(crate) fn has_requests(&self) -> bool {
        self.to_grant > 0 || !self.to_redeliver.is_empty()
    }

    /// Gives `send` what the broker has not been told yet.
    pub(crate) fn send_commands(&mut self, consumer_id: u64, mut send: impl FnMut(&BaseCommand)) {
        if let Some(progress) = &mut self.progress {
            progress.filter(&mut self.to_ack);
        }
        send_acks(consumer_id, &mut self.to_ack, &mut send);
        for message_ids in in_commands(&mut self.to_redeliver) {
            send(&command!(
                RedeliverUnacknowledgedMessages,
                redeliver_unacknowledged_messages: CommandRedeliverUnacknowledgedMessages {
                    consumer_id,
                    message_ids,
                    consumer_epoch: None,
                }
            ));
        }
        if self.to_grant > 0 {
            send(&frame::flow(consumer_id, mem::take(&mut self.to_grant)));
        }
    }
}

pub(crate) fn send_acks(
    consumer_id: u64,
    acks: &mut Vec<MessageIdData>,
    mut send: impl FnMut(&BaseCommand),
) {
    in_commands(acks).for_each(|ids| send(&frame::ack(consumer_id, ids)));
}

/// Empties `ids` into lists that each fit a frame. None is empty, which would mean "all".
fn in_commands(ids: &mut Vec<MessageIdData>) -> impl Iterator<Item = Vec<MessageIdData>> {
    let mut ids = ids.drain(..);
    std::iter::from_fn(move || {
        (ids.len() > 0).then(|| ids.by_ref().take(IDS_PER_COMMAND).collect())
    })
}
