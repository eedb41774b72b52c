//! Keeps the client from parsing a flood of headers before the feed can count or drop any.
//!
//! The client's task reads until the socket is empty or tokio's budget is spent, which can be a
//! hundred large messages, and parsed headers take twenty times their size. It has no setting for
//! this. But it wakes the feed from within that task, so the waker can spend the budget.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use async_nats::{Client, Message, Statistics, Subscriber};
use futures_util::{StreamExt, task::AtomicWaker};
use tokio::task::coop::{has_budget_remaining, poll_proceed};

/// A burst ends at its first message if the client has read this much to get it.
const LARGE: u64 = 128 << 10;
/// So do this many bursts after a message with large headers.
const SHORT_BURSTS: u32 = 64;
/// Above any budget. Outside a task there is none to run out.
const MAX_BUDGET: usize = 256;

pub(super) struct Bursts {
    shared: Arc<Shared>,
    waker: Waker,
    short_bursts: u32,
}

struct Shared {
    feed: AtomicWaker,
    statistics: Arc<Statistics>,
    /// The connection's count of bytes from which the client must yield.
    yields_from: AtomicU64,
}

impl Bursts {
    pub(super) fn new(client: &Client) -> Self {
        let shared = Arc::new(Shared {
            feed: AtomicWaker::new(),
            statistics: client.statistics(),
            yields_from: AtomicU64::new(0),
        });
        Self {
            waker: shared.clone().into(),
            shared,
            short_bursts: 0,
        }
    }

    /// The first message of the next burst.
    pub(super) async fn first(&self, subscriber: Option<&mut Subscriber>) -> Option<Message> {
        let subscriber = subscriber?;
        poll_fn(|cx| {
            self.shared.feed.register(cx.waker());
            subscriber.poll_next_unpin(&mut Context::from_waker(&self.waker))
        })
        .await
    }

    /// Call it for a message with large headers, since more may follow.
    pub(super) fn shorten(&mut self) {
        self.short_bursts = SHORT_BURSTS;
    }

    /// Call it after each burst.
    pub(super) fn end(&mut self) {
        let from = match self.short_bursts {
            0 => self.shared.statistics.in_bytes.load(Relaxed) + LARGE,
            _ => 0,
        };
        self.short_bursts = self.short_bursts.saturating_sub(1);
        self.shared.yields_from.store(from, Relaxed);
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.feed.wake();
        if self.statistics.in_bytes.load(Relaxed) < self.yields_from.load(Relaxed) {
            return;
        }
        for _ in (0..MAX_BUDGET).take_while(|_| has_budget_remaining()) {
            if let Poll::Ready(unit) = poll_proceed(&mut Context::from_waker(Waker::noop())) {
                unit.made_progress();
            }
        }
    }
}
