//! Deliveries on their way to the mailbox that must wait for a note, or for a suspect's trial.

use std::{collections::VecDeque, mem::take, rc::Rc, sync::Arc};

use futures_util::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream::FuturesUnordered,
};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    Delivery, FATAL_RUNS, Intake, Notes, Settlement, Trial, Verdict,
    trial::{POLL, quiet},
};
use crate::{Outcome, Position};

/// How many notes are read at once.
const AT_ONCE: usize = 128;

/// What a delivery needs of its note.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoteUse {
    /// It has none that matters.
    None,
    /// It gets its history from there.
    Read,
    /// Its run is noted too, since the process may have died of it before.
    Watch,
}

/// Stands between a feed and the mailbox, in both directions.
pub struct Admission {
    /// The subscription's notes.
    pub notes: Rc<Notes>,
    flush: Rc<dyn Fn() -> LocalBoxFuture<'static, ()>>,
    keeps_order: bool,
    /// Those whose notes are not yet read, and all that came after them.
    unread: VecDeque<(Delivery, NoteUse)>,
    is_reading: bool,
    /// Those that wait for a trial: suspects, and under key order all that came after one.
    held: VecDeque<Delivery>,
    phase: Phase,
    /// The suspect that runs alone, and what tells its trial that it is settled.
    on_trial: Option<(Position, oneshot::Sender<()>)>,
    is_stopping: watch::Sender<bool>,
    /// The feed polls these, and gives each result to [`take_step`](Self::take_step).
    pub steps: FuturesUnordered<LocalBoxFuture<'static, Step>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// Since then, no other delivery may pass.
    Isolating(Instant),
    /// The other messages get as much time as the trial took.
    Resting,
}

/// A finished piece of an [`Admission`]'s work.
pub struct Step(Done);

enum Done {
    Read(Vec<Delivery>),
    Begun(Delivery, Box<Trial>),
    Tried(Box<Trial>),
    Rested,
    /// The note is written, so the broker may be told.
    Noted(Option<Settlement>),
}

impl Admission {
    /// The future of `flush` ends once the broker has every acknowledgement so far.
    pub fn new(
        notes: Notes,
        keeps_order: bool,
        flush: impl Fn() -> LocalBoxFuture<'static, ()> + 'static,
    ) -> Self {
        Self {
            notes: Rc::new(notes),
            flush: Rc::new(flush),
            keeps_order,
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
    pub fn is_busy(&self) -> bool {
        self.is_reading
            || !self.unread.is_empty()
            || matches!(self.phase, Phase::Isolating(_))
            || (self.keeps_order && !self.held.is_empty())
    }

    /// Puts `delivery` into `ready`, unless it must wait.
    #[inline]
    pub fn add(&mut self, delivery: Delivery, note_use: NoteUse, ready: &mut Vec<Delivery>) {
        match self.is_busy() || note_use != NoteUse::None {
            true => self.unread.push_back((delivery, note_use)),
            false => ready.push(delivery),
        }
    }

    /// Starts what can start, and returns the deliveries that may go on.
    pub fn advance(&mut self, intake: &Arc<dyn Intake>) -> Vec<Delivery> {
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
            let (notes, intake, mut is_stopping) = (
                self.notes.clone(),
                intake.clone(),
                self.is_stopping.subscribe(),
            );
            let flush = self.flush.clone();
            self.step(async move {
                let history = suspect.history.as_deref().cloned().unwrap_or_default();
                let stop = is_stopping.wait_for(|it| *it);
                let mut trial = Trial::begin(history, intake, stop).await;
                if !notes
                    .write(suspect.message.position, trial.note.clone())
                    .await
                {
                    trial.isolation = None;
                }
                // It may end the process, so the broker must first have the acks of all before it.
                flush().await;
                Done::Begun(suspect, trial.into())
            });
        }
        ready
    }

    fn read(&mut self) {
        let count = self.unread.len().min(AT_ONCE);
        let deliveries = Vec::from_iter(self.unread.drain(..count));
        let reads = deliveries.into_iter().map(|(mut delivery, note_use)| {
            let notes = self.notes.clone();
            async move {
                if note_use != NoteUse::None {
                    notes.load(&mut delivery).await;
                }
                let mut note = delivery.history.as_deref().cloned().unwrap_or_default();
                if note.deaths_alone >= FATAL_RUNS {
                    delivery.defect = Some(Box::new(Outcome::KilledProcess(note.deaths_alone)));
                } else if note_use == NoteUse::Watch && note.deaths == 0 {
                    note.deaths = 1;
                    notes.write(delivery.message.position, note).await;
                }
                delivery
            }
        });
        let reads = join_all(reads).map(Done::Read);
        self.step(reads);
        self.is_reading = true;
    }

    fn step(&self, step: impl Future<Output = Done> + 'static) {
        self.steps.push(step.map(Step).boxed_local());
    }

    /// Takes a finished step. Returns a suspect that is to run now, or a settlement to send.
    pub fn take_step(&mut self, step: Step) -> (Option<Delivery>, Option<Settlement>) {
        match step.0 {
            Done::Read(deliveries) => {
                self.is_reading = false;
                self.held.extend(deliveries);
            }
            Done::Begun(suspect, trial) => {
                let (settled, is_settled) = oneshot::channel();
                let position = suspect.message.position;
                self.on_trial = Some((position, settled));
                let notes = self.notes.clone();
                self.step(async move {
                    run_alone(&trial, position, notes, is_settled).await;
                    Done::Tried(trial)
                });
                return (Some(suspect), None);
            }
            Done::Tried(trial) => {
                if let Phase::Isolating(since) = self.phase {
                    let (rest, mut is_stopping) =
                        (trial.rest(since.elapsed()), self.is_stopping.subscribe());
                    self.step(async move {
                        let _ = timeout(rest, is_stopping.wait_for(|it| *it)).await;
                        Done::Rested
                    });
                }
                (self.phase, self.on_trial) = (Phase::Resting, None);
            }
            Done::Rested => self.phase = Phase::Open,
            Done::Noted(settlement) => return (None, settlement),
        }
        (None, None)
    }

    /// Returns the settlement if the broker may be told at once. A message must not come again
    /// before its note is written.
    #[inline]
    pub fn settle(&mut self, settlement: Settlement) -> Option<Settlement> {
        let Settlement { delivery, verdict } = &settlement;
        if delivery.history.is_none() && self.notes.is_empty() {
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
            Done::Noted(later)
        });
        now
    }

