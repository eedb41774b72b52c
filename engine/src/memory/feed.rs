//! One subscription on the memory broker.

use std::{future::pending, rc::Rc, sync::Arc};

use callboard_core::{
    DeadLetter, Message, Packed, after,
    settle::Abilities,
    transport::{Backlog, Delivery, Feed, Lot, Order, Outlet, Port, Settlement, Verdict},
};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::bus::Bus;
use crate::{
    copies::{self, Route},
    mount::Plan,
    source::Kind,
};

pub(super) struct MemoryFeed {
    outlet: Rc<MemoryOutlet>,
    queue: u64,
    abilities: Abilities,
    /// Whether a message that is handed back has used up a delivery, as on JetStream.
    counts_hand_backs: bool,
}

struct MemoryOutlet {
    bus: Arc<Mutex<Bus>>,
    route: Option<Route>,
    dead_letter: Option<String>,
}

impl MemoryFeed {
    pub(super) fn open(bus: Arc<Mutex<Bus>>, plan: &Plan) -> Self {
        let queue = bus.lock().open(
            &plan.source,
            plan.route.as_ref().and_then(Route::extra_subject),
        );
        let abilities = match &plan.source {
            Kind::Core(_) => Abilities::FORGETS,
            Kind::Bare(_) | Kind::JetStream(_) => Abilities::KEEPS,
            Kind::Pulsar(source) => source.abilities(),
        };
        Self {
            outlet: Rc::new(MemoryOutlet {
                bus,
                route: plan.route.clone(),
                dead_letter: plan.dead_letter.clone(),
            }),
            queue,
            abilities,
            counts_hand_backs: matches!(plan.source, Kind::JetStream(_)),
        }
    }

    async fn feed(&mut self, mut port: Port) {
        let changed = self
            .outlet
            .bus
            .lock()
            .queue(self.queue)
            .map(|queue| queue.changed.clone())
            .unwrap_or_default();
        if self.abilities.keeps {
            // Read on demand, since a feed with no room does not hear of new messages.
            let (bus, queue) = (self.outlet.bus.clone(), self.queue);
            port.intake().set_backlog_gauge(Arc::new(move || {
                let total = bus.lock().queue(queue).map_or(0, |it| it.ready.len()) as u64;
                let available = total;
                Backlog { total, available }
            }));
        }
        loop {
            let change = changed.notified();
            if port.is_paused() {
                port.intake().hand_back_queue(false);
            }
            let next_due = self.deliver(&mut port);
            let due = async {
                match next_due {
                    Some(due) => sleep_until(due).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                order = port.next_order() => match order {
                    Order::Settle(settlements) => self.settle(settlements),
                    Order::Recheck => {}
                    Order::StopIntake(_done) if self.abilities.keeps => {}
                    Order::StopIntake(_done) => {
                        let mut bus = self.outlet.bus.lock();
                        let (lots, _) = self.take(&mut bus, usize::MAX);
                        bus.leave(self.queue);
                        drop(bus);
                        self.pass_on(lots, &mut port);
                    }
                    Order::Close => return,
                },
                () = change => {}
                () = due => {}
            }
        }
    }

    /// Delivers what there is room for, and says when a delayed message next falls due.
    fn deliver(&self, port: &mut Port) -> Option<Instant> {
        let room = if self.abilities.keeps {
            port.room()
        } else {
            usize::MAX
        };
        if room == 0 {
            return None;
        }
        let (lots, next_due) = self.take(&mut self.outlet.bus.lock(), room);
        self.pass_on(lots, port);
        next_due
    }

    fn take(&self, bus: &mut Bus, room: usize) -> (Vec<Lot>, Option<Instant>) {
        let Some(queue) = bus.queue(self.queue) else {
            return (Vec::new(), None);
        };
        let now = Instant::now();
        let due = std::iter::from_fn(|| queue.delayed.pop_due(now)).take(room);
        let due = Vec::from_iter(due);
        let (room, mut lots) = (room - due.len(), vec![due.into()]);
        queue.ready.take(room, &mut lots);
        match queue.ready.len() {
            0 => queue.is_awaited = true,
            // There may be room left, so it looks again.
            _ => queue.changed.notify_waiters(),
        }
        (lots, queue.delayed.next_due())
    }

    fn pass_on(&self, lots: Vec<Lot>, port: &mut Port) {
        for mut lot in lots {
            if let Some(route) = &self.outlet.route {
                let accepted = lot.open(usize::MAX).into_iter().filter_map(|it| {
                    let on_extra_subject = route.extra_subject() == Some(&it.message.subject);
                    route.accept(it.message, on_extra_subject)
                });
                lot = Vec::from_iter(accepted).into();
            }
            port.deliver(lot);
        }
    }

    fn settle(&mut self, mut settlements: Vec<Settlement>) {
        // Finished messages are freed here, outside the lock that publishers need.
        settlements.retain(|it| !matches!(it.verdict, Verdict::Ack | Verdict::Terminate));
        if settlements.is_empty() {
            return;
        }
        let mut bus = self.outlet.bus.lock();
        let Some(queue) = bus.queue(self.queue) else {
            return;
        };
        let now = Instant::now();
        let mut handed_back = Vec::new();
        for Settlement { delivery, verdict } in settlements {
            let counts = verdict != Verdict::HandBack || self.counts_hand_backs;
            let mut next = Delivery::new(
                delivery.message,
                0,
                delivery.attempt.saturating_add(counts.into()),
            );
            next.history = delivery.history;
            match verdict {
                Verdict::Retry(delay) | Verdict::Redeliver(delay) => {
                    queue.delayed.push(after(now, delay), next)
                }
                _ => handed_back.push(next),
            }
        }
        queue.ready.put_back(handed_back);
        queue.changed.notify_waiters();
    }
}

impl Drop for MemoryFeed {
    fn drop(&mut self) {
        self.outlet.bus.lock().leave(self.queue);
    }
}

impl Feed for MemoryFeed {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn outlet(&self) -> Rc<dyn Outlet> {
        self.outlet.clone()
    }

    fn run(mut self: Box<Self>, port: Port) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move { self.feed(port).await })
    }
}

impl Outlet for MemoryOutlet {
    fn store_letter<'a>(
        &'a self,
        letter: &'a DeadLetter,
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        Box::pin(async {
            let mut bus = self.bus.lock();
            if let Some(destination) = &self.dead_letter {
                bus.publish(
                    Message {
                        subject: destination.as_str().into(),
                        ..copies::letter_message(letter)
                    },
                    None,
                )?;
            }
            bus.letters.push(letter.clone());
            Ok(())
        })
    }

    fn publish_copies<'a>(
        &'a self,
        copies: &'a [&Packed],
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        Box::pin(async {
            let route = self.route.as_ref().ok_or("only Core makes copies")?;
            let mut bus = self.bus.lock();
            let mut copies = copies.iter().map(|copy| route.stamp(copy));
            copies.try_for_each(|copy| bus.publish(copy, None).map(drop))
        })
    }
}
