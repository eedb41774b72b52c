//! The faults of one subscription: it stands between a broker's feed and the actors.

use std::{future::pending, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    Packed, after,
    settle::Abilities,
    transport::{
        BacklogGauge, Concern, Delivery, Demand, Feed, Intake, Isolation, Lot, Order, Outlet, Port,
        Settlement, TimeLeft, Verdict,
    },
};
use futures_util::future::{LocalBoxFuture, join};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    Fault,
    faults::Faults,
    rig::{Rig, Rigged},
};
use crate::{Message, mount::Plan, source::Kind};

/// JetStream's default.
const ACK_WAIT: Duration = Duration::from_secs(30);

pub(super) struct RiggedFeed {
    feed: Box<dyn Feed>,
    plan: Plan,
    rig: Rig,
}

impl RiggedFeed {
    pub(super) fn new(feed: Box<dyn Feed>, plan: Plan, rig: Rig) -> Self {
        Self { feed, plan, rig }
    }
}

impl Feed for RiggedFeed {
    fn abilities(&self) -> Abilities {
        let mut abilities = self.feed.abilities();
        if abilities.ack_timeout.is_some() && !self.rig.has_ack_timeouts {
            abilities.default_timeout = None;
        }
        abilities
    }

    fn outlet(&self) -> Rc<dyn Outlet> {
        let outlet = (self.feed.outlet(), self.plan.clone());
        Rc::new(Rigged(outlet, self.rig.clone()))
    }

    fn run(self: Box<Self>, port: Port) -> LocalBoxFuture<'static, ()> {
        let Self { feed, plan, rig } = *self;
        let abilities = feed.abilities();
        let ack_wait = match &plan.source {
            Kind::JetStream(it) => Some(abilities.lease.or(it.ack_wait).unwrap_or(ACK_WAIT)),
            _ => None,
        };
        (rig.intakes.lock()).insert(plan.name.clone(), port.intake().clone());
        let tap = Arc::new(Tap {
            intake: port.intake().clone(),
            source: plan.source,
            keeps: abilities.keeps,
            ack_wait,
            rig,
            held: Mutex::default(),
            lease_lost: Notify::new(),
        });
        tap.restore_copies(&plan.name);
        let (orders, inbox) = mpsc::unbounded_channel();
        let feed = feed.run(Port::new(tap.clone(), inbox));
        Box::pin(async move { _ = join(feed, tap.relay(port, orders)).await })
    }
}

struct Tap {
    intake: Arc<dyn Intake>,
    source: Kind,
    keeps: bool,
    /// On JetStream.
    ack_wait: Option<Duration>,
    rig: Rig,
    held: Mutex<Held>,
    lease_lost: Notify,
}

/// A delivery is known by its message's address.
#[derive(Default)]
struct Held {
    /// Deliveries that the broker's feed did not make, and so must not hear of.
    twins: Vec<Arc<Message>>,
    /// Deliveries whose leases run out, the earliest first.
    lapsing: Vec<(Instant, Arc<Message>, u32)>,
    /// Deliveries that wait for an `ack_timeout` which the test has not asked for.
    unsettled: Vec<Delivery>,
}

impl Tap {
    fn restore_copies(&self, name: &str) {
        let stand_in = self.rig.stand_in.as_ref();
        if let Some(copies) = stand_in.and_then(|it| it.storage.lock().copies.remove(name)) {
            let wait = |(due, copy): (Instant, _)| (due - Instant::now(), copy);
            self.intake.adopt(copies.into_iter().map(wait).collect());
        }
    }

    /// When the outage ends, if there is one for this subscription.
    fn cut_off_until(&self) -> Option<Instant> {
        let outage = self.rig.faults.outage()?;
        (self.keeps || !outage.spares_core).then_some(outage.until)
    }

    /// Passes orders on, and keeps the faults' times.
    async fn relay(&self, mut port: Port, orders: mpsc::UnboundedSender<Order>) {
        let mut outages = self.rig.faults.outage.subscribe();
        let mut was_cut_off = false;
        loop {
            let back_at = self.cut_off_until();
            if std::mem::replace(&mut was_cut_off, back_at.is_some()) != was_cut_off {
                let cause = back_at.map(|_| Faults::OUTAGE.to_owned());
                self.intake.report(Concern::Connection, cause);
                let _ = orders.send(Order::Recheck);
            }
            let alarm = async {
                match back_at.or_else(|| self.redeliver_lapsed()) {
                    Some(time) => sleep_until(time).await,
                    None => pending().await,
                }
            };
            let order = tokio::select! {
                biased;
                order = port.next_order() => order,
                _ = outages.changed() => continue,
                () = self.lease_lost.notified() => continue,
                () = alarm => continue,
            };
            let _ = match order {
                Order::Settle(settlements) => orders.send(self.settle(settlements)),
                Order::Close => break,
                order => orders.send(order),
            };
        }
        let unsettled = std::mem::take(&mut self.held.lock().unsettled).into_iter();
        let handed_back = unsettled.map(|delivery| Settlement {
            delivery,
            verdict: Verdict::HandBack,
        });
        let _ = orders.send(Order::Settle(handed_back.collect()));
        let _ = orders.send(Order::Close);
    }

