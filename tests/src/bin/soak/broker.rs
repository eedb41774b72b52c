//! A broker that keeps messages, as seen by clients other than the engine.

use callboard_tests::{Letter, Server, Topic};
use fastrand::Rng;
use futures_util::future::try_join_all;
use test_brokers::Pulsar;

use crate::{Mode, Result, service::SUBJECT};

/// Messages sent before their receipts are awaited.
const WINDOW: u64 = 2000;

pub enum Broker {
    JetStream(Box<Server>),
    Pulsar(Box<Pulsar>),
}

impl Broker {
    pub async fn jetstream() -> Self {
        Self::JetStream(Server::with_jobs().await.into())
    }

    pub fn pulsar() -> Self {
        Self::Pulsar(Pulsar::start(&[]).into())
    }

    pub fn address(&self) -> (Mode, String) {
        match self {
            Self::JetStream(server) => (Mode::JetStream, server.url()),
            Self::Pulsar(pulsar) => (Mode::Pulsar, pulsar.url()),
        }
    }

    /// Returns once the broker has confirmed each number below `count`.
    pub async fn fill(&self, count: u64, dice: &mut Rng) -> Result<()> {
        for first in (0..count).step_by(WINDOW as usize) {
            let payloads = (first..count.min(first + WINDOW)).map(|it| it.to_string().into());
            match self {
                Self::JetStream(server) => {
                    let mut receipts = Vec::new();
                    for payload in payloads {
                        let sent = server.jetstream.publish(SUBJECT, payload).await?;
                        receipts.push(sent.into_future());
                    }
                    try_join_all(receipts).await?;
                }
                Self::Pulsar(pulsar) => {
                    let per_entry = [1, 5, 20, 100][dice.usize(..4)];
                    let topic = Topic::on(pulsar, SUBJECT);
                    topic.send_payloads(payloads, per_entry).await;
                }
            }
        }
        Ok(())
    }

    /// Kills it, and returns once it is back.
    pub fn restart(&self) {
        match self {
            Self::JetStream(server) => server.restart(),
            Self::Pulsar(pulsar) => pulsar.restart(),
        }
    }

    /// How many messages or entries it holds unacknowledged, if it can say.
    pub async fn backlog(&self) -> Option<u64> {
        match self {
            Self::JetStream(server) => {
                let consumer = server.workers(|_| true).await;
                Some(consumer.num_pending + consumer.num_ack_pending as u64)
            }
            Self::Pulsar(pulsar) => {
                let stats = Topic::on(pulsar, SUBJECT).stats();
                stats["subscriptions"][Topic::WORKERS]["msgBacklog"].as_u64()
            }
        }
    }

    pub async fn letters(&self) -> Vec<Letter> {
        match self {
            Self::JetStream(server) => server.stored(Server::DEFAULT_STORE).await,
            Self::Pulsar(pulsar) => Topic::on(pulsar, SUBJECT).dead().letters().await,
        }
    }
}
