//! Order within a key. Only one message of a key is ever ready, running or out for a retry.

mod waits;

use std::{
    collections::{VecDeque, hash_map::Entry},
    num::NonZeroU64,
    sync::Arc,
};

use callboard_core::{Message, Outcome, TimerQueue, broker::Delivery};
use foldhash::HashMap;

pub(crate) use self::waits::Retry;
use self::waits::{BlockedCall, Hold};

/// The hash of a message's key if it has one, or why that cannot be read.
pub(crate) type FoundKey = Result<Option<NonZeroU64>, String>;

#[derive(Default)]
pub(super) struct Keys {
    /// A key may come from users' code, so it is the consumer that works it out.
    pub(super) unkeyed: VecDeque<Delivery>,
    /// The keys that have a message under way.
    queues: HashMap<NonZeroU64, KeyQueue>,
    /// Of those, the keys whose message has needed a retry.
    holds: HashMap<NonZeroU64, Hold>,
    /// When to ask for each retry, by its key and number.
    checks: TimerQueue<(NonZeroU64, u64)>,
    waits_begun: u64,
    blocked_calls: Vec<BlockedCall>,
    pub(super) parked: usize,
    /// Of the parked, those whose key has been held up. They leave the mailbox's length to the others.
    pub(super) set_aside: usize,
    /// It has parked deliveries that came with their keys, and the feed has not heard of that room.
    pub(super) has_parked: bool,
    pub(super) awaited: usize,
    pub(super) overdue: usize,
    pub(super) breaks: u64,
}

#[derive(Default)]
struct KeyQueue {
    parked: VecDeque<Delivery>,
    retry: Option<Box<Retry>>,
    /// It has waited for a retry or a long call since it was last empty.
    is_set_aside: bool,
    /// A call of it blocks its thread past its timeout.
    is_blocked: bool,
    /// That call is all that it still waits for.
    is_next_due: bool,
}

impl Keys {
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
                Err(reason) => {
                    _ = queued
                        .defect
                        .get_or_insert(Box::new(Outcome::Undecodable(reason)))
                }
            }
            self.sort(queued, ready);
        }
    }

    /// Sorts in the first deliveries, as far as they have their keys already.
    pub(super) fn sort_keyed(&mut self, ready: &mut VecDeque<Delivery>) {
        let parked = self.parked;
        while let Some(queued) = self.unkeyed.pop_front_if(|it| it.key.is_some()) {
            self.sort(queued, ready);
        }
        self.has_parked |= self.parked > parked;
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
                let is_awaited = queue.retry.take_if(|it| it.is(&queued)).is_some();
                self.awaited -= usize::from(is_awaited);
                if is_awaited && !queue.is_blocked {
                    return ready.push_back(queued);
                }
                self.parked += 1;
                self.set_aside += usize::from(queue.is_set_aside);
                queue.is_next_due |= is_awaited;
                match is_awaited {
                    true => queue.parked.push_front(queued),
                    false => queue.parked.push_back(queued),
                }
            }
        }
    }

    /// Takes what is parked of a key, if it waits for a retry exactly when it `is_retried`. That
    /// wait then ends.
    pub(super) fn take_key(&mut self, key: NonZeroU64, is_retried: bool) -> VecDeque<Delivery> {
        let queue = self.queues.get_mut(&key);
        let Some(queue) = queue.filter(|it| it.retry.is_some() == is_retried) else {
            return VecDeque::new();
        };
        let parked = std::mem::take(&mut queue.parked);
        self.parked -= parked.len();
        self.set_aside -= parked.len() * usize::from(queue.is_set_aside);
        if queue.retry.take().is_some() {
            self.awaited -= 1;
            self.release(key, &mut VecDeque::new());
        }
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
        if queue.get().is_blocked {
            queue.get_mut().is_next_due = true;
            return;
        }
        match queue.get_mut().parked.pop_front() {
            Some(next) => {
                self.parked -= 1;
                self.set_aside -= usize::from(queue.get().is_set_aside);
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

    pub(super) fn iter(&self) -> impl Iterator<Item = &Delivery> {
        self.queues
            .values()
            .flat_map(|it| &it.parked)
            .chain(&self.unkeyed)
    }

    pub(super) fn parked_behind(&self, key: NonZeroU64) -> usize {
        self.queues.get(&key).map_or(0, |queue| queue.parked.len())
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

    pub(super) fn take_behind_retries(&mut self) -> Vec<Delivery> {
        let waiting = self
            .queues
            .values_mut()
            .filter(|queue| queue.retry.is_some() || queue.is_blocked);
        let taken: Vec<_> = waiting.flat_map(|queue| queue.parked.drain(..)).collect();
        self.parked -= taken.len();
        self.set_aside -= taken.len();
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
        (self.parked, self.set_aside) = (0, 0);
        for key in keys {
            self.queues.remove(&key);
            self.holds.remove(&key);
        }
    }
}
