//! What the supervisor is given.

use std::{rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    Tasks,
    broker::{DeadLetterStore, Feed, Membership, Parameters},
    publish::Router,
};
use futures_util::future::LocalBoxFuture;

use super::{control::StopError, threads::Threads};
use crate::{
    consumer::ErasedHandler,
    settings::Settings,
    subscription::{CopyStore, Observer, ReplyRoute},
};

/// A handler and its open subscription.
pub struct Mounted {
    /// All but its end at the broker.
    pub spec: Spec,
    /// Its end at the broker.
    pub feed: Box<dyn Feed>,
    /// Where its dead letters go.
    pub letters: Rc<dyn DeadLetterStore>,
    /// Its place among the replicas, if its feed needs an owner.
    pub membership: Option<Membership>,
    /// Whether health, events and controls show it. A replay is not listed, as it has the name of
    /// the subscription whose letters it runs.
    pub is_listed: bool,
}

/// What holds for the whole app.
pub struct Config {
    /// Where consumers run.
    pub threads: Threads,
    /// How long a subscription that stops waits for its handlers.
    pub shutdown_timeout: Duration,
    /// Told of each attempt.
    pub observer: Option<Observer>,
    /// For health.
    pub tasks: Tasks,
    /// The last step of shutdown, once every feed is closed.
    pub cleanup: LocalBoxFuture<'static, Result<(), StopError>>,
}

/// A subscription, less its end at the broker.
#[derive(Clone)]
pub struct Spec {
    /// The app's name.
    pub app: Arc<str>,
    /// The app's.
    pub tasks: Tasks,
    /// Unique within the app.
    pub name: Arc<str>,
    /// What it reads, for people.
    pub source: Arc<str>,
    /// The JetStream stream that it reads, if any.
    pub stream: Option<String>,
    /// Those of its source.
    pub parameters: Parameters,
    /// How it runs.
    pub settings: Settings,
    /// Its handler.
    pub handler: Arc<dyn ErasedHandler>,
    /// Where its pending copies are saved.
    pub store: Option<Arc<dyn CopyStore>>,
    /// What its handler publishes with.
    pub router: Arc<Router>,
    /// Where its replies go.
    pub replies: ReplyRoute,
}
