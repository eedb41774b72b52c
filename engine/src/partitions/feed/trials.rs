//! Deliveries on their way to the mailbox that wait for a note, or for a suspect's trial.
//!
//! They wait in one queue, and no more are read meanwhile. Their partitions count them as out, so
//! whatever takes a key's inputs back from the mailbox takes these too.

use std::{collections::VecDeque, future::pending, mem::take, num::NonZeroU64};

use callboard_core::{
    Outcome,
    broker::{Delivery, Settlement, Trial, Verdict},
};
use foldhash::HashSet;
use tokio::time::Instant;

use super::{Alarm, Event, Running, Slot, Task};
use crate::partitions::{
    partition::Partition,
    progress::{Need, partition_of},
};

/// The most notes in one commit. If the process dies, each that is left costs a trial.
const AT_ONCE: usize = 128;

#[derive(Default)]
pub(super) struct Trials {
    waiting: VecDeque<Delivery>,
    /// Keys of which an earlier input has come back from the mailbox.
    returned: HashSet<NonZeroU64>,
    current: Option<Current>,
    /// Until then, the other calls get as much time as the last trial took.
    rest_until: Option<Instant>,
}

struct Current {
    /// The suspect's.
    receipt: u64,
    since: Instant,
    phase: Phase,
}

enum Phase {
    /// The other calls are ending.
    Isolating(#[allow(dead_code)] Task),
    /// Its note is being committed.
    Noting(Box<Trial>),
    /// It runs alone, until then at most.
    Running(Box<Trial>, Instant),
    /// Its note must have changed before others run, or their deaths would count against it.
    Ending(Box<Trial>),
}

impl Trials {
    pub(super) fn is_busy(&self) -> bool {
        !self.waiting.is_empty() || self.current.is_some()
    }

    pub(super) fn has_returned(&mut self, delivery: &Delivery) {
        if !self.waiting.is_empty() {
            self.returned.extend(delivery.key);
        }
    }
}

fn partition(slots: &mut [Slot], receipt: u64) -> Option<&mut Partition> {
    let owned = slots[partition_of(receipt) as usize].owned()?;
    Some(&mut owned.partition)
}

fn need(slots: &mut [Slot], delivery: &Delivery) -> Need {
    let partition = partition(slots, delivery.receipt);
    partition.map_or(Need::Nothing, |it| {
        it.progress.suspects.need(delivery.receipt)
    })
}

fn note(slots: &mut [Slot], receipt: u64, deaths: u32, alone: u32) {
    if let Some(partition) = partition(slots, receipt) {
        partition.progress.suspects.note(receipt, deaths, alone);
        hurry(partition);
    }
}

/// Lets no delivery pass until the partition's next commit is durable.
fn hurry(partition: &mut Partition) {
    (partition.must_commit, partition.is_urgent) = (true, true);
}

impl Running {
    /// Gives deliveries to the mailbox, unless one of them must wait.
    pub(super) fn deliver(&mut self, deliveries: Vec<Delivery>) {
        let mut owned = self.slots.iter_mut().filter_map(Slot::owned);
        let must_wait = self.shared.setup.has_cap
            && !deliveries.is_empty()
            && (self.trials.is_busy() || owned.any(|it| it.partition.progress.suspects.has_runs()));
        match must_wait {
            true => self.trials.waiting.extend(deliveries),
            false => self.dispatcher.deliver(deliveries),
        }
    }

    /// Takes every step that waits for nothing.
    pub(super) fn pass_waiting(&mut self, alarm: &mut Alarm) {
        while self.trials.is_busy() {
            let mut owned = self.slots.iter_mut().filter_map(Slot::owned);
            if owned.any(|it| it.partition.is_urgent || it.is_writing_notes) {
                return;
            }
            let Some(current) = self.trials.current.take() else {
                return self.pass_first(alarm);
            };
            if !self.follow_trial(current, alarm) {
                return;
            }
        }
    }

