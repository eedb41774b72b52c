//! Which faults are waited out, and for how long.

use std::time::Duration;

use callboard_core::{BrokerError, broker::Concern};
use pulsar::proto::ServerError;
use tokio::time::{Instant, sleep};

use super::pending::{Kind, Pending};
use crate::protocol::fault::{Fault, pause};

const PUBLISH_PATIENCE: Duration = Duration::from_secs(30);
const INTERNAL_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    /// The broker works, and wants no more for now.
    BackPressure,
    Passing,
    Lasting,
}

/// The faults since the last success.
#[derive(Default)]
pub(super) struct Outage {
    failures: u32,
    since: Option<Instant>,
}

impl Outage {
    /// Notes a fault, and returns what gives the error of each message that is to wait no longer.
    ///
    /// The broker has the same vague codes for a move and for a mistake, so they count as passing
    /// only where publishing `has_worked`.
    pub(super) fn note(
        &mut self,
        fault: &Fault,
        has_worked: bool,
    ) -> impl Fn(&Pending) -> Option<BrokerError> + use<> {
        let (class, now) = (class_of(fault, has_worked), Instant::now());
        self.failures = self.failures.saturating_add(1);
        self.since.take_if(|_| class == Class::BackPressure);
        let (since, error) = (
            *self.since.get_or_insert(now),
            BrokerError::from(fault.clone()),
        );
        move |pending| {
            let waited = now - since.max(pending.caller.since);
            let gives_up = match (class, pending.caller.kind) {
                (Class::Lasting, _) | (Class::BackPressure, Kind::Internal) => true,
                (Class::BackPressure, _) | (_, Kind::Reply) => false,
                (_, Kind::Publish) => waited >= PUBLISH_PATIENCE,
                (_, Kind::Internal) => waited >= INTERNAL_PATIENCE,
            };
            // What nobody waits for must not pile up.
            (gives_up || pending.caller.has_left()).then(|| error.clone())
        }
    }

    pub(super) async fn pause(&self) {
        sleep(pause(self.failures)).await;
    }
}

fn class_of(fault: &Fault, has_worked: bool) -> Class {
    use ServerError as Code;
    match fault.code {
        Some(
            Code::ProducerBlockedQuotaExceededError | Code::ProducerBlockedQuotaExceededException,
        ) => Class::BackPressure,
        // Our own last producer may still be there.
        Some(Code::ProducerBusy | Code::MetadataError | Code::UnknownError) if has_worked => {
            Class::Passing
        }
        Some(Code::PersistenceError) => Class::Passing,
        _ if fault.is_away || fault.is_passing() => Class::Passing,
        None if fault.concern == Concern::Flow => Class::BackPressure,
        None if fault.concern == Concern::Subscription => Class::Passing,
        _ => Class::Lasting,
    }
}
