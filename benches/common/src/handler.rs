//! The work of a handler, the same for every contestant.

use std::hint::black_box;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::tally::Tally;
use crate::usage::{Usage, peak_memory};
use crate::{Order, Source, job};

/// Marks a message that has not arrived yet. Not zero, so that the table's pages are resident
/// before the run and are not charged to the contestant.
const UNSEEN: i64 = i64::MIN;

pub(crate) static RUN: LazyLock<Run> = LazyLock::new(Run::new);

pub(crate) struct Run {
    pub(crate) tally: Tally,
    /// For each retried message, in microseconds: first when it is due, then how late it came.
    pub(crate) retries: Vec<AtomicI64>,
    pub(crate) first_call: OnceLock<Usage>,
    pub(crate) idle_memory: u64,
    epoch: Instant,
    yields: bool,
    /// While false, calls take the slow way through [`Run::enter`].
    open: AtomicBool,
    opened: Notify,
}

impl Run {
    fn new() -> Self {
        let job = job();
        let retried = if job.source == Source::CoreRetries {
            job.messages
        } else {
            0
        };
        Self {
            tally: Tally::new(job.messages),
            retries: (0..retried).map(|_| AtomicI64::new(UNSEEN)).collect(),
            first_call: OnceLock::new(),
            idle_memory: peak_memory(),
            epoch: Instant::now(),
            yields: job.yields,
            open: AtomicBool::new(false),
            opened: Notify::new(),
        }
    }

    pub(crate) fn close_gate(&self) {
        self.open.store(false, Release);
    }

    pub(crate) fn open_gate(&self) {
        self.open.store(true, Release);
        self.opened.notify_waiters();
    }

    /// In memory, waits until the backlog is complete. On a broker, starts the clock.
    async fn enter(&self) {
        if job().source != Source::Memory {
            self.first_call.get_or_init(Usage::now);
            return self.open_gate();
        }
        let opened = self.opened.notified();
        if !self.open.load(Acquire) {
            opened.await;
        }
    }
}

/// Looks at the order and ticks it off.
#[inline]
pub async fn handle(order: &Order) {
    let run = &*RUN;
    if !run.open.load(Acquire) {
        // Boxed, so that the rare path does not enlarge the future of every call.
        Box::pin(run.enter()).await;
    }
    if run.yields {
        tokio::task::yield_now().await;
    }
    run.tally.mark(black_box(order).number());
}

/// Returns a delay to retry after when the order first comes, and ticks it off when it is back.
#[inline]
pub fn handle_retry(order: &Order) -> Option<Duration> {
    let run = &*RUN;
    run.first_call.get_or_init(Usage::now);
    let number = black_box(order).number();
    let now = run.epoch.elapsed().as_micros() as i64;
    let time = &run.retries[number];
    match time.load(Relaxed) {
        UNSEEN => {
            let delay = job().retry_delay;
            time.store(now + delay.as_micros() as i64, Relaxed);
            Some(delay)
        }
        due => {
            time.store(now - due, Relaxed);
            run.tally.mark(number);
            None
        }
    }
}
