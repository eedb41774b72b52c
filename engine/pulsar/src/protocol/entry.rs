//! An entry, which is what a broker stores and counts, and the messages in it.

use std::sync::Arc;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use callboard_core::{Details, Message, Position, Schema, spares};
use prost::Message as _;
use pulsar::proto::{KeyValue, MessageIdData, MessageMetadata, SingleMessageMetadata};

use super::{
    compression::expand,
    fields::{BinaryProperties, OF_ENTRY, OF_MEMBER},
    frame, schema,
};
use crate::{METADATA_HEADER, source::topic};

/// The most messages in one batch is two to this power.
pub(crate) const MEMBER_BITS: u32 = 18;
/// Decoded properties can take twenty times their size, so a batch's are limited apart.
const MAX_MEMBER_METADATA: usize = 8 << 20;

/// Why an entry cannot be read, for its dead letter.
pub(crate) type Defect = String;

/// An entry's place in its topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct EntryId {
    pub(crate) ledger: u64,
    pub(crate) entry: u64,
}

impl From<&MessageIdData> for EntryId {
    fn from(id: &MessageIdData) -> Self {
        Self {
            ledger: id.ledger_id,
            entry: id.entry_id,
        }
    }
}

impl From<EntryId> for MessageIdData {
    fn from(id: EntryId) -> Self {
        Self {
            ledger_id: id.ledger,
            entry_id: id.entry,
            ..Self::default()
        }
    }
}

/// A topic or a partition, as its messages name it.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    subject: Arc<str>,
    partition: i32,
}

impl Origin {
    pub(crate) fn new(topic: &str, subject: &str) -> Self {
        Self {
            subject: subject.into(),
            partition: topic::split(topic).1.unwrap_or(-1),
        }
    }
}

pub(crate) struct Entry {
    pub(crate) id: EntryId,
    /// The other entries that hold chunks of the same message.
    pub(crate) other_ids: Vec<EntryId>,
    pub(crate) redeliveries: u32,
    pub(crate) metadata: MessageMetadata,
    pub(crate) payload: Bytes,
    /// What comes before the payload in its allocation.
    pub(crate) head_bytes: usize,
    /// Why it cannot be read, if that is known before it is unpacked.
    pub(crate) defect: Option<Defect>,
    /// The one that its metadata names, if the broker has it.
    pub(crate) schema: Option<Schema>,
    binary_properties: BinaryProperties,
}

/// What the broker charges permits by, in metadata that is otherwise unreadable.
#[derive(prost::Message)]
struct OnlyCount {
    #[prost(int32, optional, tag = "11")]
    num_messages_in_batch: Option<i32>,
}

impl Entry {
    pub(crate) fn parse(id: EntryId, redeliveries: u32, bytes: Bytes) -> Self {
        let mut entry = Self {
            id,
            other_ids: Vec::new(),
            redeliveries,
            metadata: MessageMetadata::default(),
            payload: bytes,
            head_bytes: 0,
            defect: None,
            schema: None,
            binary_properties: Vec::new(),
        };
        let (body, is_intact) = frame::verify(&entry.payload);
        let (metadata, payload) = frame::sized(body).unwrap_or_default();
        let read = OF_ENTRY.read(metadata, &mut entry.metadata);
        let Some(binary_properties) = read.filter(|_| !metadata.is_empty()) else {
            entry.metadata = MessageMetadata {
                num_messages_in_batch: OnlyCount::decode(metadata)
                    .ok()
                    .and_then(|it| it.num_messages_in_batch),
                ..MessageMetadata::default()
            };
            entry.defect = Some("its metadata is malformed".to_owned());
            return entry;
        };
        entry.binary_properties = binary_properties;
        entry.head_bytes = entry.payload.len() - payload.len();
        bytes::Buf::advance(&mut entry.payload, entry.head_bytes);
        entry.defect = (!is_intact).then(|| "its checksum is wrong".to_owned());
        entry
    }

    pub(crate) fn with_schema(self, schema: Option<Schema>) -> Self {
        Self { schema, ..self }
    }

    /// What a `KeyShared` subscription routes it by, in the form of [`Message::key`].
    pub(crate) fn key(&self) -> Option<&[u8]> {
        let key = self.metadata.partition_key.as_ref().map(String::as_bytes);
        self.metadata.ordering_key.as_deref().or(key)
    }

