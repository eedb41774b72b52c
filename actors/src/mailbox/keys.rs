//! Order within a key. Only one message of a key is ever ready, running or out for a retry.

use std::{
    collections::{VecDeque, hash_map::Entry},
    num::NonZeroU64,
    sync::Arc,
    time::Duration,
};

use callboard_core::{Message, Outcome, TimerQueue, after, broker::Delivery};
use foldhash::HashMap;
use tokio::time::Instant;

use crate::health::HeldKey;

/// How often a retry that is due and has not come is asked for.
const ASK_EVERY: Duration = Duration::from_millis(200);

/// The hash of a message's key if it has one, or why that cannot be read.
pub(crate) type FoundKey = Result<Option<NonZeroU64>, String>;

pub(super) struct Keys {
    /// A key may come from users' code, so it is the consumer that works it out.
    pub(super) unkeyed: VecDeque<Delivery>,
    /// The keys that have a message under way.
    queues: HashMap<NonZeroU64, KeyQueue>,
    /// Of those, the keys whose message has needed a retry.
    holds: HashMap<NonZeroU64, Hold>,
    checks: TimerQueue<(NonZeroU64, u64)>,
    grace: Duration,
    waits_begun: u64,
    pub(super) is_disconnected: bool,
    pub(super) parked: usize,
    pub(super) awaited: usize,
    pub(super) overdue: usize,
    pub(super) breaks: u64,
}

#[derive(Default)]
struct KeyQueue {
    parked: VecDeque<Delivery>,
    retry: Option<Box<Retry>>,
}

/// One message's hold on its key, over all its retries.
struct Hold {
    since: Instant,
    message: String,
    attempts: u32,
}

struct Retry {
    identity: u64,
    /// Tells this wait from an earlier one, whose check may still be queued.
    number: u64,
    give_up_at: Instant,
}

impl Keys {
    pub(super) fn new(grace: Duration) -> Self {
        Self {
            unkeyed: VecDeque::new(),
            queues: HashMap::default(),
            holds: HashMap::default(),
            checks: TimerQueue::default(),
            grace,
            waits_begun: 0,
            is_disconnected: false,
            parked: 0,
            awaited: 0,
            overdue: 0,
            breaks: 0,
        }
    }

    pub(super) fn without_keys(&self) -> Option<Vec<Arc<Message>>> {
        let first = self.unkeyed.iter();
        (!self.unkeyed.is_empty()).then(|| first.map(|it| it.message.clone()).collect())
    }

    pub(super) fn set_keys(
        &mut self,
        messages: &[Arc<Message>],
        keys: Vec<FoundKey>,
        ready: &mut VecDeque<Delivery>,
    ) {
        for (message, key) in messages.iter().zip(keys) {
            // Another thread may have keyed or taken them meanwhile.
            if !self
                .unkeyed
                .front()
                .is_some_and(|it| Arc::ptr_eq(&it.message, message))
            {
                continue;
            }
            let Some(mut queued) = self.unkeyed.pop_front() else {
                return;
            };
            match key {
                Ok(key) => queued.key = key,
                Err(reason) => queued.defect = Some(Box::new(Outcome::Undecodable(reason))),
            }
            self.sort(queued, ready);
        }
    }

    /// Sorts in the first deliveries, as far as they have their keys already.
    pub(super) fn sort_keyed(&mut self, ready: &mut VecDeque<Delivery>) {
        while let Some(queued) = self.unkeyed.pop_front_if(|it| it.key.is_some()) {
            self.sort(queued, ready);
        }
    }

    #[inline]
    fn sort(&mut self, queued: Delivery, ready: &mut VecDeque<Delivery>) {
        match queued.key.map(|key| self.queues.entry(key)) {
            None => ready.push_back(queued),
            Some(Entry::Vacant(queue)) => {
                queue.insert(KeyQueue::default());
                ready.push_back(queued);
            }
            Some(Entry::Occupied(queue)) => {
                let queue = queue.into_mut();
                let is_awaited = |retry: &mut Box<Retry>| {
                    queued.attempt > 1 && retry.identity == queued.message.identity()
                };
                if queue.retry.take_if(is_awaited).is_some() {
                    self.awaited -= 1;
                    ready.push_back(queued);
                } else {
                    self.parked += 1;
                    queue.parked.push_back(queued);
                }
            }
        }
    }

    /// Stops waiting for a key's retry, and takes what is parked behind it.
    pub(super) fn take_key(&mut self, key: NonZeroU64) -> VecDeque<Delivery> {
        let Entry::Occupied(queue) = self.queues.entry(key) else {
            return VecDeque::new();
        };
        if queue.get().retry.is_none() {
            return VecDeque::new();
        }
        let parked = queue.remove().parked;
        self.holds.remove(&key);
        self.awaited -= 1;
        self.parked -= parked.len();
        parked
    }

