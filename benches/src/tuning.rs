//! The settings that can make RustStream faster without adding workers.

use std::time::Duration;

use common::{Source, Tuning};

use crate::workload::Workload;

pub const ONE_THREAD: Tuning = Tuning {
    current_thread: true,
    own_thread: false,
    slice: None,
    max_ack_pending: None,
    batch_wait: None,
};

pub const fn slices(size: usize) -> Tuning {
    Tuning {
        slice: Some(size),
        ..ONE_THREAD
    }
}

/// Lifts JetStream's limit on unacknowledged messages, which would cut large pulls short.
pub const fn wide(tuning: Tuning) -> Tuning {
    Tuning {
        max_ack_pending: Some(100_000),
        ..tuning
    }
}

const fn waiting(millis: u64, tuning: Tuning) -> Tuning {
    Tuning {
        batch_wait: Some(Duration::from_millis(millis)),
        ..tuning
    }
}

pub const fn all_cores(tuning: Tuning) -> Tuning {
    Tuning {
        current_thread: false,
        ..tuning
    }
}

/// Every tuning worth trying on a workload.
pub fn sweep(workload: &Workload) -> Vec<Tuning> {
    let mut tunings = vec![ONE_THREAD, slices(64), slices(512), slices(4096)];
    if workload.source == Source::JetStream {
        tunings.push(slices(16_384));
    }
    if workload.is_pulsar() {
        tunings.extend([
            slices(16_384),
            waiting(1, slices(4096)),
            waiting(3, slices(4096)),
        ]);
    }
    tunings.extend(tunings.clone().into_iter().map(all_cores));
    if workload.workers == 1 {
        tunings.push(Tuning {
            own_thread: true,
            ..ONE_THREAD
        });
    }
    if workload.source == Source::JetStream {
        tunings = tunings.into_iter().map(wide).chain([ONE_THREAD]).collect();
    }
    tunings.retain(|tuning| *tuning != Tuning::default());
    tunings
}

pub fn describe(tuning: Tuning) -> String {
    let parts = [
        tuning.current_thread.then(|| "current-thread".to_owned()),
        tuning.own_thread.then(|| "threads(1)".to_owned()),
        tuning.slice.map(|size| format!("batch({size})")),
        tuning
            .max_ack_pending
            .map(|limit| format!("max_ack_pending({limit})")),
        tuning
            .batch_wait
            .map(|wait| format!("batch_wait({wait:?})")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
