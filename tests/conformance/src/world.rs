//! An app on one broker, as the tests see it.

use std::{cell::OnceCell, marker::PhantomData};

use bytes::Bytes;
use callboard::{
    Broker, Headers, Message, Mount, Mounts, Raw, RunningApp, Selection, Source,
    SubscriptionHealth,
    prelude::{App, AppInfo, Engine},
};

use crate::{Job, Scripted, Step};

/// An app with one subscription. Implement it to publish and read letters with a client of your
/// own; otherwise [`broker!`](crate::broker) is enough.
#[allow(async_fn_in_trait, reason = "the tests run on one thread")]
pub trait World: Sized {
    async fn with(mount: impl FnOnce(&mut Mounts, Source)) -> Self;
    async fn publish(&self, headers: &[(&str, &str)], payload: Bytes);
    /// Every dead letter that is stored by now.
    async fn letters(&self) -> Vec<Letter>;
    fn app(&self) -> &RunningApp;

    async fn start(handler: &Scripted, configure: impl FnOnce(&mut Mount)) -> Self {
        Self::with(|b, source| configure(b.include(handler.on(source)))).await
    }

    /// The subject or topic, as the handler sees it.
    fn subject(&self) -> String {
        "jobs".to_owned()
    }

    /// Lets time pass until the subscription's health satisfies `is_met`.
    async fn until(&self, is_met: impl Fn(&SubscriptionHealth) -> bool) -> SubscriptionHealth {
        crate::health(self.app(), is_met).await
    }

    async fn shutdown(&self) {
        self.app().shutdown().await.unwrap();
    }

    async fn send(&self, id: u64, steps: &[Step]) {
        self.publish(&[], Job::bytes(id, steps)).await;
    }
}

/// A stored dead letter.
#[derive(Clone, Debug)]
pub struct Letter {
    pub payload: Bytes,
    pub headers: Headers,
}

impl Letter {
    /// One of the engine's own headers, by the end of its name.
    pub fn fact(&self, name: &str) -> &str {
        self.headers
            .get_str(&format!("x-callboard-{name}"))
            .unwrap_or_default()
    }
}

/// A broker that no other test uses, a source there, and the subject or topic that reaches it.
pub struct Setup {
    pub broker: Broker,
    pub source: Source,
    pub destination: String,
}

/// Makes a [`Setup`] for each test.
#[allow(async_fn_in_trait, reason = "the tests run on one thread")]
pub trait MakeSetup {
    async fn make() -> Setup;
}

/// The world that needs nothing but the app: it publishes and reads letters through that.
pub struct ThroughApp<M> {
    app: RunningApp,
    destination: String,
    /// An app that has stopped lists none.
    letters_at_shutdown: OnceCell<Vec<Letter>>,
    maker: PhantomData<M>,
}

impl<M: MakeSetup> World for ThroughApp<M> {
    async fn with(mount: impl FnOnce(&mut Mounts, Source)) -> Self {
        let Setup {
            broker,
            source,
            destination,
        } = M::make().await;
        let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| mount(b, source));
        Self {
            app: app.start().await.unwrap(),
            destination,
            letters_at_shutdown: OnceCell::new(),
            maker: PhantomData,
        }
    }

    async fn publish(&self, headers: &[(&str, &str)], payload: Bytes) {
        let message = self
            .app
            .publisher()
            .publish(&*self.destination, &Raw(payload));
        let message = headers
            .iter()
            .fold(message, |it, (name, value)| it.header(*name, *value));
        message.await.unwrap();
    }

    async fn shutdown(&self) {
        let _ = self.letters_at_shutdown.set(self.letters().await);
        self.app.shutdown().await.unwrap();
    }

    async fn letters(&self) -> Vec<Letter> {
        if let Some(letters) = self.letters_at_shutdown.get() {
            return letters.clone();
        }
        let (mut stored, mut letters) = (
            self.app.dead_letters().list(Selection::default()),
            Vec::new(),
        );
        while let Some(letter) = stored.recv().await.unwrap() {
            let time = serde_json::to_value(&letter).unwrap()["time"]
                .as_str()
                .unwrap()
                .to_owned();
            let Message {
                mut headers,
                payload,
                subject,
                ..
            } = letter.message;
            for (fact, value) in [
                ("cause", letter.cause),
                ("error", letter.error),
                ("handler", letter.subscription),
                ("source", letter.source),
                ("original-subject", subject.to_string()),
                ("attempts", letter.attempts.to_string()),
                ("time", time),
            ] {
                headers.insert(format!("x-callboard-{fact}"), value);
            }
            letters.push(Letter { payload, headers });
        }
        letters
    }

    fn app(&self) -> &RunningApp {
        &self.app
    }

    fn subject(&self) -> String {
        self.destination.clone()
    }
}
