//! The rows of the table.

mod logs;

use std::time::Duration;

use anyhow::{Result, ensure};
use common::{Body, Keys, Sharing, Source, Task, Tuning, Work};

use crate::contestant::Kind;
use crate::suite::SUITES;
use crate::tuning::{ONE_THREAD, all_cores, slices, threads, unordered, wide};

pub struct Workload {
    pub name: &'static str,
    pub source: Source,
    /// Whether JetStream has three nodes, and each stream three replicas.
    pub is_clustered: bool,
    pub task: Task,
    pub body: Body,
    pub messages: usize,
    /// RustStream gets `messages` divided by this, where a full run would take it minutes.
    pub peer_divisor: usize,
    pub workers: usize,
    pub work: Work,
    pub runs: usize,
    pub keys: Option<Keys>,
    pub sharing: Sharing,
    /// The tunings of RustStream that lead under `--sweep`.
    pub tunings: Vec<Tuning>,
}

fn all() -> Vec<Workload> {
    use Body::{Cbor, MessagePack, Nested, Protobuf, Small, Text};
    use Source::{Core, CoreRetries, JetStream, Memory, Pulsar};
    use Task::{
        Actor, Batch, Consume, Idle, Jitter, Keyed, Layer, Manual, Publish, Reject, Replay,
        Replicas, Reply, Test,
    };
    let pulsar = |batch, is_cached| Pulsar { batch, is_cached };
    let (batched, single, cached) = (pulsar(100, false), pulsar(1, false), pulsar(1, true));
    let row = Workload::new;
    let (some, many) = (slices(512), slices(16_384));
    let sleep = Work::Sleep(Duration::from_millis(1));
    let compute = Work::Compute(Duration::from_micros(50));
    let large = Text(256 << 10);
    // The rows where the peer's only tuning is its runtime.
    let simple = |name, source, task, body, messages| {
        row(name, source, body, messages)
            .task(task)
            .tuned(&[ONE_THREAD])
    };
    let on_stream =
        |name, task, body| simple(name, JetStream, task, body, 100_000).tuned(&[wide(ONE_THREAD)]);
    let on_topic = |name, task, body| simple(name, batched, task, body, 300_000).peer_divisor(20);
    let shared = |name, source| {
        row(name, source, Text(128), 100_000)
            .task(Replicas)
            .workers(16)
            .work(sleep)
            .runs(1)
    };
    vec![
        row("memory-small-w1", Memory, Small, 6_000_000).tuned(&[ONE_THREAD, some]),
        row("memory-small-w1-yield", Memory, Small, 1_200_000)
            .work(Work::Yield)
            .tuned(&[ONE_THREAD, some]),
        row("memory-small-w1-spawn", Memory, Small, 400_000)
            .work(Work::Spawn)
            .tuned(&[ONE_THREAD, some]),
        row("memory-small-w64", Memory, Small, 3_000_000)
            .workers(64)
            .tuned(&[ONE_THREAD, some]),
        row("memory-small-w64-yield", Memory, Small, 2_500_000)
            .workers(64)
            .work(Work::Yield)
            .tuned(&[ONE_THREAD, some, all_cores(some)]),
        row("memory-1k-w1", Memory, Nested(1024), 350_000).tuned(&[ONE_THREAD]),
        row("memory-1k-w64", Memory, Nested(1024), 500_000)
            .workers(64)
            .tuned(&[some, all_cores(some)]),
        simple("memory-256k", Memory, Consume, large, 4_000),
        row("memory-1ms-w256", Memory, Small, 50_000)
            .workers(256)
            .work(sleep)
            .tuned(&[ONE_THREAD, slices(32)]),
        row("memory-cpu", Memory, Small, 12_000)
            .workers(8)
            .work(compute)
            .tuned(&[threads(8), all_cores(slices(32))]),
        simple("memory-keyed", Memory, Keyed, Small, 600_000).workers(64),
        simple("memory-keyed-yield", Memory, Keyed, Small, 400_000)
            .workers(64)
            .work(Work::Yield),
        simple("memory-batch", Memory, Batch, Small, 2_000_000),
        simple("memory-manual", Memory, Manual, Small, 1_500_000),
        simple("memory-actor", Memory, Actor, Small, 300_000),
        simple("memory-actor-w8", Memory, Actor, Small, 300_000).workers(8),
        simple("memory-layer", Memory, Layer, Small, 1_500_000),
        simple("memory-msgpack", Memory, Consume, MessagePack, 1_500_000),
        simple("memory-cbor", Memory, Consume, Cbor, 1_000_000),
        simple("memory-protobuf", Memory, Consume, Protobuf, 1_500_000),
        row("core-32", Core, Text(32), 500_000).tuned(&[ONE_THREAD]),
        row("core-128", Core, Text(128), 2_400_000).tuned(&[ONE_THREAD]),
        row("core-1k", Core, Text(1024), 1_200_000).tuned(&[ONE_THREAD]),
        row("core-256k", Core, large, 5_000).tuned(&[ONE_THREAD]),
        simple("core-batch", Core, Batch, Text(128), 500_000),
        simple("core-keyed", Core, Keyed, Text(128), 1_200_000).workers(64),
        simple("core-actor", Core, Actor, Text(128), 2_000_000),
        simple("core-layer", Core, Layer, Text(128), 500_000),
        simple("core-msgpack", Core, Consume, MessagePack, 500_000),
        simple("core-cbor", Core, Consume, Cbor, 500_000),
        simple("core-protobuf", Core, Consume, Protobuf, 500_000),
        simple("core-publish-w1", Core, Publish, Small, 8_000),
        simple("core-publish-w256", Core, Publish, Small, 1_800_000).workers(256),
        row("jetstream-32", JetStream, Text(32), 100_000).tuned(&[ONE_THREAD, wide(many)]),
        row("jetstream-128", JetStream, Text(128), 500_000).tuned(&[ONE_THREAD, wide(many)]),
        row("jetstream-1k", JetStream, Text(1024), 350_000)
            .tuned(&[ONE_THREAD, wide(slices(4096))]),
        row("jetstream-256k", JetStream, large, 5_000).tuned(&[ONE_THREAD]),
        row("jetstream-1ms-w256", JetStream, Text(128), 50_000)
            .workers(256)
            .work(sleep)
            .tuned(&[wide(ONE_THREAD)]),
        on_stream("jetstream-batch", Batch, Text(128)),
        simple("jetstream-keyed", JetStream, Keyed, Text(128), 400_000)
            .tuned(&[wide(ONE_THREAD)])
            .workers(64),
        on_stream("jetstream-actor", Actor, Text(128)),
        on_stream("jetstream-layer", Layer, Text(128)),
        on_stream("jetstream-msgpack", Consume, MessagePack),
        on_stream("jetstream-cbor", Consume, Cbor),
        on_stream("jetstream-protobuf", Consume, Protobuf),
        row("jetstream-reply", JetStream, Text(128), 190_000)
            .task(Reply)
            .peer_divisor(10)
            .tuned(&[
                wide(unordered(256, ONE_THREAD)),
                wide(unordered(256, slices(64))),
            ]),
        simple("jetstream-publish-w1", JetStream, Publish, Small, 20_000),
        simple("jetstream-publish-w256", JetStream, Publish, Small, 280_000).workers(256),
        row("jetstream-reject", JetStream, Text(128), 30_000).task(Reject),
        row("jetstream-replay", JetStream, Text(128), 20_000).task(Replay),
        shared("jetstream-replicas", JetStream),
        row("cluster-128", JetStream, Text(128), 400_000)
            .clustered()
            .tuned(&[ONE_THREAD, wide(many)]),
        row("cluster-100k", JetStream, Text(100_000), 12_000)
            .clustered()
            .tuned(&[ONE_THREAD]),
        row("cluster-reply", JetStream, Text(128), 120_000)
            .clustered()
            .task(Reply)
            .peer_divisor(10)
            .tuned(&[
                wide(unordered(256, ONE_THREAD)),
                wide(unordered(256, slices(64))),
            ]),
        simple("core-request", Core, Reply, Text(128), 12_000),
        simple("core-subscriptions-1000", Core, Idle, Text(128), 1_000).runs(1),
        simple(
            "jetstream-subscriptions-1000",
            JetStream,
            Idle,
            Text(128),
            1_000,
        )
        .runs(1),
        row("core-retries", CoreRetries, Text(128), 500_000).tuned(&[ONE_THREAD]),
        simple(
            "core-retries-jitter",
            CoreRetries,
            Jitter,
            Text(128),
            300_000,
        ),
        row("pulsar-batched-128", batched, Text(128), 4_000_000)
            .peer_divisor(40)
            .tuned(&[some, many]),
        // Any longer would outgrow the broker's cache, and measure its disk.
        row("pulsar-batched-1k", batched, Text(1024), 150_000).tuned(&[some, many]),
        row("pulsar-single-128", single, Text(128), 60_000).tuned(&[some, all_cores(many)]),
        row("pulsar-single-1k", single, Text(1024), 60_000).tuned(&[some, all_cores(many)]),
        row("pulsar-cached-128", cached, Text(128), 800_000)
            .peer_divisor(8)
            .tuned(&[some, all_cores(many)]),
        row("pulsar-cached-1k", cached, Text(1024), 100_000).tuned(&[some, all_cores(many)]),
        simple("pulsar-cached-32", cached, Consume, Text(32), 60_000),
        simple("pulsar-256k", single, Consume, large, 400),
        on_topic("pulsar-batch", Batch, Text(128)),
        on_topic("pulsar-keyed", Keyed, Text(128)).workers(64),
        on_topic("pulsar-actor", Actor, Text(128)),
        on_topic("pulsar-layer", Layer, Text(128)),
        on_topic("pulsar-msgpack", Consume, MessagePack),
        on_topic("pulsar-cbor", Consume, Cbor),
        on_topic("pulsar-protobuf", Consume, Protobuf),
        simple("pulsar-reply", batched, Reply, Text(128), 50_000)
            .peer_divisor(500)
            .tuned(&[unordered(64, ONE_THREAD)]),
        simple("pulsar-publish-w1", single, Publish, Small, 1_000),
        // RustStream fails with 256 in flight.
        simple("pulsar-publish-w64", single, Publish, Small, 20_000).workers(64),
        shared("pulsar-replicas", batched),
        // RustStream's harness gives up after 10,000 steps.
        row("test-app", Memory, Small, 4_000).task(Test),
    ]
}

