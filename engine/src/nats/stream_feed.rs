//! One JetStream subscription: pulling, renewing leases, settling, and recovering.

use std::{mem::take, pin::pin, rc::Rc, time::Duration};

use async_nats::{Subject, Subscriber};
use bytes::Bytes;
use callboard_core::{
    DeadLetter, Position,
    settle::Abilities,
    spares,
    transport::{Concern, Delivery, Feed, Order, Outlet, Port, Settlement},
};
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use serde_json::Value;
use tokio::{
    sync::watch,
    task::unconstrained,
    time::{Instant, MissedTickBehavior, interval, sleep},
};

use super::{
    api::{Api, ApiError, STREAM_NOT_FOUND},
    consumer::Consumer,
    leases::{Leases, Stamp},
    letters::LetterStore,
    link::{Condition, Link},
    pull::{News, Pulls},
    trial::Trials,
    wire::{self, Reader},
};
use crate::{JetStreamSubject, mount::Plan};

/// The least time between two inquiries, however urgent.
const INQUIRY_PAUSE: Duration = Duration::from_millis(250);
/// How often the ack floor is read while messages flow. A deleted consumer repeats this much.
const INQUIRY_INTERVAL: Duration = Duration::from_secs(1);
/// Lost connections in a row, with the same message unsettled, that make it a suspect.
const SUSPICIOUS_DROPS: u32 = 3;

pub(super) struct StreamFeed {
    link: Rc<Link>,
    condition: watch::Receiver<Condition>,
    consumer: Consumer,
    outlet: Rc<StreamOutlet>,
    cap: Option<u32>,
    inbox: Subscriber,
    reader: Reader,
    pulls: Pulls,
    leases: Leases,
    trials: Trials,
    /// Requests that run beside the loop, so that leases are renewed meanwhile.
    errands: FuturesUnordered<LocalBoxFuture<'static, Errand>>,
    inquiry: Inquiry,
    /// The ack floor when the connection was last lost, and how often it was lost there.
    drops: (u64, u32),
    is_stopping: bool,
}

enum Errand {
    Inquired(Result<Option<Value>, ApiError>),
    ReadyForTrial(Delivery),
    Done,
}

/// When to next ask the server about the consumer.
struct Inquiry {
    is_running: bool,
    is_wanted: bool,
    follows_drop: bool,
    last_at: Instant,
    /// Whether any message has come since.
    has_delivered: bool,
}

struct StreamOutlet {
    letters: Rc<LetterStore>,
    dead_letter: Option<String>,
    replicas: u64,
}

impl StreamFeed {
    pub(super) async fn open(
        api: Api,
        letters: Rc<LetterStore>,
        plan: &Plan,
        source: &JetStreamSubject,
        siblings: &[Plan],
    ) -> Result<Self, String> {
        let link = api.link.clone();
        let consumer = Consumer::open(api, source, siblings).await?;
        let pulls = Pulls::new(link.client.new_inbox());
        let (pull_subject, inbox) = (consumer.pull_subject(), pulls.subscription());
        let ack_subject = format!("$JS.ACK.{}.{}.1.0.0.0.0", consumer.stream, consumer.name);
        // A pull with nowhere to answer, and a renewal of no message: both do nothing unless denied.
        let rehearse = async {
            link.client
                .publish(pull_subject.clone(), Bytes::new())
                .await
                .map_err(|error| error.to_string())?;
            link.client
                .publish(ack_subject.clone(), "+WPI".into())
                .await
                .map_err(|error| error.to_string())?;
            link.client
                .subscribe(inbox.clone())
                .await
                .map_err(|error| error.to_string())
        };
        let inbox = link
            .confirmed(&[&pull_subject, &ack_subject, &inbox], None, rehearse)
            .await?;
        let replicas = consumer.replicas();
        Ok(Self {
            condition: link.condition(),
            link,
            cap: plan.settings.policy.max_attempts,
            inbox,
            reader: Reader::default(),
            pulls,
            leases: Leases::default(),
            trials: Trials::new(letters.clone(), consumer.name.clone(), replicas),
            consumer,
            outlet: Rc::new(StreamOutlet {
                letters,
                dead_letter: plan.dead_letter.clone(),
                replicas,
            }),
            errands: FuturesUnordered::new(),
            inquiry: Inquiry {
                is_running: false,
                is_wanted: false,
                follows_drop: false,
                last_at: Instant::now(),
                has_delivered: false,
            },
            drops: (0, 0),
            is_stopping: false,
        })
    }

