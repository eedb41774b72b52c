//! How messages are written as an entry.

use callboard_core::{BrokerError, Message, since_epoch};
use prost::{Message as _, encoding};
use pulsar::proto::{self, MessageMetadata, base_command::Type};

use super::{
    compression::Compression,
    fields::{OF_ENTRY, OF_MEMBER},
    frame,
};

/// Room for the fields of a chunk, besides the producer's name.
const RESERVE: usize = 96;
/// Brokers take 10 KiB over their limit, for metadata. This much of it goes to a copy's own.
const COPY_ALLOWANCE: usize = 8 << 10;
/// The number of `payload_size` in `SingleMessageMetadata`.
const PAYLOAD_SIZE: u32 = 3;

/// A `BaseCommand` that sends an entry. The whole takes kilobytes.
#[derive(prost::Message)]
struct SendCommand {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(message, required, tag = "6")]
    send: proto::CommandSend,
}

/// What the entries of one producer have in common.
pub(crate) struct Writer {
    pub(crate) producer_id: u64,
    pub(crate) producer_name: String,
    pub(crate) compression: Compression,
    /// The broker's. An entry over it would cost the connection.
    pub(crate) limit: usize,
    /// Whether what is over the limit is cut into chunks, rather than refused.
    pub(crate) makes_chunks: bool,
    /// For a retry topic: how far ahead the publish time is set.
    pub(crate) postdate: Option<std::time::Duration>,
    /// Kept for its allocation.
    pub(crate) batch: Vec<u8>,
}

/// What an entry has besides its messages.
pub(crate) struct Envelope {
    pub(crate) sequence_id: u64,
    pub(crate) schema_version: Option<u64>,
    pub(crate) deliver_at: Option<i64>,
}

impl Writer {
    /// Appends the frames for one message, or for several as a batch. Returns how many there are,
    /// since each gets a receipt.
    pub(crate) fn write<'a>(
        &mut self,
        out: &mut Vec<u8>,
        envelope: Envelope,
        mut messages: impl ExactSizeIterator<Item = &'a Message>,
    ) -> Result<usize, BrokerError> {
        let count = (messages.len() > 1).then_some(messages.len() as i32);
        let Some(first) = messages.next() else {
            return Ok(0);
        };
        let mut fields = Vec::new();
        let payload = if count.is_some() {
            self.batch.clear();
            for message in [first].into_iter().chain(messages) {
                put_member(&mut self.batch, message);
            }
            // The broker routes a batch by these.
            (first.details.iter()).for_each(|it| OF_ENTRY.put_keys(&mut fields, it));
            &self.batch[..]
        } else {
            OF_ENTRY.put(&mut fields, first);
            &first.payload[..]
        };
        let compressed = self.compression.compress(payload);
        let mut metadata = MessageMetadata {
            producer_name: self.producer_name.clone(),
            sequence_id: envelope.sequence_id,
            publish_time: (since_epoch() + self.postdate.unwrap_or_default()).as_millis() as u64,
            // A retry is of this cluster's subscription, so geo-replication must leave it here.
            replicate_to: Vec::from_iter(self.postdate.map(|_| "__local__".to_owned())),
            num_messages_in_batch: count,
            compression: compressed.as_ref().map(|_| self.compression.code()),
            uncompressed_size: payload.len().try_into().ok(),
            deliver_at_time: envelope.deliver_at,
            schema_version: envelope.schema_version.map(|it| it.to_be_bytes().into()),
            ..MessageMetadata::default()
        };
        let payload = compressed.as_deref().unwrap_or(payload);
        let mut put = |metadata: &MessageMetadata, payload| {
            let send = proto::CommandSend {
                producer_id: self.producer_id,
                sequence_id: metadata.sequence_id,
                num_messages: count,
                is_chunk: metadata.chunk_id.map(|_| true),
                ..Default::default()
            };
            let kind = Type::Send.into();
            frame::put_entry(out, &SendCommand { kind, send }, metadata, &fields, payload);
        };

        let overhead = metadata.encoded_len() + fields.len() + self.producer_name.len() + RESERVE;
        let Some(size) = chunk_size(overhead, payload.len(), self.limit, self.makes_chunks)? else {
            put(&metadata, payload);
            return Ok(1);
        };
        let chunks = payload.len().div_ceil(size);
        metadata.uuid = Some(format!("{}-{}", self.producer_name, envelope.sequence_id));
        metadata.total_chunk_msg_size = Some(payload.len() as i32);
        metadata.num_chunks_from_msg = Some(chunks as i32);
        for (chunk, index) in payload.chunks(size).zip(0..) {
            metadata.chunk_id = Some(index);
            put(&metadata, chunk);
        }
        Ok(chunks)
    }
}

fn put_member(out: &mut Vec<u8>, message: &Message) {
    frame::put_sized(out, |out| {
        OF_MEMBER.put(out, message);
        encoding::int32::encode(PAYLOAD_SIZE, &(message.payload.len() as i32), out);
    });
    out.extend_from_slice(&message.payload);
}

/// No less than a message takes in a batch.
#[inline]
pub(crate) fn member_size(message: &Message) -> usize {
    let properties = message.headers.iter();
    let properties = properties.map(|(name, value)| name.len() + value.len() + 12);
    let keys = message.details.as_ref().map_or(0, |it| {
        it.key.as_ref().map_or(0, String::len)
            + it.ordering_key.as_ref().map_or(0, |it| it.len())
            + 24
    });
    message.payload.len() + properties.sum::<usize>() + keys + 10
}

/// Refuses a message that no entry could hold, whatever its producer's name.
pub(crate) fn check_size(
    message: &Message,
    limit: usize,
    compression: impl FnOnce() -> Compression,
) -> Result<(), BrokerError> {
    let mut size = message.payload.len();
    let overhead = member_size(message) - size + 8 * RESERVE;
    if size + overhead > limit {
        size = compression()
            .compress(&message.payload)
            .map_or(size, |it| it.len());
    }
    chunk_size(overhead, size, limit, false).map(drop)
}

/// The size of the chunks that a payload must be cut into, if it must.
pub(crate) fn chunk_size(
    overhead: usize,
    payload: usize,
    limit: usize,
    makes_chunks: bool,
) -> Result<Option<usize>, BrokerError> {
    let allowance = if makes_chunks { COPY_ALLOWANCE } else { 0 };
    if payload <= limit && payload + overhead <= limit + allowance {
        Ok(None)
    } else if makes_chunks && overhead < limit / 2 && payload <= i32::MAX as usize {
        Ok(Some(limit - overhead))
    } else {
        Err(BrokerError::refused(format_args!(
            "the message takes {} bytes with its properties, and the broker's limit is {limit}",
            payload + overhead
        )))
    }
}
