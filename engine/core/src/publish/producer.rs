//! How messages from any thread reach a broker's connection.

use std::{sync::Arc, time::Duration};

use futures_util::future::LocalBoxFuture;
use tokio::sync::{mpsc, oneshot};

use crate::{BrokerError, Codec, Message};

/// A message to send. Its subject is where it goes.
#[derive(Debug)]
pub struct Outgoing {
    /// The message.
    pub message: Message,
    /// Its broker's place in the app.
    pub broker: usize,
    /// On NATS, whether a stream must confirm that it has stored it.
    pub needs_stream: bool,
    /// Whether a caller or a broker waits for its receipt. Confirmations that nobody waits for may gather.
    pub is_awaited: bool,
    /// Whether it is a handler's reply, whose input runs again if it fails.
    pub is_reply: bool,
    /// How long the broker holds it back.
    pub delay: Option<Duration>,
}

/// What a broker says of a message that it has taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Its sequence, if a JetStream stream stored it.
    pub sequence: Option<u64>,
    /// Whether that stream already had a message of its id, and so kept that one instead.
    pub is_duplicate: bool,
}

impl Receipt {
    /// The receipt of a stream.
    pub fn stored(sequence: u64, is_duplicate: bool) -> Self {
        Self {
            sequence: Some(sequence),
            is_duplicate,
        }
    }
}

/// What came of each message of a batch.
pub type Receipts = Vec<Result<Receipt, BrokerError>>;

/// A batch that has been sent. It resolves once the broker has confirmed or refused each message.
/// That takes bounded time, unless the producer names a [hindrance](Producer::hindrances).
pub struct InFlight(pub LocalBoxFuture<'static, Receipts>);

/// Says why the messages for a destination wait, if they do.
pub type Hindrances = Arc<dyn Fn(&str) -> Option<String> + Send + Sync>;

/// Refuses a message that could never be sent, without sending it.
pub type Precheck = Arc<dyn Fn(&Outgoing) -> Result<(), BrokerError> + Send + Sync>;

/// A connection's sending side. It runs on the engine's thread, and checks every name that it sends.
pub trait Producer {
    /// Sends the messages in order, after those of earlier calls.
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight>;

    /// Whether messages to one destination are confirmed at about the same time, so that callers
    /// lose nothing by sharing a batch.
    fn confirms_together(&self) -> bool {
        false
    }

    /// For health, from a producer that waits out back-pressure or an outage. Such a one gives up
    /// on the messages of an [`InFlight`] that is dropped.
    fn hindrances(&self) -> Option<Hindrances> {
        None
    }

    /// For messages that are kept before they are sent, when it would be too late to refuse them.
    fn precheck(&self) -> Option<Precheck> {
        None
    }

    /// Whether what is sent to a bare `name` must be confirmed by a stream, since one stores it.
    fn is_stored(&self, _name: Arc<str>) -> LocalBoxFuture<'static, Result<bool, BrokerError>> {
        Box::pin(async { Ok(false) })
    }

    /// Sends a request and waits for its answer, until it is dropped.
    fn request(&self, _request: Message) -> LocalBoxFuture<'static, Result<Message, BrokerError>> {
        Box::pin(async { Err(BrokerError::invalid("this broker has no request-reply")) })
    }
}

/// Work for a [`Producer`].
pub enum ProduceRequest {
    /// A message, and where its receipt goes.
    Publish(Outgoing, oneshot::Sender<Result<Receipt, BrokerError>>),
    /// Several, and where their receipts go.
    PublishAll(Vec<Outgoing>, oneshot::Sender<Receipts>),
    /// Replies, and what to call on the engine's thread with their receipts.
    Replies(Vec<Outgoing>, Box<dyn FnOnce(Receipts) + Send>),
    /// The question of [`Producer::is_stored`], and where its answer goes.
    IsStored(Arc<str>, oneshot::Sender<Result<bool, BrokerError>>),
    /// A request, how long it may take, and where its answer goes.
    Request(
        Message,
        Duration,
        oneshot::Sender<Result<Message, BrokerError>>,
    ),
}

/// One of the app's brokers, as publishers on any thread see it.
#[derive(Clone)]
pub struct ProducerHandle {
    /// As `name_broker` gave it.
    pub name: Option<String>,
    /// See [`Connect::protocol`](crate::broker::Connect::protocol).
    pub protocol: &'static str,
    /// See [`Connect::serves_any_protocol`](crate::broker::Connect::serves_any_protocol).
    pub serves_any_protocol: bool,
    /// Its default format.
    pub codec: Codec,
    /// The way to its [`Producer`].
    pub requests: mpsc::UnboundedSender<ProduceRequest>,
    /// See [`Producer::hindrances`].
    pub hindrances: Option<Hindrances>,
    /// See [`Producer::precheck`].
    pub precheck: Option<Precheck>,
}

impl ProducerHandle {
    /// Whether its messages have keys and schemas.
    pub(super) fn carries_details(&self) -> bool {
        self.protocol == "pulsar" || self.serves_any_protocol
    }
}
