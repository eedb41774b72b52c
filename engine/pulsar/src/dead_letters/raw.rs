//! Letters of entries that could not be read, and the messages in them once they can.

use std::sync::Arc;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard_core::Message;
use prost::Message as _;
use pulsar::proto::MessageMetadata;

use super::cursor::ORIGIN_HEADERS;
use crate::{
    METADATA_HEADER,
    protocol::entry::{Entry, EntryId, Origin},
};

const POSITION: &str = "x-callboard-position";

/// The entry in a letter, if it has one that is intact.
pub(super) fn entry_in(letter: &Message, id: EntryId) -> Option<Entry> {
    let metadata = BASE64_STANDARD
        .decode(letter.headers.get_str(METADATA_HEADER)?)
        .ok()?;
    let error = letter
        .headers
        .get_str("x-callboard-error")
        .unwrap_or_default();
    // Such a letter holds the whole entry.
    if error.contains("metadata is malformed") {
        return Some(Entry::parse(id, 0, letter.payload.clone()));
    }
    let mut entry = Entry::parse(id, 0, Default::default());
    (entry.metadata, entry.payload) = (
        MessageMetadata::decode(&metadata[..]).ok()?,
        letter.payload.clone(),
    );
    entry.defect = None;
    (!error.contains("checksum is wrong")).then_some(entry)
}

/// A letter for each message of `entry`, which came out of `letter`. `None` if it is still unreadable.
pub(super) fn letters_in(
    entry: &Entry,
    letter: &Message,
    max_bytes: usize,
) -> Option<Vec<Message>> {
    let is_batch = entry.metadata.num_messages_in_batch.is_some();
    // The letter has the entry's own properties too, which a batch's members do not share.
    let is_kept = |name: &str| {
        name != METADATA_HEADER
            && (!is_batch || name.starts_with("x-callboard-") || ORIGIN_HEADERS.contains(&name))
    };
    let mut letters = Vec::new();
    let unpacked = entry.unpack(
        &Origin::new("", &letter.subject),
        max_bytes,
        |index, message| {
            let mut message = Arc::unwrap_or_clone(message);
            for (name, value) in letter.headers.iter().filter(|(name, _)| is_kept(name)) {
                message.headers.insert(name.to_owned(), value);
            }
            if let Some(entry) = letter.headers.get_str(POSITION).filter(|_| is_batch) {
                message.headers.insert(POSITION, format!("{entry}:{index}"));
            }
            letters.push(message);
        },
    );
    unpacked
        .ok()
        .filter(|_| !letters.is_empty())
        .map(|_| letters)
}
