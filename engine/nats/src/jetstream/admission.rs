//! Deliveries on their way to the mailbox that must wait for a note, or for a suspect's trial.

use std::{collections::VecDeque, mem::take, rc::Rc, sync::Arc};

use callboard_core::{
    Outcome, Position,
    broker::{Delivery, FATAL_RUNS, Intake, Notes, Plan, Settlement, Trial, Verdict},
};
use futures_util::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream::FuturesUnordered,
};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, timeout},
};

use crate::connection::link::Link;

/// How many notes are read at once.
const AT_ONCE: usize = 128;

pub(super) struct Admission {
    pub(super) notes: Rc<Notes>,
    link: Rc<Link>,
    /// The last delivery whose run needs no note. One more than the cap is a clean hand-back.
    trusted: Option<u32>,
    keeps_order: bool,
    /// Those whose notes are not yet read, and all that came after them.
    unread: VecDeque<Delivery>,
    is_reading: bool,
    /// Those that wait for a trial: suspects, and under key order all that came after one.
    held: VecDeque<Delivery>,
    phase: Phase,
    /// The suspect that runs alone, and what tells its trial that it is settled.
    on_trial: Option<(Position, oneshot::Sender<()>)>,
    is_stopping: watch::Sender<bool>,
    pub(super) steps: FuturesUnordered<LocalBoxFuture<'static, Step>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// Since then, no other delivery may pass.
    Isolating(Instant),
    /// The other messages get as much time as the trial took.
    Resting,
}

pub(super) enum Step {
    Read(Vec<Delivery>),
    Begun(Delivery, Trial),
    Tried,
    Rested,
    /// The note is written, so the server may be told.
    Noted(Option<Settlement>),
}

impl Admission {
    pub(super) fn new(notes: Notes, link: Rc<Link>, plan: &Plan) -> Self {
        Self {
            notes: Rc::new(notes),
            link,
            trusted: plan.policy.cap().map(|it| it.saturating_add(1)),
            keeps_order: plan.is_keyed,
            unread: VecDeque::new(),
            is_reading: false,
            held: VecDeque::new(),
            phase: Phase::Open,
            on_trial: None,
            is_stopping: watch::Sender::new(false),
            steps: FuturesUnordered::new(),
        }
    }

