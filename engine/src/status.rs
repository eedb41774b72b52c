//! Health in words that several outputs share.

use std::time::SystemTime;

use jiff::Timestamp;

use crate::Counts;

pub(crate) fn timestamp(time: SystemTime) -> String {
    format!("{:.3}", Timestamp::try_from(time).unwrap_or_default())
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
