//! The memory broker's queues, and which of them a subject reaches.

use std::{
    collections::{BTreeMap, VecDeque},
    iter::repeat_n,
    sync::Arc,
    time::Duration,
};

use callboard_core::{
    BrokerError, DeadLetter, Message, Packed, TimerQueue, after,
    broker::{Delivery, Source},
    publish::Receipt,
};
use callboard_nats::{Core, subject};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::{logs::Space, seekable::Retained, streams::Streams};

const MAX_BACKLOG: usize = 1 << 25;
const MAX_CACHED_ROUTES: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Bus {
    queues: BTreeMap<u64, Queue>,
    queues_made: u64,
    routes: HashMap<Arc<str>, Vec<Choice>>,
    inboxes: HashMap<String, oneshot::Sender<Message>>,
    /// By the order in which they were stored.
    pub(super) letters: BTreeMap<u64, DeadLetter>,
    pub(super) letters_stored: u64,
    pub(super) streams: Streams,
    /// By subscription, the pending Core retries of one that has stopped.
    pub(super) copies: HashMap<Arc<str>, Vec<(Instant, Packed)>>,
    /// By app.
    pub(super) spaces: HashMap<String, Arc<Mutex<Space>>>,
}

/// Queues that take turns: a queue group's members, or a single queue.
struct Choice {
    queues: Vec<u64>,
    next: usize,
}

pub(super) struct Queue {
    source: Source,
    /// Set if it goes on collecting while no app reads it.
    durable: Option<String>,
    also_reads: Option<String>,
    /// Set once it is read by offset.
    pub(super) retained: Option<Retained>,
    pub(super) ready: VecDeque<Delivery>,
    /// Each message with the attempt that it is due for.
    pub(super) delayed: TimerQueue<Delivery>,
    /// Where it needs an owner, how many messages it has delivered. Each keeps its number as its receipt.
    pub(super) delivered: u64,
    pub(super) changed: Arc<Notify>,
    /// Whether a reader has found it empty, and so needs to hear of the next message.
    pub(super) is_awaited: bool,
}

impl Queue {
    fn group(&self) -> Option<&str> {
        self.source.get().and_then(Core::group)
    }
}

impl Bus {
    /// Has every feed look again.
    pub(super) fn wake_all(&self) {
        self.queues
            .values()
            .for_each(|it| it.changed.notify_waiters());
    }

    /// A new queue, or the one that is named `durable`.
    pub(super) fn open(
        &mut self,
        source: &Source,
        durable: Option<String>,
        also_reads: Option<&str>,
    ) -> u64 {
        self.routes.clear();
        self.streams.provide(source);
        if durable.is_some()
            && let Some((id, queue)) = self.queues.iter_mut().find(|(_, it)| it.durable == durable)
        {
            queue.source = source.clone();
            return *id;
        }
        self.queues_made += 1;
        let queue = Queue {
            source: source.clone(),
            durable,
            retained: None,
            also_reads: also_reads.map(str::to_owned),
            ready: VecDeque::new(),
            delayed: TimerQueue::default(),
            delivered: 0,
            changed: Arc::default(),
            is_awaited: false,
        };
        self.queues.insert(self.queues_made, queue);
        self.queues_made
    }

    pub(super) fn queue(&mut self, id: u64) -> Option<&mut Queue> {
        self.queues.get_mut(&id)
    }

    /// Removes a queue unless it is durable.
    pub(super) fn leave(&mut self, id: u64) {
        if self
            .queues
            .get(&id)
            .is_some_and(|queue| queue.durable.is_none())
        {
            self.routes.clear();
            self.queues.remove(&id);
        }
    }

    /// The subject's text, shared with earlier messages if it has had any.
    pub(super) fn intern(&self, subject: &str) -> Arc<str> {
        self.routes
            .get_key_value(subject)
            .map_or_else(|| subject.into(), |(known, _)| known.clone())
    }

    /// A subject whose first message goes to `answer`.
    pub(super) fn open_inbox(&mut self, answer: oneshot::Sender<Message>) -> String {
        if self.inboxes.len() == self.inboxes.capacity() {
            self.inboxes.retain(|_, answer| !answer.is_closed());
        }
        let inbox = format!("_INBOX.{:032x}", fastrand::u128(..));
        self.inboxes.insert(inbox.clone(), answer);
        inbox
    }

    /// Also returns how many got the message.
    pub(super) fn publish(
        &mut self,
        mut message: Message,
        delay: Option<Duration>,
    ) -> Result<(Receipt, usize), BrokerError> {
        if let Some(answer) = self.inboxes.remove(&*message.subject) {
            return Ok((Receipt::default(), answer.send(message).is_ok().into()));
        }
        if !self.routes.contains_key(&message.subject) {
            self.add_route(&message.subject)?;
        }
        let choices = self
            .routes
            .get_mut(&message.subject)
            .map_or(&mut [][..], |choices| choices);
        for choice in choices.iter_mut() {
            choice.next = (choice.next + 1) % choice.queues.len();
            let queue = &self.queues[&choice.queues[choice.next]];
            if queue.ready.len() + queue.retained.as_ref().map_or(0, Retained::len) >= MAX_BACKLOG {
                return Err(BrokerError::refused(format!(
                    "{} already has {MAX_BACKLOG} messages waiting",
                    queue.source
                )));
            }
        }
        let receipt = self.streams.store(&mut message)?;
        if receipt.is_duplicate {
            return Ok((receipt, 0));
        }
        for (choice, mut message) in choices.iter().zip(repeat_n(message, choices.len())) {
            let Some(queue) = self.queues.get_mut(&choice.queues[choice.next]) else {
                continue;
            };
            self.streams.place(&queue.source, &mut message);
            match delay {
                Some(delay) => queue
                    .delayed
                    .push(after(Instant::now(), delay), Delivery::new(message, 0, 1)),
                None => queue.ready.push_back(Delivery::new(message, 0, 1)),
            }
            if std::mem::take(&mut queue.is_awaited) {
                queue.changed.notify_waiters();
            }
        }
        Ok((receipt, choices.len()))
    }

    fn add_route(&mut self, subject: &Arc<str>) -> Result<(), BrokerError> {
        check_subject(subject)?;
        let mut choices: Vec<Choice> = Vec::new();
        for (id, queue) in &self.queues {
            if !queue.source.reads(subject) && queue.also_reads.as_deref() != Some(&**subject) {
                continue;
            }
            let is_its_group = |choice: &&mut Choice| {
                queue.group().is_some() && self.queues[&choice.queues[0]].group() == queue.group()
            };
            match choices.iter_mut().find(is_its_group) {
                Some(choice) => choice.queues.push(*id),
                // A random first turn, or a group's first member would get every new subject.
                None => choices.push(Choice {
                    queues: vec![*id],
                    next: fastrand::usize(..1024),
                }),
            }
        }
        if self.routes.len() >= MAX_CACHED_ROUTES {
            self.routes.clear();
        }
        self.routes.insert(subject.clone(), choices);
        Ok(())
    }
}

pub(super) fn check_subject(subject: &str) -> Result<(), BrokerError> {
    subject::check_literal(subject)
        .map_err(|fault| BrokerError::invalid(format!("the subject {fault}")))
}
