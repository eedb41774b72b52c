//! Times, rates and outcomes as every output spells them.

use std::time::SystemTime;

use jiff::Timestamp;

use crate::{Counts, KindHealth, Rate};

pub(crate) fn timestamp(time: SystemTime) -> String {
    format!("{:.3}", Timestamp::try_from(time).unwrap_or_default())
}

/// As in `100/1s`.
pub(crate) fn rate(Rate { messages, per }: Rate) -> String {
    format!("{messages}/{per:?}")
}

/// The six ways in which a delivery ends.
pub(crate) fn outcomes(counts: &Counts) -> [(&'static str, u64); 6] {
    [
        ("acked", counts.acked),
        ("retried", counts.retried),
        ("dead_lettered", counts.dead_lettered),
        ("discarded", counts.discarded),
        ("handed_back", counts.handed_back),
        ("dropped", counts.dropped),
    ]
}

/// The five ways in which a call of one kind ends.
pub(crate) fn kind_outcomes(kind: &KindHealth) -> [(&'static str, u64); 5] {
    [
        ("acked", kind.acked),
        ("deferred", kind.deferred),
        ("failed", kind.failed),
        ("rejected", kind.rejected),
        ("discarded", kind.discarded),
    ]
}
