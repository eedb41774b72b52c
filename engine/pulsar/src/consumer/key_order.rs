//! Batches that a `KeyShared` subscription cannot keep in order.

use std::time::Duration;

use callboard_core::broker::{Concern, Intake};
use tokio::time::Instant;

use crate::source::topic;

/// How long health tells of such a batch.
const REMEMBERED: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct KeyOrder {
    last_break: Option<Instant>,
}

impl KeyOrder {
    /// Takes each topic with the number of its messages that have lately come under another key.
    pub(super) fn review<'a>(
        &mut self,
        intake: &dyn Intake,
        misrouted: impl Iterator<Item = (&'a str, usize)>,
    ) {
        for (name, count) in misrouted.filter(|it| it.1 > 0) {
            self.last_break = Some(Instant::now());
            intake.count_order_breaks(count);
            let cause = format!(
                "a producer of {:?} batches across keys, and the broker routes a batch by its first \
                 key, so keys lose their order across replicas; use key-based batching there, or a \
                 Failover subscription here",
                topic::short(topic::split(name).0)
            );
            intake.report(Concern::KeyOrder, Some(cause));
        }
        if self
            .last_break
            .take_if(|it| it.elapsed() >= REMEMBERED)
            .is_some()
        {
            intake.report(Concern::KeyOrder, None);
        }
    }
}
