//! One set of promises, run against every broker.

mod live;
mod outsider;
mod worlds;

use callboard::MemoryBroker;

use self::worlds::*;

callboard_conformance::broker!(memory, MemoryBroker::new(), "jobs", "jobs");

callboard_conformance::worlds! {
    test_app_core: Simulated<Core>,
    test_app_jetstream: Simulated<JetStream>,
    test_app_pulsar: Simulated<Pulsar>,
    nats_core: Real<Core, OneNode> where threads,
    nats_jetstream: Real<JetStream, OneNode> where threads,
    cluster_core: Real<Core, Cluster>,
    cluster_jetstream: Real<JetStream, Cluster>,
    oldest_nats_core: Real<Core, OldestNode>,
    oldest_nats_jetstream: Real<JetStream, OldestNode>,
    oldest_cluster_jetstream: Real<JetStream, OldestCluster>,
    pulsar: RealPulsar where threads,
}
