//! The brokers that replicas share.

use std::marker::PhantomData;

use callboard::{Source, prelude::*};
use callboard_conformance::{Place, Site};
use callboard_tests::{Server, Topic};

use crate::worlds::{JetStream, Kind, Pulsar, Servers};

fn place(
    name: &str,
    source: impl Into<Source>,
    broker: impl Fn() -> callboard::Broker + 'static,
) -> Place {
    Place {
        app: name.to_owned(),
        broker: Box::new(broker),
        source: source.into(),
        is_partitioned: false,
        input: format!("{name}.in"),
        output: Destination::stream(format!("{name}.out")),
    }
}

fn durable(name: &str) -> JetStreamSubject {
    JetStreamSubject::new(format!("{name}.in"), name).durable("workers")
}

fn topic(name: &str, broker: impl Fn() -> callboard::Broker + 'static) -> Place {
    Place {
        is_partitioned: true,
        input: name.to_owned(),
        output: Destination::topic(format!("{name}-out")),
        ..place(name, PulsarSubscription::new(name, "workers"), broker)
    }
}

pub struct MemorySite(MemoryBroker);

impl Site for MemorySite {
    async fn open() -> Self {
        Self(MemoryBroker::new())
    }

    async fn place(&self, name: &str) -> Place {
        let broker = self.0.clone();
        place(name, format!("{name}.in"), move || broker.clone().into())
    }
}

pub struct SimulatedJetStream;

impl Site for SimulatedJetStream {
    const IS_SIMULATED: bool = true;

    async fn open() -> Self {
        Self
    }

    async fn place(&self, name: &str) -> Place {
        place(name, durable(name), JetStream::broker)
    }
}

pub struct SimulatedPulsar;

impl Site for SimulatedPulsar {
    const IS_SIMULATED: bool = true;

    async fn open() -> Self {
        Self
    }

    async fn place(&self, name: &str) -> Place {
        topic(name, Pulsar::broker)
    }
}

pub struct NatsSite<N>(Server, PhantomData<N>);

impl<N: Servers> Site for NatsSite<N> {
    async fn open() -> Self {
        Self(Server::on_all(N::start()).await, PhantomData)
    }

    async fn place(&self, name: &str) -> Place {
        self.0.add_stream(name, &format!("{name}.*")).await;
        let url = self.0.url();
        place(name, durable(name), move || NatsBroker::new(&url).into())
    }
}

pub struct PulsarSite;

impl Site for PulsarSite {
    async fn open() -> Self {
        Self
    }

    async fn place(&self, name: &str) -> Place {
        let fresh = Topic::fresh(name);
        fresh.admin("PUT", "/partitions", "4");
        let url = fresh.broker.url();
        topic(&fresh.name, move || PulsarBroker::new(&url).into())
    }
}