    /// Takes out those that wait here and that `is_lost` picks, since another replica has them now.
    pub fn take_lost(&mut self, is_lost: impl Fn(&Delivery) -> bool) -> Vec<Delivery> {
        let (mut lost, held): (VecDeque<_>, _) =
            take(&mut self.held).into_iter().partition(&is_lost);
        let (more, unread): (VecDeque<_>, _) = take(&mut self.unread)
            .into_iter()
            .partition(|it| is_lost(&it.0));
        (self.held, self.unread) = (held, unread);
        lost.extend(more.into_iter().map(|it| it.0));
        lost.into()
    }

    /// No more trials begin. Returns the deliveries that have not been looked at.
    pub fn stop(&mut self) -> Vec<Delivery> {
        self.is_stopping.send_replace(true);
        take(&mut self.held)
            .into_iter()
            .chain(
                take(&mut self.unread)
                    .into_iter()
                    .map(|(delivery, _)| delivery),
            )
            .collect()
    }

    /// While closing, the next settlement whose note is in order. What has never run is handed back.
    pub async fn next_last(&mut self) -> Option<Settlement> {
        loop {
            while let Some(delivery) = self.held.pop_front() {
                let verdict = Verdict::HandBack;
                if let Some(settlement) = self.settle(Settlement { delivery, verdict }) {
                    return Some(settlement);
                }
            }
            match self.steps.next().await?.0 {
                Done::Read(deliveries) => self.held.extend(deliveries),
                Done::Begun(suspect, _) => self.held.push_back(suspect),
                Done::Noted(Some(settlement)) => return Some(settlement),
                Done::Tried(_) | Done::Rested | Done::Noted(None) => {}
            }
        }
    }
}

/// Lets the other calls go on, once `settled` closes, the time is up, or the suspect does not run
/// because it is parked behind its key. The note must have changed by then, or their deaths would
/// count against the suspect.
async fn run_alone(
    trial: &Trial,
    position: Position,
    notes: Rc<Notes>,
    mut settled: oneshot::Receiver<()>,
) {
    let Some(isolation) = &trial.isolation else {
        return;
    };
    let is_parked = async {
        sleep(POLL).await;
        quiet(&**isolation).await;
    };
    tokio::select! {
        biased;
        _ = &mut settled => return,
        _ = timeout(trial.limit, is_parked) => {}
    }
    match notes.is_open(position) {
        true => _ = notes.write(position, trial.shared.clone()).await,
        false => _ = settled.await,
    }
}