    /// Whether a delivery that arrived now could not go on.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.is_reading
            || !self.unread.is_empty()
            || matches!(self.phase, Phase::Isolating(_))
            || (self.keeps_order && !self.held.is_empty())
    }

    fn needs_note(&self, attempt: u32) -> bool {
        attempt > 1 && (self.notes.has_failures || self.trusted.is_some_and(|it| attempt > it))
    }

    /// Puts `delivery` into `ready`, unless it must wait.
    #[inline]
    pub(super) fn add(&mut self, delivery: Delivery, ready: &mut Vec<Delivery>) {
        match self.is_busy() || self.needs_note(delivery.attempt) {
            true => self.unread.push_back(delivery),
            false => ready.push(delivery),
        }
    }

    /// Starts what can start, and returns the deliveries that may go on.
    pub(super) fn advance(&mut self, intake: &Arc<dyn Intake>) -> Vec<Delivery> {
        let is_stopping = *self.is_stopping.borrow();
        if !self.is_reading && !self.unread.is_empty() && !is_stopping {
            self.read();
        }
        if self.held.is_empty() || matches!(self.phase, Phase::Isolating(_)) {
            return Vec::new();
        }
        // They would not run, so there is nothing to learn.
        if is_stopping || intake.demand().paused {
            return take(&mut self.held).into();
        }
        let mut ready = Vec::new();
        match self.keeps_order {
            true => ready.extend(std::iter::from_fn(|| {
                self.held.pop_front_if(|it| !it.is_suspect())
            })),
            false if self.held.iter().all(Delivery::is_suspect) => {}
            false => {
                let (suspects, others): (VecDeque<_>, VecDeque<_>) = take(&mut self.held)
                    .into_iter()
                    .partition(Delivery::is_suspect);
                (self.held, ready) = (suspects, others.into());
            }
        }
        if self.phase == Phase::Open
            && let Some(suspect) = self.held.pop_front()
        {
            self.phase = Phase::Isolating(Instant::now());
            let (notes, intake, is_stopping) = (
                self.notes.clone(),
                intake.clone(),
                self.is_stopping.subscribe(),
            );
            let link = self.link.clone();
            self.step(async move {
                let trial = Trial::begin(&suspect, notes, intake, is_stopping).await;
                // It may end the process, so the server must first have the acks of all before it.
                let _ = link.round_trip().await;
                Step::Begun(suspect, trial)
            });
        }
        ready
    }

    fn read(&mut self) {
        let count = self.unread.len().min(AT_ONCE);
        let deliveries = Vec::from_iter(self.unread.drain(..count));
        let reads = deliveries.into_iter().map(|mut delivery| {
            let (notes, needs_note) = (self.notes.clone(), self.needs_note(delivery.attempt));
            let is_watched = self.trusted.is_some_and(|it| delivery.attempt > it);
            async move {
                if needs_note {
                    notes.load(&mut delivery).await;
                }
                let mut note = delivery.history.as_deref().cloned().unwrap_or_default();
                if note.deaths_alone >= FATAL_RUNS {
                    delivery.defect = Some(Box::new(Outcome::KilledProcess(note.deaths_alone)));
                } else if is_watched && note.deaths == 0 {
                    note.deaths = 1;
                    notes.write(delivery.message.position, note).await;
                }
                delivery
            }
        });
        let reads = join_all(reads).map(Step::Read);
        self.step(reads);
        self.is_reading = true;
    }

    fn step(&self, step: impl Future<Output = Step> + 'static) {
        self.steps.push(step.boxed_local());
    }

    /// Takes a finished step. Returns a suspect that is to run now, or a settlement to send.
    pub(super) fn take_step(&mut self, step: Step) -> (Option<Delivery>, Option<Settlement>) {
        match step {
            Step::Read(deliveries) => {
                self.is_reading = false;
                self.held.extend(deliveries);
            }
            Step::Begun(suspect, trial) => {
                let (settled, is_settled) = oneshot::channel();
                self.on_trial = Some((trial.position, settled));
                self.step(trial.run(is_settled).map(|()| Step::Tried));
                return (Some(suspect), None);
            }
            Step::Tried => {
                if let Phase::Isolating(since) = self.phase {
                    let (rest, mut is_stopping) = (since.elapsed(), self.is_stopping.subscribe());
                    self.step(async move {
                        let _ = timeout(rest, is_stopping.wait_for(|it| *it)).await;
                        Step::Rested
                    });
                }
                (self.phase, self.on_trial) = (Phase::Resting, None);
            }
            Step::Rested => self.phase = Phase::Open,
            Step::Noted(settlement) => return (None, settlement),
        }
        (None, None)
    }

    /// Returns the settlement if the server may be told at once. A message must not come again
    /// before its note is written.
    #[inline]
    pub(super) fn settle(&mut self, settlement: Settlement) -> Option<Settlement> {
        let Settlement { delivery, verdict } = &settlement;
        if delivery.attempt == 1 && delivery.history.is_none() {
            return Some(settlement);
        }
        let position = delivery.message.position;
        let trial = self.on_trial.take_if(|(its, _)| *its == position);
        let Some(writing) = self.notes.settle(delivery, *verdict) else {
            return Some(settlement);
        };
        let (now, later) = match verdict {
            Verdict::Ack | Verdict::Terminate => (Some(settlement), None),
            _ => (None, Some(settlement)),
        };
        self.step(async move {
            writing.await;
            drop(trial);
            Step::Noted(later)
        });
        now
    }

    /// No more trials begin. Returns the deliveries that have not been looked at.
    pub(super) fn stop(&mut self) -> Vec<Delivery> {
        self.is_stopping.send_replace(true);
        take(&mut self.held)
            .into_iter()
            .chain(take(&mut self.unread))
            .collect()
    }

    /// While closing, the next settlement whose note is in order. What has never run is handed back.
    pub(super) async fn next_last(&mut self) -> Option<Settlement> {
        loop {
            while let Some(delivery) = self.held.pop_front() {
                let verdict = Verdict::HandBack;
                if let Some(settlement) = self.settle(Settlement { delivery, verdict }) {
                    return Some(settlement);
                }
            }
            match self.steps.next().await? {
                Step::Read(deliveries) => self.held.extend(deliveries),
                Step::Begun(suspect, _) => self.held.push_back(suspect),
                Step::Noted(Some(settlement)) => return Some(settlement),
                Step::Tried | Step::Rested | Step::Noted(None) => {}
            }
        }
    }
}
