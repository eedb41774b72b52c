//! Testing an app with no server, on virtual time.
//!
//! ```
//! use std::time::Duration;
//!
//! use callboard::{Outcome, prelude::*, testing::TestApp};
//!
//! const RECHECK: Duration = Duration::from_secs(30);
//!
//! #[subscriber("payments.settled")]
//! async fn reconcile(_amount: &u32, ctx: &mut Context<'_>) -> HandlerOutcome {
//!     match ctx.attempt() {
//!         1 => HandlerOutcome::retry_after(RECHECK),
//!         _ => HandlerOutcome::ack(),
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), callboard::Error> {
//! let app = Engine::new(AppInfo::new("payments", "0.1.0"))
//!     .with_broker(NatsBroker::new("nats://localhost:4222"), |b| {
//!         b.include(reconcile);
//!     });
//!
//! let app = TestApp::start(app).await?;
//! app.publish("payments.settled", &250).await;
//! app.advance(RECHECK).await;
//! app.subscription("reconcile")
//!     .assert_outcomes(&[Outcome::RetryAfter(RECHECK), Outcome::Ack]);
//! # Ok(())
//! # }
//! ```

mod calls;
mod stage;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::Serialize;

pub use self::calls::{Call, Calls};
use self::{calls::Record, stage::Stage};
use crate::{
    App, Broker, DeadLetter, Encode, Error, Health, MemoryBroker, Message, Payload, PublishError,
    RunningApp, boot::boot, memory::Imitation, subject,
};

/// The production app and its real actors, with every broker replaced by one in memory.
///
/// Use it in a plain `#[tokio::test]`. It pauses tokio's clock, and touches no disk. Each method
/// returns once the app has done all that it can without time passing. A handler that waits for
/// real I/O or another thread is therefore left running: give it a fake to talk to.
pub struct TestApp {
    stage: Stage,
    running: RunningApp,
    brokers: Vec<MemoryBroker>,
    record: Record,
}

impl TestApp {
    /// Starts the app. Start-up makes the same checks as in production, less those that need a
    /// server.
    pub async fn start(app: impl App) -> Result<Self, Error> {
        let stage = Stage::new().await?;
        let (mut blueprint, state) = app.into_engine().into_parts();
        let mut brokers = vec![MemoryBroker::new()];
        for (Broker(transport), _) in &mut blueprint.brokers {
            // The app's own memory broker stays, as its handlers may hold a clone to publish on.
            let broker = transport.as_memory().unwrap_or(&brokers[0]).clone();
            if !brokers.iter().any(|known| known.is(&broker)) {
                brokers.push(broker.clone());
            }
            *transport = Box::new(Imitation {
                broker,
                family: transport.family(),
            });
        }
        brokers.iter().for_each(MemoryBroker::begin_test);
        let record = Record::default();
        let host = Some(tokio::runtime::Handle::current());
        let running = stage
            .run(boot(
                blueprint,
                state,
                host,
                Some(record.observer()),
                &mut None,
            ))
            .await?;
        Ok(Self {
            stage,
            running,
            brokers,
            record,
        })
    }

    /// Publishes `value` as JSON.
    ///
    /// # Panics
    /// If `value` cannot be written as JSON, or `subject` cannot be published to.
    pub async fn publish(&self, subject: &str, value: &(impl Serialize + ?Sized)) {
        self.publish_raw(
            subject,
            serde_json::to_vec(value).expect("the value can be JSON"),
        )
        .await;
    }

    /// Publishes bytes as they are.
    pub async fn publish_raw(&self, subject: &str, payload: impl Into<Bytes>) {
        self.publish_message(Message::new(subject, payload)).await;
    }

    /// Publishes a message with headers.
    pub async fn publish_message(&self, message: Message) {
        for broker in &self.brokers {
            broker
                .inject(message.clone())
                .unwrap_or_else(|error| panic!("cannot publish: {error}"));
        }
        self.stage.run(async {}).await;
    }

    /// Sends `value` as a request in the first broker's format, and returns the answer. Time passes
    /// as far as that needs, up to `timeout`.
    pub async fn request<R: Payload>(
        &self,
        subject: &str,
        value: &(impl Encode + ?Sized),
        timeout: Duration,
    ) -> Result<R, PublishError> {
        self.stage
            .run(
                self.running
                    .publisher()
                    .publish(subject, value)
                    .request(timeout),
            )
            .await
    }

    /// Moves time on, firing each timer in order. Time moves at no other point before shutdown.
    pub async fn advance(&self, time: Duration) {
        self.stage.run(tokio::time::sleep(time)).await;
    }

    /// The finished calls of a subscription so far.
    ///
    /// # Panics
    /// If the app has no subscription of that name.
    #[track_caller]
    pub fn subscription(&self, name: &str) -> Calls {
        let names: Vec<_> = self
            .health()
            .subscriptions
            .into_iter()
            .map(|it| it.name)
            .collect();
        assert!(
            names.iter().any(|it| it == name),
            "the app has no subscription {name:?}; it has {names:?}"
        );
        self.record.calls(name)
    }

    /// What the app has published to subjects that match `pattern`, retry copies included.
    pub fn published(&self, pattern: &str) -> Vec<Arc<Message>> {
        let all = self.brokers.iter().flat_map(MemoryBroker::recorded);
        all.filter(|message| subject::covers(pattern, &message.subject))
            .collect()
    }

    /// Every dead letter so far.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        self.brokers
            .iter()
            .flat_map(MemoryBroker::dead_letters)
            .collect()
    }

    /// How each subscription is doing.
    pub fn health(&self) -> Health {
        self.running.health()
    }

    /// The app's handle, for its events and controls. The app acts on them in the next method
    /// called here, so its own `shutdown` would wait for ever.
    pub fn running(&self) -> &RunningApp {
        &self.running
    }

    /// Shuts the app down as in production, letting time pass as far as that needs.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.stage.run(self.running.shutdown()).await
    }
}

impl std::fmt::Debug for TestApp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("TestApp").field(&self.health()).finish()
    }
}
