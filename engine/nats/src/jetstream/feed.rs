//! One JetStream subscription: pulling, renewing leases and settling.

mod arrivals;
mod keyed;
mod pause;
mod recovery;
mod scope;

use std::{collections::BTreeSet, pin::pin, rc::Rc, time::Duration};

use async_nats::{Subject, Subscriber};
use bytes::Bytes;
use callboard_core::{
    BrokerError,
    broker::{Admission, Concern, Dispatcher, Feed, Instruction, Notes, Plan, Settlement, Verdict},
    settle::Capabilities,
    spares,
};
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::{
    task::unconstrained,
    time::{Instant, MissedTickBehavior, interval, sleep, timeout},
};

use self::{keyed::Keyed, pause::HandBacks, recovery::Recovery, scope::Scope};
use super::{
    consumer::Consumer,
    histories::Histories,
    inquiry,
    inquiry::{Answer, Inquiry},
    leases::{Leases, place},
    pull::{EXPIRY, Pulls},
    retention::Retention,
    settlements::Settlements,
    unparsable::Findings,
};
use crate::{
    JetStreamSubject,
    connection::{
        api::Api,
        link::{LAST_WORD, Link},
        wire::Reader,
    },
    dead_letters::notes::{ConsumerNotes, NoteStream},
};

pub(crate) struct StreamFeed {
    link: Rc<Link>,
    /// The consumer's API, through a connection that its messages cannot drop.
    control_api: Api,
    consumer: Consumer,
    scope: Scope,
    inbox: Subscriber,
    reader: Reader,
    pulls: Pulls,
    leases: Leases,
    settlements: Settlements,
    retention: Retention,
    histories: Histories,
    admission: Admission,
    keyed: Option<Keyed>,
    /// The last delivery whose run needs no note. One more than the cap is a clean hand-back.
    trusted: Option<u32>,
    /// Requests that run beside the loop, so that leases are renewed meanwhile.
    requests: FuturesUnordered<LocalBoxFuture<'static, Response>>,
    inquiry: Inquiry,
    recovery: Recovery,
    /// The highest sequence that has been received.
    received: u64,
    /// Whether any message has come since the last inquiry.
    has_delivered: bool,
    hand_backs: HandBacks,
    is_stopping: bool,
}

enum Response {
    Inquired(Answer),
    Rehearsed(Result<(), BrokerError>),
    Searched(Findings),
    Listed(Option<BTreeSet<u64>>),
    HandedBack,
}

impl StreamFeed {
    /// Messages come through `link`.
    pub(crate) async fn open(
        api: &Api,
        link: Rc<Link>,
        notes: &Rc<NoteStream>,
        plan: &Plan,
        source: &JetStreamSubject,
        siblings: &[Plan],
    ) -> Result<Self, BrokerError> {
        let consumer = Consumer::open(api.through(link.clone()), source, siblings).await?;
        consumer.rehearse(&consumer.ack_prefix()).await?;
        let pulls = Pulls::new(link.client.new_inbox());
        let subject = pulls.subscription();
        let subscribe = link.client.subscribe(subject.clone());
        let subscribe = subscribe.map(|it| it.map_err(BrokerError::unavailable));
        let inbox = link.confirmed(&[&subject], None, subscribe).await?;
        let counts_failures = plan.policy.max_failures.is_some();
        let notes = ConsumerNotes::new(notes, &consumer.stream, &consumer.name);
        let is_new = plan.is_keyed && consumer.is_durable && notes.mark_as_keyed().await?;
        let keyed = plan.is_keyed.then(|| Keyed::new(notes.clone(), is_new));
        let notes = Notes::new(notes, counts_failures);
        Ok(Self {
            control_api: api.clone(),
            scope: Scope::new(&consumer, source),
            inbox,
            reader: Reader::default(),
            pulls,
            leases: Leases::default(),
            settlements: Settlements::new(consumer.ack_prefix(), consumer.lease()),
            retention: Retention::new(&consumer, plan.retry_bytes),
            histories: Histories::default(),
            admission: Admission::new(notes, plan.is_keyed, {
                let link = link.clone();
                move || {
                    let link = link.clone();
                    Box::pin(async move { _ = link.round_trip().await })
                }
            }),
            keyed,
            trusted: plan.policy.cap().map(|it| it.saturating_add(1)),
            requests: FuturesUnordered::new(),
            inquiry: Inquiry::new(),
            recovery: Recovery::new(link.connection()),
            received: consumer.delivered(),
            has_delivered: false,
            hand_backs: HandBacks::Confirmed,
            is_stopping: false,
            consumer,
            link,
        })
    }

