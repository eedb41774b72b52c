//! Keeps the client from parsing a flood of headers before the feed can count or drop any.
//!
//! The client's task reads until the socket is empty or tokio's budget is spent, which can be a
//! hundred large messages, and parsed headers take twenty times their size. It has no setting for
//! this. But it wakes the feed from within that task, so the waker can spend the budget.
//! The client writes only with what is left of it, so ordinary traffic is left alone.

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use async_nats::{Client, Message, Statistics, Subscriber};
use futures_util::{StreamExt, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::task::coop::{has_budget_remaining, poll_proceed};

use crate::connection::wire;

/// Tokio's, for one poll of a task. A read of the socket takes one.
const BUDGET: usize = 128;
/// What a short burst keeps of it.
const FEW_READS: usize = 12;
/// A burst ends at its first message if that may be this large.
const LARGE: usize = 128 << 10;
/// A burst is short after this long without a message, since anything may come then.
const QUIET: Duration = Duration::from_millis(10);
/// So are the next bursts after a message with more headers than this.
const MANY_HEADERS: usize = 32;
const NEXT_BURSTS: u32 = 64;

pub(crate) struct Bursts {
    shared: Arc<Shared>,
    waker: Waker,
    /// How many more bursts follow a message with many headers, and a large one of those.
    after_many: u32,
    after_large: u32,
}

struct Shared {
    feed: AtomicWaker,
    statistics: Arc<Statistics>,
    /// From which count of the connection's bytes the next burst is one read, and from when short.
    limits: Mutex<(u64, Instant)>,
}

impl Bursts {
    pub(crate) fn new(client: &Client) -> Self {
        let shared = Arc::new(Shared {
            feed: AtomicWaker::new(),
            statistics: client.statistics(),
            limits: Mutex::new((0, Instant::now())),
        });
        Self {
            waker: shared.clone().into(),
            shared,
            after_many: 0,
            after_large: 0,
        }
    }

    /// The first message of the next burst.
    pub(crate) async fn first(&self, subscriber: Option<&mut Subscriber>) -> Option<Message> {
        let subscriber = subscriber?;
        poll_fn(|cx| {
            self.shared.feed.register(cx.waker());
            subscriber.poll_next_unpin(&mut Context::from_waker(&self.waker))
        })
        .await
    }

    /// Call it for each message with headers. More like it may follow.
    #[inline]
    pub(crate) fn note(&mut self, message: &Message) {
        let bytes = message.length.saturating_sub(message.payload.len());
        if bytes > MANY_HEADERS * "a:\r\n".len()
            && wire::headers(message).nth(MANY_HEADERS).is_some()
        {
            self.after_many = NEXT_BURSTS;
            if bytes >= LARGE / 2 {
                self.after_large = NEXT_BURSTS;
            }
        }
    }

    /// Call it after each burst.
    pub(crate) fn end(&mut self) {
        let large = if self.after_large > 0 { 0 } else { LARGE };
        let quiet = if self.after_many > 0 {
            Duration::ZERO
        } else {
            QUIET
        };
        self.after_many = self.after_many.saturating_sub(1);
        self.after_large = self.after_large.saturating_sub(1);
        *self.shared.limits.lock() = (self.shared.bytes() + large as u64, Instant::now() + quiet);
    }
}

impl Shared {
    fn bytes(&self) -> u64 {
        self.statistics.in_bytes.load(Relaxed)
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.feed.wake();
        let (bytes, time) = *self.limits.lock();
        let spent = match () {
            () if self.bytes() >= bytes => BUDGET,
            () if Instant::now() >= time => BUDGET - FEW_READS,
            () => return,
        };
        for _ in (0..spent).take_while(|_| has_budget_remaining()) {
            if let Poll::Ready(unit) = poll_proceed(&mut Context::from_waker(Waker::noop())) {
                unit.made_progress();
            }
        }
    }
}
