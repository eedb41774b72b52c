//! Each broker behind one interface. Every world has one subscription, which reads `jobs`.

use std::marker::PhantomData;

use bytes::Bytes;
use callboard::{
    Broker, DeadLetter, Message, Source, SubscriptionHealth, prelude::*, testing::TestApp,
};
use callboard_conformance::World;
use callboard_tests::{Letter, Server, Topic, eventually, ms};
use test_brokers::Nats;

pub trait Kind {
    fn source() -> Source;

    /// One that TestApp must never connect to.
    fn broker() -> Broker {
        NatsBroker::new("nats://127.0.0.1:1").into()
    }
}

pub struct Core;
pub struct JetStream;
pub struct Pulsar;

impl Kind for Core {
    fn source() -> Source {
        "jobs".into()
    }
}

impl Kind for JetStream {
    fn source() -> Source {
        Server::jobs().create_stream().into()
    }
}

impl Kind for Pulsar {
    fn source() -> Source {
        PulsarSubscription::new("jobs", "workers").into()
    }

    fn broker() -> Broker {
        PulsarBroker::new("pulsar://127.0.0.1:1").into()
    }
}

fn engine() -> Engine {
    Engine::new(AppInfo::new("test", "1"))
}

fn owned(headers: &[(&str, &str)]) -> Headers {
    headers
        .iter()
        .map(|(name, value)| (name.to_string(), *value))
        .collect()
}

fn stored(letters: Vec<DeadLetter>) -> Vec<Letter> {
    let stored = letters.into_iter().map(|letter| {
        let mut headers = letter.message.headers.clone();
        letter.describe(&mut headers);
        Letter {
            payload: letter.message.payload.clone(),
            headers,
        }
    });
    stored.collect()
}

pub struct Simulated<S>(TestApp, RunningApp, PhantomData<S>);

impl<S: Kind> World for Simulated<S> {
    async fn with(mount: impl FnOnce(&mut Mounts, Source)) -> Self {
        let app = engine().with_broker(S::broker(), |b| mount(b, S::source()));
        let app = TestApp::start(app).await.unwrap();
        let running = app.running();
        Self(app, running, PhantomData)
    }

    async fn publish(&self, headers: &[(&str, &str)], payload: Bytes) {
        self.0
            .publish_message(Message::new("jobs", payload).with_headers(owned(headers)))
            .await;
    }

    async fn letters(&self) -> Vec<Letter> {
        stored(self.0.dead_letters())
    }

    fn app(&self) -> &RunningApp {
        &self.1
    }

    async fn until(&self, is_met: impl Fn(&SubscriptionHealth) -> bool) -> SubscriptionHealth {
        eventually(async || {
            self.0.advance(ms(1)).await;
            let health = self.0.health().subscriptions.remove(0);
            if is_met(&health) {
                Ok(health)
            } else {
                Err(format!("{health:#?}"))
            }
        })
        .await
    }

    async fn shutdown(&self) {
        self.0.shutdown().await.unwrap();
    }
}

/// The NATS servers of a world.
pub trait Servers {
    fn start() -> Vec<Nats>;
}

pub struct OneNode;
pub struct Cluster;
pub struct OldestNode;
pub struct OldestCluster;

impl Servers for OneNode {
    fn start() -> Vec<Nats> {
        vec![Nats::start()]
    }
}

impl Servers for Cluster {
    fn start() -> Vec<Nats> {
        Nats::cluster(3)
    }
}

impl Servers for OldestNode {
    fn start() -> Vec<Nats> {
        vec![Nats::oldest()]
    }
}

impl Servers for OldestCluster {
    fn start() -> Vec<Nats> {
        Nats::oldest_cluster(3)
    }
}

pub struct Real<S, N>(Server, RunningApp, PhantomData<(S, N)>);

impl<S: Kind, N: Servers> World for Real<S, N> {
    async fn with(mount: impl FnOnce(&mut Mounts, Source)) -> Self {
        let server = Server::on_all(N::start()).await;
        let app = server.run(|b| mount(b, S::source())).await;
        server.await_interest().await;
        Self(server, app, PhantomData)
    }

    async fn publish(&self, headers: &[(&str, &str)], payload: Bytes) {
        self.0.send_with("jobs", headers, payload).await;
    }

    async fn letters(&self) -> Vec<Letter> {
        self.0.stored(Server::DEFAULT_STORE).await
    }

    fn app(&self) -> &RunningApp {
        &self.1
    }
}

pub struct RealPulsar(Topic<'static>, RunningApp);

impl World for RealPulsar {
    async fn with(mount: impl FnOnce(&mut Mounts, Source)) -> Self {
        let topic = Topic::fresh("jobs");
        let app = engine().with_broker(PulsarBroker::new(topic.broker.url()), |b| {
            mount(b, topic.source().into())
        });
        let app = app.start().await.unwrap();
        Self(topic, app)
    }

    async fn publish(&self, headers: &[(&str, &str)], payload: Bytes) {
        self.0.send_with(headers, payload).await;
    }

    async fn letters(&self) -> Vec<Letter> {
        self.0.dead().letters().await
    }

    fn app(&self) -> &RunningApp {
        &self.1
    }

    fn subject(&self) -> String {
        self.0.name.clone()
    }
}