    /// What the broker gets to hear.
    fn settle(&self, settlements: Vec<Settlement>) -> Order {
        let mut held = self.held.lock();
        let mut heard = Vec::new();
        for Settlement { delivery, verdict } in settlements {
            let is_it = |message: &Arc<Message>| Arc::ptr_eq(message, &delivery.message);
            held.lapsing.retain(|(_, message, _)| !is_it(message));
            if held.twins.extract_if(.., |it| is_it(it)).next().is_some() {
                continue;
            }
            let is_lost = || {
                self.cut_off_until().is_some()
                    || self.rig.faults.strikes(Fault::LostAck, &delivery.message)
            };
            let verdict = match verdict {
                Verdict::Ack if self.keeps && is_lost() => {
                    Verdict::Retry(self.ack_wait.unwrap_or_default())
                }
                Verdict::Redeliver(wait) if !wait.is_zero() && !self.rig.has_ack_timeouts => {
                    held.unsettled.push(delivery);
                    continue;
                }
                verdict => verdict,
            };
            heard.push(Settlement { delivery, verdict });
        }
        Order::Settle(heard)
    }

    /// Says when the next lease runs out.
    fn redeliver_lapsed(&self) -> Option<Instant> {
        let lapsed = |(due, ..): &mut (Instant, _, _)| *due <= Instant::now();
        let lapsed: Vec<_> = self.held.lock().lapsing.extract_if(.., lapsed).collect();
        for (_, message, attempt) in lapsed {
            self.intake
                .deliver(vec![self.twin(&message, attempt)].into());
        }
        self.held.lock().lapsing.first().map(|(due, ..)| *due)
    }

    fn twin(&self, message: &Message, attempt: u32) -> Delivery {
        let message = Arc::new(message.clone());
        if self.keeps {
            self.held.lock().twins.push(message.clone());
        }
        Delivery::new(message, 0, attempt.saturating_add(self.keeps.into()))
    }
}

impl Intake for Tap {
    fn deliver(&self, mut lot: Lot) {
        let Rig { faults, record, .. } = &self.rig;
        let mut deliveries = Vec::new();
        for mut delivery in lot.open(usize::MAX) {
            // Every settlement must pass here, and the message may get a position.
            delivery.is_local = false;
            if let Some(stand_in) = &self.rig.stand_in {
                stand_in.place(&self.source, &mut delivery.message);
            }
            let (message, attempt) = (&delivery.message, delivery.attempt);
            if !self.keeps && self.cut_off_until().is_some() {
                record.note(format!("{} was lost in the outage", message.label()));
                continue;
            }
            if let Some(wait) = self.ack_wait
                && faults.strikes(Fault::LostLease, message)
            {
                let lease = (after(Instant::now(), wait), message.clone(), attempt);
                self.held.lock().lapsing.push(lease);
                self.lease_lost.notify_one();
            }
            let is_doubled = faults.strikes_twice(&delivery, self.keeps);
            let twin = is_doubled.then(|| self.twin(message, attempt));
            deliveries.push(delivery);
            deliveries.extend(twin);
        }
        self.intake.deliver(deliveries.into());
    }

    fn demand(&self) -> Demand {
        let mut demand = self.intake.demand();
        demand.paused |= self.cut_off_until().is_some();
        demand
    }

    fn take_overdue(&self) -> usize {
        self.intake.take_overdue()
    }

    fn set_backlog_gauge(&self, gauge: BacklogGauge) {
        self.intake.set_backlog_gauge(gauge);
    }

    fn is_paused(&self) -> bool {
        self.intake.is_paused()
    }

    fn hand_back_queue(&self, keeps_order: bool) {
        if self.cut_off_until().is_none() {
            self.intake.hand_back_queue(keeps_order);
        }
    }

    fn set_time_left(&self, time_left: TimeLeft) {
        self.intake.set_time_left(time_left);
    }

    fn isolate(&self) -> LocalBoxFuture<'static, Option<Box<dyn Isolation>>> {
        self.intake.isolate()
    }

    fn count_disconnect(&self, cause: &'static str) {
        self.intake.count_disconnect(cause);
    }

    fn report(&self, concern: Concern, cause: Option<String>) {
        self.intake.report(concern, cause);
    }

    fn adopt(&self, copies: Vec<(Duration, Packed)>) -> bool {
        self.intake.adopt(copies)
    }

    fn flush(&self) -> oneshot::Receiver<()> {
        self.intake.flush()
    }
}
