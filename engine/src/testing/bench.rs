//! What outlives a restart of the app: the clock, the brokers, the faults and the record.

use std::{cell::RefCell, collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    runtime::Handle,
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{
    faults::Faults,
    layout::{Door, Layout, codec_of},
    record::Record,
    rig::{Rig, Rigged},
    stage::Stage,
    stand_in::StandIn,
};
use crate::{
    App, Broker, Error, RunningApp,
    app::Blueprint,
    boot::{boot, on_own_threads},
    broker::Transport,
};

/// How long a live app must show no change to count as at rest: with nothing in hand, and with
/// calls that may never end.
const IDLE: Duration = Duration::from_millis(100);
const BUSY: Duration = Duration::from_secs(2);
/// How long a live app that keeps changing, or that a message does not reach, is waited for.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

pub(super) struct Bench {
    /// Unless the test is live.
    stage: Option<Stage>,
    /// By address.
    stand_ins: RefCell<HashMap<String, StandIn>>,
    has_ack_timeouts: bool,
    pub(super) faults: Arc<Faults>,
    pub(super) record: Record,
}

impl Bench {
    pub(super) fn new(stage: Option<Stage>, has_ack_timeouts: bool, seed: Option<u64>) -> Self {
        let record = Record::new();
        Self {
            stage,
            stand_ins: RefCell::default(),
            has_ack_timeouts,
            faults: Faults::new(seed, record.clone()).into(),
            record,
        }
    }

    pub(super) async fn launch(&self, app: impl App) -> Result<(RunningApp, Layout), Error> {
        let mut engine = app.into_engine();
        let layout = self.rig(&mut engine.blueprint);
        let observer = Some(self.record.observer());
        let Some(stage) = &self.stage else {
            return Ok((on_own_threads(engine, observer).await?, layout));
        };
        let ((blueprint, state), host) = (engine.into_parts(), Some(Handle::current()));
        let running = stage
            .run(boot(blueprint, state, host, observer, &mut None))
            .await?;
        Ok((running, layout))
    }

    fn rig(&self, blueprint: &mut Blueprint) -> Layout {
        let mut doors = Vec::new();
        for (Broker(transport), roster) in std::mem::take(&mut blueprint.brokers) {
            let plans: Vec<_> = roster.mounts.iter().map(|it| it.plan.clone()).collect();
            let address = match transport.as_memory() {
                Some(memory) => memory.identity(),
                None => transport.address(),
            };
            let stand_in = self.stand_in(&address, &*transport);
            if let Some(stand_in) = &stand_in {
                plans.iter().for_each(|plan| stand_in.provide(&plan.source));
            }
            let rig = Rig {
                broker: doors.len(),
                stand_in,
                has_ack_timeouts: self.has_ack_timeouts,
                faults: self.faults.clone(),
                record: self.record.clone(),
                intakes: Arc::default(),
            };
            let (parcels, inbox) = mpsc::unbounded_channel();
            doors.push(Door {
                address,
                plans,
                codec: codec_of(&roster.defaults.plan),
                parcels,
            });
            let rigged = Broker(Box::new(Rigged((transport, inbox), rig)));
            blueprint.brokers.push((rigged, roster));
        }
        Layout(doors)
    }

    fn stand_in(&self, address: &str, transport: &dyn Transport) -> Option<StandIn> {
        self.stage.as_ref()?;
        let make = || StandIn {
            // The app's own memory broker stays, as its handlers may hold a clone to publish on.
            broker: transport.as_memory().cloned().unwrap_or_default(),
            family: transport.family(),
            storage: Arc::default(),
        };
        let mut stand_ins = self.stand_ins.borrow_mut();
        let stand_in = stand_ins.entry(address.to_owned()).or_insert_with(make);
        Some(stand_in.clone())
    }

    /// Runs the app until `future` is done, and on until it is at rest.
    pub(super) async fn run<T>(&self, app: &RunningApp, future: impl Future<Output = T>) -> T {
        if let Some(stage) = &self.stage {
            return stage.run(future).await;
        }
        let output = future.await;
        let (start, mut last, mut changed) = (Instant::now(), Vec::new(), Instant::now());
        while start.elapsed() < PATIENCE {
            let subscriptions = app.health().subscriptions.into_iter();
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
        self.stage.is_none()
    }

    /// In a live test, gives a real broker time to deliver.
    pub(super) async fn await_delivery(&self, has_come: impl Fn() -> bool) {
        let start = Instant::now();
        while !has_come() && start.elapsed() < PATIENCE {
            if self.faults.outage().is_some() {
                return;
            }
            sleep(POLL).await;
        }
    }
}