    async fn feed(mut self, mut port: Port) {
        self.link
            .keep_informed(port.intake().clone(), vec![self.pulls.subscription()]);
        let mut alarm = pin!(sleep(Duration::ZERO));
        // A lease is skipped once, so it is renewed by half its time at the latest.
        let mut renewals = interval(
            (self.consumer.lease() / 4).clamp(Duration::from_millis(5), Duration::from_secs(30)),
        );
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut batch = Vec::new();
        loop {
            self.fetch(&mut port).await;
            // Moving it later costs next to nothing.
            let deadline = self
                .pulls
                .deadline()
                .into_iter()
                .chain(self.inquiry_due())
                .min();
            alarm
                .as_mut()
                .reset(deadline.unwrap_or_else(|| Instant::now() + INQUIRY_INTERVAL));
            tokio::select! {
                biased;
                _ = renewals.tick(), if self.leases.len() > 0 => {
                    if self.link.is_up() {
                        let renewals = self.leases.renewals();
                        self.send(renewals).await;
                    }
                }
                order = port.next_order() => match order {
                    Order::Settle(settlements) => self.settle(settlements).await,
                    Order::Recheck => {}
                    Order::StopIntake(_done) => {
                        self.is_stopping = true;
                        self.link.quiesce([&mut self.inbox]).await;
                        self.receive(None, &mut port, &mut batch);
                    }
                    Order::Close => return self.close().await,
                },
                Some(first) = self.inbox.next(), if !self.is_stopping => self.receive(Some(first), &mut port, &mut batch),
                Some(errand) = self.errands.next() => match errand {
                    Errand::Inquired(answer) => self.inquired(answer, &port).await,
                    Errand::ReadyForTrial(delivery) if !self.is_stopping => {
                        self.trials.is_delivered = true;
                        port.deliver(vec![delivery]);
                    }
                    Errand::ReadyForTrial(_) | Errand::Done => {}
                },
                Ok(()) = self.condition.changed() => {
                    self.pulls.abandon();
                    // What dropped the connection may be a message, which must not take others with it again.
                    port.slow_start();
                    (self.inquiry.is_wanted, self.inquiry.follows_drop) = (true, true);
                }
                () = &mut alarm => self.ring(),
            }
        }
    }

    /// Pulls what there is room for, or starts a trial once nothing else is in the way.
    async fn fetch(&mut self, port: &mut Port) {
        if self.is_stopping || !self.link.is_up() {
            return;
        }
        let is_alone =
            self.trials.is_busy() && port.unsettled() <= port.intake().demand().set_aside;
        // Its message is parked behind a retry, or waits for its letter, and so is not running.
        if is_alone && self.trials.is_delivered {
            self.end_trial(None);
        }
        if !self.trials.is_busy() {
            port.deliver(&mut self.trials.bystanders);
        }
        if self.trials.is_busy() {
            if is_alone && let Some(trial) = self.trials.begin() {
                self.errands
                    .push(trial.map(Errand::ReadyForTrial).boxed_local());
            }
        } else if self.pulls.may_open()
            && let room @ 1.. = port.room()
        {
            let client = &self.link.client;
            let (reply, body) = self.pulls.open(room, &self.consumer, client.max_payload());
            let _ = client
                .publish_with_reply(self.consumer.pull_subject(), reply, body.into())
                .await;
        }
    }

