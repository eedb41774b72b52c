//! Turns a partition's entries into deliveries in the order of their offsets. It does no I/O.
//!
//! A chunked message has the offset of its first chunk, and later entries wait for its last. So a
//! reader that begins at any offset gets all chunks of the messages that follow.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use callboard_core::{
    History, Outcome,
    broker::{Delivery, Offset},
    since_epoch,
};

use crate::protocol::{
    chunks::{Chunks, PATIENCE},
    entry::{Entry, Origin},
    place::Place,
};

/// How much may wait behind a message whose chunks are missing, if `max_message_bytes` is less.
const MIN_HELD_BYTES: usize = 64 << 20;

pub(super) struct Sequence {
    origin: Origin,
    max_bytes: usize,
    /// No message through here is still to come.
    pub(super) reached: Offset,
    chunks: Chunks,
    /// The uuids whose first chunk it has seen, and whose message it has not.
    begun: HashSet<String>,
    /// The chunks that wait for others.
    unfinished: BTreeSet<Place>,
    held: BTreeMap<Place, Entry>,
    held_bytes: usize,
    /// The last entry that was added.
    seen: Place,
}

fn weight(entry: &Entry) -> usize {
    entry.payload.len() + entry.head_bytes + size_of::<Entry>()
}

impl Sequence {
    pub(super) fn new(origin: Origin, max_bytes: usize, after: Offset) -> Self {
        Self {
            origin,
            max_bytes,
            reached: after,
            chunks: Chunks::default(),
            begun: HashSet::new(),
            unfinished: BTreeSet::new(),
            held: BTreeMap::new(),
            held_bytes: 0,
            seen: Place::START,
        }
    }

    pub(super) fn add(&mut self, entry: Entry, out: &mut Vec<(Offset, Delivery)>) {
        self.seen = entry.id.into();
        if !Chunks::is_chunk(&entry) {
            if self.unfinished.is_empty() && self.held.is_empty() {
                return self.unpack(self.seen, &entry, out);
            }
            self.hold(entry);
        } else if self.is_new(&entry) {
            self.unfinished.insert(self.seen);
            for entry in self.chunks.add(entry, self.max_bytes) {
                self.hold(entry);
            }
        }
        if self.held_bytes > self.max_bytes.max(MIN_HELD_BYTES) && !self.has_ready() {
            self.age(PATIENCE);
        }
    }

    /// A later chunk whose first is before the reader's start belongs to a message that was given.
    fn is_new(&mut self, chunk: &Entry) -> bool {
        let metadata = &chunk.metadata;
        if metadata.total_chunk_msg_size() as usize > self.max_bytes {
            // Each of its chunks is a letter.
            return true;
        }
        if metadata.chunk_id() == 0 {
            self.begun.insert(metadata.uuid().to_owned());
        }
        self.begun.contains(metadata.uuid())
    }

    fn hold(&mut self, entry: Entry) {
        for id in entry.other_ids.iter().chain([&entry.id]) {
            self.unfinished.remove(&(*id).into());
        }
        let mut first = entry.id;
        if Chunks::is_chunk(&entry) {
            self.begun.remove(entry.metadata.uuid());
            // Chunks that were sent twice come before the message's own.
            let others = entry.metadata.num_chunks_from_msg() as usize - 1;
            first = entry.other_ids[entry.other_ids.len() - others];
        }
        self.held_bytes += weight(&entry);
        self.held.insert(first.into(), entry);
    }

    /// Counts seconds in which the broker was free to send the chunks that are missing.
    pub(super) fn age(&mut self, seconds: u32) {
        for _ in 0..seconds {
            for entry in self.chunks.age() {
                self.hold(entry);
            }
        }
    }

    fn has_ready(&self) -> bool {
        let first = self.held.keys().next();
        first.is_some_and(|first| self.unfinished.first().is_none_or(|it| first < it))
    }

    /// Gives one entry that has waited, and returns its size.
    pub(super) fn give_held(&mut self, out: &mut Vec<(Offset, Delivery)>) -> Option<usize> {
        if !self.has_ready() {
            if self.unfinished.is_empty() && self.seen.is_entry() {
                self.reached = self.reached.max(self.seen.offset());
            }
            return None;
        }
        let (place, entry) = self.held.pop_first()?;
        self.held_bytes -= weight(&entry);
        self.unpack(place, &entry, out);
        Some(entry.payload.len())
    }

    fn unpack(&mut self, place: Place, entry: &Entry, out: &mut Vec<(Offset, Delivery)>) {
        let (start, count) = (out.len(), entry.metadata.num_messages_in_batch() as usize);
        let due = entry.metadata.deliver_at_time.map(|it| it.max(0) as u64);
        let due = due.filter(|it| u128::from(*it) > since_epoch().as_millis());
        let unpacked = entry.unpack(&self.origin, self.max_bytes, |index, message| {
            let offset = place.offset_of(index, count);
            if offset > self.reached {
                let mut delivery = Delivery::new(message, 0, 1);
                if due.is_some() {
                    delivery.history.insert(Box::<History>::default()).due = due;
                }
                out.push((offset, delivery));
            }
        });
        if let Err(reason) = unpacked {
            let mut delivery = Delivery::new(entry.raw(&self.origin), 0, 1);
            let reason = format!("the entry cannot be read: {reason}");
            delivery.defect = Some(Box::new(Outcome::Undecodable(reason)));
            out.truncate(start);
            out.push((place.offset(), delivery));
        }
        self.reached = self.reached.max(place.offset());
    }
}
