//! Puts together the messages that a producer cut into chunks.

use std::collections::{BTreeMap, HashMap};

use super::{entry::Entry, expand::check_size};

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
    parts: BTreeMap<i32, Entry>,
    bytes: usize,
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
        let size = metadata.total_chunk_msg_size() as usize;
        chunk.defect = check_size(size, max_bytes).err();
        if !(0..count).contains(&index) {
            chunk.defect = Some(format!("it claims to be chunk {index} of {count}"));
        }
        if chunk.defect.is_some() {
            return vec![chunk];
        }

        let uuid = metadata.uuid().to_owned();
        let message = self.by_uuid.entry(uuid.clone()).or_default();
        message.idle_seconds = 0;
        if let Some(known) = message.parts.get_mut(&index) {
            // The producer sent it twice, and the copy is acknowledged with the rest.
            if known.id != chunk.id && !known.other_ids.contains(&chunk.id) {
                known.other_ids.push(chunk.id);
            }
            return Vec::new();
        }
        // The metadata is held as it came, and decoded.
        let decoded = chunk.head_bytes + metadata.properties.len() * PER_PROPERTY;
        let weight = chunk.payload.len() + chunk.head_bytes + decoded + OVERHEAD;
        message.bytes += weight;
        self.bytes += weight;
        message.parts.insert(index, chunk);
        if message.parts.len() >= count as usize {
            return join(self.remove(&uuid), size);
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
        give_up(
            late,
            "it is a chunk, and the rest of its message never came",
        )
    }

    fn remove(&mut self, uuid: &str) -> Vec<Entry> {
        let message = self.by_uuid.remove(uuid).unwrap_or_default();
        self.bytes -= message.bytes;
        message.parts.into_values().collect()
    }
}

fn join(mut parts: Vec<Entry>, size: usize) -> Vec<Entry> {
    if parts.iter().map(|it| it.payload.len()).sum::<usize>() != size {
        return give_up(parts, "it is a chunk, and the chunks' sizes do not add up");
    }
    let payloads: Vec<_> = parts.iter().map(|it| &it.payload[..]).collect();
    let payload = payloads.concat().into();
    // The last chunk's id is the message's, as in Java.
    let mut whole = parts.split_off(parts.len() - 1);
    whole[0].payload = payload;
    for part in parts {
        whole[0].other_ids.push(part.id);
        whole[0].other_ids.extend(part.other_ids);
    }
    whole
}

fn give_up(mut chunks: Vec<Entry>, reason: &str) -> Vec<Entry> {
    for chunk in &mut chunks {
        chunk.defect = Some(reason.to_owned());
    }
    chunks
}
