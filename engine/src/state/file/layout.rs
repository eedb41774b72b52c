//! The bytes of a `*.copies` file in format 2. Numbers are big-endian, and checksums are CRC-32C.
//!
//! It begins with two equal pages of 4,096 bytes, so that either can be lost. Each has the text
//! `callboard copies`, the format (one byte), flags (one: 1 if the file was ever found damaged,
//! and 2 if it was closed), a random salt (four), the least length that the file must have (eight), the checksum of all that
//! (four), and zeros.
//!
//! Records follow. Each has its kind (one byte), its subscription's number in this file (two), a
//! copy's number (eight), a due time in milliseconds since the Unix epoch (eight), a length (four),
//! the checksum of its body (four), the checksum of all that, continued from the salt (four), and
//! the body. The salt keeps a payload from passing for a record when a reader looks for the next
//! one after damage.
//!
//! | Kind | Says | Body |
//! |---|---|---|
//! | `S` | Whose copies have this subscription number. The last one counts | A [`Label`] as JSON |
//! | `A` | A copy was added | The packed message |
//! | `R` | The copy with this number and length was removed | None |
//!
//! [`Label`]: crate::state::orphan::Label

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    time::UNIX_EPOCH,
};

use bytes::{Buf, BufMut};
use callboard_actors::Change;
use crc32c::{crc32c, crc32c_append};

use crate::state::orphan::Result;

const MAGIC: &[u8] = b"callboard copies";
const FORMAT: u8 = 2;
const PAGE: usize = 4096;
const HEADER_BYTES: usize = MAGIC.len() + 18;
pub(super) const FIRST_RECORD: u64 = 2 * PAGE as u64;
pub(super) const HEAD_BYTES: usize = 31;
/// How much is read at once.
const CHUNK: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) is_damaged: bool,
    /// Whether its instance ended in order.
    pub(super) is_closed: bool,
    pub(super) salt: u32,
    /// Tells a file that was cut short from one whose last write was.
    pub(super) length: u64,
}

impl Header {
    pub(super) fn read(file: &File) -> Result<Self> {
        let bytes = read(file, 0, FIRST_RECORD)?;
        let pages: Vec<_> = bytes.chunks(PAGE).filter_map(Self::decode).collect();
        let (format, mut header) = *pages.first().ok_or("the file is damaged")?;
        if format != FORMAT {
            return Err("it was written by a later release".into());
        }
        let mut padding = (bytes.chunks(PAGE)).flat_map(|page| page.iter().skip(HEADER_BYTES));
        header.is_damaged |= pages.len() < 2 || padding.any(|byte| *byte != 0);
        Ok(header)
    }

    fn decode(page: &[u8]) -> Option<(u8, Self)> {
        let mut fields = page.get(..HEADER_BYTES)?.strip_prefix(MAGIC)?;
        let (format, flags) = (fields.get_u8(), fields.get_u8());
        let header = Self {
            is_damaged: flags & 1 != 0,
            is_closed: flags & 2 != 0,
            salt: fields.get_u32(),
            length: fields.get_u64(),
        };
        (fields.get_u32() == crc32c(&page[..HEADER_BYTES - 4])).then_some((format, header))
    }

    pub(super) fn write(&self, mut file: &File) -> io::Result<()> {
        let flags = u8::from(self.is_damaged) | u8::from(self.is_closed) << 1;
        let mut bytes = [MAGIC, &[FORMAT, flags]].concat();
        bytes.put_u32(self.salt);
        bytes.put_u64(self.length);
        bytes.put_u32(crc32c(&bytes));
        for page in [0, PAGE as u64] {
            file.seek(SeekFrom::Start(page))?;
            file.write_all(&bytes)?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    Label = b'S',
    Add = b'A',
    Remove = b'R',
}

#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub(super) kind: Kind,
    pub(super) section: u16,
    pub(super) id: u64,
    pub(super) due: u64,
    pub(super) length: usize,
    pub(super) body: &'a [u8],
}

enum Flaw {
    Damaged,
    /// It has this many bytes, and fewer were given.
    Incomplete(usize),
}

impl<'a> Record<'a> {
    pub(super) fn label(section: u16, body: &'a [u8]) -> Self {
        Self {
            kind: Kind::Label,
            section,
            id: 0,
            due: 0,
            length: body.len(),
            body,
        }
    }