    /// Gives each message with its index to `each`. After an error, those given do not count.
    /// Returns the memory that their payloads keep alive besides themselves.
    pub(crate) fn unpack(
        &self,
        origin: &Origin,
        max_bytes: usize,
        mut each: impl FnMut(usize, Arc<Message>),
    ) -> Result<usize, Defect> {
        if let Some(defect) = &self.defect {
            return Err(defect.clone());
        }
        if !self.metadata.encryption_keys.is_empty() {
            return Err("it is encrypted".to_owned());
        }
        let payload = expand(&self.metadata, &self.payload, max_bytes)?;
        let Some(count) = self.metadata.num_messages_in_batch else {
            let mut message = self.own_message(origin, payload);
            if !self.metadata.properties.is_empty() {
                schema::restore(Arc::make_mut(&mut message));
            }
            each(0, message);
            return Ok(self.head_bytes);
        };
        if !(1..=1 << MEMBER_BITS).contains(&count) {
            return Err(format!("it claims to be a batch of {count}"));
        }
        let (mut rest, mut metadata_bytes) = (&payload[..], 0);
        let mut others = self.head_bytes + payload.len();
        for index in 0..count {
            let malformed = || format!("message {index} of its batch of {count} is malformed");
            let (metadata, after) = frame::sized(rest).ok_or_else(malformed)?;
            metadata_bytes += metadata.len();
            if metadata_bytes > MAX_MEMBER_METADATA {
                return Err("its batch has more than 8 MiB of properties and keys".to_owned());
            }
            let mut member = SingleMessageMetadata::default();
            let binary = OF_MEMBER
                .read(metadata, &mut member)
                .ok_or_else(malformed)?;
            let size = usize::try_from(member.payload_size).map_err(|_| malformed())?;
            let (body, after) = after.split_at_checked(size).ok_or_else(malformed)?;
            rest = after;
            if !member.compacted_out() {
                others -= size;
                let message =
                    self.message(origin, index, &mut member, binary, payload.slice_ref(body));
                each(index as usize, message);
            }
        }
        if !rest.is_empty() {
            return Err(format!("it holds more than its batch of {count}"));
        }
        Ok(others)
    }

    /// The entry as it came, for a dead letter.
    pub(crate) fn raw(&self, origin: &Origin) -> Message {
        let mut message = Arc::unwrap_or_clone(self.own_message(origin, self.payload.clone()));
        // The schema describes the messages in it, and not these bytes.
        if let Some(details) = &mut message.details {
            (details.schema, details.schema_version) = (None, None);
        }
        let mut metadata = self.metadata.clone();
        metadata.properties.clear();
        let metadata = BASE64_STANDARD.encode(metadata.encode_to_vec());
        message.headers.insert(METADATA_HEADER, metadata);
        message
    }

    fn own_message(&self, origin: &Origin, payload: Bytes) -> Arc<Message> {
        let metadata = &self.metadata;
        let mut own = SingleMessageMetadata {
            properties: metadata.properties.clone(),
            partition_key: metadata.partition_key.clone(),
            partition_key_b64_encoded: metadata.partition_key_b64_encoded,
            null_partition_key: metadata.null_partition_key,
            ordering_key: metadata.ordering_key.clone(),
            event_time: metadata.event_time,
            null_value: metadata.null_value,
            ..SingleMessageMetadata::default()
        };
        self.message(
            origin,
            -1,
            &mut own,
            self.binary_properties.clone(),
            payload,
        )
    }

    #[inline]
    fn message(
        &self,
        origin: &Origin,
        index: i32,
        metadata: &mut SingleMessageMetadata,
        binary_properties: BinaryProperties,
        payload: Bytes,
    ) -> Arc<Message> {
        let has_key = metadata.partition_key.is_some() && !metadata.null_partition_key();
        let event_time = metadata.event_time.filter(|time| *time != 0);
        let null_value = metadata.null_value();
        let schema_version = schema::version(self.metadata.schema_version.as_deref());
        let has_details = schema_version.is_some()
            || !binary_properties.is_empty()
            || has_key
            || metadata.ordering_key.is_some()
            || event_time.is_some()
            || null_value;
        let key_is_base64 = has_key && metadata.partition_key_b64_encoded();
        let details = has_details.then(|| {
            let mut details = Box::<Details>::default();
            details.key = metadata.partition_key.take().filter(|_| has_key);
            details.key_is_base64 = key_is_base64;
            details.ordering_key = metadata.ordering_key.take().map(Bytes::from);
            details.event_time = event_time;
            details.null_value = null_value;
            (details.schema, details.schema_version) = (self.schema.clone(), schema_version);
            details.binary_properties = binary_properties;
            details
        });
        spares::make(|message| {
            if !Arc::ptr_eq(&message.subject, &origin.subject) {
                message.subject = origin.subject.clone();
            }
            message.headers.reserve(metadata.properties.len());
            for KeyValue { key, value } in metadata.properties.drain(..) {
                message.headers.append(key, value);
            }
            (message.payload, message.details) = (payload, details);
            message.position = Position::Entry {
                ledger: self.id.ledger,
                entry: self.id.entry,
                partition: origin.partition,
                index,
                published_at: self.metadata.publish_time,
            };
        })
    }
}
