//! The rows of partitions and entities. Those with no tuning are run by Callboard alone.

use std::time::Duration;

use common::{Body, Keys, Sharing, Source, Spread, Task, Work};

use super::Workload;
use crate::tuning::{ONE_THREAD, keyless, slices, wide};

pub fn all() -> Vec<Workload> {
    let keys = |count, spread, is_in_subject| Keys {
        count,
        spread,
        is_in_subject,
    };
    let (few, many) = (
        keys(1_000, Spread::Even, true),
        keys(100_000, Spread::Even, true),
    );
    let row = |task, name, keys, messages| Workload {
        keys: Some(keys),
        ..Workload::new(name, Source::JetStream, Body::Text(128), messages)
            .task(task)
            .workers(64)
    };
    let partitions = |name, keys, messages| row(Task::Partitions, name, keys, messages);
    let ledger = |name, keys, messages| row(Task::Ledger, name, keys, messages);
    let keyed = wide(ONE_THREAD);
    let against =
        |workload: Workload, slice| workload.tuned(&[keyed, keyless(wide(slices(slice)))]);
    let sized = |workload, bytes| Workload {
        body: Body::Text(bytes),
        ..workload
    };
    let sleeping = |name, replicas| {
        partitions(name, many, 100_000 * replicas)
            .work(Work::Sleep(Duration::from_millis(1)))
            .sharing(|it| it.replicas = replicas)
            .runs(1)
    };
    let live = |it: &mut Sharing| (it.replies, it.is_live) = (true, true);
    let on_pulsar = Source::Pulsar {
        batch: 100,
        is_cached: false,
    };
    vec![
        against(partitions("partitions-1000", few, 800_000), 16_384).peer_divisor(2),
        against(partitions("partitions-100000", many, 800_000), 16_384).peer_divisor(2),
        against(partitions("partitions-cluster", many, 400_000), 16_384)
            .peer_divisor(2)
            .clustered(),
        sleeping("partitions-1ms-r1", 1),
        sleeping("partitions-1ms-r4", 4),
        against(partitions("partitions-skewed", Keys::HOT, 400_000), 16_384),
        against(
            sized(partitions("partitions-1kb", few, 300_000), 1024),
            4096,
        ),
        against(
            sized(partitions("partitions-100kb", few, 8_000), 100_000),
            32,
        ),
        partitions("partitions-live", few, 20_000)
            .sharing(live)
            .tuned(&[keyed]),
        ledger("ledger-1000", few, 1_000_000)
            .tuned(&[keyed])
            .peer_divisor(16),
        ledger("ledger-100000", many, 1_000_000)
            .tuned(&[keyed])
            .peer_divisor(16),
        ledger("ledger-output", many, 200_000).sharing(|it| it.replies = true),
        ledger("ledger-cluster", many, 400_000).clustered(),
        ledger("ledger-10kb", few, 100_000).sharing(|it| it.state_bytes = 10_000),
        ledger("ledger-live", many, 20_000).sharing(live),
        Workload {
            source: on_pulsar,
            ..ledger(
                "ledger-pulsar",
                keys(100_000, Spread::Even, false),
                1_000_000,
            )
        },
        // With its balance and its field names, each state has about 100 bytes.
        ledger(
            "ledger-restore",
            keys(100_000, Spread::InTurn, true),
            300_000,
        )
        .sharing(|it| (it.partitions, it.state_bytes, it.restores) = (1, 72, true)),
        ledger(
            "ledger-5000000",
            keys(5_000_000, Spread::InTurn, false),
            5_000_000,
        )
        .sharing(|it| it.state_bytes = 72)
        .runs(1),
    ]
}

impl Workload {
    fn sharing(mut self, change: impl FnOnce(&mut Sharing)) -> Self {
        change(&mut self.sharing);
        self
    }
}
