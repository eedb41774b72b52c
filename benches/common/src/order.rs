//! The numbered messages.

use prost::Message;
use serde::{Deserialize, Serialize};

/// Ids start here so that all have nine digits, and every message of a run has the same size.
const FIRST_ID: usize = 100_000_000;
const ID_DIGITS: std::ops::Range<usize> = 6..15;

/// What every handler receives.
#[derive(Debug, Deserialize, Serialize)]
pub struct Order {
    pub id: usize,
    pub quantity: u32,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub note: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<Line>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Line {
    pub sku: String,
    pub quantity: u32,
    pub cents: u64,
}

/// A small order in Protobuf.
#[derive(Message)]
pub struct ProtoOrder {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint32, tag = "2")]
    quantity: u32,
}

impl From<&ProtoOrder> for Order {
    #[inline]
    fn from(order: &ProtoOrder) -> Self {
        Self::small(order.id as usize, order.quantity)
    }
}

impl Order {
    /// The small order at this place in its run.
    #[inline]
    pub fn numbered(number: usize) -> Self {
        Self::small(FIRST_ID + number, 37)
    }

    #[inline]
    fn small(id: usize, quantity: u32) -> Self {
        Self {
            id,
            quantity,
            note: String::new(),
            lines: Vec::new(),
        }
    }

    /// The message's place in its run, from 0.
    #[inline]
    pub fn number(&self) -> usize {
        self.id - FIRST_ID
    }
}

/// The shape of a run's messages. They are JSON unless the name says otherwise.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Body {
    /// Two numbers: 30 bytes.
    Small,
    /// This many bytes, most of them one string: cheap to decode, so the transport shows.
    Text(usize),
    /// This many bytes, most of them nested objects: the decoder shows.
    Nested(usize),
    /// The same two numbers as `Small`, as are the next two.
    MessagePack,
    Cbor,
    Protobuf,
}

/// Writes payloads. JSON is one text renumbered, so that producing takes little CPU from the consumer.
#[derive(Debug)]
pub struct Orders {
    body: Body,
    bytes: Vec<u8>,
}

impl Orders {
    pub fn new(body: Body) -> Self {
        let mut json = format!(r#"{{"id":{FIRST_ID},"quantity":37"#);
        if let Body::Nested(size) = body {
            let line = r#"{"sku":"chair-oak-natural-042","quantity":2,"cents":12900}"#;
            let lines = vec![line; (size - 64) / (line.len() + 1)].join(",");
            json += &format!(r#","lines":[{lines}]"#);
        }
        if let Body::Text(size) | Body::Nested(size) = body {
            json += &match size.checked_sub(json.len() + r#","note":""}"#.len()) {
                Some(room) => format!(r#","note":"{}""#, "n".repeat(room)),
                None => " ".repeat(size - json.len() - 1),
            };
        }
        let bytes = (json + "}").into_bytes();
        let mut orders = Self { body, bytes };
        orders.payload(0);
        orders
    }

    /// The size of each payload in bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn payload(&mut self, number: usize) -> &[u8] {
        let order = Order::numbered(number);
        let bytes = &mut self.bytes;
        match self.body {
            Body::Small | Body::Text(_) | Body::Nested(_) => {
                let mut id = order.id;
                for digit in bytes[ID_DIGITS].iter_mut().rev() {
                    *digit = b'0' + (id % 10) as u8;
                    id /= 10;
                }
            }
            Body::MessagePack => *bytes = rmp_serde::to_vec_named(&order).expect("plain data"),
            Body::Cbor => {
                bytes.clear();
                ciborium::into_writer(&order, &mut *bytes).expect("plain data");
            }
            Body::Protobuf => {
                let (id, quantity) = (order.id as u64, order.quantity);
                *bytes = ProtoOrder { id, quantity }.encode_to_vec();
            }
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_have_the_stated_size_and_number() {
        for (body, size) in [
            (Body::Small, 30),
            (Body::Text(32), 32),
            (Body::Text(128), 128),
            (Body::Nested(1024), 1024),
        ] {
            let mut orders = Orders::new(body);
            let order: Order = serde_json::from_slice(orders.payload(7_654_321)).unwrap();
            assert_eq!((order.number(), orders.size()), (7_654_321, size));
        }
    }
}
