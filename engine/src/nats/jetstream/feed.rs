//! One JetStream subscription: pulling, renewing leases and settling.

mod recovery;

use std::{mem::take, pin::pin, rc::Rc, time::Duration};

use async_nats::{Subject, Subscriber};
use bytes::Bytes;
use callboard_core::{
    DeadLetter, Outcome, Position,
    settle::Abilities,
    spares,
    transport::{Concern, Delivery, Feed, Order, Outlet, Port, Settlement, Verdict},
};
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::{
    task::unconstrained,
    time::{Instant, MissedTickBehavior, interval, sleep, timeout},
};

use self::recovery::Recovery;
use super::{
    admission::Admission,
    consumer::{Consumer, filters},
    histories::{Histories, Notes},
    inquiry::{self, Answer, Inquiry},
    leases::{Leases, Stamp, ack_prefix, place},
    pull::{News, Pulls},
    retention::Retention,
    settlements::Settlements,
    unparsable::Findings,
};
use crate::{
    JetStreamSubject,
    mount::Plan,
    nats::{
        api::Api,
        letters::LetterStore,
        link::{LAST_WORD, Link},
        wire::{self, Reader},
    },
};

pub(in crate::nats) struct StreamFeed {
    link: Rc<Link>,
    /// The consumer's API, through a connection that its messages cannot drop.
    side_api: Api,
    consumer: Consumer,
    outlet: Rc<StreamOutlet>,
    /// The source, if the durable may deliver more than that names.
    narrower: Option<JetStreamSubject>,
    inbox: Subscriber,
    reader: Reader,
    pulls: Pulls,
    leases: Leases,
    settlements: Settlements,
    retention: Retention,
    histories: Histories,
    admission: Admission,
    /// Requests that run beside the loop, so that leases are renewed meanwhile.
    requests: FuturesUnordered<LocalBoxFuture<'static, Response>>,
    inquiry: Inquiry,
    recovery: Recovery,
    /// The highest sequence that has been received.
    received: u64,
    /// Whether any message has come since the last inquiry.
    has_delivered: bool,
    is_stopping: bool,
}

enum Response {
    Inquired(Answer),
    Rehearsed(Result<(), String>),
    Searched(Findings),
}

struct StreamOutlet {
    letters: Rc<LetterStore>,
    dead_letter: Option<String>,
}

impl StreamFeed {
    /// Messages come through `link`.
    pub(in crate::nats) async fn open(
        api: &Api,
        link: Rc<Link>,
        letters: Rc<LetterStore>,
        plan: &Plan,
        source: &JetStreamSubject,
        siblings: &[Plan],
    ) -> Result<Self, String> {
        let consumer = Consumer::open(api.through(link.clone()), source, siblings).await?;
        consumer.rehearse(&consumer.ack_prefix()).await?;
        let pulls = Pulls::new(link.client.new_inbox());
        let subject = pulls.subscription();
        let subscribe = link.client.subscribe(subject.clone());
        let subscribe = subscribe.map(|it| it.map_err(|error| error.to_string()));
        let inbox = link.confirmed(&[&subject], None, subscribe).await?;
        let is_wider = consumer.stream_info.is_null() && filters::of(consumer.config()) == [">"];
        let counts_failures = plan.settings.policy.max_failures.is_some();
        let notes = Notes::new(
            letters.notes.clone(),
            &consumer.stream,
            &consumer.name,
            counts_failures,
        );
        Ok(Self {
            side_api: api.clone(),
            narrower: is_wider.then(|| source.clone()),
            inbox,
            reader: Reader::default(),
            pulls,
            leases: Leases::default(),
            settlements: Settlements::new(consumer.ack_prefix(), consumer.lease()),
            retention: Retention::new(&consumer, plan.settings.retry_bytes),
            histories: Histories::default(),
            admission: Admission::new(notes, link.clone(), plan),
            outlet: Rc::new(StreamOutlet {
                letters,
                dead_letter: plan.dead_letter.clone(),
            }),
            requests: FuturesUnordered::new(),
            inquiry: Inquiry::new(),
            recovery: Recovery::new(link.connection()),
            received: consumer.delivered(),
            has_delivered: false,
            is_stopping: false,
            consumer,
            link,
        })
    }

