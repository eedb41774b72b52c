//! How messages from any thread reach a broker's connection.

use std::{sync::Arc, time::Duration};

use futures_util::future::LocalBoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::destination::{Destination, Kind};
use crate::{Codec, Message};

/// Which sources and destinations a broker has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Core and JetStream.
    Nats,
    /// Pulsar.
    Pulsar,
    /// All of them.
    Memory,
}

impl Family {
    /// Its name in settings, spans and AsyncAPI.
    pub fn protocol(self) -> &'static str {
        match self {
            Self::Nats => "nats",
            Self::Pulsar => "pulsar",
            Self::Memory => "memory",
        }
    }
}

/// A message to send. Its subject is where it goes.
#[derive(Debug)]
pub struct Outgoing {
    /// The message.
    pub message: Message,
    /// On NATS, whether a stream must confirm that it has stored it.
    pub needs_stream: bool,
    /// Whether a caller or a broker waits for its receipt. Confirmations that nobody waits for may gather.
    pub is_awaited: bool,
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
    #[doc(hidden)]
    pub fn stored(sequence: u64, is_duplicate: bool) -> Self {
        Self {
            sequence: Some(sequence),
            is_duplicate,
        }
    }
}

/// What came of each message of a batch.
pub type Receipts = Vec<Result<Receipt, String>>;

/// A batch that has been sent. It resolves, in bounded time, once the broker has confirmed or
/// refused each message.
pub struct InFlight(pub LocalBoxFuture<'static, Receipts>);

/// A broker's sending side. It runs on the engine's thread, and checks every name that it sends.
pub trait Sender {
    /// Sends the messages in order, after those of earlier calls.
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight>;

    /// Whether messages to one destination are confirmed at about the same time, so that callers
    /// lose nothing by sharing a batch.
    fn confirms_together(&self) -> bool {
        false
    }

    /// Sends a request and waits for its answer, until it is dropped.
    fn request(&self, _request: Message) -> LocalBoxFuture<'static, Result<Message, String>> {
        Box::pin(async { Err("this broker has no request-reply".to_owned()) })
    }
}

/// Work for a [`Sender`].
pub enum Parcel {
    /// A message, and where its receipt goes.
    Publish(Outgoing, oneshot::Sender<Result<Receipt, String>>),
    /// Replies, and what to call on the engine's thread with their receipts.
    Replies(Vec<Outgoing>, Box<dyn FnOnce(Receipts) + Send>),
    /// A request, how long it may take, and where its answer goes.
    Request(Message, Duration, oneshot::Sender<Result<Message, String>>),
}

/// One of the app's brokers, as publishers see it.
#[derive(Clone)]
pub struct Post {
    /// As `name_broker` gave it.
    pub name: Option<String>,
    /// Its kind.
    pub family: Family,
    /// Its default format.
    pub codec: Codec,
    /// The way to its sender.
    pub parcels: mpsc::UnboundedSender<Parcel>,
}

/// A destination whose broker has been found.
#[derive(Clone, Debug)]
pub struct Address {
    /// The broker's place in the app.
    pub broker: usize,
    /// The subject or topic.
    pub name: Arc<str>,
    /// See [`Outgoing::needs_stream`].
    pub needs_stream: bool,
}

impl Address {
    /// Finds the broker for `destination`, preferring `home`.
    pub fn find(destination: &Destination, posts: &[Post], home: usize) -> Result<Self, String> {
        if let Some(fault) = &destination.fault {
            return Err(fault.clone());
        }
        let needed = match destination.kind {
            Kind::Bare => None,
            Kind::Subject | Kind::Stream => Some(Family::Nats),
            Kind::Topic => Some(Family::Pulsar),
        };
        let is_exact = |post: &Post| needed.is_none_or(|family| family == post.family);
        let serves = |post: &Post| is_exact(post) || post.family == Family::Memory;
        let broker = match &destination.broker {
            Some(name) => {
                let found = posts
                    .iter()
                    .position(|post| post.name.as_ref() == Some(name) && serves(post));
                found.ok_or_else(|| format!("the app has no broker of that kind named {name:?}"))?
            }
            None if posts.get(home).is_some_and(is_exact) => home,
            None => {
                let mut exact = (0..posts.len()).filter(|index| is_exact(&posts[*index]));
                match (exact.next(), exact.next()) {
                    (Some(only), None) => only,
                    (Some(_), Some(_)) => {
                        return Err(
                            "the app has several brokers of that kind; name one with `.on(..)`"
                                .into(),
                        );
                    }
                    (None, _) if posts.get(home).is_some_and(serves) => home,
                    (None, _) => {
                        return Err(
                            "the app has no broker of that kind; add one with `with_broker`".into(),
                        );
                    }
                }
            }
        };
        Ok(Self {
            broker,
            name: destination.name.clone(),
            needs_stream: destination.kind == Kind::Stream,
        })
    }
}
