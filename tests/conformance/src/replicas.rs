//! The replicas of one app in one [`Place`], and a client that sends to them.

use std::{fmt::Debug, time::Duration};

use callboard::{
    Destination, Message, Mount, Mounts, Publish, RunningApp,
    prelude::{App, AppInfo, Engine},
    testing::{Replica, TestApp},
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::{PATIENCE, Place, Site, ms};

/// The subscription's name.
pub(crate) const NAME: &str = "shared";
pub(crate) const KEY_HEADER: &str = "key";

/// Includes the app's one handler.
type Include = fn(&mut Mounts) -> &mut Mount;

/// How a message gets to a key of the mount.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Route {
    pub(crate) input: String,
    pub(crate) is_partitioned: bool,
}

pub(crate) struct Replicas {
    pub(crate) test: TestApp,
    pub(crate) place: Place,
    include: Include,
    /// On a real broker, so that sending depends on no replica.
    client: Option<RunningApp>,
}

fn engine(place: &Place, include: Include) -> Engine {
    Engine::new(AppInfo::new(&place.app, "1")).with_broker((place.broker)(), |b| {
        let mount = include(b).name(NAME).source(place.source.clone());
        mount.reply_to(place.output.clone()).backoff(ms(100));
        match place.is_partitioned {
            true => mount.by_key().partitions(4),
            false => mount.by_header(KEY_HEADER).partitions(4),
        };
    })
}

impl Replicas {
    /// Starts one.
    pub(crate) async fn start<S: Site>(site: &S, name: &str, include: Include) -> Self {
        let place = site.place(name).await;
        let app = engine(&place, include);
        let (test, client) = match S::IS_SIMULATED {
            true => (TestApp::start(app).await, None),
            false => {
                let client = Engine::new(AppInfo::new("client", "1"));
                let client = client.with_broker((place.broker)(), |_| {}).start().await;
                (TestApp::start_live(app).await, Some(client.unwrap()))
            }
        };
        Self {
            test: test.unwrap(),
            place,
            include,
            client,
        }
    }

    pub(crate) fn app(&self) -> Engine {
        self.app_with(self.include)
    }

    /// Another version of the app.
    pub(crate) fn app_with(&self, include: Include) -> Engine {
        engine(&self.place, include)
    }

    pub(crate) fn route(&self) -> Route {
        Route {
            input: self.place.input.clone(),
            is_partitioned: self.place.is_partitioned,
        }
    }

    /// Starts another, and waits until all have their shares.
    pub(crate) async fn join(&self) -> Replica<'_> {
        let replica = self.test.add_replica(self.app()).await.unwrap();
        self.until_shared().await;
        replica
    }

    pub(crate) async fn until_shared(&self) {
        let shares = || {
            let share = |replica: Replica| {
                let partitions = replica.health().subscriptions.remove(0).partitions;
                partitions.iter().filter(|it| it.is_here).count()
            };
            Vec::from_iter(self.test.replicas().into_iter().map(share))
        };
        let is_even = |all: &Vec<usize>| {
            all.iter().sum::<usize>() == 4 && all.iter().all(|it| *it >= 4 / all.len())
        };
        self.until(async || shares(), is_even).await;
    }

    pub(crate) fn publish(
        &self,
        app: &RunningApp,
        key: Option<&str>,
        value: &impl Serialize,
    ) -> Publish {
        let (input, publisher) = (&*self.place.input, app.publisher());
        let publish = match self.place.is_partitioned {
            true => publisher.publish(input, value),
            false => publisher.publish(Destination::stream(input), value),
        };
        match key {
            Some(key) if self.place.is_partitioned => publish.key(key),
            Some(key) => publish.header(KEY_HEADER, key),
            None => publish,
        }
    }

    pub(crate) async fn send(&self, key: Option<&str>, value: &impl Serialize) {
        if let Some(client) = &self.client {
            self.publish(client, key, value).await.unwrap();
            return;
        }
        let headers = key.iter().map(|key| (KEY_HEADER.to_owned(), *key));
        let message = Message::new(&*self.place.input, serde_json::to_vec(value).unwrap());
        let mut message = message.with_headers(headers.collect());
        if self.place.is_partitioned {
            message.details_mut().key = key.map(str::to_owned);
        }
        self.test.publish_message(message).await;
    }

    /// A live app runs by itself, and need not come to rest.
    pub(crate) async fn drive<T>(&self, future: impl Future<Output = T>) -> T {
        match self.client {
            Some(_) => future.await,
            None => self.test.run(future).await,
        }
    }

    pub(crate) async fn pass(&self, time: Duration) {
        self.drive(sleep(time)).await;
    }

    /// Lets time pass until what `read` gives `is_met`, and returns that.
    pub(crate) async fn until<T: Debug>(
        &self,
        read: impl AsyncFn() -> T,
        is_met: impl Fn(&T) -> bool,
    ) -> T {
        let start = Instant::now();
        loop {
            let value = read().await;
            if is_met(&value) {
                return value;
            }
            let app = &self.place.app;
            assert!(start.elapsed() < PATIENCE, "{app} is still at {value:?}");
            self.pass(ms(50)).await;
        }
    }

    /// The replies and other outputs that were stored at the place's `output`.
    pub(crate) fn outputs<T: callboard::Payload>(&self) -> Vec<T> {
        self.test.published(self.place.output.name()).payloads()
    }

    pub(crate) async fn stop(self) {
        self.test.shutdown().await.unwrap();
        if let Some(client) = self.client {
            client.shutdown().await.unwrap();
        }
    }
}
