//! One Pulsar subscription: moves entries and settlements between its readers and the engine.

mod chunks;
mod closing;
mod handover;
mod health;
mod intake;
mod owning;
mod readers;
mod saving;

use std::{collections::VecDeque, pin::pin, rc::Rc, time::Duration};

use callboard_core::broker::{
    Delivery, Dispatcher, Instruction, Intake, Plan, Settlement, Verdict,
};
use foldhash::HashMap;
use futures_util::{
    StreamExt,
    future::{LocalBoxFuture, OptionFuture, join_all},
    stream::FuturesUnordered,
};
use slab::Slab;
use tokio::{
    sync::mpsc,
    task::yield_now,
    time::{Instant, sleep_until},
};

use self::health::Reading;
pub(crate) use self::{chunks::Stranded, closing::CLOSING_TIME};
use super::{
    discovery::Partitions,
    key_order::KeyOrder,
    notes::{self, SubscriptionNotes},
    reader::Reader,
    retry_topics::{self, RetryTopics},
    session::{Rules, SHORT_WAIT, session_of},
    subscriber::Subscriber,
};
use crate::{
    PulsarSubscription, SubscriptionType,
    client::{PulsarConnection, stats},
    connection::{
        link::{Attachment, Incoming},
        pool::Pool,
    },
    protocol::fault::Fault,
};

const TICK: Duration = Duration::from_secs(1);
/// Failover takes a partition away without warning, and with it what waits in the process.
const FAILOVER_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct PulsarFeed {
    subscriber: Rc<Subscriber>,
    readers: Slab<Reader>,
    by_consumer: HashMap<u64, usize>,
    /// Whether a Failover consumer is active, if that came before the answer to its subscribing was read.
    early_notices: HashMap<u64, bool>,
    arrivals: mpsc::Receiver<Vec<Incoming>>,
    /// Entries that wait for memory. No link is read meanwhile.
    inbox: VecDeque<Incoming>,
    ready: Vec<Delivery>,
    notes: Option<SubscriptionNotes>,
    /// Whether deliveries of a topic that another consumer has taken may be waiting for notes.
    admits_lost: bool,
    key_order: KeyOrder,
    retry_topics: RetryTopics,
    tasks: FuturesUnordered<LocalBoxFuture<'static, Done>>,
    /// How often in a row discovery has failed, and why.
    discovery: (u32, Option<Fault>),
    rules: Rules,
    max_waiting_bytes: usize,
    /// Whether a redelivery that the broker counts uses up nothing.
    redeliveries_are_free: bool,
    paused_at: Option<Instant>,
    is_stopping: bool,
}

/// The result of a task.
enum Done {
    Discovered(Result<Partitions, Fault>),
    Subscribed(usize, Result<Attachment, Fault>),
    AskedIfBlocked {
        consumer: u64,
        is_blocked: bool,
    },
    LookedForStranded(usize, bool),
    BacklogIsDue,
    Backlog(Reading),
    Flushed,
    Locked(usize, Result<Attachment, Fault>),
    Saved(usize),
    /// With the count of acknowledgements, if the broker answered.
    Confirmed(usize, Option<usize>),
}

impl PulsarFeed {
    pub(crate) async fn open(
        connection: &PulsarConnection,
        plan: &Plan,
        source: &PulsarSubscription,
    ) -> Result<Self, Fault> {
        let (sender, arrivals) = mpsc::channel(1);
        let mut feed = Self {
            subscriber: Rc::new(Subscriber {
                connection: connection.clone(),
                pool: Pool::new(connection.lookup.pool.dialer.clone(), Some(sender)),
                source: source.clone(),
                kind: source.type_for(plan),
            }),
            readers: Slab::new(),
            by_consumer: HashMap::default(),
            early_notices: HashMap::default(),
            arrivals,
            inbox: VecDeque::new(),
            ready: Vec::new(),
            notes: None,
            admits_lost: false,
            key_order: KeyOrder::default(),
            retry_topics: RetryTopics::new(connection, &source.name),
            tasks: FuturesUnordered::new(),
            discovery: (0, None),
            rules: rules(plan, source),
            max_waiting_bytes: plan.retry_bytes,
            redeliveries_are_free: plan.policy.max_attempts.is_none(),
            paused_at: None,
            is_stopping: false,
        };
        feed.subscribe_all().await?;
        feed.notes = notes::is_needed(plan)
            .then(|| SubscriptionNotes::new(connection, plan, source, feed.rules.has_owner));
        feed.ask_for_backlog();
        Ok(feed)
    }

