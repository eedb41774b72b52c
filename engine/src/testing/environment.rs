//! What replicas share and what outlives them: the clock, the brokers, the faults and the record.

use std::{
    any::Any,
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use callboard_actors::run_producer;
use tokio::{
    runtime::Handle,
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{
    broker::{Proxy, Shared},
    client::{Client, Clients},
    faults::Faults,
    link::Link,
    record::Record,
    replica::Process,
    runtime::PausedRuntime,
};
use crate::{
    App, Broker, Error, MemoryBroker,
    app::{
        Blueprint,
        boot::{boot, on_own_threads},
    },
};

/// How long a live app must show no change to count as at rest: with nothing in hand, and with
/// calls that may never end.
const IDLE: Duration = Duration::from_millis(100);
const BUSY: Duration = Duration::from_secs(2);
/// How long a live app that keeps changing, or that a message does not reach, is waited for.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

pub(super) struct Environment {
    /// Unless the test is live.
    runtime: Option<PausedRuntime>,
    /// By address.
    substitutes: RefCell<HashMap<String, MemoryBroker>>,
    has_ack_timeouts: bool,
    pub(super) faults: Arc<Faults>,
    /// Has the outages that strike every replica, also one that starts meanwhile.
    pub(super) link: Link,
    pub(super) record: Record,
}

impl Environment {
    pub(super) fn new(
        runtime: Option<PausedRuntime>,
        has_ack_timeouts: bool,
        seed: Option<u64>,
    ) -> Self {
        let record = Record::new();
        Self {
            runtime,
            substitutes: RefCell::default(),
            has_ack_timeouts,
            faults: Faults::new(seed, record.clone()).into(),
            link: Link::default(),
            record,
        }
    }

    pub(super) async fn launch(
        &self,
        app: impl App,
        replica: usize,
        link: Link,
    ) -> Result<Process, Error> {
        let mut engine = app.into_engine();
        let mut clients = self.add_proxies(&mut engine.blueprint, &link);
        let observer = Some(self.record.observer(replica, link.clone()));
        let (running, tasks) = match &self.runtime {
            None => (on_own_threads(engine, observer, None).await?, None),
            Some(runtime) => {
                let ((blueprint, state), host) = (engine.into_parts(), Some(Handle::current()));
                let (tasks, started) = (runtime.add_replica(), &mut None);
                let boot = tasks.run_until(boot(blueprint, state, host, observer, None, started));
                (runtime.run(boot).await?, Some(tasks))
            }
        };
        for client in &mut clients {
            client.shared.has_started.store(true, Relaxed);
            client.entries = running.view().entries.clone();
        }
        Ok(Process {
            running,
            clients: Clients(clients).into(),
            link,
            tasks,
        })
    }

    fn add_proxies(&self, blueprint: &mut Blueprint, link: &Link) -> Vec<Client> {
        let mut clients = Vec::new();
        for (Broker(declared), list) in std::mem::take(&mut blueprint.brokers) {
            // The app's own memory broker stays, as its handlers may hold a clone to publish on.
            let own = (&*declared as &dyn Any).downcast_ref::<MemoryBroker>();
            let address = own.map_or_else(|| declared.address(), MemoryBroker::identity);
            let substitute = self.runtime.as_ref().map(|_| {
                let mut known = self.substitutes.borrow_mut();
                let memory = (known.entry(address.clone()))
                    .or_insert_with(|| own.cloned().unwrap_or_default());
                (list.mounts.iter()).for_each(|it| memory.provide(&it.plan.source));
                memory.clone()
            });
            let (requests, own_requests) = mpsc::unbounded_channel();
            let mut own_requests = Some(own_requests);
            if let (Some(runtime), Some(memory)) = (&self.runtime, &substitute)
                && let Some(requests) = own_requests.take()
            {
                runtime.spawn_at_broker(run_producer(Rc::new(memory.clone()), requests));
            }
            let shared = Arc::new(Shared {
                declared,
                place: clients.len(),
                substitute,
                has_ack_timeouts: self.has_ack_timeouts,
                faults: self.faults.clone(),
                record: self.record.clone(),
                intakes: Default::default(),
                own_requests: own_requests.into(),
                link: link.clone(),
                has_started: false.into(),
                seekables: Default::default(),
            });
            clients.push(Client {
                address,
                shared: shared.clone(),
                entries: Arc::default(),
                codec: list.defaults.plan.codec(),
                requests,
            });
            blueprint.brokers.push((Proxy((), shared).into(), list));
        }
        clients
    }

    /// Runs the app until `future` is done, and on until it is at rest.
    pub(super) async fn run<T>(
        &self,
        processes: &[Rc<Process>],
        future: impl Future<Output = T>,
    ) -> T {
        if let Some(runtime) = &self.runtime {
            return runtime.run(future).await;
        }
        let output = future.await;
        let (start, mut last, mut changed) = (Instant::now(), Vec::new(), Instant::now());
        while start.elapsed() < PATIENCE {
            let subscriptions = processes.iter().filter(|it| it.is_running());
            let subscriptions = subscriptions.flat_map(|it| it.running.health().subscriptions);
            let now: Vec<_> = subscriptions.map(|it| (it.unsettled, it.counts)).collect();
            let is_idle = now.iter().all(|(unsettled, _)| *unsettled == 0);
            if now != last {
                (last, changed) = (now, Instant::now());
            } else if changed.elapsed() >= if is_idle { IDLE } else { BUSY } {
                break;
            }
            sleep(POLL).await;
        }
        output
    }

    pub(super) fn is_live(&self) -> bool {
        self.runtime.is_none()
    }

    /// In a live test, gives a real broker time to deliver.
    pub(super) async fn await_delivery(&self, has_come: impl Fn() -> bool) {
        let start = Instant::now();
        while !has_come() && start.elapsed() < PATIENCE {
            if self.link.outage().is_some() {
                return;
            }
            sleep(POLL).await;
        }
    }
}
