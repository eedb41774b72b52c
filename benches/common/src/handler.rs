//! The work of a handler, the same for every contestant.

use std::hint::black_box;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::keys::{KeyOrder, scatter};
use crate::tally::Tally;
use crate::usage::{Usage, compute, peak_memory};
use crate::{Order, Source, Task, Work, job};

/// Marks a message that has not arrived yet. Not zero, so that the table's pages are resident
/// before the run and are not charged to the contestant.
const UNSEEN: i64 = i64::MIN;

const JITTER_MICROS: u64 = 2_000_000;

pub(crate) static RUN: LazyLock<Run> = LazyLock::new(Run::new);

pub(crate) struct Run {
    pub(crate) tally: Tally,
    /// For each retried message, in microseconds: first when it is due, then how late it came.
    pub(crate) retries: Vec<AtomicI64>,
    keys: Option<KeyOrder>,
    layer_calls: AtomicUsize,
    /// How long start-up took, and what was used while idle after it.
    pub(crate) idling: OnceLock<(Duration, Usage)>,
    pub(crate) first_call: OnceLock<Usage>,
    pub(crate) idle_memory: u64,
    epoch: Instant,
    work: Work,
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
            keys: // A ledger's balances are its check, and a table of its keys would count as its memory.
(job.keys.filter(|_| !job.tuning.ignores_keys && job.task != Task::Ledger)).map(KeyOrder::new),
            layer_calls: AtomicUsize::new(0),
            idling: OnceLock::new(),
            first_call: OnceLock::new(),
            idle_memory: peak_memory(),
            epoch: Instant::now(),
            work: job.work,
            open: AtomicBool::new(false),
            opened: Notify::new(),
        }
    }

    /// Says what is wrong, unless the contestant did all that its job asks.
    pub(crate) fn check(&self) -> Result<(), String> {
        self.tally.check()?;
        let layer_calls = self.layer_calls.load(Relaxed);
        if job().task == Task::Layer && layer_calls != job().messages {
            return Err(format!("the middleware saw {layer_calls} calls"));
        }
        self.keys.as_ref().map_or(Ok(()), KeyOrder::check)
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

/// Does the job's work on the order and ticks it off.
#[inline]
pub async fn handle(order: &Order) {
    let run = &*RUN;
    if !run.open.load(Acquire) {
        // Boxed, so that the rare path does not enlarge the future of every call.
        Box::pin(run.enter()).await;
    }
    let number = black_box(order).number();
    if let Some(keys) = &run.keys {
        keys.start(number);
    }
    match run.work {
        Work::Nothing => {}
        Work::Yield => tokio::task::yield_now().await,
        Work::Spawn => tokio::spawn(async {}).await.expect("it cannot fail"),
        // Boxed for the same reason.
        Work::Sleep(time) => Box::pin(tokio::time::sleep(time)).await,
        Work::Compute(time) => compute(time),
    }
    if let Some(keys) = &run.keys {
        keys.finish(number);
    }
    run.tally.mark(number);
}

/// Handles the orders one after another.
#[inline]
pub async fn handle_all(orders: &[Order]) {
    for order in orders {
        handle(order).await;
    }
}

/// Handles the order and returns its reply: a small order with the same number.
#[inline]
pub async fn answer(order: &Order) -> Order {
    handle(order).await;
    Order::numbered(order.number())
}

/// The work of the middleware.
#[inline]
pub fn count_layer_call() {
    RUN.layer_calls.fetch_add(1, Relaxed);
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
            let mut delay = job().retry_delay;
            if job().task == Task::Jitter {
                delay += Duration::from_micros(scatter(number) % JITTER_MICROS);
            }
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
