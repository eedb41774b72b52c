//! How replies and published messages are routed, batched and compressed.

use super::routing::KeyHash;
use crate::protocol::compression::Compression;

/// How replies and published messages are written to Pulsar.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProducerSettings {
    pub(super) key_hash: KeyHash,
    pub(super) batching: Batching,
    pub(super) compression: Compression,
}

/// Which messages may share an entry. A batch has at most 1,000 messages and 128 KiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Batching {
    /// None do.
    Off,
    /// Those that follow each other and have the same key, or none.
    #[default]
    SameKey,
    /// Any that follow each other, as in Java. `KeyShared` readers then lose the order of keys,
    /// since the broker routes a batch by its first.
    AcrossKeys,
}

impl ProducerSettings {
    /// The defaults: Java's key hash, batches of the same key, and no compression.
    pub fn new() -> Self {
        Self::default()
    }

    /// Picks a key's partition with this hash. Use the one that the topic's other producers use.
    #[must_use]
    pub fn key_hash(mut self, key_hash: KeyHash) -> Self {
        self.key_hash = key_hash;
        self
    }

    /// Sets which messages may share an entry.
    #[must_use]
    pub fn batching(mut self, batching: Batching) -> Self {
        self.batching = batching;
        self
    }

    /// Compresses each entry of 512 bytes or more, where that makes it smaller.
    #[must_use]
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = compression;
        self
    }
}
