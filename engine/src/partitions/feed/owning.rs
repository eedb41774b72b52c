//! Taking partitions up and letting them go, as the leases say.

use std::{rc::Rc, time::Duration};

use callboard_core::{
    BrokerError,
    broker::{Concern, Delivery, Resume, Tenure},
};
use tokio::time::{Instant, sleep};

use super::{Event, Owned, Running, Slot};
use crate::partitions::{partition::Partition, progress::partition_of, shared::Shared};

/// Before it claims again what it has just lost, in case another still believes that it is the owner.
const PAUSE: Duration = Duration::from_millis(200);

impl Running {
    pub(super) fn follow_leases(&mut self, now: Instant) {
        if !std::mem::take(&mut self.findings.owners_may_differ) {
            return;
        }
        let until = self.membership.leases.until();
        let mut must_revoke = false;
        for number in 0..self.slots.len() as u32 {
            match (
                self.membership.leases.tenure(number),
                &mut self.slots[number as usize],
            ) {
                (Some(Tenure::Held), Slot::Free) => self.open(number, Duration::ZERO),
                (Some(Tenure::Leaving), Slot::Owned(owned))
                    if !owned.partition.progress.is_leaving =>
                {
                    (owned.partition.progress.is_leaving, owned.is_reading) = (true, false);
                    // Even with no input of its own, or the expiry of others' would look like a loss.
                    owned.partition.must_commit = true;
                    // A later reading begins elsewhere, and would take its keys past what they lack.
                    owned.partition.progress.held.end_rereading(false);
                    must_revoke = true;
                }
                (Some(Tenure::Leaving), Slot::Free | Slot::Opening(..)) => {
                    self.release(number, now)
                }
                (None | Some(Tenure::Asked), Slot::Owned(_) | Slot::Opening(..)) => {
                    self.free(number);
                    must_revoke = true;
                }
                _ => {}
            }
        }
        // Before the lease is renewed, so that nothing starts of a partition that was lost meanwhile.
        if must_revoke {
            self.revoke();
        }
        let had_lease = self.shared.has_lease();
        if self.shared.lease.replace(until) != until {
            if !had_lease {
                self.doubt(now);
            }
            self.shared.intake.set_lease(until);
        }
        self.shared
            .intake
            .report(Concern::Lease, self.membership.trouble());
        if self.membership.leases.take_new_owners() {
            self.report_owners();
        }
    }

    /// While the lease had lapsed, another replica may have taken a partition, worked, and let it go.
    fn doubt(&mut self, now: Instant) {
        self.restart_reading();
        for owned in self.slots.iter_mut().filter_map(Slot::owned) {
            (owned.doubted_since, owned.partition.must_commit) = (Some(now), true);
            // So that a commit which is under way does not count.
            owned.writing_since = owned.writing_since.min(now - Duration::from_nanos(1));
        }
        self.revoke();
    }

    /// Takes back what is queued for partitions that are lost, leaving or in doubt.
    pub(super) fn revoke(&mut self) {
        let is_kept = |slot: &Slot| matches!(slot, Slot::Owned(it) if it.may_work());
        let is_kept = Vec::from_iter(self.slots.iter().map(is_kept));
        let is_lost = |it: &Delivery| !is_kept[partition_of(it.receipt) as usize];
        self.shared.intake.revoke(&is_lost);
        self.take_back_waiting(is_lost);
        self.follow_instructions();
    }

    fn open(&mut self, number: u32, pause: Duration) {
        let (shared, receipt) = (self.shared.clone(), self.receipts[number as usize]);
        let alive = Vec::from_iter(self.membership.leases.replicas().map(str::to_owned));
        let task = self.tasks.start(async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            let mut failures = 0;
            loop {
                match restore(&shared, number, receipt, &alive).await {
                    Ok(event) => return event,
                    Err(cause) => {
                        let cause = cause
                            .context(format!("the log of partition {number} cannot be opened"));
                        shared
                            .failed(&mut failures, (Concern::Log, number), cause)
                            .await
                    }
                }
            }
        });
        self.slots[number as usize] = Slot::Opening(Instant::now(), task);
    }

    pub(super) fn opened(&mut self, number: u32, owned: Box<Owned>, loss: Option<String>) {
        self.slots[number as usize] = Slot::Owned(owned);
        self.shared.report(Concern::Log, number, None);
        loss.into_iter().for_each(|it| self.report_loss(it));
    }

    /// Forgets all that a partition has not committed.
    fn free(&mut self, number: u32) {
        if let Slot::Owned(owned) = std::mem::replace(&mut self.slots[number as usize], Slot::Free)
        {
            self.receipts[number as usize] = owned.partition.progress.next_receipt();
        }
        for concern in [Concern::Log, Concern::Outputs] {
            self.shared.report(concern, number, None);
        }
    }

    pub(super) fn release(&mut self, number: u32, now: Instant) {
        self.free(number);
        self.membership.leases.release(number, now);
        self.findings.owners_may_differ = true;
    }

    /// Starts a partition again from its log, if this replica should still have it.
    pub(super) fn reopen(&mut self, number: u32) {
        self.free(number);
        if self.membership.leases.tenure(number) == Some(Tenure::Held) {
            self.open(number, PAUSE);
        }
        self.findings.owners_may_differ = true;
        self.revoke();
    }
}

impl Owned {
    pub(super) fn may_work(&self) -> bool {
        !self.partition.progress.is_leaving && self.doubted_since.is_none()
    }
}

async fn restore(
    shared: &Rc<Shared>,
    number: u32,
    receipt: u64,
    alive: &[String],
) -> Result<Event, BrokerError> {
    let _turn = shared.restores.acquire().await;
    // A claim would stop whoever has taken over.
    if !shared.has_lease() {
        return Err(BrokerError::unavailable("this replica's lease is in doubt"));
    }
    let layout = &shared.setup.layout;
    let (mut writer, restored) = layout.claim(number).await?;
    let position = restored.head.and_then(|it| it.position);
    let resume = layout.source.resume(number, position).await?;
    let mut partition = Partition::new(shared, restored, &resume, receipt, alive)?;
    // The first call may be the one that kills the process, which the next owner must learn of.
    if partition.progress.suspects.has_changed {
        let (mut commit, _) = partition.commit(None, Instant::now());
        writer.write(&mut commit).await?;
    }
    let owned = Owned {
        partition,
        is_writing_notes: false,
        writer: Ok(writer),
        writing_since: Instant::now(),
        answers: Vec::new(),
        sending: None,
        failed_rounds: 0,
        is_reading: false,
        doubted_since: None,
        flush_until: None,
        released: 0,
        release_at: Instant::now(),
        floor: None,
    };
    let loss = match resume {
        Resume::After(_) => None,
        Resume::Anew(text) => Some(text),
    };
    Ok(Event::Opened(number, Box::new(owned), loss))
}