    async fn feed(mut self, mut port: Port) {
        let intake = port.intake().clone();
        let (mut condition, mut denials) = (self.link.condition(), self.link.denials.subscribe());
        (self.link).keep_informed(intake.clone(), vec![self.pulls.subscription()], true);
        self.admission.notes.intake.replace(Some(intake.clone()));
        let stream = Some(self.consumer.stream_info.clone());
        self.retention.learn(stream, &self.consumer, &*intake);
        intake.report(Concern::Flow, self.consumer.pause());
        let mut alarm = pin!(sleep(Duration::ZERO));
        // A lease is skipped once, so it is renewed by half its time at the latest.
        let mut renewals = interval(
            (self.consumer.lease() / 4).clamp(Duration::from_millis(5), Duration::from_secs(30)),
        );
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut batch = Vec::new();
        loop {
            self.flush(Instant::now()).await;
            self.fetch(&mut port).await;
            if port.is_paused() && !self.is_stopping && self.link.is_up() {
                self.let_go(&mut port, &mut batch).await;
            }
            let deadlines = [
                self.pulls.deadline(),
                self.inquiry_due(),
                self.settlements.deadline(),
            ];
            // Moving it later costs next to nothing.
            let deadline = deadlines.into_iter().flatten().min();
            (alarm.as_mut()).reset(deadline.unwrap_or_else(|| Instant::now() + inquiry::INTERVAL));
            tokio::select! {
                biased;
                _ = renewals.tick(), if self.leases.len() > 0 => {
                    if self.link.is_up() {
                        self.leases.renewals().for_each(|it| self.settlements.renew(it));
                    }
                }
                // Before messages, which on a busy consumer are always ready.
                Some(response) = self.requests.next() => match response {
                    Response::Inquired(answer) => self.inquired(answer, &mut port).await,
                    Response::Rehearsed(result) => self.rehearsed(result, &port),
                    Response::Searched(findings) => self.searched(findings, &mut port),
                },
                Some(step) = self.admission.steps.next() => {
                    let (suspect, settlement) = self.admission.take_step(step);
                    port.deliver(Vec::from_iter(suspect));
                    settlement.into_iter().for_each(|it| self.tell(it, Instant::now()));
                }
                () = &mut alarm => self.ring(),
                order = port.next_order() => match order {
                    Order::Settle(settlements) => self.settle(settlements).await,
                    Order::Recheck => {}
                    Order::StopIntake(_done) => {
                        self.is_stopping = true;
                        self.link.quiesce([&mut self.inbox]).await;
                        self.receive(None, &mut port, &mut batch);
                        port.deliver(self.admission.stop());
                    }
                    Order::Close => return self.close().await,
                },
                Some(first) = self.inbox.next(), if !self.is_stopping => self.receive(Some(first), &mut port, &mut batch),
                Ok(()) = condition.changed() => {
                    let condition = *condition.borrow();
                    self.link_changed(condition);
                }
                Ok(denial) = denials.recv() => self.denied(&denial, &port),
            }
        }
    }

    /// Passes on what has waited, and pulls what there is room for.
    async fn fetch(&mut self, port: &mut Port) {
        if self.is_stopping {
            return;
        }
        let admitted = self.admission.advance(port.intake());
        port.deliver(admitted);
        if self.link.is_up()
            && !self.admission.is_busy()
            && self.pulls.may_open()
            && self.recovery.allows_pulls()
            && let room @ 1.. = port.room().saturating_sub(self.pulls.owed())
        {
            let client = &self.link.client;
            let (reply, body) = self.pulls.open(room, &self.consumer, client.max_payload());
            let _ = client
                .publish_with_reply(self.consumer.pull_subject(), reply, body.into())
                .await;
        }
    }

    /// Leaves a paused subscription's messages to other replicas.
    async fn let_go(&mut self, port: &mut Port, batch: &mut Vec<Delivery>) {
        if self.pulls.is_open() {
            if self.pulls.owed() > 0 {
                // They are on their way to this inbox, and would wait out their leases.
                return;
            }
            // A pull cannot be called off, but the server drops one that nothing listens to.
            self.link.quiesce([&mut self.inbox]).await;
            self.receive(None, port, batch);
            let old = self.pulls.subscription();
            self.pulls.move_to(self.link.client.new_inbox());
            self.link.resubscribed(&old, self.pulls.subscription());
            // It fails only on a closed client.
            if let Ok(inbox) = self.link.client.subscribe(self.pulls.subscription()).await {
                self.inbox = inbox;
            }
        }
        port.intake().hand_back_queue(false);
    }