    pub(crate) async fn run(mut self, mut dispatcher: Dispatcher) {
        let mut next_tick = Instant::now() + TICK;
        let mut alarm = pin!(sleep_until(next_tick));
        self.review(&dispatcher);
        loop {
            let now = Instant::now();
            if now >= next_tick {
                self.renew_lease(next_tick, &dispatcher);
                next_tick = now + TICK;
                self.tick(&dispatcher);
            }
            let has_more = self.step(&mut dispatcher, now);
            let due = self.deadlines().fold(next_tick, Instant::min);
            if due != alarm.deadline() {
                alarm.as_mut().reset(due);
            }
            if has_more {
                yield_now().await;
            }
            tokio::select! {
                biased;
                Some(done) = self.tasks.next() => self.finish(done, &dispatcher),
                Some(events) = self.retry_topics.next() => {
                    if self.take_moves(events) {
                        self.review(&dispatcher);
                    }
                }
                Some(events) = OptionFuture::from(self.notes.as_mut().map(SubscriptionNotes::next)) => {
                    self.take_notes(events, &mut dispatcher);
                }
                instruction = dispatcher.next_instruction() => match instruction {
                    Instruction::Settle(settlements) => self.note_and_settle(settlements, &**dispatcher.intake()),
                    Instruction::Recheck => {}
                    Instruction::StopIntake(_done) => self.stop(&mut dispatcher),
                    Instruction::Close => return self.close().await,
                },
                Some(arrivals) = self.arrivals.recv(), if self.inbox.is_empty() => {
                    if arrivals.is_empty() {
                        self.review(&dispatcher);
                    } else if let Some(notes) = &mut self.notes {
                        notes.catch_up(&arrivals);
                    }
                    self.inbox = arrivals.into();
                }
                () = &mut alarm => {}
                () = async {}, if has_more => {}
            }
        }
    }

    fn note_and_settle(&mut self, mut settlements: Vec<Settlement>, intake: &dyn Intake) {
        if let Some(notes) = &mut self.notes {
            notes.settle(&mut settlements);
        }
        self.forget_taken(&settlements, intake);
        self.settle(settlements);
    }

    fn settle(&mut self, settlements: impl IntoIterator<Item = Settlement>) {
        let now = Instant::now();
        for settlement in settlements {
            self.readers[session_of(&settlement.delivery)]
                .session
                .settle(settlement, now);
        }
    }

    fn take_notes(&mut self, mut events: notes::Events, dispatcher: &mut Dispatcher) {
        self.forget_taken(&events.settlements, &**dispatcher.intake());
        self.settle(events.settlements);
        if !events.suspects.is_empty() {
            self.drop_lost(&mut events.suspects, &**dispatcher.intake());
            dispatcher.deliver(events.suspects);
        }
        if let Some(done) = events.flush {
            self.readers
                .iter_mut()
                .for_each(|(_, reader)| reader.flush());
            let consumers = self
                .readers
                .iter()
                .filter_map(|(_, it)| it.consumer.as_ref());
            // The broker answers once it has acted on what was sent before. A link that waits for
            // memory reads no answer.
            let answers = tokio::time::timeout(TICK, join_all(consumers.map(stats)));
            self.tasks.push(Box::pin(async {
                let _ = answers.await;
                drop(done);
                Done::Flushed
            }));
        }
    }

