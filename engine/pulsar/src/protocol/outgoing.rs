//! How a message is written, and which partition it goes to.

use std::time::{Duration, SystemTime};

use callboard_core::{MAX_DELAY, Message};
use prost::Message as _;
use pulsar::proto::{KeyValue, MessageMetadata};

/// Room for the fields that are set last: the sequence id, and those of a chunk.
const RESERVE: usize = 96;
/// Brokers take 10 KiB over their limit, for metadata. This much of it goes to a letter's own.
const LETTER_ALLOWANCE: usize = 8 << 10;

/// Everything but what depends on the producer.
pub(crate) fn metadata(message: &Message, delay: Option<Duration>) -> MessageMetadata {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let properties = message.headers.iter().map(|(name, value)| KeyValue {
        key: name.to_owned(),
        value: value.to_owned(),
    });
    let mut metadata = MessageMetadata {
        publish_time: now.as_millis() as u64,
        properties: properties.collect(),
        uncompressed_size: message.payload.len().try_into().ok(),
        deliver_at_time: delay.map(|delay| (now + delay.min(MAX_DELAY)).as_millis() as i64),
        ..MessageMetadata::default()
    };
    if let Some(details) = &message.details {
        metadata.partition_key = details.key.clone();
        metadata.partition_key_b64_encoded = details.key_is_base64.then_some(true);
        metadata.ordering_key = details.ordering_key.as_ref().map(|key| key.to_vec());
        metadata.event_time = details.event_time;
        metadata.null_value = details.null_value.then_some(true);
    }
    metadata
}

/// The size of the chunks that a payload must be cut into, if it must. Only letters are cut, since
/// they cannot be refused. An entry over the broker's `limit` would cost the connection.
pub(crate) fn chunk_size(
    metadata: &MessageMetadata,
    payload: usize,
    limit: usize,
    is_letter: bool,
) -> Result<Option<usize>, String> {
    let overhead = metadata.encoded_len() + RESERVE;
    let allowance = if is_letter { LETTER_ALLOWANCE } else { 0 };
    if payload <= limit && payload + overhead <= limit + allowance {
        Ok(None)
    } else if is_letter && overhead < limit / 2 && payload <= i32::MAX as usize {
        Ok(Some(limit - overhead))
    } else {
        Err(format!(
            "the message takes {} bytes with its properties, and the broker's limit is {limit}",
            payload + overhead
        ))
    }
}

/// The partition that Java's default `JavaStringHash` gives a key.
pub(crate) fn partition_of(key: &str, partitions: usize) -> usize {
    let units = key.encode_utf16().map(u32::from);
    let hash = units.fold(0_u32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit));
    (hash & i32::MAX as u32) as usize % partitions
}