    fn request(&self, request: impl Future<Output = Response> + 'static) {
        self.requests.push(request.boxed_local());
    }

    /// Takes all that has arrived.
    fn receive(
        &mut self,
        first: Option<async_nats::Message>,
        port: &mut Port,
        batch: &mut Vec<Delivery>,
    ) {
        let (mut messages, mut bytes, mut statuses) = (0, 0, Vec::new());
        let max_deliveries = self.consumer.limit("max_deliver");
        wire::for_each_arrived(first, &mut self.inbox, |arrived| {
            // A stored message can carry a status line too, but only it has an ack subject.
            let ack_subject = arrived.reply.take();
            let stamp = ack_subject.as_deref().and_then(Stamp::parse);
            let (Some(ack_subject), Some(stamp)) = (ack_subject, stamp) else {
                return statuses.push((take(&mut messages), take(&mut bytes), arrived.clone()));
            };
            if messages == 0 && !ack_subject.starts_with(&self.settlements.prefix) {
                self.settlements.prefix = ack_prefix(&ack_subject).to_owned();
            }
            messages += 1;
            bytes += arrived.length as u64;
            let place = place(stamp.position);
            self.received = self.received.max(place.0);
            if let Position::Stream {
                consumer_sequence, ..
            } = stamp.position
            {
                self.retention.count(consumer_sequence, 1);
            }
            let mut history = None;
            if stamp.deliveries > 1 {
                let comes_again = max_deliveries.is_none_or(|it| u64::from(stamp.deliveries) < it);
                if self.settlements.defers(place, &ack_subject, comes_again) {
                    return;
                }
                self.retention.release(place.0);
                history = self.histories.take(place);
            }
            let message = self.reader.read(arrived, stamp.position);
            if !self.leases.take(stamp.position, ack_subject) {
                return;
            }
            let mut delivery = Delivery::new(message, 0, stamp.deliveries);
            delivery.history = history;
            if (self.narrower.as_ref()).is_some_and(|it| !it.reads(&delivery.message.subject)) {
                let reason = "the durable has no filter, and the source does not name this subject";
                delivery.defect = Some(Box::new(Outcome::Undecodable(reason.to_owned())));
            }
            self.admission.add(delivery, batch);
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
        if !std::mem::replace(&mut self.has_delivered, true) {
            self.served(port);
        }
    }

    fn status(&mut self, message: &async_nats::Message, port: &Port) {
        match self.pulls.status(message) {
            News::Served => self.served(port),
            News::Doubt => self.doubt(),
            News::Refused(cause) => {
                port.intake().report(Concern::Subscription, Some(cause));
                self.inquiry.is_urgent = true;
            }
            News::Stale => {}
        }
    }

    async fn settle(&mut self, settlements: Vec<Settlement>) {
        let now = Instant::now();
        for settlement in settlements {
            if let Some(settlement) = self.admission.settle(settlement) {
                self.tell(settlement, now);
            }
        }
        self.flush(now).await;
    }

    #[inline]
    fn tell(&mut self, Settlement { delivery, verdict }: Settlement, now: Instant) {
        let position = delivery.message.position;
        if let Some(subject) = self.leases.end(position) {
            self.settlements.add(place(position), subject, verdict, now);
        }
        if verdict != Verdict::Ack {
            self.histories.keep(&delivery, verdict);
        }
        if let Verdict::Retry(delay) = verdict {
            self.retention.watch(&delivery, delay);
        }
        spares::keep(delivery.message);
    }

    async fn flush(&mut self, now: Instant) {
        let outgoing = self.settlements.take_due(now);
        self.send(outgoing).await;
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

    async fn close(mut self) {
        let last_notes = async {
            while let Some(settlement) = self.admission.next_last().await {
                self.tell(settlement, Instant::now());
            }
        };
        let _ = timeout(LAST_WORD, last_notes).await;
        self.leases
            .end_all()
            .for_each(|it| self.settlements.hand_back(it));
        let outgoing = self.settlements.take_all();
        self.send(outgoing).await;
        match self.consumer.is_durable {
            true => self.confirm().await,
            false => self.consumer.delete().await,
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
        Box::pin(self.letters.store(letter, self.dead_letter.as_deref()))
    }
}
