//! The settings that can make RustStream faster.

use std::time::Duration;

use common::{Body, Source, Task, Tuning, Work};

use crate::workload::Workload;

pub const ONE_THREAD: Tuning = Tuning {
    current_thread: true,
    threads: None,
    workers: None,
    slice: None,
    max_ack_pending: None,
    batch_wait: None,
    ignores_keys: false,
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

pub const fn threads(count: usize) -> Tuning {
    Tuning {
        threads: Some(count),
        ..ONE_THREAD
    }
}

/// RustStream awaits each reply's receipt in its worker, so only more workers overlap them.
pub const fn unordered(workers: usize, tuning: Tuning) -> Tuning {
    Tuning {
        workers: Some(workers),
        ..tuning
    }
}

pub const fn keyless(tuning: Tuning) -> Tuning {
    Tuning {
        ignores_keys: true,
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
    let is_plain = workload.task == Task::Consume && workload.is_json();
    let mut tunings = vec![ONE_THREAD];
    if is_plain {
        // Small where the work takes time, so that every worker gets a slice, and where messages
        // are large, so that a pull fits the server's buffer.
        let sizes: &[usize] = match (workload.work, workload.body) {
            (Work::Sleep(_) | Work::Compute(_), _) | (_, Body::Text(65_536..)) => &[8, 32, 128],
            _ if workload.source == Source::JetStream => &[64, 512, 4096, 16_384],
            _ => &[64, 512, 4096],
        };
        tunings.extend(sizes.iter().copied().map(slices));
    }
    if (workload.source, workload.task) == (Source::JetStream, Task::Reply) {
        tunings.extend([
            unordered(256, ONE_THREAD),
            unordered(1024, ONE_THREAD),
            unordered(256, slices(64)),
        ]);
    }
    if workload.task == Task::Partitions && !workload.sharing.replies {
        let sizes: &[usize] = match workload.body {
            Body::Text(65_536..) => &[8, 32],
            _ => &[512, 4096, 16_384],
        };
        tunings.extend(sizes.iter().map(|size| keyless(slices(*size))));
    }
    if workload.is_pulsar() {
        tunings.extend([
            slices(16_384),
            waiting(1, slices(4096)),
            waiting(3, slices(4096)),
        ]);
    }
    tunings.extend(tunings.clone().into_iter().map(all_cores));
    if is_plain && (workload.workers == 1 || matches!(workload.work, Work::Compute(_))) {
        tunings.push(threads(workload.workers));
    }
    if workload.source == Source::JetStream && !matches!(workload.task, Task::Idle | Task::Publish)
    {
        tunings = tunings.into_iter().map(wide).chain([ONE_THREAD]).collect();
    }
    tunings.retain(|tuning| *tuning != Tuning::default());
    tunings
}

pub fn describe(tuning: Tuning) -> String {
    let parts = [
        tuning.ignores_keys.then(|| "no keys".to_owned()),
        tuning.current_thread.then(|| "current-thread".to_owned()),
        tuning.threads.map(|count| format!("threads({count})")),
        tuning
            .workers
            .map(|count| format!("workers({count}), out of order")),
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
