//! A state without its type, between MessagePack and JSON. Unlike `serde_json::Value` it keeps the
//! order of a map, and takes bytes and any kind of key.

use std::fmt;

use base64::prelude::*;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error as _, MapAccess, SeqAccess, Visitor},
};

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Tree {
    Null,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Single(f32),
    Double(f64),
    Text(String),
    Bytes(#[serde(serialize_with = "as_bytes")] Vec<u8>),
    List(Vec<Tree>),
    Map(#[serde(serialize_with = "as_map")] Vec<(String, Tree)>),
}

/// In JSON, bytes are a map with this one key. As plain text they would come back as that text.
const BYTES: &str = "$base64";

fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    match serializer.is_human_readable() {
        true => serializer.collect_map([(BYTES, BASE64_STANDARD.encode(bytes))]),
        false => serializer.serialize_bytes(bytes),
    }
}

fn as_map<S: Serializer>(pairs: &[(String, Tree)], serializer: S) -> Result<S::Ok, S::Error> {
    let is_json = serializer.is_human_readable();
    let key = |text: &String| match (!is_json && text.contains(BYTES))
        .then(|| serde_json::from_str(text))
    {
        Some(Ok(bytes @ Tree::Bytes(_))) => bytes,
        _ => Tree::Text(text.clone()),
    };
    serializer.collect_map(pairs.iter().map(|(text, value)| (key(text), value)))
}

impl Tree {
    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("its keys are text")
    }

    pub(super) fn to_state(&self) -> Vec<u8> {
        rmp_serde::to_vec(self).expect("its lengths are known")
    }
}

/// A key that is not text becomes its JSON.
impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TreeVisitor)
    }
}

struct TreeVisitor;

macro_rules! leaves {
    ($($method:ident($type:ty) => $make:expr,)*) => {$(
        fn $method<E>(self, value: $type) -> Result<Tree, E> {
            Ok($make(value))
        }
    )*};
}

impl<'de> Visitor<'de> for TreeVisitor {
    type Value = Tree;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a state")
    }

    leaves! {
        visit_bool(bool) => Tree::Bool,
        visit_u64(u64) => Tree::Unsigned,
        visit_i64(i64) => Tree::Signed,
        visit_f32(f32) => Tree::Single,
        visit_f64(f64) => Tree::Double,
        visit_str(&str) => |it: &str| Tree::Text(it.to_owned()),
        visit_bytes(&[u8]) => |it: &[u8]| Tree::Bytes(it.to_vec()),
    }

    fn visit_unit<E>(self) -> Result<Tree, E> {
        Ok(Tree::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Tree, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Tree::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Tree, A::Error> {
        let mut pairs = Vec::new();
        while let Some((key, value)) = entries.next_entry()? {
            pairs.push(match key {
                Tree::Text(key) => (key, value),
                key => (key.to_json(), value),
            });
        }
        if let [(key, Tree::Text(text))] = &pairs[..]
            && key == BYTES
        {
            return BASE64_STANDARD
                .decode(text)
                .map(Tree::Bytes)
                .map_err(A::Error::custom);
        }
        Ok(Tree::Map(pairs))
    }
}
