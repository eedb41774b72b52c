//! Starts and polls one consumer's workers, and decides when their outcomes are settled.

use std::{
    pin::{Pin, pin},
    rc::Rc,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use callboard_core::broker::Instruction;
use futures_util::future::LocalBoxFuture;
use tokio::{
    task::unconstrained,
    time::{Instant, Sleep, sleep, sleep_until},
};

use super::{context::WorkerContext, handler::ErasedHandler, workers::WorkerSet};
use crate::{
    mailbox::{Finished, Load, Step},
    messages::SupervisorLink,
};

/// From this much CPU a message, a second thread gains more than sharing the mailbox costs.
const HEAVY: Duration = Duration::from_micros(5);

pub(super) struct Scheduler {
    context: Rc<WorkerContext>,
    handler: Arc<dyn ErasedHandler>,
    pub(super) workers: WorkerSet,
    /// Ends a slice whose calls all wait, so that its outcomes do not wait with them.
    linger: Option<Pin<Box<Sleep>>>,
    /// For when a batch, a rate limit, a breaker or a key has waited long enough.
    alarm: Option<Pin<Box<Sleep>>>,
    /// Lets the thread's timers and sockets in between slices.
    yielding: Option<LocalBoxFuture<'static, ()>>,
    /// Time spent in calls in this slice. `None` while they could not be spread over threads anyway.
    busy: Option<Duration>,
    /// Whether messages may be waiting behind a slow call, which the end of a slice frees.
    has_runs: bool,
}

impl Scheduler {
    pub(super) fn new(
        context: Rc<WorkerContext>,
        handler: Arc<dyn ErasedHandler>,
        task: &Waker,
    ) -> Self {
        Self {
            context,
            handler,
            workers: WorkerSet::new(task.clone()),
            linger: None,
            alarm: None,
            yielding: None,
            busy: None,
            has_runs: false,
        }
    }

    /// Does what there is to do. If that ends the time slice, says how it was spent.
    #[inline]
    pub(super) fn run(&mut self) -> Option<Load> {
        let began = self.busy.map(|_| Instant::now());
        let mut is_drained = self.workers.poll_woken() && self.start_workers();
        if self.workers.resume_yielded(&self.context.slice) {
            is_drained = self.start_workers();
        }
        self.context.activity.leave();
        self.busy = self
            .busy
            .zip(began)
            .map(|(busy, began)| busy + began.elapsed());
        (is_drained || self.context.slice.is_over() || self.has_lingered())
            .then(|| self.load(is_drained))
    }

    fn load(&self, is_drained: bool) -> Load {
        let slice = &self.context.slice;
        match self.busy {
            _ if is_drained => Load::Light,
            Some(busy) if busy < HEAVY * slice.finished() as u32 => Load::Light,
            Some(busy) if slice.is_over() && busy >= slice.elapsed() * 3 / 4 => Load::Saturated,
            _ => Load::Moderate,
        }
    }

    /// Adds a worker whenever all of them wait and a message does too. Says whether no message is
    /// left that may start.
    fn start_workers(&mut self) -> bool {
        let WorkerContext {
            subscription,
            consumer,
            slice,
            ..
        } = &*self.context;
        while !slice.is_over() {
            match subscription
                .mailbox
                .next_step(*consumer, self.workers.own_waker())
            {
                Step::Call(call) => {
                    if self.workers.is_empty() && slice.finished() == 0 {
                        // The time that it was idle is no part of the slice.
                        slice.restart();
                    }
                    self.has_runs |= call.has_more();
                    self.workers.start(self.handler.clone().worker(
                        self.context.clone(),
                        call,
                        None,
                    ));
                }
                Step::FindKeys(messages) => self.context.find_keys(&messages),
                Step::Wait {
                    is_drained,
                    alarm,
                    needs_recheck,
                } => {
                    if needs_recheck {
                        subscription.feed.instruct(Instruction::Recheck);
                    }
                    self.alarm.take_if(|set| Some(set.deadline()) != alarm);
                    let set = alarm.map(|time| {
                        self.alarm
                            .get_or_insert_with(|| Box::pin(sleep_until(time)))
                    });
                    let cx = &mut Context::from_waker(self.workers.own_waker());
                    if set.is_none_or(|set| set.as_mut().poll(cx).is_pending()) {
                        return is_drained;
                    }
                }
            }
        }
        false
    }

    /// Sets the timer, once there is something that must not wait long.
    #[inline]
    fn has_lingered(&mut self) -> bool {
        match &self.linger {
            Some(linger) => linger.is_elapsed(),
            None if self.context.slice.finished() == 0 && !self.has_runs => false,
            None => {
                let linger = self
                    .linger
                    .insert(Box::pin(sleep(self.context.slice.length)));
                let cx = &mut Context::from_waker(self.workers.own_waker());
                pin!(unconstrained(linger)).poll(cx).is_ready()
            }
        }
    }

    /// Begins the next slice, and returns what this one has finished.
    pub(super) fn end_slice(&mut self, load: Load, link: &SupervisorLink) -> Vec<Finished> {
        let WorkerContext {
            subscription,
            consumer,
            slice,
            ..
        } = &*self.context;
        let end = subscription
            .mailbox
            .end_slice(*consumer, load, slice.length);
        if let Some(helper) = end.new_helper {
            link.add_consumer(helper);
        }
        if slice.is_over() {
            let yielding = self.yielding.insert(Box::pin(tokio::task::yield_now()));
            let _ = yielding
                .as_mut()
                .poll(&mut Context::from_waker(self.workers.own_waker()));
        }
        slice.restart();
        (self.linger, self.has_runs) = (None, end.has_runs);
        self.busy = end.may_spread.then_some(Duration::ZERO);
        self.has_lingered();
        end.finished
    }
}
