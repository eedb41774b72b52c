//! Frames: `[size][command size][command]`, and after some commands an entry, which is
//! `[magic][checksum][metadata size][metadata][payload]`. Sizes are four bytes, big-endian.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use callboard_core::Schema;
use prost::Message as _;
use pulsar::proto::{
    BaseCommand, CommandAck, CommandFlow, CommandMessage, CommandSendReceipt, MessageIdData,
    MessageMetadata, base_command::Type,
};

use super::fault::Fault;

/// Far above any broker's limit, so that what was stored under an earlier limit can be read.
const MAX_FRAME: usize = 256 << 20;
const CHECKSUM_MAGIC: [u8; 2] = [0x0e, 0x01];

/// A [`BaseCommand`] of one type, with the field that belongs to that type.
macro_rules! command {
    ($kind:ident, $field:ident: $value:expr) => {
        pulsar::proto::BaseCommand {
            r#type: pulsar::proto::base_command::Type::$kind.into(),
            $field: Some($value),
            ..Default::default()
        }
    };
}
pub(crate) use command;

pub(crate) fn ack(consumer_id: u64, message_id: Vec<MessageIdData>) -> BaseCommand {
    command!(Ack, ack: CommandAck {
        consumer_id,
        message_id,
        ..Default::default()
    })
}

pub(crate) fn flow(consumer_id: u64, message_permits: u32) -> BaseCommand {
    command!(Flow, flow: CommandFlow {
        consumer_id,
        message_permits,
    })
}

pub(crate) enum Frame {
    Entry(Arrival),
    Receipt(CommandSendReceipt),
    Command(Box<BaseCommand>),
}

/// An entry for a consumer.
#[derive(Clone, Debug)]
pub(crate) struct Arrival {
    pub(crate) command: CommandMessage,
    pub(crate) entry: Bytes,
    /// The one that the entry names, if the broker has it.
    pub(crate) schema: Option<Schema>,
}

/// The fields of [`BaseCommand`] of which nearly every frame has one. The whole takes kilobytes.
#[derive(prost::Message)]
struct CommonCommand {
    #[prost(message, optional, tag = "7")]
    send_receipt: Option<CommandSendReceipt>,
    #[prost(message, optional, tag = "9")]
    message: Option<CommandMessage>,
}

/// Takes the first frame off `buffer`, if all of it is there.
pub(crate) fn take(buffer: &mut BytesMut) -> Result<Option<Frame>, Fault> {
    let malformed = || Fault::connection("what it sent is not Pulsar's protocol");
    if buffer
        .first_chunk()
        .is_some_and(|size| u32::from_be_bytes(*size) as usize > MAX_FRAME)
    {
        return Err(malformed());
    }
    let Some((frame, _)) = sized(buffer) else {
        return Ok(None);
    };
    let length = 4 + frame.len();
    let (command, entry) = sized(frame).ok_or_else(malformed)?;
    let common = CommonCommand::decode(command).map_err(|_| malformed())?;
    let frame = match (common.message, common.send_receipt) {
        // A copy, so that a message that is kept for long does not keep the read buffer too.
        (Some(command), _) => Frame::Entry(Arrival {
            command,
            schema: None,
            entry: Bytes::copy_from_slice(entry),
        }),
        (_, Some(receipt)) => Frame::Receipt(receipt),
        _ => Frame::Command(
            BaseCommand::decode(command)
                .map_err(|_| malformed())?
                .into(),
        ),
    };
    buffer.advance(length);
    Ok(Some(frame))
}

/// The bytes that a leading size counts, and those after them.
#[inline]
pub(crate) fn sized(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (size, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_be_bytes(*size) as usize)
}

/// An entry's checksum, if it has one, and the rest.
pub(crate) fn split_checksum(entry: &[u8]) -> (Option<u32>, &[u8]) {
    let checked = entry.strip_prefix(&CHECKSUM_MAGIC);
    match checked.and_then(<[u8]>::split_first_chunk) {
        Some((sum, rest)) => (Some(u32::from_be_bytes(*sum)), rest),
        None => (None, entry),
    }
}

/// An entry without its checksum, and whether that was right.
pub(crate) fn verify(entry: &[u8]) -> (&[u8], bool) {
    let (sum, rest) = split_checksum(entry);
    (rest, sum.is_none_or(|it| it == crc32c::crc32c(rest)))
}

/// The request that a command answers, and the error if it is one.
pub(crate) fn answer_in(command: &BaseCommand) -> Option<(u64, Option<Fault>)> {
    let refusal = |code: Option<i32>, text: &str| code.map(|code| Fault::refusal(code, text));
    Some(match command.r#type() {
        Type::Success => (command.success.as_ref()?.request_id, None),
        Type::ProducerSuccess => (command.producer_success.as_ref()?.request_id, None),
        Type::ConsumerStatsResponse => (command.consumer_stats_response.as_ref()?.request_id, None),
        Type::GetTopicsOfNamespaceResponse => {
            let it = command.get_topics_of_namespace_response.as_ref()?;
            (it.request_id, None)
        }
        Type::GetLastMessageIdResponse => {
            let it = command.get_last_message_id_response.as_ref()?;
            (it.request_id, None)
        }
        Type::Error => {
            let it = command.error.as_ref()?;
            (it.request_id, refusal(Some(it.error), &it.message))
        }
        Type::GetSchemaResponse => {
            let it = command.get_schema_response.as_ref()?;
            (it.request_id, refusal(it.error_code, it.error_message()))
        }
        Type::GetOrCreateSchemaResponse => {
            let it = command.get_or_create_schema_response.as_ref()?;
            (it.request_id, refusal(it.error_code, it.error_message()))
        }
        Type::LookupResponse => {
            let it = command.lookup_topic_response.as_ref()?;
            (it.request_id, refusal(it.error, it.message()))
        }
        Type::PartitionedMetadataResponse => {
            let it = command.partition_metadata_response.as_ref()?;
            (it.request_id, refusal(it.error, it.message()))
        }
        _ => return None,
    })
}

/// Appends a frame.
pub(crate) fn put(out: &mut Vec<u8>, command: &impl prost::Message) {
    put_sized(out, |out| put_message(out, command));
}

/// Appends a frame with an entry. `fields` are more of its metadata, already encoded.
pub(crate) fn put_entry(
    out: &mut Vec<u8>,
    command: &impl prost::Message,
    metadata: &MessageMetadata,
    fields: &[u8],
    payload: &[u8],
) {
    put_sized(out, |out| {
        put_message(out, command);
        out.put_slice(&CHECKSUM_MAGIC);
        put_summary(out, crc32c::crc32c, |out| {
            put_sized(out, |out| {
                metadata.encode_raw(out);
                out.put_slice(fields);
            });
            out.put_slice(payload);
        });
    });
}

pub(crate) fn put_message(out: &mut Vec<u8>, message: &impl prost::Message) {
    put_sized(out, |out| message.encode_raw(out));
}

pub(crate) fn put_sized(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    put_summary(out, |bytes| bytes.len() as u32, write);
}

/// Appends what `write` writes, after four bytes that are computed from it.
fn put_summary(out: &mut Vec<u8>, summary: fn(&[u8]) -> u32, write: impl FnOnce(&mut Vec<u8>)) {
    let at = out.len();
    out.put_u32(0);
    write(out);
    let summary = summary(&out[at + 4..]);
    out[at..at + 4].copy_from_slice(&summary.to_be_bytes());
}
