//! The contract between the actors and a broker.
//!
//! A transport opens one [`Feed`] per subscription. The feed runs on the engine's own thread, where
//! no handler can block it, and talks to the actors through a [`Port`].

mod lot;
mod port;

use std::{num::NonZeroU64, rc::Rc, sync::Arc, time::Duration};

use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;

pub use self::{
    lot::Lot,
    port::{Backlog, BacklogGauge, Demand, Intake, Isolation, Port, TimeLeft},
};
use crate::{DeadLetter, History, Message, Outcome, Packed, settle::Abilities};

/// One subscription, open at its broker.
pub trait Feed {
    /// What the broker does for it.
    fn abilities(&self) -> Abilities;

    /// Where its dead letters and copies go.
    fn outlet(&self) -> Rc<dyn Outlet>;

    /// Delivers messages and carries out [`Order`]s, until [`Order::Close`].
    ///
    /// It recovers from every broker fault by itself, and [reports](Intake::report) them meanwhile.
    fn run(self: Box<Self>, port: Port) -> LocalBoxFuture<'static, ()>;
}

/// The publishing that a subscription needs. An error is a sentence for health; the caller keeps
/// what it sent and tries again.
pub trait Outlet {
    /// Returns `Ok` only once something durable has confirmed that it holds the letter.
    fn store_letter<'a>(&'a self, letter: &'a DeadLetter)
    -> LocalBoxFuture<'a, Result<(), String>>;

    /// Publishes retry copies, and returns `Ok` once the broker has them. Only called on a feed
    /// that does not [keep](Abilities::keeps) messages. The caller then runs them itself, so no
    /// feed may deliver them.
    fn publish_copies<'a>(
        &'a self,
        _copies: &'a [&Packed],
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        Box::pin(async { Err("this broker takes no retry copies".to_owned()) })
    }

    /// Offers pending copies, each with the time it has left, to another replica, and says what
    /// became of each. The list ends early once no replica takes any more.
    fn offer_copies<'a>(
        &'a self,
        _copies: &'a [(Duration, Packed)],
    ) -> LocalBoxFuture<'a, Vec<Taken>> {
        Box::pin(async { Vec::new() })
    }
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

/// One delivery of a message to a subscription.
// A feed that keeps messages gets each back in exactly one `Settlement`, or, if it is local and
// done with, in `Demand::finished`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The message as the broker delivered it.
    pub message: Arc<Message>,
    /// Which delivery of it this is, from 1.
    pub attempt: u32,
    /// How the feed recognises this delivery, or for a Core copy the store does.
    #[doc(hidden)]
    pub receipt: u64,
    /// Whether it is a Core copy, whose message the engine has accepted once already.
    #[doc(hidden)]
    pub is_copy: bool,
    /// Set when the feed already knows that no handler can take it.
    #[doc(hidden)]
    pub defect: Option<Box<Outcome>>,
    /// What its earlier attempts came to. The engine adds to it before each retry, and the feed
    /// gives it to the next delivery of the message. With `max_failures` the feed also keeps it at
    /// the broker, for other replicas and later runs.
    #[doc(hidden)]
    pub history: Option<Box<History>>,
    /// The hash of its key, where the subscription keeps keys in order.
    #[doc(hidden)]
    pub key: Option<NonZeroU64>,
    /// When it entered the mailbox, in nanoseconds of the mailbox's clock.
    #[doc(hidden)]
    pub arrived: u64,
    /// What it counts for in a mailbox that is bounded by bytes.
    #[doc(hidden)]
    pub weight: usize,
    /// It was in a batch that crashed, and now runs by itself to find the culprit.
    #[doc(hidden)]
    pub is_alone: bool,
    /// Its message was made on this side of the mailbox, from a [`Lot`]'s bytes.
    #[doc(hidden)]
    pub is_local: bool,
}

impl Delivery {
    #[doc(hidden)]
    #[inline]
    pub fn new(message: impl Into<Arc<Message>>, receipt: u64, attempt: u32) -> Self {
        Self {
            message: message.into(),
            attempt,
            receipt,
            is_copy: false,
            defect: None,
            history: None,
            key: None,
            arrived: 0,
            weight: 0,
            is_alone: false,
            is_local: false,
        }
    }

    #[doc(hidden)]
    pub fn of_copy(copy: &Packed, receipt: u64) -> Self {
        let (message, history) = copy.unpack_with_history();
        Self {
            is_copy: true,
            history,
            ..Self::new(message, receipt, copy.retries().saturating_add(1))
        }
    }

    /// How many of the earlier attempts are known to have failed.
    pub fn failures(&self) -> u32 {
        self.history.as_ref().map_or(0, |it| it.failures)
    }
}

/// The end of a [`Delivery`].
#[derive(Debug)]
pub struct Settlement {
    /// The delivery, handed back so that its memory is freed by the thread that allocated it.
    pub delivery: Delivery,
    /// What to tell the broker.
    pub verdict: Verdict,
}

/// What a broker is told about a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It was handled.
    Ack,
    /// It was dropped on purpose, or its dead letter is stored.
    Terminate,
    /// Deliver it again after this delay, as the next attempt.
    Retry(Duration),
    /// Leave it unsettled for this long, then have the broker deliver it again, to any replica.
    Redeliver(Duration),
    /// No handler finished with it. Let any replica have it, as soon as possible.
    HandBack,
}

/// What the actors ask of a feed.
#[derive(Debug)]
pub enum Order {
    /// Tell the broker, in this order.
    Settle(Vec<Settlement>),
    /// [`Port::room`] or [`Port::is_paused`] may have changed.
    Recheck,
    /// Take no more messages. Answer, or drop the sender, once those on their way are
    /// delivered, and within a second and a half.
    StopIntake(oneshot::Sender<()>),
    /// Make sure that the broker has every settlement, give back what is still held, and return.
    Close,
}

/// A part of a subscription that can be in trouble. Each has at most one cause at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    /// The broker cannot be reached.
    Connection,
    /// The broker is there, and does not serve the subscription.
    Subscription,
    /// The broker's permissions deny something.
    Permission,
    /// The broker serves the subscription, but something holds messages up.
    Flow,
    /// A call blocks its thread, or none has ended for a long time.
    Stall,
    /// Threads were replaced, and are still blocked.
    Threads,
    /// One of the engine's actors keeps dying.
    Restarts,
    /// A message keeps failing.
    Failures,
    /// The mailbox is full and drops messages.
    Overflow,
    /// The broker has dropped messages that were not handled.
    Retention,
    /// A connection ended lately, and took messages with it that the broker does not keep.
    Interruption,
    /// Dead letters cannot be stored.
    DeadLetters,
    /// Notes on messages cannot be kept at the broker.
    Notes,
    /// Retry copies cannot be published.
    Copies,
    /// Pending retries cannot be saved.
    StateFolder,
    /// The circuit breaker is open.
    Breaker,
    /// The host's actor that handles the messages has stopped.
    Target,
    /// Replies cannot be published.
    Replies,
    /// The crash budget is spent.
    Budget,
    /// Calls run far longer than usual, and hold up most workers or a key.
    Hung,
    /// Messages are parked behind one that has long been retried.
    HeldKey,
    /// Work waits and nothing finishes, for no known cause.
    Standstill,
    /// The backlog grows, or is long and does not shrink.
    Behind,
}
