//! Which copies of one subscription a file holds, known without reading it.

use foldhash::HashMap;

#[derive(Default)]
pub(super) struct Waiting {
    /// Their numbers, as a bit for each.
    bits: HashMap<u64, u64>,
    pub(super) count: usize,
    pub(super) bytes: usize,
}

impl Waiting {
    pub(super) fn has(&self, id: u64) -> bool {
        (self.bits.get(&(id / 64))).is_some_and(|bits| bits >> (id % 64) & 1 == 1)
    }

    pub(super) fn add(&mut self, id: u64, length: usize) {
        if !self.has(id) {
            self.flip(id);
            (self.count, self.bytes) = (self.count + 1, self.bytes + length);
        }
    }

    pub(super) fn remove(&mut self, id: u64, length: usize) {
        if self.has(id) {
            self.flip(id);
            (self.count, self.bytes) = (self.count - 1, self.bytes.saturating_sub(length));
        }
    }

    fn flip(&mut self, id: u64) {
        let word = self.bits.entry(id / 64).or_default();
        *word ^= 1 << (id % 64);
        if *word == 0 {
            self.bits.remove(&(id / 64));
        }
    }
}
