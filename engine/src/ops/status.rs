//! Health in words that several outputs share.

use crate::Counts;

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
