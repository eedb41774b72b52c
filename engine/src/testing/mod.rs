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
mod results;
mod runtime;
mod sending;
mod upsets;

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, SystemTime},
};

use futures_util::future::LocalBoxFuture;

pub use self::{
    calls::{Call, Calls},
    faults::Fault,
    published::Published,
    replica::Replica,
};
use self::{
    client::Clients, environment::Environment, link::Link, replica::Process, runtime::PausedRuntime,
};
use crate::{App, Error, Health, Mounts, Problem, RunningApp};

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

    /// The time of day, as a handler's `ctx.now()` gives it.
    pub fn now(&self) -> SystemTime {
        callboard_core::now()
    }

    /// Moves time on, firing each timer in order.
    pub async fn advance(&self, time: Duration) {
        self.run(tokio::time::sleep(time)).await;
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

    /// How each subscription is doing.
    pub fn health(&self) -> Health {
        self.running().health()
    }

    /// The app's handle, for its events and controls. The app acts on them in the next method
    /// called here, so pass whatever waits for it to [`run`](Self::run).
    pub fn running(&self) -> RunningApp {
        self.first().running()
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
