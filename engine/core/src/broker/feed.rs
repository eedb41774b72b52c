//! One subscription at its broker, and what passes between it and the actors.

use std::{any::Any, num::NonZeroU64, rc::Rc, sync::Arc, time::Duration};

use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;

use super::{CopyPublisher, Dispatcher};
use crate::{History, MAX_DELAY, Message, Outcome, Packed, settle::Capabilities, since_epoch};

/// One subscription, open at its broker.
pub trait Feed {
    /// What the broker does for it.
    fn capabilities(&self) -> Capabilities;

    /// Where its retries go. A feed must have one unless the broker [keeps](Capabilities::keeps)
    /// its messages.
    fn copies(&self) -> Option<Rc<dyn CopyPublisher>> {
        None
    }

    /// Delivers messages and carries out [`Instruction`]s, until [`Instruction::Close`].
    ///
    /// It recovers from every broker fault by itself, and [reports](super::Intake::report) them meanwhile.
    fn run(self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()>;
}

/// One delivery of a message to a subscription.
// A feed that keeps messages gets each back in exactly one `Settlement`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The message as the broker delivered it.
    pub message: Arc<Message>,
    /// Which delivery of it this is, from 1.
    pub attempt: u32,
    /// How the feed recognises this delivery, or for a Core copy the store does.
    pub receipt: u64,
    /// Whether it is a Core copy, whose message the engine has accepted once already.
    pub is_copy: bool,
    /// Set when the feed already knows that no handler can take it.
    pub defect: Option<Box<Outcome>>,
    /// What its earlier attempts came to. The engine adds to it before each retry, and the feed
    /// gives it to the next delivery of the message. With `max_failures` the feed also keeps it at
    /// the broker, for other replicas and later runs.
    pub history: Option<Box<History>>,
    /// The hash of its key, where the subscription keeps keys in order. The mailbox sets it, unless
    /// the feed has.
    pub key: Option<NonZeroU64>,
    /// What the feed gives to the handler's arguments, such as the entity that it is for.
    pub attachment: Option<Arc<dyn Any + Send + Sync>>,
    /// Set by the mailbox: when it entered, in nanoseconds of the mailbox's clock.
    pub arrived: u64,
    /// Set by the mailbox: what it counts for where that is bounded by bytes.
    pub weight: usize,
    /// Set by the mailbox: it gets a call to itself, as after a crash of the batch that it was in.
    pub is_alone: bool,
    /// See [`Deliveries::push_small`].
    pub(super) was_bytes: bool,
}

impl Delivery {
    /// A delivery that the feed knows by `receipt`.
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
            attachment: None,
            arrived: 0,
            weight: 0,
            is_alone: false,
            was_bytes: false,
        }
    }

    /// The delivery of a retry copy.
    pub fn of_copy(copy: &Packed, receipt: u64) -> Self {
        let (message, history) = copy.unpack_with_history();
        Self {
            is_copy: true,
            history,
            ..Self::new(message, receipt, copy.retries().saturating_add(1))
        }
    }

    /// Whether the process has died during one of its calls, so that it may be the cause.
    pub fn is_suspect(&self) -> bool {
        self.defect.is_none() && self.history.as_ref().is_some_and(|it| it.deaths > 0)
    }

    /// Puts into its history that this attempt has asked for another after `delay`. Whoever gets the
    /// message sooner then only holds its key, and waits out the rest.
    pub fn note_wait(&mut self, delay: Duration) {
        let history = self.history.get_or_insert_default();
        if history.attempts < self.attempt {
            let due = (since_epoch() + delay.min(MAX_DELAY)).as_millis() as u64 + 1;
            (history.attempts, history.due) = (self.attempt, Some(due));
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
pub enum Instruction {
    /// Tell the broker, in this order. One that does not keep messages gets these only to free them.
    Settle(Vec<Settlement>),
    /// [`Dispatcher::room`] or [`Dispatcher::is_paused`] may have changed.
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
    /// The broker removes dead letters, or has done so.
    LetterRetention,
    /// Retries cannot wait at the broker, or it has removed some.
    RetryTopic,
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
    /// Replies wait for their broker.
    BackPressure,
    /// The broker does not keep a key's messages on one replica.
    KeyOrder,
    /// This replica cannot renew its lease, and so starts no call.
    Lease,
    /// A partition's log cannot be read or written.
    Log,
    /// What entities have committed cannot be published.
    Outputs,
    /// An entity's state cannot be read.
    State,
    /// Messages of a partition wait behind a long retry.
    WaitingKey,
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
