//! Keys as bytes that are the same in every build, since partitions and stored state depend on them.

use std::{borrow::Cow, io::Write, num::NonZeroU64, rc::Rc, sync::Arc};

use bytes::Bytes;

/// What orders messages, picks their partition and names an entity.
///
/// An integer is written in decimal, so `42`, `42u64` and `"42"` are one key. A tuple's parts are
/// joined by dots, with a backslash before any dot or backslash of their own. `None` is no key.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key",
    note = "return an integer, a string or a tuple of those, such as `id.to_string()`, or implement `callboard::Key`"
)]
pub trait Key {
    /// Appends its bytes, and says whether it is a key at all.
    fn write_key(&self, bytes: &mut Vec<u8>) -> bool;
}

/// The hash of a key's bytes: 64-bit FNV-1a, then MurmurHash3's finalizer, and 1 in place of 0.
///
/// It is stored, and a key's partition is its remainder, so it can never change.
#[inline]
pub fn key_hash(key: &[u8]) -> NonZeroU64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    let mut hash = key.iter().fold(0xcbf2_9ce4_8422_2325, step);
    for factor in [0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53] {
        hash = (hash ^ (hash >> 33)).wrapping_mul(factor);
    }
    NonZeroU64::new(hash ^ (hash >> 33)).unwrap_or(NonZeroU64::MIN)
}

macro_rules! displayed {
    ($($type:ty),*) => {$(
        impl Key for $type {
            #[inline]
            fn write_key(&self, bytes: &mut Vec<u8>) -> bool {
                write!(bytes, "{self}").is_ok()
            }
        }
    )*};
}
displayed!(
    u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, bool, char
);

macro_rules! as_bytes {
    ($($type:ty),*) => {$(
        impl Key for $type {
            #[inline]
            fn write_key(&self, bytes: &mut Vec<u8>) -> bool {
                bytes.extend_from_slice(self.as_ref());
                true
            }
        }
    )*};
}
as_bytes!(str, String, [u8], Vec<u8>, Bytes);

impl<const N: usize> Key for [u8; N] {
    fn write_key(&self, bytes: &mut Vec<u8>) -> bool {
        self[..].write_key(bytes)
    }
}

macro_rules! pointers {
    ($($type:ty),*) => {$(
        impl<K: Key + ?Sized> Key for $type {
            #[inline]
            fn write_key(&self, bytes: &mut Vec<u8>) -> bool {
                (**self).write_key(bytes)
            }
        }
    )*};
}
pointers!(&K, Box<K>, Rc<K>, Arc<K>);

impl<K: Key + ToOwned + ?Sized> Key for Cow<'_, K> {
    fn write_key(&self, bytes: &mut Vec<u8>) -> bool {
        (**self).write_key(bytes)
    }
}

impl<K: Key> Key for Option<K> {
    fn write_key(&self, bytes: &mut Vec<u8>) -> bool {
        self.as_ref().is_some_and(|key| key.write_key(bytes))
    }
}

impl Key for () {
    fn write_key(&self, _: &mut Vec<u8>) -> bool {
        true
    }
}

/// Appends one part of a tuple and a dot. A part that is `None` is `\-`, which no other can be.
fn write_part(part: &dyn Key, bytes: &mut Vec<u8>) {
    let (start, is_special) = (bytes.len(), |byte: &u8| b".\\".contains(byte));
    if !part.write_key(bytes) {
        bytes.extend(b"\\-");
    } else if bytes[start..].iter().any(is_special) {
        for byte in bytes.split_off(start) {
            bytes.extend(is_special(&byte).then_some(b'\\'));
            bytes.push(byte);
        }
    }
    bytes.push(b'.');
}

macro_rules! tuples {
    ($(($($part:ident $place:tt),*))*) => {$(
        impl<$($part: Key),*> Key for ($($part,)*) {
            fn write_key(&self, bytes: &mut Vec<u8>) -> bool {
                $(write_part(&self.$place, bytes);)*
                bytes.pop().is_some()
            }
        }
    )*};
}
tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5) (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(key: impl Key) -> Option<String> {
        let mut bytes = Vec::new();
        (key.write_key(&mut bytes)).then(|| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn equal_keys_agree_whatever_their_type_and_others_differ() {
        assert_eq!(
            [text(42), text(42_u64), text(Some("42"))],
            [(); 3].map(|()| text("42"))
        );
        assert_eq!(text(("eu", -7)), text("eu.-7"));
        assert_eq!(text(None::<u8>), None);
        assert_eq!(text(("a.b", "c\\", None::<u8>)).unwrap(), r"a\.b.c\\.\-");
    }

    #[test]
    fn the_hash_is_fixed() {
        assert_eq!(key_hash(b"42").get(), 0x810b_196a_56ee_3cec);
    }
}
