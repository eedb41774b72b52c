//! A broker that is written as an outsider would write one, on `callboard-core` alone.

use std::{collections::VecDeque, fmt, rc::Rc, sync::Arc};

use callboard_core::{
    DeadLetter, Message, Position, TimerQueue, after,
    broker::{
        AppInstance, BrokerFuture, BrokerSource, Connect, Connection, DeadLetterStore, Delivery,
        Dispatcher, Feed, Found, Instruction, LetterCursor, Plan, Settlement, Source, Verdict,
    },
    publish::{Destination, InFlight, Outgoing, Producer, Receipt},
    settle::Capabilities,
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

callboard_conformance::broker!(one_queue, OneQueue::default(), "jobs", "jobs");

/// Every message goes into the one queue.
#[derive(Clone, Default)]
struct OneQueue(Arc<Mutex<Stored>>, Arc<Notify>);

#[derive(Default)]
struct Stored {
    published: u64,
    ready: VecDeque<Delivery>,
    letters: Vec<(String, Message)>,
}

#[derive(Debug)]
struct QueueName(String);

impl fmt::Display for QueueName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl BrokerSource for QueueName {
    fn protocol(&self) -> &'static str {
        "queue"
    }

    fn addresses(&self) -> Vec<&str> {
        vec![&self.0]
    }

    fn reads(&self, destination: &str) -> bool {
        self.0 == destination
    }

    fn mistakes(&self) -> Vec<String> {
        Vec::new()
    }

    fn plan_mistakes(&self, _: &Plan, _: &[Plan]) -> Vec<String> {
        Vec::new()
    }
}

impl Connect for OneQueue {
    fn protocol(&self) -> &'static str {
        "queue"
    }

    fn address(&self) -> String {
        "queue".into()
    }

    fn source(&self, name: &str, _: &Plan, _: &str) -> Source {
        QueueName(name.into()).into()
    }

    fn connect(&self, _: Rc<AppInstance>) -> BrokerFuture<'_, Box<dyn Connection>> {
        Box::pin(async { Ok(Box::new(self.clone()) as _) })
    }
}

impl Connection for OneQueue {
    fn check_reply_to<'a>(&'a self, _: &'a Destination, _: &'a [Plan]) -> BrokerFuture<'a, bool> {
        Box::pin(async { Ok(false) })
    }

    fn subscribe<'a>(&'a self, _: &'a Plan, _: &'a [Plan]) -> BrokerFuture<'a, Box<dyn Feed>> {
        Box::pin(async { Ok(Box::new(self.clone()) as _) })
    }

    fn producer(&self) -> Rc<dyn Producer> {
        Rc::new(self.clone())
    }

    fn dead_letters(&self, _: &Plan) -> Rc<dyn DeadLetterStore> {
        Rc::new(self.clone())
    }
}

impl Producer for OneQueue {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let (mut stored, receipts) = (self.0.lock(), vec![Ok(Receipt::default()); batch.len()]);
        for Outgoing { mut message, .. } in batch {
            stored.published += 1;
            let mut position = [0; 32];
            position[..8].copy_from_slice(&stored.published.to_be_bytes());
            message.position = Position::Opaque(position);
            stored.ready.push_back(Delivery::new(message, 0, 1));
        }
        self.1.notify_one();
        Box::pin(async { InFlight(async { receipts }.boxed_local()) })
    }
}

impl Feed for OneQueue {
    fn capabilities(&self) -> Capabilities {
        Capabilities::KEEPS
    }

    fn run(self: Box<Self>, mut dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            let mut retries = TimerQueue::default();
            loop {
                let room = dispatcher.room();
                let due = std::iter::from_fn(|| retries.pop_due(Instant::now()));
                let new = std::iter::from_fn(|| self.0.lock().ready.pop_front());
                dispatcher.deliver(Vec::from_iter(due.chain(new).take(room)));
                dispatcher
                    .intake()
                    .set_backlog(self.0.lock().ready.len() as u64);
                let has_room = dispatcher.room() > 0;
                let settlements = tokio::select! {
                    instruction = dispatcher.next_instruction() => match instruction {
                        Instruction::Settle(settlements) => settlements,
                        Instruction::Recheck | Instruction::StopIntake(_) => continue,
                        Instruction::Close => return,
                    },
                    () = self.1.notified() => continue,
                    () = retries.until_due(), if has_room => continue,
                };
                for Settlement { delivery, verdict } in settlements {
                    let (delay, spent) = match verdict {
                        Verdict::Ack | Verdict::Terminate => continue,
                        Verdict::Retry(delay) | Verdict::Redeliver(delay) => (delay, 1),
                        Verdict::HandBack => Default::default(),
                    };
                    let mut next = Delivery::new(delivery.message, 0, delivery.attempt + spent);
                    next.history = delivery.history;
                    retries.push(after(Instant::now(), delay), next);
                }
            }
        })
    }
}

