//! A queue of the memory broker that is read by offset.

use std::{collections::VecDeque, future::ready, sync::Arc};

use callboard_core::{
    Message, Position,
    broker::{Batch, BrokerFuture, Delivery, Offset, Plan, Reader, Resume, Seekable},
    until,
};
use callboard_pulsar::PulsarSubscription;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::bus::{Bus, Queue};

/// How many partitions a Pulsar topic has here: enough for several replicas to share.
const TOPIC_PARTITIONS: u32 = 4;
const BATCH_BYTES: usize = 4 << 20;

/// The messages of a queue that have been given offsets.
pub(super) struct Retained {
    /// Its queue's.
    id: u64,
    /// One for each partition of a Pulsar topic, or else one for all.
    sequences: Vec<Sequence>,
    /// By partition, the offset through which it needs nothing.
    released: Vec<usize>,
}

#[derive(Default)]
struct Sequence {
    freed: usize,
    messages: VecDeque<Arc<Message>>,
}

impl Retained {
    pub(super) fn len(&self) -> usize {
        self.sequences.iter().map(|it| it.messages.len()).sum()
    }

    fn push(&mut self, mut message: Arc<Message>) {
        let count = self.sequences.len() as u32;
        let place = message.key().map_or(0, |key| partition_of(key, count));
        let Sequence { freed, messages } = &mut self.sequences[place as usize];
        // An entity tells its dead letters apart by their positions.
        if message.position == Position::Nowhere {
            let mut position = [0; 32];
            position[..8].copy_from_slice(&self.id.to_be_bytes());
            position[8..16].copy_from_slice(&((*freed + messages.len() + 1) as u64).to_be_bytes());
            Arc::make_mut(&mut message).position = Position::Opaque(position);
        }
        messages.push_back(message);
    }

    /// The place of the sequence that a partition reads.
    fn place(&self, partition: u32) -> usize {
        partition as usize % self.sequences.len()
    }

    fn release(&mut self, partition: u32, through: usize) {
        let Some(released) = self.released.get_mut(partition as usize) else {
            return;
        };
        *released = through.max(*released);
        let (place, count) = (self.place(partition), self.sequences.len());
        let readers = self.released.iter().skip(place).step_by(count);
        let through = readers.min().copied().unwrap_or_default();
        let Sequence { freed, messages } = &mut self.sequences[place];
        let count = through.saturating_sub(*freed).min(messages.len());
        *freed += messages.drain(..count).len();
        // A burst must not hold its memory for good.
        if messages.capacity() > 4096.max(messages.len() * 4) {
            messages.shrink_to(messages.len() * 2);
        }
    }
}

fn partition_of(key: &[u8], count: u32) -> u32 {
    let step = |hash: u32, byte: &u8| hash.wrapping_mul(31).wrapping_add((*byte).into());
    key.iter().fold(0, step) % count
}

#[derive(Clone)]
pub(super) struct MemorySeekable {
    bus: Arc<Mutex<Bus>>,
    queue: u64,
    name: String,
    partitions: Option<u32>,
}

impl MemorySeekable {
    pub(super) fn open(bus: Arc<Mutex<Bus>>, app: &str, plan: &Plan) -> Self {
        let name = (plan.source.durable()).unwrap_or_else(|| format!("{} of {app}", plan.name));
        let is_topic = plan.source.get::<PulsarSubscription>().is_some();
        let count = (plan.partitions).unwrap_or(if is_topic { TOPIC_PARTITIONS } else { 1 });
        let mut locked = bus.lock();
        let id = locked.open(&plan.source, Some(name.clone()), None);
        let queue = locked.queue(id).expect("it was just opened");
        let retained = queue.retained.get_or_insert_with(|| Retained {
            id,
            sequences: Vec::from_iter(
                (0..if is_topic { count } else { 1 }).map(|_| Sequence::default()),
            ),
            released: Vec::new(),
        });
        let partitions = is_topic.then_some(retained.sequences.len() as u32);
        let count = partitions.unwrap_or(count) as usize;
        if retained.released.len() < count {
            retained.released.resize(count, 0);
        }
        // The durable's waiting retries are older than all that it has ready.
        let delayed = Vec::from_iter(std::iter::from_fn(|| queue.delayed.pop()));
        for (due, delivery) in delayed {
            match delivery.attempt {
                1 => queue.delayed.push(due, delivery),
                _ => retained.push(delivery.message),
            }
        }
        drop(locked);
        Self {
            bus,
            queue: id,
            name,
            partitions,
        }
    }