    /// Says whether there are new readers.
    fn take_moves(&mut self, events: Vec<retry_topics::Event>) -> bool {
        let count = self.readers.len();
        for event in events {
            match event {
                retry_topics::Event::Opened(name, partitions) => {
                    self.adopt_retry_topic(&name, partitions)
                }
                retry_topics::Event::Moved(delivery) => {
                    // The copy has all that the note had.
                    self.notes
                        .iter_mut()
                        .for_each(|notes| notes.clear(&delivery));
                    self.settle([Settlement {
                        delivery,
                        verdict: Verdict::Ack,
                    }]);
                }
                retry_topics::Event::Failed(delivery, due) => {
                    self.readers[session_of(&delivery)]
                        .session
                        .put_back(delivery, due, true);
                }
            }
        }
        self.readers.len() > count
    }

    /// When [`step`](Self::step) has something to do, even if nothing happens.
    fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.readers.iter().flat_map(|(_, reader)| {
            let retry = reader.session.next_due().filter(|_| !self.is_stopping);
            retry.into_iter().chain(reader.flush_due())
        })
    }

    /// Delivers what is ready, and tells the brokers what is new. Says whether more is ready.
    fn step(&mut self, dispatcher: &mut Dispatcher, now: Instant) -> bool {
        let mut has_more = false;
        if self.is_stopping {
            self.discard_inbox();
        } else {
            has_more = self.deliver(dispatcher, now);
            self.leave_to_others(dispatcher, now);
            self.advance_owners(dispatcher, now);
        }
        self.flush(now);
        self.save(now, false);
        has_more
    }

    /// Sends the copies and the commands that are due.
    fn flush(&mut self, now: Instant) {
        for (_, reader) in &mut self.readers {
            if reader.session.leaving() > 0 {
                self.retry_topics
                    .send(&reader.retry_topic, &mut reader.session, now);
            }
            reader.flush_if_due(now);
        }
    }

    fn finish(&mut self, done: Done, dispatcher: &Dispatcher) {
        match done {
            Done::BacklogIsDue => self.ask_for_backlog(),
            Done::Backlog(reading) => self.take_backlog(reading, dispatcher),
            Done::Subscribed(number, consumer) => self.subscribed(number, consumer),
            Done::Discovered(found) => self.discovered(found),
            Done::AskedIfBlocked {
                consumer,
                is_blocked,
            } => {
                if let Some(number) = self.by_consumer.get(&consumer) {
                    self.readers[*number].is_blocked = is_blocked;
                }
            }
            Done::LookedForStranded(number, is_found) => self.looked_for_stranded(number, is_found),
            Done::Flushed => {}
            Done::Locked(number, lock) => self.locked(number, lock),
            Done::Saved(number) => return self.saved(number),
            Done::Confirmed(number, count) => return self.confirmed(number, count),
        }
        self.review(dispatcher);
    }

    fn review(&mut self, dispatcher: &Dispatcher) {
        self.replace_consumers(dispatcher);
        self.report(dispatcher);
    }

    /// The readers with retries that are worth waiting for to move.
    fn moving(&self, now: Instant) -> impl Iterator<Item = &Reader> {
        let readers = self.readers.iter().map(|(_, reader)| reader);
        readers.filter(move |it| {
            it.session.leaving() > 0 && !self.retry_topics.is_failing(&it.retry_topic, now)
        })
    }

    fn waiting_bytes(&self) -> usize {
        self.sum(|reader| reader.session.waiting_bytes)
    }

    fn sum(&self, of: impl Fn(&Reader) -> usize) -> usize {
        self.readers.iter().map(|(_, reader)| of(reader)).sum()
    }
}

fn rules(plan: &Plan, source: &PulsarSubscription) -> Rules {
    let kind = source.type_for(plan);
    // On the other types the broker would send all that is unacknowledged, and count nothing.
    let is_shared = matches!(kind, SubscriptionType::Shared | SubscriptionType::KeyShared);
    let longest_wait = if kind == SubscriptionType::Failover {
        FAILOVER_WAIT
    } else {
        SHORT_WAIT
    };
    // Under key order a message stays in its place, where those of its key wait for it.
    Rules {
        max_message_bytes: source.max_message_bytes,
        broker_redelivers: is_shared && !plan.is_keyed,
        routes_by_key: plan.is_keyed && kind == SubscriptionType::KeyShared,
        has_owner: plan.is_keyed && !is_shared,
        longest_wait: (!plan.is_keyed).then_some(longest_wait),
    }
}
