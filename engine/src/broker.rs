//! What start-up needs from a broker.

use std::{rc::Rc, sync::Arc};

use callboard_actors::CopyStore;
pub(crate) use callboard_core::publish::Family;
use callboard_core::{
    publish::{Address, Sender},
    transport::Feed,
};
use futures_util::future::LocalBoxFuture;

use crate::{
    broker_wait::BrokerWait,
    check::{CheckReport, Depth},
    dead::{Lock, Shelf},
    mount::Plan,
    state::{KnownBroker, StateFolder},
};

/// Any broker that [`with_broker`](crate::Engine::with_broker) takes.
pub struct Broker(pub(crate) Box<dyn Transport>);

/// The running app, as its transports see it.
#[allow(dead_code, reason = "each broker is a feature")]
pub(crate) struct Identity {
    pub(crate) app: String,
    /// Tells this run from every other.
    pub(crate) instance: String,
    pub(crate) state: StateFolder,
    /// Whether pending Core retries outlive the process.
    pub(crate) keeps_copies: bool,
    pub(crate) wait: BrokerWait,
}

/// A broker that is not yet connected. Errors here are sentences for the start-up report.
pub(crate) trait Transport: Send {
    fn family(&self) -> Family;

    /// Where it is, without credentials.
    fn address(&self) -> String;

    /// The URL that it will connect to, if it goes by one.
    #[cfg(feature = "settings")]
    fn url_mut(&mut self) -> Option<&mut String> {
        None
    }

    /// Runs on the engine's thread, as everything after it does. It waits for a broker that is away
    /// as long as [`Identity::wait`] allows.
    fn connect(
        self: Box<Self>,
        identity: Rc<Identity>,
    ) -> LocalBoxFuture<'static, Result<Box<dyn Connection>, String>>;

    #[cfg(feature = "testing")]
    fn as_memory(&self) -> Option<&crate::MemoryBroker> {
        None
    }
}

pub(crate) trait Connection {
    /// What its pending copies are saved under, so that they are only ever published to the same
    /// broker. `None` if there is no point in saving them.
    fn known_broker(&self) -> Option<Arc<KnownBroker>> {
        None
    }

    /// Where pending copies go instead, if it has no such broker.
    fn copy_store(&self) -> Option<Arc<dyn CopyStore>> {
        None
    }

    /// What would keep `plan` from opening. It changes nothing at the broker.
    fn check<'a>(&'a self, _plan: &'a Plan) -> LocalBoxFuture<'a, Vec<String>> {
        Box::pin(async { Vec::new() })
    }

    /// What could go wrong with `plans`, and with the subscriptions' `replies` that come to this
    /// broker, beyond what [`check`](Self::check) finds. It changes nothing either.
    fn review<'a>(
        &'a self,
        _plans: &'a [Plan],
        _replies: &'a [(&str, &Address)],
        _depth: Depth,
    ) -> LocalBoxFuture<'a, CheckReport> {
        Box::pin(async { CheckReport::default() })
    }

    /// Subscribes. Whatever is published after this returns reaches the feed. `siblings` are all
    /// the plans on this broker.
    fn open<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> LocalBoxFuture<'a, Result<Box<dyn Feed>, String>>;

    /// Every store that may have dead letters of `plan`, always in the same order.
    fn shelves<'a>(
        &'a self,
        plan: &'a Plan,
    ) -> LocalBoxFuture<'a, Result<Vec<Box<dyn Shelf>>, String>>;

    /// A warning, if the app has letters here that belong to none of its `plans`.
    fn stray_letters<'a>(&'a self, _plans: &'a [&Plan]) -> LocalBoxFuture<'a, Option<String>> {
        Box::pin(async { None })
    }

    /// `None` if another process is replaying or purging the letters of `plan`.
    fn lock_letters<'a>(
        &'a self,
        _plan: &'a Plan,
    ) -> LocalBoxFuture<'a, Result<Option<Lock>, String>> {
        Box::pin(async { Ok(Some(Box::new(()) as _)) })
    }

    fn sender(&self) -> Rc<dyn Sender>;

    /// Whether a JetStream stream stores `destination`, where that can be known. An error says that
    /// nothing can be published there.
    fn is_streamed<'a>(
        &'a self,
        destination: &'a str,
    ) -> LocalBoxFuture<'a, Result<Option<bool>, String>>;

    /// Has a stream confirm what is sent to `destination`, should there be one after all.
    fn listen_for_stream(&self, _destination: &str, _is_likely: bool) {}

    /// Called last, once every feed has closed.
    fn close(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
