//! Retries on a broker that keeps no messages, where each is a copy that the engine holds.

use std::{sync::Arc, time::Duration};

use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use super::BrokerFuture;
use crate::Packed;

/// Sends one subscription's retry copies.
pub trait CopyPublisher {
    /// Returns `Ok` once the broker has them. The engine then runs them itself, so no feed may
    /// deliver them.
    fn publish<'a>(&'a self, copies: &'a [&Packed]) -> BrokerFuture<'a, ()>;

    /// Offers pending copies, each with the time it has left, to another replica, and says what
    /// became of each. The list ends early once no replica takes any more.
    fn offer<'a>(&'a self, _copies: &'a [(Duration, Packed)]) -> LocalBoxFuture<'a, Vec<Taken>> {
        Box::pin(async { Vec::new() })
    }

    /// The subscription that runs the retries, if that is another.
    fn retry_handler(&self) -> Option<Arc<str>> {
        None
    }

    /// What pending copies are saved under in the state folder. With `None` they are not saved
    /// there, and the broker must take every [`offer`](Self::offer).
    fn broker(&self) -> Option<Arc<dyn KnownBroker>>;
}

/// Whether another replica holds a copy that it was offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    /// None has said so.
    No,
    /// One does, and cannot save it.
    InMemory,
    /// One has saved it.
    Saved,
}

/// A broker, as it is described beside what the state folder holds for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// As in `nats://a:4222,b:4222`.
    pub address: String,
    /// The ids that its servers had. Format 1 has none.
    pub servers: Vec<String>,
}

/// Recognises the connected broker, so that what was saved for one never goes to another.
pub trait KnownBroker: Send + Sync {
    /// Its description as of now.
    fn origin(&self) -> Origin;

    /// Whether `origin` describes it. It never waits: with `None`, ask again.
    fn is(&self, origin: &Origin) -> Option<bool>;
}
