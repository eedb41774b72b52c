//! A dead letter's file, `dead/<name>.letter`.
//!
//! Format 2 is the byte 2, the packed message, and the CRC-32C of both, big-endian. Format 1 is the
//! byte 1 and the packed message.

use std::io::Write;

use callboard_core::{Message, Packed, broker::Origin};
use crc32c::crc32c;

use super::StateFolder;

pub(super) const FOLDER: &str = "dead";
pub(super) const EXTENSION: &str = "letter";
pub(super) const UNREADABLE: &str = "is damaged, or from a later release";
/// The broker that it came from, since apps of one name share the folder.
const ADDRESS_HEADER: &str = "x-callboard-broker";
const SERVERS_HEADER: &str = "x-callboard-broker-servers";

impl StateFolder {
    pub(super) fn write_letter(
        &self,
        name: &str,
        mut letter: Message,
        broker: Origin,
    ) -> std::io::Result<()> {
        letter.headers.insert(ADDRESS_HEADER, broker.address);
        (letter.headers).insert(SERVERS_HEADER, broker.servers.join(" "));
        let mut bytes = [&[2], Packed::new(&letter, 0).as_bytes()].concat();
        bytes.extend(crc32c(&bytes).to_be_bytes());
        let draft = self.path()?.join(FOLDER).join(format!("{name}.draft"));
        let mut file = super::create(&draft)?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        super::publish(&draft, &draft.with_extension(EXTENSION))
    }
}

/// The letter, and its broker if it names one. `None` if it is [`UNREADABLE`].
pub(super) fn decode(bytes: &[u8]) -> Option<(Message, Option<Origin>)> {
    let (format, mut packed) = bytes.split_first()?;
    if *format != 1 {
        let (checked, checksum) = bytes.split_last_chunk()?;
        let is_whole = crc32c(checked).to_be_bytes() == *checksum;
        packed = checked.strip_prefix(&[2]).filter(|_| is_whole)?;
    }
    let mut letter = Packed::from_bytes(packed)?.unpack();
    // In format 1 such a header would be its sender's.
    let servers = (*format != 1).then(|| letter.headers.remove(SERVERS_HEADER));
    let servers = servers.flatten().unwrap_or_default();
    let broker = letter.headers.remove(ADDRESS_HEADER).map(|address| Origin {
        address,
        servers: servers.split_whitespace().map(str::to_owned).collect(),
    });
    // A format byte that has turned from 2 to 1 leaves the checksum over.
    let is_exact = *format != 1 || !ends_in_checksum(bytes);
    is_exact.then_some((letter, broker))
}

fn ends_in_checksum(bytes: &[u8]) -> bool {
    bytes[1..]
        .split_last_chunk()
        .is_some_and(|(packed, checksum)| {
            crc32c::crc32c_append(crc32c(&[2]), packed).to_be_bytes() == *checksum
        })
}

#[cfg(test)]
mod tests {
    use callboard_core::Headers;

    use super::*;

    /// These must never be made again.
    const FORMAT_1: &[u8] = include_bytes!("fixtures/format-1.letter");
    const FORMAT_2: &[u8] = include_bytes!("fixtures/format-2.letter");

    fn letter() -> Message {
        let headers = Headers::from_iter([("Tag", "é"), ("x-callboard-handler", "jobs")]);
        Message::new("jobs", "payload").with_headers(headers)
    }

    fn broker(servers: &[&str]) -> Origin {
        Origin {
            address: "nats://a:4222,b:4222".to_owned(),
            servers: servers.iter().map(|id| id.to_string()).collect(),
        }
    }

    #[test]
    fn each_format_opens_whole() {
        assert_eq!(decode(FORMAT_1), Some((letter(), Some(broker(&[])))));
        assert_eq!(
            decode(FORMAT_2),
            Some((letter(), Some(broker(&["NA", "NB"]))))
        );
    }

    #[test]
    fn a_new_letter_is_in_format_2() {
        let root = tempfile::TempDir::new().unwrap();
        let folder = StateFolder(Some(root.path().to_owned()));
        (folder.write_letter("1", letter(), broker(&["NA", "NB"]))).unwrap();
        let stored = std::fs::read(root.path().join("dead/1.letter")).unwrap();
        assert_eq!(stored, FORMAT_2);
    }

    #[test]
    fn no_changed_or_missing_byte_goes_unnoticed() {
        for at in 0..FORMAT_2.len() {
            assert_eq!(decode(&FORMAT_2[..at]), None);
            for change in 1..=u8::MAX {
                let mut bytes = FORMAT_2.to_vec();
                bytes[at] ^= change;
                assert_eq!(decode(&bytes), None, "byte {at}, change {change}");
            }
        }
    }
}
