//! The numbered JSON messages.

use serde::{Deserialize, Serialize};

/// Ids start here so that all have nine digits, and every message of a run has the same size.
const FIRST_ID: usize = 100_000_000;
const ID_DIGITS: std::ops::Range<usize> = 6..15;

/// What every handler receives.
#[derive(Debug, Deserialize)]
pub struct Order {
    pub id: usize,
    pub quantity: u32,
    #[serde(default)]
    pub note: String,
    #[serde(default)]
    pub lines: Vec<Line>,
}

#[derive(Debug, Deserialize)]
pub struct Line {
    pub sku: String,
    pub quantity: u32,
    pub cents: u64,
}

impl Order {
    /// The message's place in its run, from 0.
    #[inline]
    pub fn number(&self) -> usize {
        self.id - FIRST_ID
    }
}

/// The shape of a run's messages.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Body {
    /// Two numbers: 30 bytes.
    Small,
    /// This many bytes, most of them one string: cheap to decode, so the transport shows.
    Text(usize),
    /// This many bytes, most of them nested objects: the decoder shows.
    Nested(usize),
}

/// Writes payloads by renumbering one, so that producing takes little CPU from the consumer.
#[derive(Debug)]
pub struct Orders(Vec<u8>);

impl Orders {
    pub fn new(body: Body) -> Self {
        let mut json = format!(r#"{{"id":{FIRST_ID},"quantity":37"#);
        if let Body::Nested(size) = body {
            let line = r#"{"sku":"chair-oak-natural-042","quantity":2,"cents":12900}"#;
            let lines = vec![line; (size - 64) / (line.len() + 1)].join(",");
            json += &format!(r#","lines":[{lines}]"#);
        }
        if let Body::Text(size) | Body::Nested(size) = body {
            let note = "n".repeat(size - json.len() - r#","note":""}"#.len());
            json += &format!(r#","note":"{note}""#);
        }
        Self((json + "}").into_bytes())
    }

    /// The size of each payload in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn payload(&mut self, number: usize) -> &[u8] {
        let mut id = FIRST_ID + number;
        for digit in self.0[ID_DIGITS].iter_mut().rev() {
            *digit = b'0' + (id % 10) as u8;
            id /= 10;
        }
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_have_the_stated_size_and_number() {
        for (body, size) in [
            (Body::Small, 30),
            (Body::Text(128), 128),
            (Body::Nested(1024), 1024),
        ] {
            let mut orders = Orders::new(body);
            let order: Order = serde_json::from_slice(orders.payload(7_654_321)).unwrap();
            assert_eq!((order.number(), orders.size()), (7_654_321, size));
        }
    }
}
