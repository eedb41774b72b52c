//! One Pulsar subscription: moves entries and settlements between its readers and the engine, and
//! keeps a consumer on each topic.

use std::{collections::VecDeque, pin::pin, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    broker::{
        Backlog, BrokerSource, Concern, Delivery, Dispatcher, Feed, Instruction, Plan, Settlement,
    },
    settle::Capabilities,
};
use foldhash::HashMap;
use futures_util::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join_all},
    stream::{self, FuturesUnordered},
};
use pulsar::proto::{ServerError, command_subscribe::InitialPosition};
use slab::Slab;
use tokio::{
    sync::mpsc,
    task::yield_now,
    time::{Instant, sleep, sleep_until},
};

use super::{
    discovery::{Found, discover},
    key_order::KeyOrder,
    notes::Notes,
    reader::Reader,
    session::{MAX_SESSIONS, Rules, Session},
    subscriber::{Subscriber, stats},
};
use crate::{
    PulsarSubscription, SubscriptionType,
    client::PulsarConnection,
    connection::{
        link::{Attachment, Incoming},
        pool::Pool,
    },
    protocol::fault::{Fault, patiently, pause},
    source::{Topics, topic},
};

const TICK: Duration = Duration::from_secs(1);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(10);
/// The backlog is read every tick, or with more topics than this at the same cost, down to every fifth.
const BACKLOGS_PER_TICK: usize = 16;
/// Failed looks for new topics, in a row, before health mentions them.
const DISCOVERY_FAILURES: u32 = 3;
/// How much is unpacked before the thread's other work gets a turn.
const BYTES_PER_TURN: usize = 4 << 20;
/// How many topics are subscribed to at once at start-up.
const AT_ONCE: usize = 32;

pub(crate) struct PulsarFeed {
    subscriber: Rc<Subscriber>,
    readers: Slab<Reader>,
    by_consumer: HashMap<u64, usize>,
    arrivals: mpsc::Receiver<Vec<Incoming>>,
    /// Entries that wait for memory. No link is read meanwhile.
    inbox: VecDeque<Incoming>,
    ready: Vec<Delivery>,
    notes: Notes,
    key_order: KeyOrder,
    errands: FuturesUnordered<LocalBoxFuture<'static, Errand>>,
    /// How often in a row discovery has failed, and why.
    discovery: (u32, Option<Fault>),
    rules: Rules,
    max_waiting_bytes: usize,
    /// Whether a redelivery that the broker counts uses up nothing.
    redeliveries_are_free: bool,
    paused_at: Option<Instant>,
    is_stopping: bool,
}

enum Errand {
    Discovered(Result<Found, Fault>),
    Subscribed(usize, Result<Attachment, Fault>),
    Inquired { consumer: u64, is_blocked: bool },
    BacklogIsDue,
    Backlog(Option<Backlog>),
}