impl DeadLetterStore for OneQueue {
    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()> {
        let mut message = Message::clone(&letter.message);
        letter.describe(&mut message.headers);
        self.0.lock().letters.push((letter.id.clone(), message));
        Box::pin(async { Ok(()) })
    }

    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        let cursor = Cursor(self.clone(), self.0.lock().letters.clone().into());
        Box::pin(async { Ok(vec![Box::new(cursor) as _]) })
    }
}

struct Cursor(OneQueue, VecDeque<(String, Message)>);

impl LetterCursor for Cursor {
    fn name(&self) -> &str {
        "queue"
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.1
            .drain(..self.1.iter().position(|(its, _)| its == key)?);
        Some(())
    }

    fn next(&mut self) -> BrokerFuture<'_, Option<Found>> {
        Box::pin(async {
            Ok(self
                .1
                .pop_front()
                .map(|(key, message)| Found { key, message }))
        })
    }

    fn remove<'a>(&'a mut self, key: &'a str) -> BrokerFuture<'a, ()> {
        self.0.0.lock().letters.retain(|(its, _)| its != key);
        Box::pin(async { Ok(()) })
    }
}

#[tokio::test]
async fn a_lost_partition_s_queued_messages_are_handed_back_and_the_others_run() {
    use callboard::prelude::*;
    use callboard_conformance::{Job, Scripted, Step, health};

    /// Delivers six messages, and loses those with odd receipts once it is told to.
    struct Rebalanced(Arc<Notify>);

    impl Feed for Rebalanced {
        fn capabilities(&self) -> Capabilities {
            Capabilities::KEEPS
        }

        fn run(self: Box<Self>, mut dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
            Box::pin(async move {
                let job = |id| Message::new("jobs", Job::bytes(id, &[Step::Gate]));
                dispatcher.deliver(Vec::from_iter(
                    (1..=6).map(|id| Delivery::new(job(id), id, 1)),
                ));
                self.0.notified().await;
                dispatcher.intake().revoke(&|it| it.receipt % 2 == 1);
                while !matches!(dispatcher.next_instruction().await, Instruction::Close) {}
            })
        }
    }

    #[derive(Clone, Default)]
    struct Rebalancing(OneQueue, Arc<Notify>);

    impl Connect for Rebalancing {
        fn protocol(&self) -> &'static str {
            self.0.protocol()
        }

        fn address(&self) -> String {
            self.0.address()
        }

        fn source(&self, name: &str, plan: &Plan, app: &str) -> Source {
            self.0.source(name, plan, app)
        }

        fn connect(&self, _: Rc<AppInstance>) -> BrokerFuture<'_, Box<dyn Connection>> {
            Box::pin(async { Ok(Box::new(self.clone()) as _) })
        }
    }

    impl Connection for Rebalancing {
        fn check_reply_to<'a>(
            &'a self,
            to: &'a Destination,
            plans: &'a [Plan],
        ) -> BrokerFuture<'a, bool> {
            self.0.check_reply_to(to, plans)
        }

        fn subscribe<'a>(&'a self, _: &'a Plan, _: &'a [Plan]) -> BrokerFuture<'a, Box<dyn Feed>> {
            Box::pin(async { Ok(Box::new(Rebalanced(self.1.clone())) as _) })
        }

        fn producer(&self) -> Rc<dyn Producer> {
            self.0.producer()
        }

        fn dead_letters(&self, plan: &Plan) -> Rc<dyn DeadLetterStore> {
            self.0.dead_letters(plan)
        }
    }

    let (broker, handler) = (Rebalancing::default(), Scripted::default());
    let app = Engine::new(AppInfo::new("test", "1"))
        .with_broker(broker.clone(), |b| _ = b.include(handler.on("jobs")));
    let app = app.start().await.unwrap();
    handler.wait_for(1).await;
    broker.1.notify_one();
    health(&app, |it| it.counts.handed_back == 2).await;
    handler.open_gate();
    health(&app, |it| it.counts.acked == 4).await;
    assert_eq!(
        Vec::from_iter(handler.seen().iter().map(|it| it.id)),
        [1, 2, 4, 6]
    );
}
