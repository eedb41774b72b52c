//! One subscription on the memory broker.

use std::{rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    Packed, after,
    broker::{
        Backlog, BrokerFuture, CopyPublisher, Delivery, Dispatcher, Feed, Instruction, KnownBroker,
        Plan, Settlement, Taken, Verdict,
    },
    settle::Capabilities,
    until,
};
use callboard_nats::Route;
use callboard_pulsar::{PulsarSubscription, SubscriptionType};
use foldhash::HashSet;
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::bus::Bus;

pub(super) struct MemoryFeed {
    bus: Arc<Mutex<Bus>>,
    /// For a Core source.
    copies: Option<Rc<MemoryCopies>>,
    queue: u64,
    capabilities: Capabilities,
    /// Whether a message that is handed back has used up a delivery, as on JetStream.
    counts_hand_backs: bool,
    /// The last of the dispatcher's that it has acted on.
    takeovers: u64,
    /// Where it needs an owner, the receipts of what it has left unfinished and not had back.
    awaited: HashSet<u64>,
}

struct MemoryCopies {
    bus: Arc<Mutex<Bus>>,
    subscription: Arc<str>,
    route: Route,
}

impl MemoryFeed {
    pub(super) fn open(bus: Arc<Mutex<Bus>>, plan: &Plan, siblings: &[Plan]) -> Self {
        let route = Route::of(plan, siblings, "memory");
        let queue = (bus.lock()).open(
            &plan.source,
            plan.source.durable(),
            route.as_ref().and_then(Route::extra_subject),
        );
        let kind = plan
            .source
            .get::<PulsarSubscription>()
            .map(|it| it.type_for(plan));
        let is_shared = kind == Some(SubscriptionType::Shared);
        let mut capabilities = plan.source.capabilities();
        capabilities.needs_owner = plan.is_keyed && plan.source.durable().is_some() && !is_shared;
        Self {
            copies: route.map(|route| {
                Rc::new(MemoryCopies {
                    bus: bus.clone(),
                    subscription: plan.name.clone(),
                    route,
                })
            }),
            bus,
            queue,
            capabilities,
            takeovers: 0,
            awaited: HashSet::default(),
            counts_hand_backs: plan.source.stream().is_some(),
        }
    }

    async fn feed(&mut self, mut dispatcher: Dispatcher) {
        let changed = self
            .bus
            .lock()
            .queue(self.queue)
            .map(|queue| queue.changed.clone())
            .unwrap_or_default();
        if self.capabilities.keeps {
            // Read on demand, since a feed with no room does not hear of new messages.
            let (bus, queue) = (self.bus.clone(), self.queue);
            dispatcher.intake().set_backlog_gauge(Arc::new(move || {
                let total = bus.lock().queue(queue).map_or(0, |it| it.ready.len()) as u64;
                let available = total;
                Backlog { total, available }
            }));
        }
        let mut adopts = self.copies.is_some();
        loop {
            let change = changed.notified();
            if adopts {
                self.adopt(&dispatcher);
            }
            if dispatcher.is_paused() {
                dispatcher.intake().hand_back_queue(false);
                if dispatcher.unsettled() == 0 {
                    dispatcher.intake().let_go();
                }
            } else if self.takeovers != dispatcher.takeovers() {
                self.take_over(&mut dispatcher);
            }
            let next_due = self.deliver(&mut dispatcher);
            tokio::select! {
                biased;
                instruction = dispatcher.next_instruction() => match instruction {
                    Instruction::Settle(settlements) => self.settle(settlements),
                    Instruction::Recheck => {}
                    Instruction::StopIntake(_done) if self.capabilities.keeps => {}
                    Instruction::StopIntake(_done) => {
                        adopts = false;
                        let mut bus = self.bus.lock();
                        let (deliveries, _) = self.take(&mut bus, usize::MAX);
                        bus.leave(self.queue);
                        drop(bus);
                        self.pass_on(deliveries, &mut dispatcher);
                    }
                    Instruction::Close => return,
                },
                () = change => {}
                () = until(next_due) => {}
            }
        }
    }

    /// Takes the Core retries that a replica has left behind.
    fn adopt(&self, dispatcher: &Dispatcher) {
        let Some(name) = self.copies.as_ref().map(|it| &it.subscription) else {
            return;
        };
        let Some(copies) = self.bus.lock().copies.remove(name) else {
            return;
        };
        let wait = |(due, copy): &(Instant, Packed)| (*due - Instant::now(), copy.clone());
        if !dispatcher.intake().adopt(copies.iter().map(wait).collect()) {
            self.bus
                .lock()
                .copies
                .entry(name.clone())
                .or_default()
                .extend(copies);
        }
    }

    /// Delivers what earlier owners have left unfinished, in order. A retry that is not due comes
    /// too, to hold its key.
    fn take_over(&mut self, dispatcher: &mut Dispatcher) {
        self.takeovers = dispatcher.takeovers();
        let (mut left, now) = (Vec::new(), Instant::now());
        if let Some(queue) = self.bus.lock().queue(self.queue) {
            left.extend(std::iter::from_fn(|| {
                queue.ready.pop_front_if(|it| it.receipt > 0)
            }));
            let mut delayed = std::mem::take(&mut queue.delayed);
            while let Some((due, mut delivery)) = delayed.pop() {
                if delivery.receipt == 0 {
                    queue.delayed.push(due, delivery);
                    continue;
                }
                if due > now {
                    delivery.attempt -= 1;
                    delivery.note_wait(due - now);
                }
                left.push(delivery);
            }
        }
        left.sort_by_key(|it| it.receipt);
        left.iter()
            .for_each(|it| _ = self.awaited.remove(&it.receipt));
        let gone = std::mem::take(&mut self.awaited);
        (dispatcher.intake()).forget_retries(&|_, receipt| gone.contains(&receipt));
        dispatcher.deliver(left);
    }

