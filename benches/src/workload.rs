//! The rows of the table.

use anyhow::{Result, ensure};
use common::{Body, Source, Tuning};

use crate::tuning::{ONE_THREAD, all_cores, slices, wide};

pub struct Workload {
    pub name: &'static str,
    pub source: Source,
    pub body: Body,
    pub messages: usize,
    /// RustStream gets `messages` divided by this, where a full run would take it minutes.
    pub peer_divisor: usize,
    pub workers: usize,
    pub yields: bool,
    pub runs: usize,
    /// The tunings of RustStream that lead under `--sweep`.
    pub tunings: Vec<Tuning>,
}

fn all() -> Vec<Workload> {
    use Body::{Nested, Small, Text};
    use Source::{Core, CoreRetries, JetStream, Memory, Pulsar};
    let (batched, single) = (Pulsar { batch: 100 }, Pulsar { batch: 1 });
    let row = Workload::new;
    let (some, many) = (slices(512), slices(16_384));
    vec![
        row("memory-small-w1", Memory, Small, 4_000_000).tuned(&[ONE_THREAD, some]),
        row("memory-small-w1-yield", Memory, Small, 1_200_000)
            .yields()
            .tuned(&[ONE_THREAD, some]),
        row("memory-small-w64", Memory, Small, 3_000_000)
            .workers(64)
            .tuned(&[ONE_THREAD, some]),
        row("memory-small-w64-yield", Memory, Small, 2_500_000)
            .workers(64)
            .yields()
            .tuned(&[ONE_THREAD, some, all_cores(some)]),
        row("memory-1k-w1", Memory, Nested(1024), 350_000).tuned(&[ONE_THREAD]),
        row("memory-1k-w64", Memory, Nested(1024), 500_000)
            .workers(64)
            .tuned(&[some, all_cores(some)]),
        row("core-128", Core, Text(128), 1_500_000).tuned(&[ONE_THREAD]),
        row("core-1k", Core, Text(1024), 700_000).tuned(&[ONE_THREAD]),
        row("jetstream-128", JetStream, Text(128), 250_000).tuned(&[ONE_THREAD, wide(many)]),
        row("jetstream-1k", JetStream, Text(1024), 180_000)
            .tuned(&[ONE_THREAD, wide(slices(4096))]),
        row("core-retries", CoreRetries, Text(128), 500_000)
            .runs(1)
            .tuned(&[ONE_THREAD]),
        row("pulsar-batched-128", batched, Text(128), 1_500_000)
            .peer_divisor(15)
            .tuned(&[some, many]),
        row("pulsar-batched-1k", batched, Text(1024), 600_000)
            .peer_divisor(6)
            .tuned(&[some, many]),
        row("pulsar-single-128", single, Text(128), 60_000).tuned(&[some, all_cores(many)]),
        row("pulsar-single-1k", single, Text(1024), 60_000).tuned(&[some, all_cores(many)]),
    ]
}

/// The workloads that any filter picks: the one of that name, or else all whose names contain it.
pub fn select(filters: &[String]) -> Result<Vec<Workload>> {
    let mut workloads = all();
    let names: Vec<&str> = workloads.iter().map(|workload| workload.name).collect();
    let picks = |filter: &str, name: &str| {
        name == filter || (!names.contains(&filter) && name.contains(filter))
    };
    for filter in filters {
        let known = names.iter().any(|name| picks(filter, name));
        ensure!(
            known,
            "no workload matches {filter:?}; there are: {}",
            names.join(", ")
        );
    }
    workloads.retain(|workload| {
        filters.is_empty() || filters.iter().any(|filter| picks(filter, workload.name))
    });
    Ok(workloads)
}

impl Workload {
    fn new(name: &'static str, source: Source, body: Body, messages: usize) -> Self {
        Self {
            name,
            source,
            body,
            messages,
            peer_divisor: 1,
            workers: 1,
            yields: false,
            runs: 3,
            tunings: Vec::new(),
        }
    }

    fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    fn yields(self) -> Self {
        Self {
            yields: true,
            ..self
        }
    }

    fn runs(self, runs: usize) -> Self {
        Self { runs, ..self }
    }

    fn peer_divisor(self, peer_divisor: usize) -> Self {
        Self {
            peer_divisor,
            ..self
        }
    }

    fn tuned(self, tunings: &[Tuning]) -> Self {
        Self {
            tunings: tunings.to_vec(),
            ..self
        }
    }

    pub fn is_pulsar(&self) -> bool {
        matches!(self.source, Source::Pulsar { .. })
    }
}
