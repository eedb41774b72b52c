//! The app's replicas, and what a test can do to one.

use std::{rc::Rc, time::Duration};

use callboard_actors::Health;
use futures_util::{FutureExt, future::join_all};
use tokio::{task::unconstrained, time::Instant};

use super::{
    TestApp,
    client::Clients,
    link::{Life, Link},
    runtime::Tasks,
};
use crate::{App, Error, RunningApp};

/// One run of one replica.
pub(super) struct Process {
    pub(super) running: RunningApp,
    pub(super) clients: Rc<Clients>,
    pub(super) link: Link,
    /// Unless the test is live.
    pub(super) tasks: Option<Rc<Tasks>>,
}

impl Process {
    pub(super) fn is_running(&self) -> bool {
        self.link.life() == Life::Running
            && unconstrained(self.running.stopped())
                .now_or_never()
                .is_none()
    }
}

/// One replica of a [`TestApp`]. All share its brokers, its clock and its record.
#[derive(Clone, Copy)]
pub struct Replica<'a> {
    pub(super) test: &'a TestApp,
    number: usize,
}

impl TestApp {
    /// Starts `app` as one more replica.
    pub async fn add_replica(&self, app: impl App) -> Result<Replica<'_>, Error> {
        let number = self.processes.borrow().len();
        let replica = Replica { test: self, number };
        replica.note("starts");
        let link = self.environment.link.successor();
        let process = self.environment.launch(app, number, link).await?;
        self.processes.borrow_mut().push(process.into());
        self.run(async {}).await;
        Ok(replica)
    }

    /// The replica with this number. The one that the test began with is 0.
    ///
    /// # Panics
    /// If there is none.
    #[track_caller]
    pub fn replica(&self, number: usize) -> Replica<'_> {
        let count = self.processes.borrow().len();
        assert!(
            number < count,
            "there is no replica {number}; the last is {}",
            count - 1
        );
        Replica { test: self, number }
    }

    /// The replicas that are not frozen, killed or shut down.
    pub fn replicas(&self) -> Vec<Replica<'_>> {
        let all = (0..self.processes.borrow().len()).map(|it| self.replica(it));
        all.filter(|it| it.process().is_running()).collect()
    }

    /// Shuts every replica down as in production, letting time pass as far as that needs.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let mut processes = self.processes.borrow().clone();
        processes.retain(|it| it.link.life() == Life::Running);
        let stops = processes.iter().map(|it| it.running.shutdown());
        self.run(join_all(stops)).await.into_iter().collect()
    }

    /// The first replica that runs, or else the first of all.
    pub(super) fn first(&self) -> Replica<'_> {
        let number = (self.processes.borrow().iter()).position(|it| it.is_running());
        self.replica(number.unwrap_or(0))
    }
}

impl Replica<'_> {
    /// Its number, as in [`Call::replica`](super::Call::replica).
    pub fn number(self) -> usize {
        self.number
    }

    /// Ends it as `kill -9` would: it finishes no call, commits nothing more and tells nobody.
    pub async fn kill(self) {
        self.note("is killed");
        let process = self.process();
        process.link.set_life(Life::Killed);
        match &process.tasks {
            Some(tasks) => tasks.kill(),
            // Its threads have to end, but nothing that they do reaches a broker.
            None => drop(process.running.shutdown_now().now_or_never()),
        }
        self.test.run(async {}).await;
    }

    /// Holds it still, as a paused machine would be, until it is [thawed](Self::thaw).
    ///
    /// # Panics
    /// In a live test, whose threads cannot be held. [`disconnect`](Self::disconnect) it there.
    pub async fn freeze(self) {
        let process = self.process();
        let tasks = (process.tasks.as_ref()).expect("a live test cannot freeze; use `disconnect`");
        if process.link.life() == Life::Running {
            self.note("is frozen");
            process.link.set_life(Life::FrozenSince(Instant::now()));
            // One that is alone takes out a lease first, as it would have in production.
            self.test.run(async {}).await;
            tasks.set_frozen(true);
        }
        self.test.run(async {}).await;
    }

    /// Lets a frozen replica go on from where it was, with all its timers overdue.
    pub async fn thaw(self) {
        let process = self.process();
        if let (Life::FrozenSince(_), Some(tasks)) = (process.link.life(), &process.tasks) {
            self.note("is thawed");
            process.link.set_life(Life::Running);
            tasks.set_frozen(false);
        }
        self.test.run(async {}).await;
    }

    /// Does as [`TestApp::disconnect`], to this replica alone.
    pub async fn disconnect(self, time: Duration) {
        self.cut_off(time, false).await;
    }

    pub(super) async fn cut_off(self, time: Duration, spares_core: bool) {
        self.note(&format!("is disconnected for {time:?}"));
        self.process().link.disconnect(time, spares_core);
        self.test.run(async {}).await;
    }

    /// Shuts it down as in production, letting time pass as far as that needs. A frozen one is
    /// thawed first.
    pub async fn shutdown(self) -> Result<(), Error> {
        self.note("shuts down");
        self.stop(self.running().shutdown()).await
    }

    /// Stops it if it runs, cancelling its calls, and starts `app` under the same number.
    pub async fn restart(self, app: impl App) -> Result<(), Error> {
        self.note("restarts");
        // An app that has stopped itself can be restarted too.
        let _ = self.stop(self.running().shutdown_now()).await;
        let link = self.process().link.successor();
        let process = self.test.environment.launch(app, self.number, link).await?;
        self.test.processes.borrow_mut()[self.number] = process.into();
        self.test.run(async {}).await;
        Ok(())
    }

    /// How its subscriptions are doing.
    pub fn health(self) -> Health {
        self.running().health()
    }

    /// Its handle, as [`TestApp::running`].
    pub fn running(self) -> RunningApp {
        self.process().running.clone()
    }

    async fn stop(self, stop: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        match self.process().link.life() {
            Life::Killed => return Ok(()),
            Life::FrozenSince(_) => self.thaw().await,
            Life::Running => {}
        }
        self.test.run(stop).await
    }

    pub(super) fn process(self) -> Rc<Process> {
        self.test.processes.borrow()[self.number].clone()
    }

    fn note(self, what: &str) {
        let line = format!("replica {} {what}", self.number);
        self.test.environment.record.note(line);
    }
}

impl std::fmt::Debug for Replica<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "replica {}: {}", self.number, self.health())
    }
}
