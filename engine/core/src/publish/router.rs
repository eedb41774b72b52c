//! From a value and a destination to a request for the right broker's producer.

use std::sync::{Arc, OnceLock};

use super::{Address, Destination, Outgoing, ProduceRequest, ProducerHandle};
use crate::{BrokerError, Codec, Encode, Message};

/// Sees a message before it is sent, with the message whose handler sends it, and may change or
/// refuse it.
pub type Interceptor =
    Arc<dyn Fn(&mut Message, Option<&Message>) -> Result<(), String> + Send + Sync>;

/// The app's brokers and its own middleware, known once it has connected.
pub type Producers = Arc<OnceLock<(Vec<ProducerHandle>, Interceptor)>>;

/// The engine's side of a [`Publisher`](super::Publisher).
#[derive(Default)]
pub struct Router {
    /// Where it can send.
    pub producers: Producers,
    /// The broker of a bare destination.
    pub home: usize,
    /// A mount's own, for its own broker.
    pub codec: Option<Codec>,
    /// A mount's own, which includes the app's.
    pub interceptor: Option<Interceptor>,
}

/// The error for what is sent after shutdown.
pub fn stopped() -> BrokerError {
    BrokerError::unavailable("the app has stopped")
}

impl Router {
    /// The broker and name that `destination` stands for here.
    pub fn find(&self, destination: &Destination) -> Result<Address, BrokerError> {
        Address::find(destination, &self.connected()?.0, self.home)
    }

    /// Encodes `value` in the format for `address`.
    pub fn draft(
        &self,
        address: &Address,
        value: &(impl Encode + ?Sized),
    ) -> Result<Outgoing, BrokerError> {
        let codec = self.codec(address.broker)?;
        let (payload, schema) = match &address.schema {
            Some(schema) => (value.encode_as(schema, codec), Some(schema.clone())),
            None => (value.encode(codec), value.writer_schema()),
        };
        let mut message =
            Message::new(address.name.clone(), payload.map_err(BrokerError::invalid)?);
        if schema.is_some() && self.connected()?.0[address.broker].carries_details() {
            message.details_mut().schema = schema;
        }
        Ok(Outgoing {
            message,
            broker: address.broker,
            is_reply: false,
            needs_stream: address.needs_stream,
            is_awaited: false,
            delay: None,
        })
    }

    /// Why the messages for `name` at the broker at this place wait, if they do.
    pub fn hindrance(&self, broker: usize, name: &str) -> Option<String> {
        self.broker(broker).ok()?.hindrances.as_ref()?(name)
    }

    /// A name for [`Outgoing::broker`] that outlasts a change in the order of `with_broker`: the one
    /// from `name_broker`, or else its protocol, with `#2` and so on for later ones of a kind.
    pub fn broker_name(&self, place: usize) -> Result<String, BrokerError> {
        let own = name(self.broker(place)?);
        let earlier = &self.connected()?.0[..place];
        Ok(match earlier.iter().filter(|it| name(it) == own).count() {
            0 => own.to_owned(),
            earlier => format!("{own}#{}", earlier + 1),
        })
    }

    /// The reverse of [`broker_name`](Self::broker_name).
    pub fn broker_place(&self, name: &str) -> Result<usize, BrokerError> {
        (0..self.connected()?.0.len())
            .find(|place| self.broker_name(*place).is_ok_and(|it| it == name))
            .ok_or_else(|| BrokerError::invalid(format!("the app has no broker named {name:?}")))
    }

    fn broker(&self, place: usize) -> Result<&ProducerHandle, BrokerError> {
        let broker = self.connected()?.0.get(place);
        broker.ok_or_else(|| BrokerError::invalid("the app no longer has its broker"))
    }

    /// Lets the middleware see a message.
    pub fn intercept(
        &self,
        message: &mut Message,
        cause: Option<&Message>,
    ) -> Result<(), BrokerError> {
        let interceptor = self.interceptor.as_ref().unwrap_or(&self.connected()?.1);
        interceptor(message, cause).map_err(BrokerError::invalid)
    }

    /// Queues a request for the producer of the broker at this place in the app.
    pub fn send(&self, broker: usize, request: ProduceRequest) -> Result<(), BrokerError> {
        self.broker(broker)?
            .requests
            .send(request)
            .map_err(|_| stopped())
    }

    /// Whether a stream of the broker at this place in the app stores a bare `name`.
    pub async fn is_stored(&self, broker: usize, name: Arc<str>) -> Result<bool, BrokerError> {
        let (answer, answered) = tokio::sync::oneshot::channel();
        self.send(broker, ProduceRequest::IsStored(name, answer))?;
        answered.await.map_err(|_| stopped())?
    }

    pub(super) fn codec(&self, broker: usize) -> Result<&Codec, BrokerError> {
        let own = self.codec.as_ref().filter(|_| broker == self.home);
        Ok(own.unwrap_or(&self.connected()?.0[broker].codec))
    }

    pub(super) fn connected(&self) -> Result<&(Vec<ProducerHandle>, Interceptor), BrokerError> {
        (self.producers.get()).ok_or_else(|| BrokerError::unavailable("the app has not started"))
    }
}

fn name(broker: &ProducerHandle) -> &str {
    broker.name.as_deref().unwrap_or(broker.protocol)
}