/// Those of the manual, which each run for a second or more. The others are for finding a regression.
const DOCUMENTED: &str = "partitions-1000 partitions-100000 partitions-cluster partitions-skewed \
    partitions-1kb partitions-100kb partitions-1ms partitions-live \
    ledger-1000 ledger-100000 ledger-output ledger-cluster ledger-10kb ledger-live \
    ledger-pulsar ledger-restore ledger-5000000 \
    pulsar-batched-128 pulsar-cached-128 pulsar-single-128 jetstream-128 jetstream-keyed \
    jetstream-reply jetstream-publish-w1 cluster-128 cluster-100k core-128 core-keyed core-actor \
    core-publish-w256 core-request memory-small-w1 features pulsar-producers postgres";

/// The workloads and suites that any filter picks: the one of that name, or else all whose names contain it.
pub fn select(filters: &[String]) -> Result<(Vec<Workload>, Vec<&'static str>)> {
    let documented = Vec::from_iter(DOCUMENTED.split(' ').map(str::to_owned));
    let filters = if filters.is_empty() {
        &documented
    } else {
        filters
    };
    let mut workloads = all();
    workloads.extend(logs::all());
    let names: Vec<&str> = workloads.iter().map(|it| it.name).chain(SUITES).collect();
    let picks = |filter: &str, name: &str| {
        filter == "all" || name == filter || (!names.contains(&filter) && name.contains(filter))
    };
    for filter in filters {
        let known = names.iter().any(|name| picks(filter, name));
        ensure!(
            known,
            "no workload matches {filter:?}; there are: {}",
            names.join(", ")
        );
    }
    let is_picked = |name: &&str| filters.iter().any(|filter| picks(filter, name));
    workloads.retain(|workload| is_picked(&workload.name));
    Ok((workloads, SUITES.into_iter().filter(is_picked).collect()))
}