    /// Takes all that has arrived.
    fn receive(
        &mut self,
        first: Option<async_nats::Message>,
        port: &mut Port,
        batch: &mut Vec<Delivery>,
    ) {
        let (mut messages, mut bytes, mut statuses) = (0, 0, Vec::new());
        wire::for_each_arrived(first, &mut self.inbox, |arrived| {
            // A stored message can carry a status line too, but only it has an ack subject.
            let ack_subject = arrived.reply.take();
            let stamp = ack_subject.as_deref().and_then(Stamp::parse);
            let (Some(ack_subject), Some(stamp)) = (ack_subject, stamp) else {
                return statuses.push((take(&mut messages), take(&mut bytes), arrived.clone()));
            };
            messages += 1;
            bytes += arrived.length as u64;
            let message = self.reader.read(arrived, stamp.position);
            if !self.leases.take(stamp.position, ack_subject) {
                return;
            }
            let delivery = Delivery::new(message, 0, stamp.deliveries);
            match self.cap.is_some_and(|cap| stamp.deliveries > cap) {
                true => self.trials.waiting.push_back(delivery),
                false if self.trials.is_busy() => self.trials.bystanders.push(delivery),
                false => batch.push(delivery),
            }
        });
        for (messages_before, bytes_before, status) in statuses {
            self.count(messages_before, bytes_before, port);
            self.status(&status, port);
        }
        self.count(messages, bytes, port);
        port.deliver(batch);
        self.reader.end_burst(&self.link.client);
    }

    fn count(&mut self, messages: usize, bytes: u64, port: &Port) {
        if messages == 0 {
            return;
        }
        self.pulls.delivered(messages, bytes);
        if !std::mem::replace(&mut self.inquiry.has_delivered, true) {
            port.intake().report(Concern::Subscription, None);
        }
    }

    fn status(&mut self, message: &async_nats::Message, port: &Port) {
        match self.pulls.status(message) {
            News::Served => port.intake().report(Concern::Subscription, None),
            News::Doubt => self.inquiry.is_wanted = true,
            News::Refused(cause) => {
                port.intake().report(Concern::Subscription, Some(cause));
                self.inquiry.is_wanted = true;
            }
            News::Stale => {}
        }
    }

    async fn settle(&mut self, settlements: Vec<Settlement>) {
        let mut outgoing = Vec::with_capacity(settlements.len());
        for Settlement { delivery, verdict } in settlements {
            outgoing.extend(self.leases.settle(delivery.message.position, verdict));
            self.end_trial(Some(delivery.message.position));
            spares::keep(delivery.message);
        }
        self.send(outgoing).await;
    }

    fn end_trial(&mut self, message: Option<Position>) {
        if let Some(clearing) = self.trials.end(message) {
            self.errands
                .push(clearing.map(|()| Errand::Done).boxed_local());
        }
    }

    /// During an outage this waits, and the client sends it all afterwards.
    async fn send(&self, outgoing: Vec<(Subject, Bytes)>) {
        let sending = async {
            for (subject, body) in outgoing {
                // It fails only on a closed client, and then the server redelivers.
                let _ = self.link.client.publish(subject, body).await;
            }
        };
        // All in one go, so that they share a write.
        unconstrained(sending).await;
    }

    /// An idle consumer with an open pull needs no inquiry: its heartbeats say enough.
    fn inquiry_due(&self) -> Option<Instant> {
        let has_news = self.inquiry.has_delivered
            || self.consumer.unacknowledged() > 0
            || !self.pulls.is_open();
        let wait = if self.inquiry.is_wanted {
            INQUIRY_PAUSE
        } else {
            INQUIRY_INTERVAL
        };
        let is_possible = !self.inquiry.is_running && !self.is_stopping && self.link.is_up();
        (is_possible && (has_news || self.inquiry.is_wanted)).then(|| self.inquiry.last_at + wait)
    }

    fn ring(&mut self) {
        self.inquiry.is_wanted |= self.pulls.abandon_if_silent();
        if self.inquiry_due().is_some_and(|due| due <= Instant::now()) {
            (self.inquiry.is_running, self.inquiry.is_wanted) = (true, false);
            self.errands
                .push(self.consumer.inquire().map(Errand::Inquired).boxed_local());
        }
    }