    /// The key's next message goes to the head of the queue unless an older one is there. A busy
    /// key sets the pace, but must not starve the others.
    pub(super) fn release(&mut self, key: NonZeroU64, ready: &mut VecDeque<Delivery>) {
        if !self.holds.is_empty() {
            self.holds.remove(&key);
        }
        let Entry::Occupied(mut queue) = self.queues.entry(key) else {
            return;
        };
        match queue.get_mut().parked.pop_front() {
            Some(next) => {
                self.parked -= 1;
                match ready
                    .front()
                    .is_some_and(|head| head.arrived < next.arrived)
                {
                    true => ready.push_back(next),
                    false => ready.push_front(next),
                }
            }
            None => drop(queue.remove()),
        }
    }

    pub(super) fn await_retry(&mut self, key: NonZeroU64, delivery: &Delivery, due: Instant) {
        let hold = self.holds.entry(key).or_insert_with(|| Hold {
            since: Instant::now(),
            message: delivery.message.label(),
            attempts: 0,
        });
        hold.attempts = delivery.attempt;
        self.waits_begun += 1;
        self.awaited += 1;
        let retry = Retry {
            identity: delivery.message.identity(),
            number: self.waits_begun,
            give_up_at: after(due, self.grace),
        };
        self.queues.entry(key).or_default().retry = Some(Box::new(retry));
        self.checks
            .push(after(due, ASK_EVERY), (key, self.waits_begun));
    }

    pub(super) fn parked_behind(&self, key: NonZeroU64) -> usize {
        self.queues.get(&key).map_or(0, |queue| queue.parked.len())
    }

    pub(super) fn longest_held(&self, now: Instant) -> Option<HeldKey> {
        if self.parked == 0 {
            return None;
        }
        let holds = self.holds.iter();
        let holds = holds.map(|(key, hold)| (self.parked_behind(*key), hold));
        let (parked, hold) = holds.filter(|it| it.0 > 0).min_by_key(|it| it.1.since)?;
        Some(HeldKey {
            message: hold.message.clone(),
            attempts: hold.attempts,
            time: now - hold.since,
            parked,
        })
    }

    /// Takes from `ready` the messages that nothing is parked behind.
    pub(super) fn take_lone(
        &mut self,
        ready: &mut VecDeque<Delivery>,
        wanted: impl Fn(&Delivery) -> bool,
    ) -> Vec<Delivery> {
        let is_lone = |it: &Delivery| it.key.is_none_or(|key| self.parked_behind(key) == 0);
        let (taken, kept): (Vec<_>, _) = ready.drain(..).partition(|it| is_lone(it) && wanted(it));
        ready.extend(kept);
        for key in taken.iter().filter_map(|it| it.key) {
            self.release(key, ready);
        }
        taken
    }

    pub(super) fn next_check(&self) -> Option<Instant> {
        self.checks.next_due()
    }

    /// Gives up on retries that another replica must have taken. Says whether others are overdue.
    pub(super) fn check_awaited(
        &mut self,
        ready: &mut VecDeque<Delivery>,
        fetches_nothing: bool,
    ) -> bool {
        if self.checks.is_empty() {
            return false;
        }
        let (now, overdue) = (Instant::now(), self.overdue);
        while let Some((key, number)) = self.checks.pop_due(now) {
            let Some(queue) = self.queues.get_mut(&key) else {
                continue;
            };
            let Some(retry) = queue.retry.as_mut().filter(|retry| retry.number == number) else {
                continue;
            };
            if self.is_disconnected || fetches_nothing {
                retry.give_up_at = after(now, self.grace);
            }
            if now < retry.give_up_at {
                self.overdue = (self.overdue + 1).min(self.awaited);
                self.checks.push(now + ASK_EVERY, (key, number));
            } else {
                queue.retry = None;
                self.awaited -= 1;
                self.breaks += 1;
                self.release(key, ready);
            }
        }
        self.overdue > overdue
    }

    pub(super) fn take_behind_retries(&mut self) -> Vec<Delivery> {
        let waiting = self
            .queues
            .values_mut()
            .filter(|queue| queue.retry.is_some());
        let taken: Vec<_> = waiting.flat_map(|queue| queue.parked.drain(..)).collect();
        self.parked -= taken.len();
        taken
    }

    /// Appends all that it holds to `ready`, whose keys are forgotten, keeping each key's order.
    pub(super) fn drain_into(&mut self, ready: &mut VecDeque<Delivery>) {
        let keys: Vec<_> = ready.iter().filter_map(|it| it.key).collect();
        ready.extend(
            self.queues
                .values_mut()
                .flat_map(|queue| queue.parked.drain(..)),
        );
        ready.append(&mut self.unkeyed);
        self.parked = 0;
        for key in keys {
            self.queues.remove(&key);
            self.holds.remove(&key);
        }
    }
}
