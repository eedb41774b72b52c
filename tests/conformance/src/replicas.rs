//! The replicas of one app in one [`Place`], and a client that sends to them.

use std::{fmt::Debug, time::Duration};

use callboard::{
    Message, Mount, Mounts, Raw, RunningApp,
    prelude::{App, AppInfo, Engine},
    testing::{Replica, TestApp},
};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::{PATIENCE, Place, Site, ms};

/// The subscription's name.
pub(crate) const NAME: &str = "shared";
const KEY_HEADER: &str = "key";

/// Includes the app's one handler.
pub(crate) trait Include: for<'a> Fn(&'a mut Mounts, &Route) -> &'a mut Mount {}

impl<F: for<'a> Fn(&'a mut Mounts, &Route) -> &'a mut Mount> Include for F {}

/// How a message gets to a key of the mount.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) input: String,
    pub(crate) is_partitioned: bool,
}

pub(crate) struct Replicas {
    pub(crate) test: TestApp,
    pub(crate) place: Place,
    include: Box<dyn Include>,
    /// On a real broker, so that sending depends on no replica.
    client: Option<RunningApp>,
}

fn engine(place: &Place, include: &dyn Include) -> Engine {
    let route = Route {
        input: place.input.clone(),
        is_partitioned: place.is_partitioned,
    };
    Engine::new(AppInfo::new(&place.app, "1")).with_broker((place.broker)(), |b| {
        let mount = include(b, &route).name(NAME).source(place.source.clone());
        mount.reply_to(place.output.clone()).backoff(ms(100));
        match place.is_partitioned {
            true => mount.by_key(),
            false => mount.by_header(KEY_HEADER).partitions(4),
        };
    })
}

impl Replicas {
    /// Starts one.
    pub(crate) async fn start<S: Site>(
        site: &S,
        name: &str,
        include: impl for<'a> Fn(&'a mut Mounts, &Route) -> &'a mut Mount + 'static,
    ) -> Self {
        let place = site.place(name).await;
        let app = engine(&place, &include);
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
            include: Box::new(include),
            client,
        }
    }

    pub(crate) fn app(&self) -> Engine {
        engine(&self.place, &self.include)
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

    pub(crate) async fn send(&self, key: Option<&str>, value: &impl Serialize) {
        let (input, payload) = (&*self.place.input, serde_json::to_vec(value).unwrap());
        let own_key = key.filter(|_| self.place.is_partitioned);
        let Some(client) = &self.client else {
            let headers = key.iter().map(|key| (KEY_HEADER.to_owned(), *key));
            let mut message = Message::new(input, payload).with_headers(headers.collect());
            message.details_mut().key = own_key.map(str::to_owned);
            return self.test.publish_message(message).await;
        };
        let to = match self.place.is_partitioned {
            true => callboard::Destination::from(input),
            false => callboard::Destination::stream(input),
        };
        let mut publish = client.publisher().publish(to, &Raw(payload.into()));
        publish = key
            .into_iter()
            .fold(publish, |it, key| it.header(KEY_HEADER, key));
        own_key
            .into_iter()
            .fold(publish, |it, key| it.key(key))
            .await
            .unwrap();
    }

    pub(crate) async fn pass(&self, time: Duration) {
        match self.client {
            Some(_) => sleep(time).await,
            None => self.test.advance(time).await,
        }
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