    /// Delivers what there is room for, and says when a delayed message next falls due.
    fn deliver(&mut self, dispatcher: &mut Dispatcher) -> Option<Instant> {
        let room = if self.capabilities.keeps {
            dispatcher.room()
        } else {
            usize::MAX
        };
        if room == 0 {
            return None;
        }
        let (deliveries, next_due) = self.take(&mut self.bus.lock(), room);
        if !self.awaited.is_empty() {
            deliveries
                .iter()
                .for_each(|it| _ = self.awaited.remove(&it.receipt));
        }
        self.pass_on(deliveries, dispatcher);
        next_due
    }

    fn take(&self, bus: &mut Bus, room: usize) -> (Vec<Delivery>, Option<Instant>) {
        let Some(queue) = bus.queue(self.queue) else {
            return (Vec::new(), None);
        };
        let now = Instant::now();
        let due = std::iter::from_fn(|| queue.delayed.pop_due(now)).take(room);
        let mut deliveries = Vec::from_iter(due);
        let count = queue.ready.len().min(room - deliveries.len());
        deliveries.extend(queue.ready.drain(..count));
        if self.capabilities.needs_owner {
            for delivery in deliveries.iter_mut().filter(|it| it.receipt == 0) {
                queue.delivered += 1;
                delivery.receipt = queue.delivered;
            }
        }
        // A burst must not hold its memory for good.
        if queue.ready.capacity() > 4096.max(queue.ready.len() * 4) {
            queue.ready.shrink_to(queue.ready.len() * 2);
        }
        match queue.ready.len() {
            0 => queue.is_awaited = true,
            // There may be room left, so it looks again.
            _ => queue.changed.notify_waiters(),
        }
        (deliveries, queue.delayed.next_due())
    }

    fn pass_on(&self, mut deliveries: Vec<Delivery>, dispatcher: &mut Dispatcher) {
        if let Some(MemoryCopies { route, .. }) = self.copies.as_deref() {
            let accepted = deliveries.into_iter().filter_map(|it| {
                let on_extra_subject = route.extra_subject() == Some(&it.message.subject);
                route.accept(it.message, on_extra_subject)
            });
            deliveries = accepted.collect();
        }
        dispatcher.deliver(deliveries);
    }

    fn settle(&mut self, mut settlements: Vec<Settlement>) {
        // Finished messages are freed here, outside the lock that publishers need.
        settlements.retain(|it| !matches!(it.verdict, Verdict::Ack | Verdict::Terminate));
        if settlements.is_empty() {
            return;
        }
        let mut bus = self.bus.lock();
        let Some(queue) = bus.queue(self.queue) else {
            return;
        };
        let now = Instant::now();
        let mut handed_back = Vec::new();
        for Settlement { delivery, verdict } in settlements {
            let counts = verdict != Verdict::HandBack || self.counts_hand_backs;
            let mut next = Delivery::new(
                delivery.message,
                delivery.receipt,
                delivery.attempt.saturating_add(counts.into()),
            );
            next.history = delivery.history;
            self.awaited
                .extend((next.receipt > 0).then_some(next.receipt));
            match verdict {
                Verdict::Retry(delay) | Verdict::Redeliver(delay) => {
                    queue.delayed.push(after(now, delay), next)
                }
                _ => handed_back.push(next),
            }
        }
        (handed_back.into_iter().rev()).for_each(|it| queue.ready.push_front(it));
        queue.changed.notify_waiters();
    }
}

impl Drop for MemoryFeed {
    fn drop(&mut self) {
        self.bus.lock().leave(self.queue);
    }
}

impl Feed for MemoryFeed {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn copies(&self) -> Option<Rc<dyn CopyPublisher>> {
        Some(self.copies.clone()?)
    }

    fn run(mut self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move { self.feed(dispatcher).await })
    }
}

impl CopyPublisher for MemoryCopies {
    fn publish<'a>(&'a self, copies: &'a [&Packed]) -> BrokerFuture<'a, ()> {
        Box::pin(async {
            let mut bus = self.bus.lock();
            let mut copies = copies.iter().map(|copy| self.route.stamp(copy));
            copies.try_for_each(|copy| bus.publish(copy, None).map(drop))
        })
    }

    fn offer<'a>(&'a self, copies: &'a [(Duration, Packed)]) -> LocalBoxFuture<'a, Vec<Taken>> {
        let timed = copies
            .iter()
            .map(|(wait, copy)| (after(Instant::now(), *wait), copy.clone()));
        if !copies.is_empty() {
            let mut bus = self.bus.lock();
            bus.copies
                .entry(self.subscription.clone())
                .or_default()
                .extend(timed);
            bus.wake_all();
        }
        Box::pin(async { vec![Taken::Saved; copies.len()] })
    }

    fn retry_handler(&self) -> Option<Arc<str>> {
        self.route.retry_handler.clone()
    }

    fn broker(&self) -> Option<Arc<dyn KnownBroker>> {
        None
    }
}
