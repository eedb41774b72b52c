use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use callboard::{Source, Subscriber, prelude::*};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use crate::{eventually, ms};

/// A message that tells [`Scripted`] what to do on each attempt. The last step repeats.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    #[serde(default)]
    pub steps: Vec<Step>,
}

/// Times are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Ack,
    RetryAfter(u64),
    RetryNever,
    Retry,
    Fail,
    Reject,
    Drop,
    Panic,
    PanicLater,
    /// Never returns.
    Hang,
    /// Acknowledges after this long.
    Sleep(u64),
    /// Acknowledges after blocking its thread this long.
    Block(u64),
    /// Acknowledges once the gate is open.
    Gate,
    /// The same, blocking its thread.
    BlockAtGate,
    /// Acknowledges once shutdown begins.
    AwaitStop,
    /// Kills the process.
    Abort,
}

impl Job {
    /// The payload of a job.
    pub fn bytes(id: u64, steps: &[Step]) -> Bytes {
        serde_json::to_vec(&Self {
            id,
            steps: steps.to_vec(),
        })
        .unwrap()
        .into()
    }
}

/// One call, noted as it began.
#[derive(Clone, Debug)]
pub struct Seen {
    pub id: u64,
    pub attempt: u32,
    pub message: callboard::Message,
    pub at: Instant,
}

/// A handler that does what its [`Job`] says. Clones share their notes and their gate.
#[derive(Clone, Default)]
pub struct Scripted {
    seen: Arc<Mutex<Vec<Seen>>>,
    gate: watch::Sender<bool>,
}

impl Scripted {
    pub fn on(&self, source: impl Into<Source>) -> Subscriber<Self, Job> {
        subscriber(source, self.clone()).name("jobs").build()
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }

    pub fn count(&self) -> usize {
        self.seen.lock().len()
    }

    pub fn ids(&self) -> Vec<u64> {
        self.seen.lock().iter().map(|seen| seen.id).collect()
    }

    /// The id and attempt of each call.
    pub fn calls(&self) -> Vec<(u64, u32)> {
        self.seen
            .lock()
            .iter()
            .map(|seen| (seen.id, seen.attempt))
            .collect()
    }

    pub fn open_gate(&self) {
        self.gate.send_replace(true);
    }

    /// Waits until at least `count` calls have begun.
    pub async fn wait_for(&self, count: usize) -> Vec<Seen> {
        eventually(async || match self.count() {
            calls if calls >= count => Ok(self.seen()),
            calls => Err(format!(
                "{calls} of {count} calls; the first: {:?}",
                self.calls().chunks(50).next()
            )),
        })
        .await
    }
}

impl Handle<Job> for Scripted {
    async fn handle(&self, job: &Job, _: &(), ctx: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        let attempt = ctx.attempt();
        self.seen.lock().push(Seen {
            id: job.id,
            attempt,
            message: ctx.message().clone(),
            at: Instant::now(),
        });
        let step = job.steps.get(attempt as usize - 1).or(job.steps.last());
        match *step.unwrap_or(&Step::Ack) {
            Step::Ack => {}
            Step::RetryAfter(delay) => return Err(HandlerOutcome::retry_after(ms(delay))),
            Step::RetryNever => return Err(HandlerOutcome::retry_after(Duration::MAX)),
            Step::Retry => return Err(HandlerOutcome::retry()),
            Step::Fail => return Err(HandlerOutcome::fail("scripted failure")),
            Step::Reject => return Err(HandlerOutcome::reject("scripted rejection")),
            Step::Drop => return Err(HandlerOutcome::drop()),
            Step::Panic => panic!("scripted panic"),
            Step::PanicLater => {
                tokio::task::yield_now().await;
                panic!("scripted panic");
            }
            Step::Hang => std::future::pending().await,
            Step::Sleep(time) => tokio::time::sleep(ms(time)).await,
            Step::Block(time) => std::thread::sleep(ms(time)),
            Step::Gate => drop(self.gate.subscribe().wait_for(|open| *open).await),
            Step::BlockAtGate => {
                while !*self.gate.borrow() {
                    std::thread::sleep(ms(2));
                }
            }
            Step::Abort => std::process::abort(),
            Step::AwaitStop => ctx.stopping().await,
        }
        Ok(())
    }
}