impl Workload {
    fn new(name: &'static str, source: Source, body: Body, messages: usize) -> Self {
        Self {
            name,
            source,
            body,
            messages,
            is_clustered: false,
            peer_divisor: 1,
            workers: 1,
            task: Task::Consume,
            work: Work::Nothing,
            runs: 3,
            keys: None,
            sharing: Sharing::default(),
            tunings: Vec::new(),
        }
    }

    fn clustered(self) -> Self {
        Self {
            is_clustered: true,
            ..self
        }
    }

    fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    fn task(self, task: Task) -> Self {
        let keys = (task == Task::Keyed).then_some(Keys::HOT);
        Self { task, keys, ..self }
    }

    fn work(self, work: Work) -> Self {
        Self { work, ..self }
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

    pub fn is_run_by(&self, kind: Kind) -> bool {
        match kind {
            Kind::Callboard => true,
            Kind::Kafka | Kind::KafkaTuned => self.task == Task::Ledger && !self.tunings.is_empty(),
            // Its defaults are in the rows without a log.
            Kind::Peer if self.task.has_log() => false,
            Kind::Tuned if self.task.has_log() => !self.tunings.is_empty(),
            Kind::Peer | Kind::Tuned => {
                !matches!(self.task, Task::Reject | Task::Replay | Task::Replicas)
            }
            Kind::Plain if self.is_pulsar() => self.is_json() && self.task == Task::Consume,
            // A bare loop has no keys, slices, codecs or other interfaces to compare.
            Kind::Plain => {
                self.is_json() && matches!(self.task, Task::Consume | Task::Reply | Task::Publish)
            }
        }
    }

    pub fn is_test(&self) -> bool {
        self.task == Task::Test
    }

    pub fn is_json(&self) -> bool {
        matches!(self.body, Body::Small | Body::Text(_) | Body::Nested(_))
    }

    pub fn is_pulsar(&self) -> bool {
        matches!(self.source, Source::Pulsar { .. })
    }
}
