//! Publishes the numbers in the background: in bursts, and at a steady rate between them.

use std::{sync::Arc, time::Duration};

use callboard_tests::ms;
use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::sleep};

use crate::publisher::Publisher;

/// Messages sent before their receipts are awaited.
const WINDOW: u64 = 500;
const TICK: Duration = ms(20);
/// The steady rate would take this many ticks to send as much as the last burst, so that the
/// messages outlast the slowest fault.
const TICKS: u64 = 1000;
/// A rate that the service outruns, so that it catches up after each fault.
const MAX_PER_TICK: u64 = 20;

#[derive(Default)]
struct State {
    /// The numbers below this go at full speed.
    burst_end: u64,
    /// How many follow on each tick. With none, the burst is the last.
    per_tick: u64,
    offered: u64,
    confirmed: u64,
    error: Option<String>,
}

pub struct Traffic {
    state: Arc<Mutex<State>>,
    task: JoinHandle<()>,
}

impl Traffic {
    pub fn start(publisher: Publisher) -> Self {
        let state = Arc::new(Mutex::new(State {
            per_tick: 1,
            ..State::default()
        }));
        let task = tokio::spawn(publish(publisher, state.clone()));
        Self { state, task }
    }

    /// Sends `count` messages at full speed, and then goes on steadily.
    pub fn burst(&self, count: u64) {
        let mut state = self.state.lock();
        state.burst_end = state.burst_end.max(state.offered) + count;
        state.per_tick = (count / TICKS).clamp(1, MAX_PER_TICK);
    }

    /// Sends what is missing from `total` at full speed, and ends.
    pub fn finish(&self, total: u64) {
        let mut state = self.state.lock();
        (state.burst_end, state.per_tick) = (total, 0);
    }

    pub fn is_finished(&self) -> bool {
        self.task.is_finished()
    }

    /// No number from this one up has been published yet.
    pub fn offered(&self) -> u64 {
        self.state.lock().offered
    }

    /// The broker has confirmed each number below this.
    pub fn confirmed(&self) -> u64 {
        self.state.lock().confirmed
    }

    /// Why the latest attempt failed, if it did.
    pub fn error(&self) -> Option<String> {
        self.state.lock().error.clone()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn publish(mut publisher: Publisher, state: Arc<Mutex<State>>) {
    loop {
        let (mut numbers, is_burst) = {
            let mut state = state.lock();
            let first = state.offered;
            let is_burst = first < state.burst_end;
            state.offered += match is_burst {
                true => WINDOW.min(state.burst_end - first),
                false => state.per_tick,
            };
            (Vec::from_iter(first..state.offered), is_burst)
        };
        let Some(&last) = numbers.last() else { return };
        while let Err(error) = publisher.send(&mut numbers).await {
            state.lock().error = Some(error);
            sleep(TICK).await;
        }
        {
            let mut state = state.lock();
            (state.confirmed, state.error) = (last + 1, None);
        }
        if !is_burst {
            sleep(TICK).await;
        }
    }
}
