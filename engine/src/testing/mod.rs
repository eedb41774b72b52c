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

mod broker;
mod calls;
mod client;
mod entities;
mod environment;
mod faults;
mod feed;
mod link;
mod logs;
mod published;
mod record;
mod replica;
mod runtime;

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use callboard_core::MAX_DELAY;
use callboard_nats::subject;
use futures_util::future::LocalBoxFuture;

pub use self::{
    calls::{Call, Calls},
    faults::Fault,
    published::Published,
    replica::Replica,
};
use self::{
    client::{Client, Clients},
    environment::Environment,
    link::Link,
    record::Facts,
    replica::Process,
    runtime::PausedRuntime,
};
use crate::{
    App, BrokerError, DeadLetter, Encode, Error, Health, Message, Mounts, Payload, Problem,
    PublishError, RunningApp, Status, SubscriptionHealth, mount::MountPlan,
};

/// A seed must give the same run on any day, so its clock starts at 2030-01-01T00:00:00Z.
const SEEDED_START: Duration = Duration::from_secs(1_893_456_000);

type Restart = Box<dyn Fn(Replica<'_>) -> LocalBoxFuture<'_, Result<(), Error>>>;

/// The production app and its real actors, with every broker replaced by one in memory.
///
/// Use it in a plain `#[tokio::test]`. It pauses tokio's clock, and touches no disk. Each method
/// returns once the app has done all that it can without time passing. A handler that waits for
/// real I/O or another thread is therefore left running: give it a fake to talk to.
///
/// It can run [several replicas](Self::add_replica). A method that concerns one, such as
/// [`health`](Self::health), then takes the first that runs.
///
/// When a test panics, its [`history`](Self::history) is printed.
pub struct TestApp {
    environment: Environment,
    /// By replica.
    processes: RefCell<Vec<Rc<Process>>>,
    /// In seeded mode.
    restart: Option<(u64, Restart)>,
}

impl TestApp {
    /// Starts the app. Start-up makes the same checks as in production, less those that need a
    /// server.
    pub async fn start(app: impl App) -> Result<Self, Error> {
        Self::on(
            Environment::new(Some(PausedRuntime::new().await?), false, None),
            app,
        )
        .await
    }

    /// Like [`start`](Self::start), with `time` as the time of day.
    pub async fn start_at(time: impl Into<SystemTime>, app: impl App) -> Result<Self, Error> {
        let runtime = PausedRuntime::new().await?;
        callboard_core::set_virtual_time(time.into());
        Self::on(Environment::new(Some(runtime), false, None), app).await
    }

    /// Like [`start`](Self::start), and Pulsar's `ack_timeout` runs out as it does on a broker: the
    /// call is cancelled and the message comes again.
    pub async fn start_with_ack_timeouts(app: impl App) -> Result<Self, Error> {
        Self::on(
            Environment::new(Some(PausedRuntime::new().await?), true, None),
            app,
        )
        .await
    }

    /// Like [`start_with_ack_timeouts`](Self::start_with_ack_timeouts), and `seed` strews the test
    /// with every [`Fault`], disconnects, restarts and kills. No message is lost, but many run twice, which
    /// shows a handler that is not idempotent.
    ///
    /// `app` is called for each start, so make what must outlive a restart outside it.
    pub async fn start_seeded<A: App + 'static>(
        seed: u64,
        app: impl Fn() -> A + 'static,
    ) -> Result<Self, Error> {
        // The engine's jitter.
        fastrand::seed(seed);
        let environment = Environment::new(Some(PausedRuntime::new().await?), true, Some(seed));
        callboard_core::set_virtual_time(SystemTime::UNIX_EPOCH + SEEDED_START);
        let mut test = Self::on(environment, app()).await?;
        test.restart = Some((seed, Box::new(move |it| Box::pin(it.restart(app())))));
        Ok(test)
    }

    /// Starts the app on the real brokers that it names, on real time.
    ///
    /// Each method then returns once the app has shown no change for a moment. On a slow machine
    /// that may be too soon, so use [`wait_for`](Self::wait_for) before asserting.
    pub async fn start_live(app: impl App) -> Result<Self, Error> {
        if runtime::is_paused() {
            let advice = "a live test needs a clock that runs; use a plain `#[tokio::test]`";
            return Err(Problem::general(advice).into());
        }
        Self::on(Environment::new(None, true, None), app).await
    }

    async fn on(environment: Environment, app: impl App) -> Result<Self, Error> {
        let process = environment.launch(app, 0, Link::default()).await?;
        Ok(Self {
            environment,
            processes: vec![process.into()].into(),
            restart: None,
        })
    }

    /// Publishes `value` on each broker where a mount reads `subject`, in that mount's format.
    ///
    /// # Panics
    /// If `value` cannot be written in that format, or `subject` cannot be published to.
    pub async fn publish(&self, subject: &str, value: &(impl Encode + ?Sized)) {
        let encode = |client: &Client| {
            Ok(Message::new(
                subject,
                value
                    .encode(&client.codec(subject))
                    .map_err(BrokerError::invalid)?,
            ))
        };
        self.send(subject, encode).await;
    }

    /// Publishes bytes as they are.
    pub async fn publish_raw(&self, subject: &str, payload: impl Into<Bytes>) {
        self.publish_message(Message::new(subject, payload)).await;
    }

    /// Publishes a message with headers.
    pub async fn publish_message(&self, message: Message) {
        self.send(&message.subject, |_| Ok(message.clone())).await;
    }

    async fn send(&self, subject: &str, message: impl Fn(&Client) -> Result<Message, BrokerError>) {
        let clients = self.clients();
        let send = async |client: &Client| {
            // Nothing comes to a subscription that is paused or has stopped.
            let is_reader = |it: &SubscriptionHealth| {
                client
                    .find(|plan| *plan.name == it.name && plan.source.reads(subject))
                    .is_some()
                    && !matches!(it.status, Status::Paused | Status::Stopping)
            };
            let received = || {
                let all = self
                    .replicas()
                    .into_iter()
                    .flat_map(|it| it.health().subscriptions);
                let readers = all.filter(is_reader);
                readers.map(|it| it.counts.received).reduce(|a, b| a + b)
            };
            let before = self.environment.is_live().then(received).flatten();
            if !client.send(message(client)?).await?.is_duplicate && before.is_some() {
                self.environment
                    .await_delivery(|| received() != before)
                    .await;
            }
            Ok::<_, BrokerError>(())
        };
        let line = format!("the test published a message on `{subject}`");
        self.environment.record.note(line);
        for client in clients.of(subject) {
            if let Err(error) = self.run(send(client)).await {
                panic!("cannot publish: {error}");
            }
        }
        self.upset().await;
    }

    /// In seeded mode, sometimes disconnects, restarts or kills a replica.
    async fn upset(&self) {
        let (faults, Some((_, restart))) = (&self.environment.faults, &self.restart) else {
            return;
        };
        let roll = |sides: usize| faults.roll(sides as u32).unwrap_or_default() as usize;
        let (upset @ 0..3, replicas) = (roll(50), self.replicas()) else {
            return;
        };
        let Some(&replica) = replicas.get(roll(replicas.len().max(1))) else {
            return;
        };
        if upset == 0 {
            let time = Duration::from_secs(roll(60) as u64 + 1);
            return replica.cut_off(time, true).await;
        }
        // A kill would lose what only the process holds.
        let is_fragile = |it: &MountPlan| it.source.durable().is_none() && !it.for_broker().has_log;
        let clients = replica.process().clients.clone();
        if upset == 1 && clients.0.iter().all(|it| it.find(is_fragile).is_none()) {
            replica.kill().await;
        }
        restart(replica).await.expect("the app starts again");
    }

    /// Sends `value` as a request in the format of the mount that reads `subject`, and returns the
    /// answer. Time passes as far as that needs, up to `timeout`.
    pub async fn request<R: Payload>(
        &self,
        subject: &str,
        value: &(impl Encode + ?Sized),
        timeout: Duration,
    ) -> Result<R, PublishError> {
        let clients = self.clients();
        let client = clients.of(subject)[0];
        let codec = client.codec(subject);
        let answer = async {
            let request =
                Message::new(subject, value.encode(&codec).map_err(BrokerError::invalid)?);
            R::decode(&client.request(request, timeout).await?, &codec)
                .map_err(|error| BrokerError::invalid(error).context("its answer cannot be read"))
        };
        let answer = self.run(answer).await;
        answer.map_err(|cause| PublishError::new(subject, cause))
    }

    /// The time of day, as a handler's `ctx.now()` gives it.
    pub fn now(&self) -> SystemTime {
        callboard_core::now()
    }

    /// Moves time on, firing each timer in order.
    pub async fn advance(&self, time: Duration) {
        self.run(tokio::time::sleep(time)).await;
    }

    /// Moves time on until a subscription has finished `calls` calls in all, and returns them.
    ///
    /// # Panics
    /// If that takes longer than `limit`.
    pub async fn wait_for(&self, name: &str, calls: usize, limit: Duration) -> Calls {
        self.subscription(name);
        let mut facts = self.environment.record.facts.subscribe();
        let is_met = |facts: &Facts| facts.calls.get(name).map_or(0, Vec::len) >= calls;
        let met = async { _ = facts.wait_for(is_met).await };
        let _ = self
            .run(tokio::time::timeout(limit.min(MAX_DELAY), met))
            .await;
        let seen = self.subscription(name);
        assert!(
            seen.len() >= calls,
            "expected {calls} calls within {limit:?}, but {seen}{}",
            self.real_time_hint()
        );
        seen
    }

    /// On virtual time a real server's answer is always too late, which looks like an outage.
    fn real_time_hint(&self) -> &'static str {
        let has_tasks = |it: &Replica| !it.health().tasks.is_empty();
        match !self.environment.is_live() && self.replicas().iter().any(has_tasks) {
            true => {
                "\nA real database does not follow virtual time; for a `Tx` use `TestApp::start_live`"
            }
            false => "",
        }
    }

    /// Makes `fault` strike once: the next message that it can strike whose subject or topic
    /// matches `pattern`, or the next commit of a mount that reads such subjects.
    pub fn inject(&self, fault: Fault, pattern: &str) {
        self.environment.faults.arm(fault, pattern);
    }

    /// Cuts every replica off from its brokers, from now until `time` has passed.
    ///
    /// Meanwhile its publishes fail, its acknowledgements are [lost](Fault::LostAck), JetStream and
    /// Pulsar keep what comes, and Core does not.
    pub async fn disconnect(&self, time: Duration) {
        (self.environment.record).note(format!("fault: disconnected for {time:?}"));
        self.environment.link.disconnect(time, false);
        (self.processes.borrow().iter()).for_each(|it| it.link.disconnect(time, false));
        self.run(async {}).await;
    }

    /// Stops the app, cancelling its running calls, and starts `app` in its place. Call
    /// [`shutdown`](Self::shutdown) first to let them finish.
    ///
    /// The brokers keep their messages, pending Core retries keep their due times, and the test's
    /// record goes on.
    pub async fn restart(&self, app: impl App) -> Result<(), Error> {
        self.first().restart(app).await
    }

    /// Does as [`RunningApp::mount`].
    pub async fn mount<S: Send + Sync + 'static>(
        &self,
        mount: impl FnOnce(&mut Mounts<S>),
    ) -> Result<(), Error> {
        self.run(self.running().mount(mount)).await
    }

    /// Does as [`RunningApp::unmount`], letting time pass as far as that needs.
    pub async fn unmount(&self, name: &str) -> Result<(), Error> {
        self.run(self.running().unmount(name)).await
    }

    /// The finished calls of a subscription so far.
    ///
    /// # Panics
    /// If the app has no subscription of that name.
    #[track_caller]
    pub fn subscription(&self, name: &str) -> Calls {
        let (clients, facts) = (self.clients(), self.environment.record.facts.borrow());
        let codec = clients
            .0
            .iter()
            .find_map(|it| it.find(|plan| *plan.name == *name));
        // One that is unmounted keeps its calls.
        let Some(codec) = codec.or_else(|| facts.calls.get(name).map(|_| Default::default()))
        else {
            let names = Vec::from_iter(self.health().subscriptions.into_iter().map(|it| it.name));
            panic!("the app has no subscription {name:?}; it has {names:?}");
        };
        Calls {
            name: name.to_owned(),
            calls: facts.calls.get(name).cloned().unwrap_or_default(),
            codec,
        }
    }

    /// What the app has published to subjects or topics that match `pattern`, retry copies included.
    /// What a broker refused, or a stream took for a duplicate, is not.
    pub fn published(&self, pattern: &str) -> Published {
        let (clients, facts) = (self.clients(), self.environment.record.facts.borrow());
        let all = facts.published.iter();
        let matching = all.filter(|(_, message)| subject::covers(pattern, &message.subject));
        let with_codec = matching.map(|(broker, message)| {
            let codec = clients.0.get(*broker).map(|it| it.codec(&message.subject));
            (message.clone(), codec.unwrap_or_default())
        });
        let (messages, codecs) = with_codec.unzip();
        Published {
            pattern: pattern.to_owned(),
            messages,
            codecs,
        }
    }

    /// Every dead letter so far.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        self.environment.record.facts.borrow().letters.clone()
    }

    /// The latest publishes, calls, dead letters and faults, a line for each.
    pub fn history(&self) -> String {
        self.environment.record.history()
    }

    /// How each subscription is doing.
    pub fn health(&self) -> Health {
        self.running().health()
    }

    /// The app's handle, for its events and controls. The app acts on them in the next method
    /// called here, so pass whatever waits for it to [`run`](Self::run).
    pub fn running(&self) -> RunningApp {
        self.first().running()
    }

    fn clients(&self) -> Rc<Clients> {
        self.first().process().clients.clone()
    }

    /// Awaits what needs the app to act, such as a replay, and lets time pass as far as that needs.
    pub async fn run<T>(&self, future: impl Future<Output = T>) -> T {
        let processes = self.processes.borrow().clone();
        self.environment.run(&processes, future).await
    }
}

impl Drop for TestApp {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let seed = self.restart.as_ref().map(|(seed, _)| seed);
            let seed = seed.map_or(String::new(), |seed| format!(", with seed {seed}"));
            eprintln!(
                "What happened{seed}:\n{}{}",
                self.history(),
                self.real_time_hint()
            );
            match &self.replicas()[..] {
                [] | [_] => eprintln!("{}", self.health()),
                replicas => replicas.iter().for_each(|it| eprintln!("{it:?}")),
            }
        }
    }
}

impl std::fmt::Debug for TestApp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("TestApp").field(&self.health()).finish()
    }
}