impl PulsarFeed {
    pub(crate) async fn open(
        connection: &PulsarConnection,
        plan: &Plan,
        source: &PulsarSubscription,
    ) -> Result<Self, Fault> {
        let (sender, arrivals) = mpsc::channel(1);
        let subscriber = Rc::new(Subscriber {
            lookup: connection.lookup.clone(),
            pool: Pool::new(connection.lookup.pool.dialer.clone(), Some(sender)),
            source: source.clone(),
            consumer_name: connection.consumer_name.clone(),
            // A pattern must not bring a deleted topic back.
            makes_topics: matches!(source.topics, Topics::Named(_)),
        });
        let mut feed = Self {
            subscriber: subscriber.clone(),
            readers: Slab::new(),
            by_consumer: HashMap::default(),
            arrivals,
            inbox: VecDeque::new(),
            ready: Vec::new(),
            notes: Notes::new(connection, plan, source),
            key_order: KeyOrder::default(),
            errands: FuturesUnordered::new(),
            discovery: (0, None),
            rules: rules(plan, source),
            max_waiting_bytes: plan.retry_bytes,
            redeliveries_are_free: plan.policy.max_attempts.is_none(),
            paused_at: None,
            is_stopping: false,
        };
        feed.adopt(patiently(|| discover(&subscriber.lookup, source)).await?);

        let start = match source.starts_at_latest {
            true => InitialPosition::Latest,
            false => InitialPosition::Earliest,
        };
        let topics: Vec<_> = (feed.readers.iter())
            .map(|(number, reader)| (number, reader.topic.clone()))
            .collect();
        let consumers = stream::iter(topics).map(async |(number, topic)| {
            let consumer = patiently(|| subscriber.subscribe(&topic, start)).await;
            (number, consumer)
        });
        let mut consumers = pin!(consumers.buffer_unordered(AT_ONCE));
        while let Some((number, consumer)) = consumers.next().await {
            match consumer {
                // A busy subscription exists, so it keeps the messages until our turn comes.
                Err(fault) if fault.code != Some(ServerError::ConsumerBusy) => return Err(fault),
                consumer => feed.subscribed(number, consumer),
            }
        }
        feed.discover_after(DISCOVERY_INTERVAL);
        feed.ask_for_backlog();
        Ok(feed)
    }

    async fn feed(mut self, mut dispatcher: Dispatcher) {
        let mut next_tick = Instant::now() + TICK;
        let mut alarm = pin!(sleep_until(next_tick));
        self.review(&dispatcher);
        loop {
            let now = Instant::now();
            if now >= next_tick {
                next_tick = now + TICK;
                self.tick(&dispatcher);
            }
            let has_more = self.turn(&mut dispatcher, now);
            let due = self.deadlines().fold(next_tick, Instant::min);
            if due != alarm.deadline() {
                alarm.as_mut().reset(due);
            }
            if has_more {
                yield_now().await;
            }
            tokio::select! {
                biased;
                Some(errand) = self.errands.next() => {
                    self.finish(errand, &dispatcher);
                    self.review(&dispatcher);
                }
                Some(retries) = self.notes.next() => self.settle(retries),
                instruction = dispatcher.next_instruction() => match instruction {
                    Instruction::Settle(settlements) => {
                        let settlements = self.notes.record(settlements);
                        self.settle(settlements);
                    }
                    Instruction::Recheck => {}
                    Instruction::StopIntake(_done) => self.is_stopping = true,
                    Instruction::Close => return self.close().await,
                },
                Some(arrivals) = self.arrivals.recv(), if self.inbox.is_empty() => {
                    if arrivals.is_empty() {
                        self.review(&dispatcher);
                    } else {
                        self.notes.catch_up();
                    }
                    self.inbox = arrivals.into();
                }
                () = &mut alarm => {}
                () = async {}, if has_more => {}
            }
        }
    }

    fn settle(&mut self, settlements: Vec<Settlement>) {
        let now = Instant::now();
        for settlement in settlements {
            let reader = &mut self.readers[Session::number_of(&settlement.delivery)];
            reader.session.settle(settlement, now);
        }
    }