    pub(super) fn of(section: u16, change: &'a Change) -> Self {
        let (kind, id, due, length, body) = match change {
            Change::Add { id, due, copy } => {
                let due = due.duration_since(UNIX_EPOCH).unwrap_or_default();
                // Rounded up, since a retry may be late but never early.
                let (due, body) = (due.as_millis() as u64 + 1, copy.as_bytes());
                (Kind::Add, *id, due, body.len(), body)
            }
            Change::Remove { id, length } => (Kind::Remove, *id, 0, *length, &[][..]),
        };
        Self {
            kind,
            section,
            id,
            due,
            length,
            body,
        }
    }

    /// Returns how many bytes that took.
    pub(super) fn write(&self, salt: u32, out: &mut impl Write) -> io::Result<u64> {
        let mut head = [0; HEAD_BYTES];
        let (checked, checksum) = head.split_at_mut(HEAD_BYTES - 4);
        let mut fields = &mut *checked;
        fields.put_u8(self.kind as u8);
        fields.put_u16(self.section);
        fields.put_u64(self.id);
        fields.put_u64(self.due);
        fields.put_u32(self.length as u32);
        fields.put_u32(crc32c(self.body));
        checksum.copy_from_slice(&crc32c_append(salt, checked).to_be_bytes());
        out.write_all(&head)?;
        out.write_all(self.body)?;
        Ok((HEAD_BYTES + self.body.len()) as u64)
    }

    fn decode(bytes: &'a [u8], salt: u32) -> std::result::Result<Self, Flaw> {
        let (head, rest) =
            (bytes.split_at_checked(HEAD_BYTES)).ok_or(Flaw::Incomplete(HEAD_BYTES))?;
        let mut kinds = [Kind::Add, Kind::Remove, Kind::Label].into_iter();
        let kind = kinds.find(|it| *it as u8 == head[0]).ok_or(Flaw::Damaged)?;
        let mut fields = &head[1..];
        let (section, id, due) = (fields.get_u16(), fields.get_u64(), fields.get_u64());
        let (length, checksum) = (fields.get_u32() as usize, fields.get_u32());
        if fields.get_u32() != crc32c_append(salt, &head[..HEAD_BYTES - 4]) {
            return Err(Flaw::Damaged);
        }
        let stored = if kind == Kind::Remove { 0 } else { length };
        let body = (rest.get(..stored)).ok_or(Flaw::Incomplete(HEAD_BYTES + stored))?;
        if crc32c(body) != checksum {
            return Err(Flaw::Damaged);
        }
        Ok(Self {
            kind,
            section,
            id,
            due,
            length,
            body,
        })
    }
}

/// The first megabyte or so of the records in some part of a file.
pub(super) struct Chunk {
    bytes: Vec<u8>,
    salt: u32,
}

impl Chunk {
    pub(super) fn read(file: &File, salt: u32, part: Range<u64>) -> io::Result<Self> {
        let left = part.end.saturating_sub(part.start);
        let mut bytes = read(file, part.start, left.min(CHUNK))?;
        if let Err(Flaw::Incomplete(size)) = Record::decode(&bytes, salt) {
            bytes = read(file, part.start, left.min(size as u64))?;
        }
        Ok(Self { bytes, salt })
    }

    /// Its whole records, and how many bytes they take with any damage between them, which sets
    /// `is_damaged`. That is zero once no whole record is left.
    pub(super) fn records(&self, is_damaged: &mut bool) -> (Vec<Record<'_>>, u64) {
        let (mut records, mut at) = (Vec::new(), 0);
        loop {
            match Record::decode(&self.bytes[at..], self.salt) {
                Ok(record) => {
                    at += HEAD_BYTES + record.body.len();
                    records.push(record);
                }
                Err(Flaw::Damaged) => (at, *is_damaged) = (at + 1, true),
                Err(Flaw::Incomplete(_)) => return (records, at as u64),
            }
        }
    }
}

fn read(mut file: &File, at: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(most as usize);
    file.seek(SeekFrom::Start(at))?;
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}