    /// Gives offsets to what has come, and then calls `work`.
    fn with<T>(&self, work: impl FnOnce(&mut Retained) -> T) -> (T, Option<Instant>) {
        let mut bus = self.bus.lock();
        let Some(Queue {
            retained: Some(retained),
            ready,
            delayed,
            is_awaited,
            ..
        }) = bus.queue(self.queue)
        else {
            unreachable!("a queue that is read by offset is never removed");
        };
        let now = Instant::now();
        let due = std::iter::from_fn(|| delayed.pop_due(now));
        (due.chain(std::mem::take(ready))).for_each(|it| retained.push(it.message));
        *is_awaited = true;
        (work(retained), delayed.next_due())
    }
}

impl Seekable for MemorySeekable {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn partitions(&self) -> Option<u32> {
        self.partitions
    }

    fn partition_of(&self, key: &[u8]) -> Option<u32> {
        Some(partition_of(key, self.partitions?))
    }

    fn resume(&self, partition: u32, offset: Option<Offset>) -> BrokerFuture<'_, Resume> {
        let (freed, _) = self.with(|it| it.sequences[it.place(partition)].freed);
        Box::pin(ready(Ok(Resume::After(offset.unwrap_or(freed as Offset)))))
    }

    fn reader(&self, partition: Option<u32>, after: Offset, _: bool) -> Box<dyn Reader> {
        Box::new(MemoryReader {
            source: self.clone(),
            partition: partition.unwrap_or(0),
            reached: after as usize,
            has_seen_end: false,
        })
    }

    fn end(&self, partition: Option<u32>, _: Offset) -> BrokerFuture<'_, Offset> {
        let (end, _) = self.with(|it| {
            let sequence = &it.sequences[it.place(partition.unwrap_or(0))];
            sequence.freed + sequence.messages.len()
        });
        Box::pin(ready(Ok(end as Offset)))
    }

    fn release(&self, partition: u32, first: Offset) -> BrokerFuture<'_, ()> {
        self.with(|it| it.release(partition, (first as usize).saturating_sub(1)));
        Box::pin(ready(Ok(())))
    }
}

struct MemoryReader {
    source: MemorySeekable,
    partition: u32,
    reached: usize,
    has_seen_end: bool,
}

impl Reader for MemoryReader {
    fn next(&mut self, room: usize) -> BrokerFuture<'_, Batch> {
        Box::pin(async move {
            let source = &self.source;
            let changed = (source.bus.lock().queue(source.queue)).map(|it| it.changed.clone());
            let changed = changed.unwrap_or_default();
            loop {
                let change = changed.notified();
                let (batch, next_due) = source.with(|it| {
                    it.sequences[it.place(self.partition)].read(self.reached, room.max(1))
                });
                let has_moved = batch.reached as usize > self.reached;
                if has_moved || !self.has_seen_end {
                    self.reached = batch.reached as usize;
                    self.has_seen_end |= batch.backlog == 0;
                    return Ok(batch);
                }
                tokio::select! {
                    biased;
                    () = change => {}
                    () = until(next_due) => {}
                }
            }
        })
    }
}

impl Sequence {
    /// What was freed is no loss, since every partition had released it.
    fn read(&self, after: usize, room: usize) -> Batch {
        let (mut reached, mut bytes) = (after.max(self.freed), 0);
        let mut deliveries = Vec::new();
        while deliveries.len() < room
            && bytes < BATCH_BYTES
            && let Some(message) = self.messages.get(reached - self.freed)
        {
            (reached, bytes) = (reached + 1, bytes + message.payload.len());
            deliveries.push((reached as Offset, Delivery::new(message.clone(), 0, 1)));
        }
        Batch {
            deliveries,
            reached: reached as Offset,
            backlog: (self.freed + self.messages.len()).saturating_sub(reached) as u64,
            loss: None,
        }
    }
}
