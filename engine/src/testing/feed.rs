//! The faults of one subscription: it stands between a broker's feed and the actors.

use std::{collections::HashMap, num::NonZeroU64, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    Packed, Position, TimerQueue, after,
    broker::{
        BacklogGauge, Concern, CopyPublisher, Deliveries, Delivery, Demand, Dispatcher, Feed,
        Instruction, Intake, Isolation, PartitionHealth, Plan, Settlement, TimeLeft, Verdict,
    },
    settle::Capabilities,
    until,
};
use callboard_nats::JetStreamSubject;
use futures_util::future::{LocalBoxFuture, join};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::Instant,
};

use super::{
    Fault,
    broker::Shared,
    link::{Life, Link},
    runtime::at_broker,
};
use crate::Message;

/// JetStream's default.
const ACK_WAIT: Duration = Duration::from_secs(30);
/// How long a frozen replica keeps a keyed mount's deliveries. They must be back before its lease
/// ends, as they are when a real broker's next owner goes back to the first of them.
const KEYED_WAIT: Duration = Duration::from_secs(3);

pub(super) struct ProxyFeed {
    pub(super) feed: Box<dyn Feed>,
    pub(super) copies: Option<Rc<dyn CopyPublisher>>,
    pub(super) plan: Plan,
    pub(super) shared: Arc<Shared>,
}

impl Feed for ProxyFeed {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.feed.capabilities();
        if capabilities.ack_timeout.is_some() && !self.shared.has_ack_timeouts {
            capabilities.default_timeout = None;
        }
        capabilities
    }

    fn copies(&self) -> Option<Rc<dyn CopyPublisher>> {
        self.copies.clone()
    }

    fn run(self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        let Self {
            feed, plan, shared, ..
        } = *self;
        let capabilities = feed.capabilities();
        let ack_wait = (plan.source.get::<JetStreamSubject>()).map(|it| {
            capabilities
                .lease
                .or(it.declared_ack_wait())
                .unwrap_or(ACK_WAIT)
        });
        (shared.intakes.lock()).insert(plan.name.clone(), dispatcher.intake().clone());
        let proxy = Arc::new(ProxyIntake {
            intake: dispatcher.intake().clone(),
            keeps: capabilities.keeps,
            is_keyed: plan.is_keyed,
            ack_wait,
            shared,
            held: Mutex::default(),
            lease_lost: Notify::new(),
        });
        let (instructions, inbox) = mpsc::unbounded_channel();
        let feed = feed.run(Dispatcher::new(proxy.clone(), inbox));
        Box::pin(at_broker(async move {
            _ = join(feed, proxy.relay(dispatcher, instructions)).await
        }))
    }
}

struct ProxyIntake {
    intake: Arc<dyn Intake>,
    keeps: bool,
    is_keyed: bool,
    /// On JetStream.
    ack_wait: Option<Duration>,
    shared: Arc<Shared>,
    held: Mutex<Held>,
    lease_lost: Notify,
}

/// A delivery is known by its message's address.
#[derive(Default)]
struct Held {
    /// Deliveries that the broker's feed did not make, and so must not hear of.
    twins: Vec<Arc<Message>>,
    /// Deliveries whose leases run out, and their attempts.
    lapsing: TimerQueue<(Arc<Message>, u32)>,
    /// Deliveries that wait for an `ack_timeout` which the test has not asked for.
    unsettled: Vec<Delivery>,
    /// What a broker in memory has out with the replica, each with its number.
    out: HashMap<usize, (u64, Delivery)>,
    delivered: u64,
}

fn address(delivery: &Delivery) -> usize {
    Arc::as_ptr(&delivery.message).addr()
}

impl ProxyIntake {
    /// When the outage ends, if there is one for this subscription.
    fn cut_off_until(&self) -> Option<Instant> {
        let outage = self.shared.link.outage()?;
        (self.keeps || !outage.spares_core).then_some(outage.until)
    }