    async fn feed(mut self, mut dispatcher: Dispatcher) {
        let intake = dispatcher.intake().clone();
        let (mut condition, mut denials) = (self.link.condition(), self.link.denials.subscribe());
        (self.link).keep_informed(&intake, vec![self.pulls.subscription()], true);
        self.admission.notes.report_to(intake.clone());
        let stream = Some(self.consumer.stream_info.clone());
        self.retention
            .learn(stream, &self.consumer, &self.leases, &*intake);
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
            self.fetch(&mut dispatcher).await;
            if dispatcher.is_paused() && !self.is_stopping && self.link.is_up() {
                self.let_go(&mut dispatcher, &mut batch).await;
            }
            let deadlines = [
                self.pulls.deadline(),
                self.inquiry_due(),
                self.settlements.deadline(),
                self.keyed
                    .as_ref()
                    .and_then(|it| it.last_retries.next_due())
                    .filter(|_| !self.is_stopping),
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
                    Response::Inquired(answer) => self.inquired(answer, &mut dispatcher).await,
                    Response::Listed(noted) => {
                        if let Some(order) = self.order() {
                            order.listed(noted);
                        }
                        self.inquiry.hurry();
                    }
                    Response::HandedBack => self.handed_back(),
                    Response::Rehearsed(result) => self.rehearsed(result, &dispatcher),
                    Response::Searched(findings) => self.searched(findings, &mut dispatcher),
                },
                Some(step) = self.admission.steps.next() => {
                    let (suspect, settlement) = self.admission.take_step(step);
                    self.pass_on(&mut Vec::from_iter(suspect), &mut dispatcher);
                    settlement.into_iter().for_each(|it| self.tell(it, Instant::now()));
                }
                () = &mut alarm => self.ring(),
                instruction = dispatcher.next_instruction() => match instruction {
                    Instruction::Settle(settlements) => self.settle(settlements).await,
                    Instruction::Recheck => {}
                    Instruction::StopIntake(_done) => {
                        self.is_stopping = true;
                        self.link.quiesce([&mut self.inbox]).await;
                        self.receive(None, &mut dispatcher, &mut batch);
                        dispatcher.deliver(self.admission.stop());
                        dispatcher.deliver(self.keyed.as_mut().map_or(Vec::new(), Keyed::give_up));
                    }
                    Instruction::Close => return self.close().await,
                },
                Some(first) = self.inbox.next(), if !self.is_stopping => self.receive(Some(first), &mut dispatcher, &mut batch),
                Ok(()) = condition.changed() => {
                    let condition = *condition.borrow();
                    self.link_changed(condition);
                }
                Ok(denial) = denials.recv() => self.denied(&denial, &dispatcher),
            }
        }
    }

    /// Passes on what has waited, and pulls what there is room for.
    async fn fetch(&mut self, dispatcher: &mut Dispatcher) {
        if self.is_stopping {
            return;
        }
        let is_in_order = self.keep_order(dispatcher).await;
        let mut admitted = self.admission.advance(dispatcher.intake());
        self.pass_on(&mut admitted, dispatcher);
        if is_in_order
            && self.link.is_up()
            && !self.admission.is_busy()
            && self.pulls.may_open()
            && self.recovery.allows_pulls()
            && !dispatcher.is_paused()
            && self.confirm_hand_backs(dispatcher).await
            && let room @ 1.. = dispatcher.room().saturating_sub(self.pulls.owed())
        {
            self.pull(room, EXPIRY).await;
        }
    }

    async fn pull(&mut self, messages: usize, expiry: Duration) {
        let client = &self.link.client;
        let (reply, body) = self
            .pulls
            .open(messages, expiry, &self.consumer, client.max_payload());
        let _ = client
            .publish_with_reply(self.consumer.pull_subject(), reply, body.into())
            .await;
    }

    fn request(&self, request: impl Future<Output = Response> + 'static) {
        self.requests.push(request.boxed_local());
    }

    async fn settle(&mut self, settlements: Vec<Settlement>) {
        let now = Instant::now();
        let notes_waits = self.keyed.is_some() && self.consumer.is_durable;
        for mut settlement in settlements {
            if notes_waits {
                keyed::note_wait(&mut settlement);
            }
            if let Some(settlement) = self.admission.settle(settlement) {
                self.tell(settlement, now);
            }
        }
        self.flush(now).await;
    }

    #[inline]
    fn tell(&mut self, Settlement { delivery, verdict }: Settlement, now: Instant) {
        let position = delivery.message.position;
        let delivery = match verdict {
            Verdict::Retry(delay) => match self.await_retry(delivery, delay) {
                Some(delivery) => delivery,
                None => return,
            },
            _ => delivery,
        };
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
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            lease: Some(self.consumer.lease()),
            max_deliveries: self.consumer.max_deliveries(),
            needs_owner: self.keyed.is_some() && self.consumer.is_durable,
            ..Capabilities::KEEPS
        }
    }

    fn run(self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        Box::pin(self.feed(dispatcher))
    }
}
