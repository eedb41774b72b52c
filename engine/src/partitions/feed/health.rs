//! What is done each second: telling health, and the upkeep that no event calls for.

use std::{sync::Arc, time::Duration};

use callboard_core::broker::{Backlog, Concern, PartitionHealth};
use tokio::time::Instant;

use super::{Event, Marking, Running, Slot};
use crate::partitions::entries;

/// How long health tells of input that was lost.
const LOSS_SHOWN: Duration = Duration::from_secs(600);
const UNREADABLE_SHOWN: Duration = Duration::from_secs(60);
/// A key is named once it has waited this long, or is going to.
const LONG_WAIT: Duration = Duration::from_secs(60);
const RELEASE_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Findings {
    pub(super) owners_may_differ: bool,
    /// Whether health has had a view in which every partition has an owner.
    has_full_view: bool,
    loss_until: Option<Instant>,
    unreadable_until: Option<Instant>,
}

impl Findings {
    /// When a cause is to be taken back.
    pub(super) fn next_change(&self) -> Option<Instant> {
        self.loss_until
            .into_iter()
            .chain(self.unreadable_until)
            .min()
    }
}

impl Running {
    pub(super) fn tick(&mut self, now: Instant) {
        let (mut crowds, mut expired, mut worst) = (Vec::new(), 0, None);
        let (intake, is_local) = (
            self.shared.intake.clone(),
            self.shared.setup.layout.logs.is_local(),
        );
        for owned in self.slots.iter_mut().filter_map(Slot::owned) {
            let partition = &mut owned.partition;
            crowds.extend(partition.progress.crowds());
            expired += std::mem::take(&mut partition.progress.held.expired);
            worst = worst.max(partition.progress.held.worst().and_then(
                |(behind, retry, label)| {
                    let wait = Duration::from_nanos(retry.due.saturating_sub(entries::now()));
                    let is_long = wait >= LONG_WAIT || retry.attempt > 8;
                    (behind > 0 && is_long).then_some((behind, retry.attempt - 1, label))
                },
            ));
            if let Some(cause) = partition.unreadable.take() {
                intake.report(Concern::State, Some(cause));
                self.findings.unreadable_until = Some(now + UNREADABLE_SHOWN);
            }
            if owned.release_at <= now || is_local {
                owned.release_at = now + RELEASE_EVERY;
                owned.floor = Some(partition.progress.floor()).filter(|it| *it > owned.released);
                partition.must_commit |= owned.floor.is_some();
            }
        }
        // They wait in their partition from now on, where they take no room from other keys.
        if !crowds.is_empty() {
            intake.take_keys(&crowds, false);
        }
        if expired > 0 {
            self.report_loss(format!(
                "the source has dropped {expired} messages that waited for a retry"
            ));
        }
        let cause = worst.map(|(behind, attempts, label)| {
            let label = label.unwrap_or_else(|| "a message".to_owned());
            format!(
                "{behind} messages wait behind {label}, which is retried after {attempts} attempts"
            )
        });
        intake.report(Concern::WaitingKey, cause);
        for (until, concern) in [
            (&mut self.findings.loss_until, Concern::Retention),
            (&mut self.findings.unreadable_until, Concern::State),
        ] {
            if until.take_if(|it| *it <= now).is_some() {
                intake.report(concern, None);
            }
        }
        intake.report(Concern::Lease, self.membership.trouble());
        self.report_owners();
        if matches!(
            (&self.marking, &self.slots[0]),
            (Marking::Due, Slot::Owned(_))
        ) && self.findings.has_full_view
        {
            let layout = self.shared.setup.layout.clone();
            let task = async move { Event::Marked(layout.mark_begun().await.unwrap_or(false)) };
            self.marking = Marking::Running(self.tasks.start(task));
        }
    }

    pub(super) fn report_loss(&mut self, cause: String) {
        tracing::error!(subscription = &*self.shared.setup.subscription, "{cause}");
        self.shared.intake.report(Concern::Retention, Some(cause));
        self.findings.loss_until = Some(Instant::now() + LOSS_SHOWN);
    }

    pub(super) fn report_owners(&mut self) {
        let (mut available, mut in_mailbox) = (0.0, 0);
        for number in 0..self.slots.len() {
            let share = self.lane_of(number).share();
            if let Some(owned) = self.slots[number].owned() {
                let progress = &owned.partition.progress;
                let lag = share.ceil() as u64 + progress.held.waiting() + progress.running() as u64;
                self.membership.leases.set_lag(number as u32, lag);
                (available, in_mailbox) =
                    (available + share, in_mailbox + progress.running() as u64);
            }
        }
        let partitions: Vec<PartitionHealth> = self.membership.leases.health();
        self.findings.has_full_view |= partitions.iter().all(|it| it.owner.is_some());
        let backlog = Backlog {
            total: partitions
                .iter()
                .map(|it| it.lag)
                .sum::<u64>()
                .saturating_sub(in_mailbox),
            available: available as u64,
        };
        self.shared
            .intake
            .set_backlog_gauge(Arc::new(move || backlog));
        self.shared.intake.set_partitions(partitions);
    }
}
