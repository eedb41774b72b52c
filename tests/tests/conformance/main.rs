//! One set of promises, run against every broker.

mod live;
mod outsider;
mod sites;
mod worlds;

use callboard::MemoryBroker;

use self::{sites::*, worlds::*};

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

callboard_conformance::sites! {
    replicas_memory: MemorySite where logs,
    replicas_test_app_jetstream: SimulatedJetStream,
    replicas_test_app_pulsar: SimulatedPulsar,
    replicas_nats: NatsSite<OneNode> where logs,
    replicas_cluster: NatsSite<Cluster> where logs,
    replicas_oldest_nats: NatsSite<OldestNode> where logs,
    replicas_oldest_cluster: NatsSite<OldestCluster> where logs,
    replicas_pulsar: PulsarSite where logs,
}
