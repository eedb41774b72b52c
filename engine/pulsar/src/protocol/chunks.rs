//! Puts together the messages that a producer cut into chunks.
//!
//! A uuid does not name one message: a producer with a fixed name uses it again if it dies before
//! the last chunk. So a message is the chunks that follow a chunk 0 in the topic.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
};

use super::{
    compression::check_size,
    entry::{Entry, EntryId},
};

/// How many seconds a message may wait for a chunk that the broker is free to send.
pub(crate) const PATIENCE: u32 = 60;
/// How many messages of the largest size may be unfinished at once.
const AT_ONCE: usize = 4;
/// What a waiting chunk takes besides its payload, roughly.
const OVERHEAD: usize = 1024;
const PER_PROPERTY: usize = 160;

#[derive(Default)]
pub(crate) struct Chunks {
    by_uuid: HashMap<String, Unfinished>,
    bytes: usize,
}

#[derive(Default)]
struct Unfinished {
    parts: BTreeMap<EntryId, Entry>,
    idle_seconds: u32,
}

impl Chunks {
    pub(crate) fn is_chunk(entry: &Entry) -> bool {
        entry.metadata.num_chunks_from_msg() > 1 && entry.defect.is_none()
    }

    /// Returns a whole message if this was its last chunk, and any chunks that are given up on.
    pub(crate) fn add(&mut self, mut chunk: Entry, max_bytes: usize) -> Vec<Entry> {
        let metadata = &chunk.metadata;
        let (index, count) = (metadata.chunk_id(), metadata.num_chunks_from_msg());
        chunk.defect = check_size(metadata.total_chunk_msg_size() as usize, max_bytes).err();
        if !(0..count).contains(&index) {
            chunk.defect = Some(format!("it claims to be chunk {index} of {count}"));
        }
        if chunk.defect.is_some() {
            return vec![chunk];
        }

        let uuid = metadata.uuid().to_owned();
        let message = self.by_uuid.entry(uuid.clone()).or_default();
        message.idle_seconds = 0;
        self.bytes += weight(&chunk);
        if let Some(repeat) = message.parts.insert(chunk.id, chunk) {
            self.bytes -= weight(&repeat);
        }
        if message.parts.len() >= count as usize
            && let Some(ids) = whole_message(&message.parts)
        {
            let mut parts = mem::take(&mut message.parts);
            let own: Vec<_> = ids.iter().filter_map(|id| parts.remove(id)).collect();
            message.parts = parts.split_off(&ids[ids.len() - 1]);
            if message.parts.is_empty() {
                self.by_uuid.remove(&uuid);
            }
            self.bytes -= own.iter().chain(parts.values()).map(weight).sum::<usize>();
            return join(own, parts.into_values().collect());
        }
        if self.bytes <= max_bytes.saturating_mul(AT_ONCE).max(1 << 20) {
            return Vec::new();
        }
        let stalest = self.by_uuid.iter();
        let stalest = stalest.max_by_key(|(other, it)| (it.idle_seconds, **other != uuid));
        let stalest = stalest.map_or(uuid.clone(), |(uuid, _)| uuid.clone());
        give_up(
            self.remove(&stalest),
            "it is a chunk, and too many chunked messages were unfinished at once",
        )
    }

    /// How many messages are unfinished.
    pub(crate) fn count(&self) -> usize {
        self.by_uuid.len()
    }

    /// The memory of the unfinished messages.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Counts a second of waiting, and returns the chunks that have waited too long.
    pub(crate) fn age(&mut self) -> Vec<Entry> {
        let mut late = Vec::new();
        for (uuid, message) in &mut self.by_uuid {
            message.idle_seconds += 1;
            if message.idle_seconds >= PATIENCE {
                late.push(uuid.clone());
            }
        }
        let late = late.iter().flat_map(|uuid| self.remove(uuid)).collect();
        give_up(late, NEVER_CAME)
    }

    fn remove(&mut self, uuid: &str) -> Vec<Entry> {
        let message = self.by_uuid.remove(uuid).unwrap_or_default();
        self.bytes -= message.parts.values().map(weight).sum::<usize>();
        message.parts.into_values().collect()
    }
}

const NEVER_CAME: &str = "it is a chunk, and the rest of its message never came";

fn weight(chunk: &Entry) -> usize {
    // The metadata is held as it came, and decoded.
    let decoded = chunk.head_bytes + chunk.metadata.properties.len() * PER_PROPERTY;
    chunk.payload.len() + chunk.head_bytes + decoded + OVERHEAD
}

/// The chunks of the first message that has them all.
fn whole_message(parts: &BTreeMap<EntryId, Entry>) -> Option<Vec<EntryId>> {
    let shape = |it: &Entry| {
        (
            it.metadata.num_chunks_from_msg,
            it.metadata.total_chunk_msg_size,
        )
    };
    let mut run: Vec<&Entry> = Vec::new();
    for part in parts.values() {
        let index = part.metadata.chunk_id() as usize;
        if index > 0 && is_repeat(part, run.get(index).copied()) {
            continue;
        }
        if index != run.len() || run.first().is_some_and(|it| shape(it) != shape(part)) {
            run.clear();
        }
        if index == run.len() {
            run.push(part);
        }
        if run.len() == part.metadata.num_chunks_from_msg() as usize {
            return Some(run.iter().map(|it| it.id).collect());
        }
    }
    None
}

/// Whether the producer sent `original` again, as after a reconnect.
fn is_repeat(chunk: &Entry, original: Option<&Entry>) -> bool {
    original.is_some_and(|it| it.payload == chunk.payload)
}

/// `earlier` are the other chunks with the same uuid. Repeats are acknowledged with the message.
fn join(mut parts: Vec<Entry>, mut earlier: Vec<Entry>) -> Vec<Entry> {
    let size = parts[0].metadata.total_chunk_msg_size() as usize;
    if parts.iter().map(|it| it.payload.len()).sum::<usize>() != size {
        earlier.append(&mut parts);
        return give_up(
            earlier,
            "it is a chunk, and the chunks' sizes do not add up",
        );
    }
    let is_repeated = |it: &mut Entry| is_repeat(it, parts.get(it.metadata.chunk_id() as usize));
    let mut other_ids: Vec<_> = earlier
        .extract_if(.., is_repeated)
        .map(|it| it.id)
        .collect();
    let payloads: Vec<_> = parts.iter().map(|it| &it.payload[..]).collect();
    let payload = payloads.concat().into();
    // The last chunk's id is the message's, as in Java.
    let mut whole = parts.split_off(parts.len() - 1);
    other_ids.extend(parts.iter().map(|it| it.id));
    (whole[0].payload, whole[0].other_ids) = (payload, other_ids);
    whole.extend(give_up(earlier, NEVER_CAME));
    whole
}

fn give_up(mut chunks: Vec<Entry>, reason: &str) -> Vec<Entry> {
    for chunk in &mut chunks {
        chunk.defect = Some(reason.to_owned());
    }
    chunks
}
