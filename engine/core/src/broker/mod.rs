//! The public contract of a broker. NATS, Pulsar and the memory broker use nothing else.
//!
//! | Trait | Job |
//! |---|---|
//! | [`BrokerSource`] | What a subscription reads, and the checks that need no server |
//! | [`Connect`] | A broker's settings |
//! | [`Connection`] | Checks mounts, and opens the rest |
//! | [`Feed`] | One subscription: it delivers through a [`Dispatcher`], and settles |
//! | [`Producer`] | Replies and published messages |
//! | [`DeadLetterStore`] | One subscription's dead letters |
//! | [`NoteStore`] | Notes on single messages, for a broker whose messages cannot carry them |
//! | [`CopyPublisher`] | Retries, for a broker that keeps no messages |
//! | [`LogStore`] | What replicas share: leases, partitions' logs and the fleet's state |
//! | [`Seekable`] | A source that is read by offset, for partitions and entities |
//!
//! Everything after [`Connect::connect`] runs on the engine's thread, where no handler can block it.

mod admission;
mod check;
mod copies;
mod dead_letters;
mod deliveries;
mod dispatcher;
mod feed;
mod instance;
mod leases;
mod log;
mod notes;
mod parameters;
mod prefetch;
mod seekable;
mod signature;
mod source;
mod trial;
mod wait;

use std::{any::Any, rc::Rc};

use futures_util::future::LocalBoxFuture;

pub use self::{
    admission::{Admission, NoteUse, Step},
    check::{AT_ONCE, CheckReport, Depth, Findings, Problem},
    copies::{CopyPublisher, KnownBroker, Origin, Taken},
    dead_letters::{DeadLetterStore, Found, LetterCursor, Lock, SortedKeys},
    deliveries::Deliveries,
    dispatcher::{
        Backlog, BacklogGauge, Demand, Dispatcher, Intake, Isolation, PartitionHealth, TimeLeft,
    },
    feed::{Concern, Delivery, Feed, Instruction, Settlement, Verdict},
    instance::{AppInstance, LocalStore},
    leases::{Heartbeat, Leases, Membership, Tenure},
    log::{Heard, LogCursor, LogStore, LogWriter, Offset},
    notes::{NoteStore, Notes},
    parameters::Parameters,
    seekable::{Batch, Reader, Resume, Seekable},
    signature::Signature,
    source::{BrokerSource, Plan, Source, mistake},
    trial::{FATAL_RUNS, Trial},
    wait::BrokerWait,
};
use crate::{
    BrokerError,
    publish::{Address, Destination, Outgoing, Producer},
};

/// What a broker's asynchronous methods return.
pub type BrokerFuture<'a, T> = LocalBoxFuture<'a, Result<T, BrokerError>>;

/// Any broker that `with_broker` takes.
pub struct Broker(pub Box<dyn Connect>);

impl<T: Connect> From<T> for Broker {
    fn from(broker: T) -> Self {
        Self(Box::new(broker))
    }
}

/// A broker's settings, and the rules that need no connection.
pub trait Connect: Any + Send + Sync {
    /// Its name in settings, spans and AsyncAPI, in lower case.
    fn protocol(&self) -> &'static str;

    /// Whether it also takes the sources and destinations of other protocols.
    fn serves_any_protocol(&self) -> bool {
        false
    }

    /// Where it is, without credentials.
    fn address(&self) -> String;

    /// What a settings file or the environment may overwrite, by key, such as `url`.
    fn settings(&mut self) -> Vec<(&'static str, &mut String)> {
        Vec::new()
    }

    /// What the bare string `name` means as the source of `plan`, in the app named `app`.
    fn source(&self, name: &str, plan: &Plan, app: &str) -> Source;

    /// Refuses a message that the broker has no way to carry. Its producer does the same, and a
    /// test without a server gets the same answer from here.
    fn check_outgoing(&self, _outgoing: &Outgoing) -> Result<(), BrokerError> {
        Ok(())
    }

    /// Waits for a broker that is away as long as [`AppInstance::wait`] allows.
    fn connect(&self, instance: Rc<AppInstance>) -> BrokerFuture<'_, Box<dyn Connection>>;
}

/// A connected broker. It only gets plans whose sources have no [mistakes](BrokerSource::mistakes).
pub trait Connection {
    /// What would keep `plan` from opening. It changes nothing at the broker.
    fn check<'a>(&'a self, _plan: &'a Plan) -> LocalBoxFuture<'a, Vec<BrokerError>> {
        Box::pin(async { Vec::new() })
    }

    /// Checks a mount's `reply_to`, and says whether a stream must confirm each reply. `plans` are
    /// all those on this broker.
    fn check_reply_to<'a>(
        &'a self,
        destination: &'a Destination,
        plans: &'a [Plan],
    ) -> BrokerFuture<'a, bool>;

    /// What could go wrong with `plans`, and with the subscriptions' `replies` that come to this
    /// broker, beyond what the checks refuse. It changes nothing either.
    fn review<'a>(
        &'a self,
        _plans: &'a [Plan],
        _replies: &'a [(&str, &Address)],
        _depth: Depth,
    ) -> LocalBoxFuture<'a, CheckReport> {
        Box::pin(async { CheckReport::default() })
    }

    /// Whatever is published after this returns reaches the feed. `siblings` are all the plans on
    /// this broker, `plan` included.
    fn subscribe<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> BrokerFuture<'a, Box<dyn Feed>>;

    /// Opens the source of a `plan` whose position is [in a log](Plan::has_log), in place of
    /// [`subscribe`](Self::subscribe).
    fn seekable<'a>(
        &'a self,
        _plan: &'a Plan,
        _siblings: &'a [Plan],
    ) -> BrokerFuture<'a, Rc<dyn Seekable>> {
        Box::pin(async { Err(BrokerError::invalid("this broker has no partitions")) })
    }

    /// The [name](Seekable::name) and [partitions](Seekable::partitions) that `seekable` would give,
    /// found without changing anything. With them `check` compares a mount to its logs.
    fn peek<'a>(&'a self, _plan: &'a Plan) -> BrokerFuture<'a, Option<(String, Option<u32>)>> {
        Box::pin(async { Ok(None) })
    }

    /// The app's logs and channels, if the broker can keep any. Asking changes nothing there.
    fn logs(&self) -> Option<Rc<dyn LogStore>> {
        None
    }

    /// Its sending side.
    fn producer(&self) -> Rc<dyn Producer>;

    /// Where the dead letters of `plan` are kept. It need not be subscribed.
    fn dead_letters(&self, plan: &Plan) -> Rc<dyn DeadLetterStore>;

    /// A warning, if the app has letters here that belong to none of its `subscriptions`.
    fn stray_letters<'a>(
        &'a self,
        _subscriptions: &'a [&str],
    ) -> LocalBoxFuture<'a, Option<String>> {
        Box::pin(async { None })
    }

    /// Called once the app serves, for work of the connection's own. A check or a subcommand does not
    /// call it. Its troubles reach health through [`Tasks::watch`](crate::Tasks::watch).
    fn serve(&self, _tasks: &crate::Tasks) {}

    /// Called last, once every feed has closed.
    fn close(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
