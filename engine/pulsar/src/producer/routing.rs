//! Which partition a key goes to.

use callboard_core::Message;

/// The hash that picks a key's partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyHash {
    /// `JavaStringHash`, the default of the Java and Go clients.
    #[default]
    Java,
    /// `Murmur3_32Hash`.
    Murmur3,
    /// `BoostHash`, the default of the C++ and Python clients. It depends on the Boost that they
    /// are built with. This is the 64-bit one in Python's `pulsar-client` 3.13.
    Boost,
}

impl KeyHash {
    /// `None` for a message with neither a key nor an ordering key.
    pub(super) fn partition(self, message: &Message, partitions: usize) -> Option<usize> {
        let details = message.details.as_ref()?;
        let key = details.key.as_ref().map(String::as_bytes);
        Some(self.partition_of(key.or(details.ordering_key.as_deref())?, partitions))
    }

    pub(crate) fn partition_of(self, key: &[u8], partitions: usize) -> usize {
        self.of(key) as usize % partitions
    }

    fn of(self, key: &[u8]) -> u32 {
        let hash = match self {
            Self::Java => java(key),
            Self::Murmur3 => murmur3(key),
            Self::Boost => boost(key) as u32,
        };
        hash & i32::MAX as u32
    }
}

fn java(key: &[u8]) -> u32 {
    let add = |hash: u32, unit| hash.wrapping_mul(31).wrapping_add(u32::from(unit));
    String::from_utf8_lossy(key).encode_utf16().fold(0, add)
}

fn little_endian(bytes: &[u8]) -> u64 {
    (bytes.iter().rev()).fold(0, |word, byte| word << 8 | u64::from(*byte))
}

fn murmur3(key: &[u8]) -> u32 {
    let scramble = |bytes: &[u8]| {
        let word = (little_endian(bytes) as u32).wrapping_mul(0xcc9e_2d51);
        word.rotate_left(15).wrapping_mul(0x1b87_3593)
    };
    let (words, rest) = key.as_chunks::<4>();
    let hash = words.iter().fold(0_u32, |hash, word| {
        let hash = (hash ^ scramble(word)).rotate_left(13);
        hash.wrapping_mul(5).wrapping_add(0xe654_6b64)
    });
    let hash = hash ^ scramble(rest) ^ key.len() as u32;
    let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    hash ^ hash >> 16
}

fn boost(key: &[u8]) -> u64 {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |word: u64| {
        let product = u128::from(word) * u128::from(STEP.wrapping_mul(STEP));
        product as u64 ^ (product >> 64) as u64
    };
    let (words, rest) = key.as_chunks::<8>();
    let mut salt = mix(STEP);
    let mut hash = salt ^ key.len() as u64;
    for word in words.iter().map(|it| &it[..]).chain([rest]) {
        salt = salt.wrapping_add(STEP);
        hash ^= mix(little_endian(word).wrapping_add(salt));
    }
    mix(hash.wrapping_add(salt))
}

#[cfg(test)]
mod tests {
    use super::KeyHash;

    /// As `BoostHash::makeHash` gives them in the library of Python's `pulsar-client` 3.13.0. The
    /// other two hashes are tested against the Java client.
    #[test]
    fn boost_hashes_are_the_python_clients() {
        for (key, hash) in [
            ("", 2_133_126_054),
            ("a", 2_135_870_748),
            ("abc", 1_074_445_565),
            ("key-1", 1_703_803_929),
            ("größe", 1_944_164_984),
            ("customer", 291_877_180),
            ("customer-42", 1_167_519_568),
            ("a-much-longer-key-of-27-bye", 1_559_268_604),
        ] {
            assert_eq!(KeyHash::Boost.of(key.as_bytes()), hash, "{key}");
        }
    }
}