    /// Passes instructions on, and keeps the faults' times.
    async fn relay(
        &self,
        mut dispatcher: Dispatcher,
        instructions: mpsc::UnboundedSender<Instruction>,
    ) {
        let mut changes = self.shared.link.changes();
        let mut was_cut_off = false;
        loop {
            let life = self.shared.link.life();
            if life == Life::Killed {
                let wait = self.ack_wait.filter(|_| !self.is_keyed);
                let _ = instructions.send(self.take_back(wait));
                break;
            }
            if let Life::FrozenSince(since) = life {
                let wait = if self.is_keyed {
                    KEYED_WAIT
                } else {
                    self.ack_wait.unwrap_or(ACK_WAIT)
                };
                tokio::select! {
                    biased;
                    _ = changes.changed() => {}
                    () = until(Some(after(since, wait))) => {
                        let _ = instructions.send(self.take_back(None));
                        let _ = changes.changed().await;
                    }
                }
                let _ = instructions.send(Instruction::Recheck);
                continue;
            }
            let back_at = self.cut_off_until();
            if std::mem::replace(&mut was_cut_off, back_at.is_some()) != was_cut_off {
                let cause = back_at.map(|_| Link::OUTAGE.to_owned());
                self.intake.report(Concern::Connection, cause);
                let _ = instructions.send(Instruction::Recheck);
            }
            let alarm = until(back_at.or_else(|| self.redeliver_lapsed()));
            let instruction = tokio::select! {
                biased;
                _ = changes.changed() => continue,
                instruction = dispatcher.next_instruction() => instruction,
                () = self.lease_lost.notified() => continue,
                () = alarm => continue,
            };
            let _ = match instruction {
                Instruction::Settle(settlements) => instructions.send(self.settle(settlements)),
                Instruction::Close => break,
                instruction => instructions.send(instruction),
            };
        }
        let unsettled = std::mem::take(&mut self.held.lock().unsettled).into_iter();
        let handed_back = unsettled.map(|delivery| Settlement {
            delivery,
            verdict: Verdict::HandBack,
        });
        let _ = instructions.send(Instruction::Settle(handed_back.collect()));
        let _ = instructions.send(Instruction::Close);
    }

    /// Has the broker deliver again what a silent replica holds, after `wait`.
    fn take_back(&self, wait: Option<Duration>) -> Instruction {
        let mut out = Vec::from_iter(std::mem::take(&mut self.held.lock().out).into_values());
        out.sort_by_key(|(number, _)| *number);
        let twins = out.iter().map(|(_, it)| it.message.clone());
        self.held.lock().twins.extend(twins);
        if self.is_keyed {
            self.intake.revoke(&|_| true);
        }
        let verdict = wait.map_or(Verdict::HandBack, Verdict::Retry);
        let settle = |(_, delivery)| Settlement { delivery, verdict };
        Instruction::Settle(out.into_iter().map(settle).collect())
    }

    /// What the broker gets to hear.
    fn settle(&self, settlements: Vec<Settlement>) -> Instruction {
        let mut held = self.held.lock();
        let mut heard = Vec::new();
        for Settlement { delivery, verdict } in settlements {
            let is_it = |message: &Arc<Message>| Arc::ptr_eq(message, &delivery.message);
            held.lapsing.retain(|(message, _)| !is_it(message));
            if held.twins.extract_if(.., |it| is_it(it)).next().is_some() {
                if matches!(verdict, Verdict::Retry(_) | Verdict::Redeliver(_)) {
                    let own = (delivery.message.position, delivery.receipt);
                    (self.intake).forget_retries(&|position, receipt| (position, receipt) == own);
                }
                continue;
            }
            held.out.remove(&address(&delivery));
            let is_lost = || {
                self.cut_off_until().is_some()
                    || self
                        .shared
                        .faults
                        .strikes(Fault::LostAck, &delivery.message)
            };
            let verdict = match verdict {
                Verdict::Ack
                    if self.keeps && !(self.is_keyed && self.ack_wait.is_some()) && is_lost() =>
                {
                    Verdict::Retry(self.ack_wait.unwrap_or_default())
                }
                Verdict::Redeliver(wait) if !wait.is_zero() && !self.shared.has_ack_timeouts => {
                    held.unsettled.push(delivery);
                    continue;
                }
                verdict => verdict,
            };
            heard.push(Settlement { delivery, verdict });
        }
        Instruction::Settle(heard)
    }