    /// Delivers those that need nothing more, and sees to the next.
    fn pass_first(&mut self, alarm: &mut Alarm) {
        let (waiting, slots, mut ready) = (&mut self.trials.waiting, &mut self.slots, Vec::new());
        let next = loop {
            let Some(first) = waiting.front_mut() else {
                break None;
            };
            match need(slots, first) {
                Need::Nothing => {}
                Need::Letter(runs) => first.defect = Some(Box::new(Outcome::KilledProcess(runs))),
                need => break Some((first.receipt, need)),
            }
            ready.extend(waiting.pop_front());
        };
        self.dispatcher.deliver(ready);
        let rests = (self.trials.rest_until).is_some_and(|it| !alarm.has_come(Some(it)));
        match next {
            None => {}
            Some((_, Need::Trial(_))) if rests => {}
            Some((receipt, Need::Trial(history))) => {
                let trial = Trial::begin(history, self.shared.intake.clone(), pending::<()>());
                let task = async { Event::Isolated(trial.await.into()) };
                let (since, phase) = (alarm.now, Phase::Isolating(self.tasks.start(task)));
                self.trials.current = Some(Current {
                    receipt,
                    since,
                    phase,
                });
            }
            Some(_) => {
                let mut left = AT_ONCE;
                for delivery in &*waiting {
                    match need(slots, delivery) {
                        Need::Nothing | Need::Letter(_) => continue,
                        Need::Note if left > 0 => note(slots, delivery.receipt, 1, 0),
                        _ => break,
                    }
                    left -= 1;
                }
            }
        }
    }

    pub(super) fn isolated(&mut self, trial: Box<Trial>) {
        if let Some(Current { receipt, phase, .. }) = &mut self.trials.current {
            note(
                &mut self.slots,
                *receipt,
                trial.note.deaths,
                trial.note.deaths_alone,
            );
            *phase = Phase::Noting(trial);
            // It may end the process, so all that has run before it must be committed first.
            let owned = self.slots.iter_mut().filter_map(Slot::owned);
            (owned.filter(|it| it.partition.has_changes() || it.writer.is_err()))
                .for_each(|it| hurry(&mut it.partition));
        }
    }

    /// Says whether there is more to do.
    fn follow_trial(&mut self, current: Current, alarm: &mut Alarm) -> bool {
        let Current {
            receipt,
            since,
            phase,
        } = current;
        let is_out = partition(&mut self.slots, receipt)
            .is_some_and(|it| it.progress.suspects.is_out(receipt));
        let (phase, goes_on) = match phase {
            Phase::Isolating(_) if !is_out => return true,
            Phase::Isolating(task) => (Phase::Isolating(task), false),
            Phase::Noting(trial) if is_out => {
                let suspect = self.trials.waiting.pop_front();
                self.dispatcher.deliver(Vec::from_iter(suspect));
                let limit = trial.isolation.as_ref().map(|_| trial.limit);
                (
                    Phase::Running(trial, alarm.now + limit.unwrap_or_default()),
                    true,
                )
            }
            Phase::Running(trial, until) if is_out && !alarm.has_come(Some(until)) => {
                (Phase::Running(trial, until), false)
            }
            Phase::Noting(trial) | Phase::Running(trial, _) => {
                let shared = &trial.shared;
                note(&mut self.slots, receipt, shared.deaths, shared.deaths_alone);
                (Phase::Ending(trial), true)
            }
            Phase::Ending(trial) => {
                self.trials.rest_until = Some(alarm.now + trial.rest(alarm.now - since));
                return true;
            }
        };
        self.trials.current = Some(Current {
            receipt,
            since,
            phase,
        });
        goes_on
    }

    /// Takes back what waits behind an input that has come back, which it must not overtake.
    pub(super) fn take_back_followers(&mut self) {
        if !self.trials.returned.is_empty() {
            let keys = take(&mut self.trials.returned);
            self.take_back_waiting(|it| it.key.is_some_and(|key| keys.contains(&key)));
        }
    }

    pub(super) fn take_back_waiting(&mut self, is_wanted: impl Fn(&Delivery) -> bool) {
        for delivery in take(&mut self.trials.waiting) {
            if !is_wanted(&delivery) {
                self.trials.waiting.push_back(delivery);
            } else if let Some(partition) = partition(&mut self.slots, delivery.receipt) {
                let verdict = Verdict::HandBack;
                partition.settle(Settlement { delivery, verdict }, None);
            }
        }
    }
}
