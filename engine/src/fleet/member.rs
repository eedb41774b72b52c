//! This process's part in the fleet. A subcommand only listens; a replica also reports and follows.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use callboard_actors::{Control, Spec};
use callboard_core::broker::{BrokerWait, Heard, LogStore};
use futures_util::{StreamExt, stream::LocalBoxStream};
use tokio::{
    sync::{Mutex, Notify, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    Change, Overrides, Replica, Report,
    messages::{ControlMessage, MAX_BYTES},
    roster::{REPORT_EVERY, Roster},
    steering::Steering,
    store,
};
use crate::BrokerError;

const CHANNEL: &str = "fleet";
/// How often the overrides are read with no sign of a change.
const READ_EVERY: Duration = Duration::from_secs(15);
/// The least time between two reports, or two readings, however often they are asked for.
const REST: Duration = Duration::from_millis(200);
const ROLL_CALL_WAIT: Duration = Duration::from_secs(5);
const GOODBYE_WAIT: Duration = Duration::from_millis(1500);

/// What this process knows of the fleet.
pub(crate) struct Known {
    pub(crate) roster: Roster,
    pub(crate) overrides: Overrides,
    /// When its roll call came back. Whoever was heard since has answered that.
    pub(crate) joined: Instant,
    /// When it last heard itself. What it knows of the others is no fresher.
    pub(crate) in_touch: Instant,
    /// Why it cannot report.
    pub(crate) send_error: Option<String>,
    /// Why it may not have the latest overrides.
    pub(crate) read_error: Option<String>,
}

/// It lives on the engine's thread.
pub(crate) struct Fleet {
    pub(crate) known: watch::Sender<Known>,
    replica: Replica,
    logs: Rc<dyn LogStore>,
    control: Control,
    steering: RefCell<Steering>,
    /// Held from reading or writing the log until that is applied, so that none overtakes another.
    using_log: Mutex<()>,
    report_now: Notify,
    read_now: Notify,
    /// Those whose goodbye another replica has missed.
    missed: RefCell<Vec<String>>,
    is_serving: Cell<bool>,
    tasks: RefCell<JoinSet<()>>,
}

impl Fleet {
    /// Returns once it hears the channel and has the overrides.
    pub(crate) async fn join(
        logs: Option<Rc<dyn LogStore>>,
        replica: Replica,
        control: Control,
        wait: &BrokerWait,
    ) -> Result<Rc<Self>, BrokerError> {
        let fleet = Rc::new(Self {
            known: watch::Sender::new(Known {
                roster: Roster::default(),
                overrides: Overrides::default(),
                joined: Instant::now(),
                in_touch: Instant::now(),
                send_error: None,
                read_error: None,
            }),
            replica,
            logs: logs.ok_or_else(store::no_logs)?,
            control,
            steering: RefCell::default(),
            using_log: Mutex::default(),
            report_now: Notify::new(),
            read_now: Notify::new(),
            missed: RefCell::default(),
            is_serving: Cell::new(false),
            tasks: RefCell::default(),
        });
        let attempt = async || {
            fleet.read().await?;
            fleet.call_roll().await
        };
        let mut heard = wait.outlast(attempt).await?;
        // Not a strong one, so that an app that fails to start drops it.
        let weak = Rc::downgrade(&fleet);
        fleet.tasks.borrow_mut().spawn_local(async move {
            while let (Some(it), Some(fleet)) = (heard.next().await, weak.upgrade()) {
                if let Some(message) = ControlMessage::decode(&it.payload) {
                    fleet.hear(message, Instant::now());
                }
            }
        });
        Ok(fleet)
    }

    /// Asks who is there, and takes in what was said before that.
    async fn call_roll(&self) -> Result<LocalBoxStream<'static, Heard>, BrokerError> {
        let mut heard = self.logs.listen(CHANNEL, true).await?;
        let id = format!("{:016x}", fastrand::u64(..));
        self.send(ControlMessage::RollCall(id.clone())).await?;
        let mut earlier = Vec::new();
        let own = async {
            loop {
                let Heard { at, payload } = heard.next().await?;
                match ControlMessage::decode(&payload) {
                    Some(ControlMessage::RollCall(it)) if it == id => return Some(at),
                    message => earlier.extend(message.map(|it| (at, it))),
                }
            }
        };
        let called_at = timeout(ROLL_CALL_WAIT, own).await.ok().flatten();
        let called_at =
            called_at.ok_or_else(|| BrokerError::unavailable("its roll call did not come back"))?;
        let now = Instant::now();
        for (at, message) in earlier {
            let age = called_at.saturating_sub(at).max(Duration::from_millis(1));
            if let Some(sent) = now.checked_sub(age) {
                self.hear(message, sent);
            }
        }
        self.known.send_modify(|it| {
            (it.joined, it.in_touch) = (now, now);
            it.roster.forget_old(now);
        });
        Ok(heard)
    }

    fn hear(&self, message: ControlMessage, sent: Instant) {
        match message {
            ControlMessage::RollCall(_) => self.report_now.notify_one(),
            ControlMessage::Notice => self.read_now.notify_one(),
            ControlMessage::Goodbye(id) => self.known.send_modify(|it| it.roster.remove(&id)),
            ControlMessage::Report(report) => self.known.send_modify(|known| {
                if report.revision > known.overrides.revision {
                    self.read_now.notify_one();
                }
                if report.replica.id == self.replica.id {
                    known.in_touch = sent;
                }
                let missed = known.roster.hear(report, sent);
                if !missed.is_empty() {
                    self.missed.replace(missed);
                }
            }),
        }
    }

    async fn send(&self, message: ControlMessage) -> Result<(), BrokerError> {
        let payload = message.encode(MAX_BYTES.min(self.logs.max_record()));
        self.logs.send(CHANNEL, payload).await
    }

    /// Reads the overrides, and follows them.
    pub(crate) async fn read(&self) -> Result<(), BrokerError> {
        let _alone = self.using_log.lock().await;
        let known = self.known.borrow().overrides.clone();
        let stored = store::load(&*self.logs, &known).await;
        let trouble = match &stored {
            Ok(it) if it.unreadable == 0 => None,
            Ok(_) => Some(
                "the overrides' latest record is malformed or of a later release, and is ignored; \
                 the next change replaces it"
                    .to_owned(),
            ),
            Err(error) => Some(format!("the overrides cannot be read: {error}")),
        };
        self.set_trouble(|it| &mut it.read_error, trouble);
        stored.map(|it| self.follow(it.overrides))
    }

    fn follow(&self, overrides: Overrides) {
        if self.known.borrow().overrides != overrides {
            self.known.send_modify(|it| it.overrides = overrides);
            self.steer();
        }
    }

    fn set_trouble(&self, place: fn(&mut Known) -> &mut Option<String>, trouble: Option<String>) {
        let is_serving = self.is_serving.get();
        self.known.send_modify(|known| {
            match (place(known).take(), &trouble) {
                (None, Some(trouble)) if is_serving => tracing::warn!("{trouble}"),
                (Some(trouble), None) if is_serving => tracing::info!("over: {trouble}"),
                _ => {}
            }
            *place(known) = trouble;
        });
    }

    /// Puts the overrides into a subscription before it starts. Call [`steer`](Self::steer) after.
    pub(crate) fn admit(&self, spec: &mut Spec) {
        (self.steering.borrow_mut()).admit(spec, &self.known.borrow().overrides);
    }

    pub(crate) fn steer(&self) {
        (self.steering.borrow_mut()).apply(&self.known.borrow().overrides, &self.control);
        self.report_now.notify_one();
    }

    pub(crate) fn forget(&self, subscription: &str) {
        self.steering.borrow_mut().forget(subscription);
    }

    /// Starts to report, and to follow the overrides, until [`leave`](Self::leave).
    pub(crate) fn serve(self: &Rc<Self>) {
        self.is_serving.set(true);
        let (reporter, reader, mut tasks) = (self.clone(), self.clone(), self.tasks.borrow_mut());
        tasks.spawn_local(async move {
            loop {
                let trouble = reporter.report().await.err();
                let trouble =
                    trouble.map(|it| format!("this replica cannot report to the fleet: {it}"));
                reporter.set_trouble(|it| &mut it.send_error, trouble);
                rest(&reporter.report_now, REPORT_EVERY).await;
            }
        });
        tasks.spawn_local(async move {
            let mut every = READ_EVERY;
            loop {
                rest(&reader.read_now, every).await;
                every = reader.read().await.map_or(REPORT_EVERY, |()| READ_EVERY);
            }
        });
    }

    async fn report(&self) -> Result<(), BrokerError> {
        let (revision, silent) = {
            let known = self.known.borrow();
            (
                known.overrides.revision,
                known.roster.silent(known.in_touch),
            )
        };
        let mut report = Report::new(self.replica.clone(), &self.control.health(), revision);
        report.silent = silent;
        for it in &mut report.subscriptions {
            it.starts_paused = self.steering.borrow().starts_paused(&it.name);
        }
        let sent = self.send(ControlMessage::Report(report)).await;
        // A notice may have passed while it was away.
        if sent.is_ok() && self.known.borrow().send_error.is_some() {
            self.read_now.notify_one();
        }
        sent?;
        for id in self.missed.take() {
            self.send(ControlMessage::Goodbye(id)).await?;
        }
        Ok(())
    }

    /// Stores `changes`, unless `deadline` passes first, and tells the replicas. Returns the revision.
    pub(crate) async fn change(
        &self,
        subscription: &str,
        changes: &[Change],
        deadline: Instant,
    ) -> Result<u64, BrokerError> {
        let alone = self.using_log.lock().await;
        let overrides = store::update(&*self.logs, subscription, changes, deadline).await?;
        let revision = overrides.revision;
        self.follow(overrides);
        self.set_trouble(|it| &mut it.read_error, None);
        drop(alone);
        // Without it they only take longer.
        let _ = self.send(ControlMessage::Notice).await;
        Ok(revision)
    }

    pub(crate) async fn leave(&self) {
        self.tasks.take();
        if self.is_serving.get() {
            let goodbye = ControlMessage::Goodbye(self.replica.id.clone());
            let _ = timeout(GOODBYE_WAIT, self.send(goodbye)).await;
        }
    }
}

/// Waits until `every` has passed, or it is `asked`.
async fn rest(asked: &Notify, every: Duration) {
    sleep(REST).await;
    let _ = timeout(every - REST, asked.notified()).await;
}
