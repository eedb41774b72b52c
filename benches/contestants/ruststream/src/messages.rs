//! The shared messages, wrapped so that they can have RustStream's traits.

use common::{Order, ProtoOrder};
use ruststream::prelude::*;
use serde::Serialize;

#[derive(Serialize)]
#[serde(transparent)]
pub struct Sent(pub Order);

impl OutgoingDestination for Sent {
    type Form = CallerName;
}

impl MessageHeaders for Sent {
    type Contract = NoHeaders;
}

pub struct Proto(pub ProtoOrder);

impl Deserialized for Proto {
    type Output<'a> = Self;
    type Error = prost::DecodeError;

    fn from_payload(bytes: &[u8]) -> Result<Self, Self::Error> {
        prost::Message::decode(bytes).map(Self)
    }
}

impl Input for Proto {
    type Axis = SoloDeserialized<Self>;
}
