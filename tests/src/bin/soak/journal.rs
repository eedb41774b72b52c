//! What the service has done, in a file that outlives kill -9.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

/// A message's number and a time in microseconds.
const ENTRY: usize = 16;

pub struct Journal {
    file: File,
    /// The start of an entry that was read while it was being written.
    partial: Vec<u8>,
}

/// The time on a clock that both processes share.
pub fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Journal {
    pub const HANDLED: &str = "handled";
    pub const CREDITED: &str = "credited";
    pub const ORDER: &str = "order";
    pub const DEFERRED: &str = "deferred";

    pub fn open(folder: &Path, name: &str) -> io::Result<Self> {
        let mut options = File::options();
        options.create(true).read(true).append(true);
        Ok(Self {
            file: options.open(folder.join(name))?,
            partial: Vec::new(),
        })
    }

    /// One unbuffered write, which the kernel keeps whatever becomes of the process.
    pub fn note(&self, number: u64) -> io::Result<()> {
        let entry = u128::from(number) << 64 | now().as_micros();
        (&self.file).write_all(&entry.to_le_bytes())
    }

    /// The entries since the last call.
    pub fn news(&mut self) -> io::Result<Vec<(u64, Duration)>> {
        let mut bytes = std::mem::take(&mut self.partial);
        self.file.read_to_end(&mut bytes)?;
        let (entries, partial) = bytes.as_chunks::<ENTRY>();
        self.partial = partial.to_vec();
        let entries = entries.iter().map(|entry| u128::from_le_bytes(*entry));
        Ok(entries
            .map(|entry| ((entry >> 64) as u64, Duration::from_micros(entry as u64)))
            .collect())
    }
}