    async fn inquired(&mut self, answer: Result<Option<Value>, ApiError>, port: &Port) {
        self.inquiry.is_running = false;
        self.inquiry.last_at = Instant::now();
        let has_delivered = take(&mut self.inquiry.has_delivered);
        let (stream, name) = (self.consumer.stream.clone(), self.consumer.name.clone());
        let fault = match answer {
            Ok(Some(info)) => {
                self.consumer.learn(info);
                port.intake().set_backlog(self.consumer.backlog());
                return port
                    .intake()
                    .report(Concern::Flow, self.hindrance(has_delivered));
            }
            Err(error) if !error.is(STREAM_NOT_FOUND) => error.to_string(),
            _ => {
                port.intake().report(
                    Concern::Subscription,
                    Some(format!("consumer {name:?} has been deleted")),
                );
                match self.consumer.recreate().await {
                    Ok(start) => {
                        tracing::error!(
                            "consumer {name:?} was deleted, and is made again from sequence {start} of {stream:?}; some messages may repeat"
                        );
                        return self.pulls.abandon();
                    }
                    Err(fault) => fault,
                }
            }
        };
        // While messages come, a slow answer is no trouble; while the link is down, it is told already.
        if !has_delivered && self.link.is_up() {
            port.intake().report(
                Concern::Subscription,
                Some(format!("consumer {name:?} is not being served: {fault}")),
            );
        }
    }

    /// What holds messages up although the consumer is there.
    fn hindrance(&mut self, has_delivered: bool) -> Option<String> {
        let (floor, unacknowledged) = (self.consumer.ack_floor, self.consumer.unacknowledged());
        let are_elsewhere = unacknowledged > self.leases.len() as u64;
        if floor != self.drops.0 || unacknowledged == 0 {
            self.drops = (floor, 0);
        }
        self.drops.1 += u32::from(take(&mut self.inquiry.follows_drop) && are_elsewhere);
        if self.drops.1 >= SUSPICIOUS_DROPS {
            return Some(format!(
                "the connection has dropped {} times while stream {:?} was stuck at sequence {}; a \
                 message there or soon after may have a header that the client cannot parse, and \
                 deleting it ends the loop",
                self.drops.1,
                self.consumer.stream,
                floor + 1
            ));
        }
        let limit = self.consumer.limit("max_ack_pending")?;
        let is_starved = self.pulls.is_open() && !has_delivered && self.consumer.backlog() > 0;
        (is_starved && are_elsewhere && unacknowledged >= limit).then(|| {
            format!(
                "max_ack_pending({limit}) is full of messages that wait for a retry or another \
                 replica, so {} new ones are held back; raise it",
                self.consumer.backlog()
            )
        })
    }

    async fn close(mut self) {
        let outgoing = self.leases.hand_back();
        self.send(outgoing).await;
        while self.errands.next().await.is_some() {}
        // A trial that was noted and never run must not count as a death.
        if let Some(clearing) = self.trials.end(None) {
            clearing.await;
        }
        if self.consumer.is_durable {
            let _ = self.link.round_trip().await;
        } else {
            self.consumer.delete().await;
        }
    }
}

impl Feed for StreamFeed {
    fn abilities(&self) -> Abilities {
        let max_deliveries = self
            .consumer
            .limit("max_deliver")
            .map(|most| most.try_into().unwrap_or(u32::MAX));
        Abilities {
            lease: Some(self.consumer.lease()),
            max_deliveries,
            ..Abilities::KEEPS
        }
    }

    fn outlet(&self) -> Rc<dyn Outlet> {
        self.outlet.clone()
    }

    fn run(self: Box<Self>, port: Port) -> LocalBoxFuture<'static, ()> {
        Box::pin(self.feed(port))
    }
}

impl Outlet for StreamOutlet {
    fn store_letter<'a>(
        &'a self,
        letter: &'a DeadLetter,
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        Box::pin(
            self.letters
                .store(letter, self.dead_letter.as_deref(), self.replicas),
        )
    }
}