    /// When [`turn`](Self::turn) has something to do, even if nothing happens.
    fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.readers.iter().flat_map(|(_, reader)| {
            let retry = reader.session.next_due().filter(|_| !self.is_stopping);
            retry.into_iter().chain(reader.speech_due())
        })
    }

    /// Delivers what is ready, and tells the brokers what is new. Says whether more is ready.
    fn turn(&mut self, dispatcher: &mut Dispatcher, now: Instant) -> bool {
        let mut has_more = false;
        if self.is_stopping {
            self.inbox.clear();
        } else {
            if !dispatcher.is_paused() && self.paused_at.take().is_some() {
                for (_, reader) in &mut self.readers {
                    reader.session.resume(&mut self.ready);
                }
                self.review(dispatcher);
            }
            for (_, reader) in &mut self.readers {
                reader.session.wake(now, &mut self.ready);
            }
            let has_room_for_retries = self.waiting_bytes() < self.max_waiting_bytes;
            if has_room_for_retries && !self.inbox.is_empty() && !self.notes.is_behind() {
                has_more = self.unpack(dispatcher.intake().demand().max_bytes);
            }
            self.notes.recall(&mut self.ready);
            dispatcher.deliver(&mut self.ready);
            if has_room_for_retries && self.inbox.is_empty() {
                self.grant(dispatcher.room());
            }
            if dispatcher.is_paused() {
                self.let_go(dispatcher, now);
            }
        }
        for (_, reader) in &mut self.readers {
            reader.speak_if_due(now);
        }
        has_more
    }

    /// Leaves a paused subscription's messages to other replicas.
    fn let_go(&mut self, dispatcher: &Dispatcher, now: Instant) {
        dispatcher.intake().hand_back_queue(true);
        // Calls that end soon are worth waiting for, since closing counts no attempt.
        let has_waited = now - *self.paused_at.get_or_insert(now) >= TICK;
        let stays = self.stays_while_paused();
        for (_, reader) in &mut self.readers {
            if stays && reader.session.is_empty() && !reader.session.has_permits() {
                continue;
            }
            if let Some(id) = reader.let_go(now) {
                self.by_consumer.remove(&id);
            } else if has_waited && self.rules.broker_redelivers && self.redeliveries_are_free {
                reader.session.redeliver_handed_back();
            }
        }
    }

    /// Whether a consumer with no permits holds nothing up, so that one can stay to read the backlog.
    fn stays_while_paused(&self) -> bool {
        matches!(
            self.subscriber.source.subscription_type,
            SubscriptionType::Shared
        )
    }

    /// Says whether it stopped only because the turn is over.
    fn unpack(&mut self, max_bytes: usize) -> bool {
        let before = self.sum(|reader| reader.session.out_bytes);
        let mut added = 0;
        while before + added < max_bytes {
            if added >= BYTES_PER_TURN {
                return true;
            }
            let arrival = match self.inbox.pop_front() {
                Some(Incoming::Entry(arrival)) => arrival,
                Some(Incoming::StandBy(consumer)) => {
                    if let Some(number) = self.by_consumer.get(&consumer) {
                        self.readers[*number].session.stand_by();
                    }
                    continue;
                }
                None => break,
            };
            // What came for a consumer that has ended will come again.
            if let Some(number) = self.by_consumer.get(&arrival.command.consumer_id) {
                let reader = &mut self.readers[*number];
                (reader.is_busy, reader.is_blocked) = (true, false);
                let held = reader.session.out_bytes;
                reader.session.receive(arrival, &mut self.ready);
                added += reader.session.out_bytes - held;
            }
        }
        false
    }

    /// Shares `room` among the topics that have messages. Permits cannot be taken back, so a quiet
    /// topic gets one.
    fn grant(&mut self, room: usize) {
        let share = room.div_ceil(self.sum(|reader| reader.is_busy.into()).max(1));
        let is_alone = self.readers.len() == 1;
        for (_, reader) in &mut self.readers {
            if reader.consumer.is_some() {
                let is_quiet = !reader.is_busy && !is_alone;
                (reader.session).grant(if is_quiet { share.min(1) } else { share });
            }
        }
    }

    fn tick(&mut self, dispatcher: &Dispatcher) {
        let is_listening = self.inbox.is_empty() && !self.is_stopping;
        for (_, reader) in &mut self.readers {
            let was_busy = std::mem::take(&mut reader.is_busy);
            let Some(consumer) = reader.consumer.as_ref().map(|it| it.id) else {
                continue;
            };
            reader.failures = 0;
            if is_listening && reader.session.has_permits() {
                if !reader.is_blocked {
                    reader.session.age_chunks(&mut self.ready);
                }
                let may_be_blocked = !was_busy && (reader.is_blocked || !reader.session.is_empty());
                if may_be_blocked && let Some(answer) = reader.ask_if_blocked() {
                    self.errands.push(Box::pin(async move {
                        let is_blocked = answer.await;
                        Errand::Inquired {
                            consumer,
                            is_blocked,
                        }
                    }));
                }
            }
        }
        self.review(dispatcher);
    }

    fn finish(&mut self, errand: Errand, dispatcher: &Dispatcher) {
        match errand {
            Errand::BacklogIsDue => self.ask_for_backlog(),
            Errand::Backlog(backlog) => {
                if let Some(backlog) = backlog {
                    dispatcher
                        .intake()
                        .set_backlog_gauge(Arc::new(move || backlog));
                }
                let ticks = self.readers.len().div_ceil(BACKLOGS_PER_TICK).clamp(1, 5);
                (self.errands).push(Box::pin(
                    sleep(TICK * ticks as u32).map(|()| Errand::BacklogIsDue),
                ));
            }
            Errand::Subscribed(number, consumer) => self.subscribed(number, consumer),
            Errand::Discovered(Ok(found)) => {
                self.discovery = (0, None);
                self.adopt(found);
                self.discover_after(DISCOVERY_INTERVAL);
            }
            Errand::Discovered(Err(fault)) => {
                let failures = self.discovery.0.saturating_add(1);
                self.discovery = (failures, (failures >= DISCOVERY_FAILURES).then_some(fault));
                self.discover_after(pause(failures));
            }
            Errand::Inquired {
                consumer,
                is_blocked,
            } => {
                if let Some(number) = self.by_consumer.get(&consumer) {
                    self.readers[*number].is_blocked = is_blocked;
                }
            }
        }
    }

    /// The broker counts unacknowledged entries, so a producer's batch is one.
    fn ask_for_backlog(&mut self) {
        let wanted = self.readers.iter_mut().filter(|(_, it)| it.is_wanted);
        let answers = wanted.map(|(_, reader)| {
            let terms = reader.session.backlog_terms();
            Some(stats(reader.consumer.as_ref()?).map(move |stats| (stats, terms)))
        });
        let answers: Option<Vec<_>> = answers.collect();
        let backlog = async {
            let (mut total, mut available) = (0, 0);
            for (stats, (here, size)) in join_all(answers?).await {
                let entries = stats?.msg_backlog?;
                total += entries;
                available += (entries.saturating_sub(here) as f64 * size) as u64;
            }
            Some(Backlog { total, available })
        };
        self.errands.push(Box::pin(backlog.map(Errand::Backlog)));
    }

    fn discover_after(&mut self, wait: Duration) {
        let subscriber = self.subscriber.clone();
        self.errands.push(Box::pin(async move {
            sleep(wait).await;
            Errand::Discovered(discover(&subscriber.lookup, &subscriber.source).await)
        }));
    }

    fn adopt(&mut self, mut found: Found) {
        for (_, reader) in &mut self.readers {
            reader.is_wanted = found.remove(&reader.topic).is_some();
        }
        for (topic, origin) in found.into_iter().take(MAX_SESSIONS - self.readers.len()) {
            let session = Session::new(self.readers.vacant_key(), origin, self.rules);
            self.readers.insert(Reader::new(topic, session));
        }
    }

    fn subscribed(&mut self, number: usize, consumer: Result<Attachment, Fault>) {
        let reader = &mut self.readers[number];
        reader.is_subscribing = false;
        reader.fault = consumer.as_ref().err().cloned();
        reader.consumer = consumer.ok();
        self.by_consumer
            .extend(reader.consumer.as_ref().map(|it| (it.id, number)));
    }

    /// Replaces the consumers that have ended, forgets the topics that are gone, and tells health.
    fn review(&mut self, dispatcher: &Dispatcher) {
        let stays_away = dispatcher.is_paused() && !self.stays_while_paused();
        self.readers.retain(|number, reader| {
            if let Some(id) = reader.take_ended() {
                self.by_consumer.remove(&id);
            }
            if reader.consumer.is_some() || reader.is_subscribing {
                return true;
            }
            if !reader.is_wanted {
                return !reader.session.is_empty();
            }
            if stays_away && reader.session.is_empty() && !reader.session.has_acks() {
                reader.fault = None;
                return true;
            }
            reader.is_subscribing = true;
            reader.failures = reader.failures.saturating_add(1);
            let (subscriber, topic) = (self.subscriber.clone(), reader.topic.clone());
            let wait = pause(reader.failures);
            self.errands.push(Box::pin(async move {
                sleep(wait).await;
                // The topic is new, or its subscription was deleted: none of it may be skipped.
                let consumer = subscriber.subscribe(&topic, InitialPosition::Earliest);
                Errand::Subscribed(number, consumer.await)
            }));
            true
        });

        let wanted = self.readers.iter().filter(|(_, reader)| reader.is_wanted);
        let faults = wanted.filter_map(|(_, reader)| reader.fault.as_ref());
        let faults: Vec<_> = faults.chain(&self.discovery.1).collect();
        for concern in [
            Concern::Connection,
            Concern::Subscription,
            Concern::Permission,
        ] {
            let fault = faults.iter().find(|fault| fault.concern == concern);
            (dispatcher.intake()).report(concern, fault.map(|fault| fault.text.clone()));
        }
        let readers = self.readers.iter_mut();
        let misrouted =
            readers.map(|(_, it)| (&*it.topic, std::mem::take(&mut it.session.misrouted)));
        self.key_order.review(&**dispatcher.intake(), misrouted);
        dispatcher.intake().report(Concern::Flow, self.hindrance());
        dispatcher
            .intake()
            .report(Concern::Notes, self.notes.fault());
    }

    /// What keeps fresh messages away although the broker serves the subscription.
    fn hindrance(&self) -> Option<String> {
        let waiting = self.sum(|reader| reader.session.waiting());
        if self.waiting_bytes() >= self.max_waiting_bytes {
            return Some(format!(
                "{waiting} messages that wait for a retry fill retry_bytes({}), so no new ones \
                 are taken",
                self.max_waiting_bytes
            ));
        }
        let (_, blocked) = self.readers.iter().find(|(_, reader)| reader.is_blocked)?;
        Some(format!(
            "the broker holds back new messages of {:?} until more are acknowledged, and \
             {waiting} wait for a retry; raise its maxUnackedMessagesPerConsumer",
            topic::short(&blocked.topic)
        ))
    }

    fn waiting_bytes(&self) -> usize {
        self.sum(|reader| reader.session.waiting_bytes)
    }

    fn sum(&self, of: impl Fn(&Reader) -> usize) -> usize {
        self.readers.iter().map(|(_, reader)| of(reader)).sum()
    }

    /// Closing a consumer gives back all that it has not acknowledged, and counts no attempt.
    async fn close(mut self) {
        // The answers come after entries that nobody wants now.
        self.arrivals.close();
        self.notes.flush().await;
        let closings = self.readers.iter_mut().map(|(_, reader)| reader.close());
        if join_all(closings).await.contains(&false) {
            tracing::warn!(
                "the broker did not confirm the last acks of {}; those messages may run again",
                self.subscriber.source
            );
        }
    }
}

fn rules(plan: &Plan, source: &PulsarSubscription) -> Rules {
    // On the other types the broker would send all that is unacknowledged, and count nothing.
    let is_shared = matches!(
        source.subscription_type,
        SubscriptionType::Shared | SubscriptionType::KeyShared
    );
    // An entry goes back once its other messages have run, and those of the same key wait for it.
    let keeps_order = plan.is_keyed;
    Rules {
        max_message_bytes: source.max_message_bytes,
        broker_redelivers: is_shared && !keeps_order,
        routes_by_key: keeps_order && source.subscription_type == SubscriptionType::KeyShared,
    }
}

impl Feed for PulsarFeed {
    fn capabilities(&self) -> Capabilities {
        self.subscriber.source.capabilities()
    }

    fn run(self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        self.feed(dispatcher).boxed_local()
    }
}