    /// Says when the next lease runs out.
    fn redeliver_lapsed(&self) -> Option<Instant> {
        let lapsed = Vec::from_iter(std::iter::from_fn(|| {
            self.held.lock().lapsing.pop_due(Instant::now())
        }));
        for (message, attempt) in lapsed {
            self.intake
                .deliver(vec![self.twin(&message, attempt)].into());
        }
        self.held.lock().lapsing.next_due()
    }

    fn twin(&self, message: &Message, attempt: u32) -> Delivery {
        let message = Arc::new(message.clone());
        if self.keeps {
            self.held.lock().twins.push(message.clone());
        }
        Delivery::new(message, 0, attempt.saturating_add(self.keeps.into()))
    }
}

impl Intake for ProxyIntake {
    fn deliver(&self, arrived: Deliveries) {
        let Shared { faults, record, .. } = &*self.shared;
        let mut deliveries = Vec::new();
        for delivery in arrived.into_vec() {
            let (message, attempt) = (&delivery.message, delivery.attempt);
            if !self.keeps && self.cut_off_until().is_some() {
                record.note(format!("{} was lost in the outage", message.label()));
                continue;
            }
            if let Some(wait) = self.ack_wait
                && faults.strikes(Fault::LostLease, message)
            {
                (self.held.lock().lapsing)
                    .push(after(Instant::now(), wait), (message.clone(), attempt));
                self.lease_lost.notify_one();
            }
            let is_doubled = faults.strikes_twice(&delivery, self.keeps);
            let twin = is_doubled.then(|| self.twin(message, attempt));
            if self.keeps && self.shared.substitute.is_some() {
                let held = &mut *self.held.lock();
                held.delivered += 1;
                (held.out).insert(address(&delivery), (held.delivered, delivery.clone()));
            }
            deliveries.push(delivery);
            deliveries.extend(twin);
        }
        self.intake.deliver(deliveries.into());
    }

    fn demand(&self) -> Demand {
        let mut demand = self.intake.demand();
        demand.paused |= self.cut_off_until().is_some() || self.shared.link.life() != Life::Running;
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

    fn revoke(&self, is_lost: &dyn Fn(&Delivery) -> bool) {
        self.intake.revoke(is_lost);
    }

    fn take_keys(&self, keys: &[NonZeroU64], are_retried: bool) {
        self.intake.take_keys(keys, are_retried);
    }

    fn forget_retries(&self, is_gone: &dyn Fn(Position, u64) -> bool) {
        self.intake.forget_retries(is_gone);
    }

    fn takeovers(&self) -> u64 {
        self.intake.takeovers()
    }

    fn let_go(&self) {
        self.intake.let_go();
    }

    fn is_blocked(&self, is_meant: &dyn Fn(u64) -> bool) -> bool {
        self.intake.is_blocked(is_meant)
    }

    fn set_lease(&self, until: Option<Instant>) {
        self.intake.set_lease(until);
    }

    fn set_partitions(&self, partitions: Vec<PartitionHealth>) {
        self.intake.set_partitions(partitions);
    }

    fn count_order_breaks(&self, messages: usize) {
        self.intake.count_order_breaks(messages);
    }

    fn set_max_deliveries(&self, most: Option<u32>) {
        self.intake.set_max_deliveries(most);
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
