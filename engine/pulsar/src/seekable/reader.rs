//! One pass over a partition.

use std::{rc::Rc, time::Duration};

use callboard_core::broker::{Batch, BrokerFuture, Delivery, Offset, Reader};
use tokio::time::{Instant, timeout_at};

use super::{partition::Partition, sequence::Sequence};
use crate::{
    client::stats,
    connection::link::Attachment,
    position::{Bounds, TopicReader, bounds, in_time},
    protocol::{
        entry::{Entry, Origin},
        fault::Fault,
        place::Place,
    },
};

/// Messages that the broker may send ahead.
const WINDOW: u32 = 10_000;
const BYTES_AT_ONCE: usize = 4 << 20;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// After this many looks with no entry, those that the subscription has lost are not coming.
const SILENT_LOOKS: u32 = 3;

pub(super) struct PartitionReader {
    partition: Rc<Partition>,
    is_again: bool,
    /// With a consumer of the named subscription.
    open: Option<(TopicReader, Rc<Attachment>)>,
    /// The last entry that the sequence has.
    place: Place,
    /// An entry that does not follow it directly, until that has been looked into.
    doubted: Option<Entry>,
    sequence: Sequence,
    /// Kept here, so that a call that is cancelled loses none.
    ready: Vec<(Offset, Delivery)>,
    next_look: Instant,
    silent_looks: u32,
    /// The topic's last entry at the last look.
    last: Option<Place>,
    entries_left: u64,
    /// How many entries have come, and how many messages in them.
    received: (u64, u64),
    has_ended_once: bool,
    /// Losses through here have been reported.
    reported: Place,
}

impl PartitionReader {
    pub(super) fn new(partition: Rc<Partition>, after: Offset, is_again: bool) -> Self {
        let origin = Origin::new(&partition.name, &partition.shared.topic);
        Self {
            sequence: Sequence::new(origin, partition.shared.source.max_message_bytes, after),
            partition,
            is_again,
            open: None,
            place: Place::through(after),
            doubted: None,
            ready: Vec::new(),
            next_look: Instant::now(),
            silent_looks: 0,
            last: None,
            entries_left: 0,
            received: (0, 0),
            has_ended_once: false,
            reported: Place::START,
        }
    }

    /// Connects if need be, and learns where the topic and its subscription stand.
    async fn look(&mut self) -> Result<(), Fault> {
        let (partition, shared) = (&self.partition, &self.partition.shared);
        partition.check_count().await?;
        let durable = partition.join().await?;
        if partition.was_made.take() {
            partition.report_deletion();
        }
        let kept = bounds(&durable).await?;
        self.entries_left = match kept.last.filter(|last| *last > self.place) {
            None => 0,
            Some(last) => match last.entries_since(self.place) {
                Some(count) => count,
                // This also counts what was read and not yet released.
                None => stats(&durable).await.map_or(1, |it| it.msg_backlog()),
            },
        };
        match &mut self.open {
            Some((_, held)) => *held = durable,
            None => {
                let (connection, name) = (&shared.connection, &shared.source.name);
                let reader =
                    TopicReader::open(connection, &partition.name, name, self.place, WINDOW);
                self.open = Some((reader.await?, durable));
            }
        }
        self.find_loss(kept);
        let is_unsent = self.silent_looks >= SILENT_LOOKS && self.last == kept.last;
        if !self.is_again {
            let is_unsent = is_unsent && self.doubted.is_none();
            self.partition
                .unsent_end
                .set(kept.last.filter(|_| is_unsent));
        }
        self.last = kept.last;
        if self.next_look <= Instant::now() {
            self.next_look = Instant::now() + LOOK_INTERVAL;
            self.silent_looks += 1;
            self.sequence.age(1);
        }
        if let Some(entry) = self.doubted.take() {
            self.add(entry);
        }
        Ok(())
    }

    /// The broker also leaves out its own markers and aborted transactions. So entries count as
    /// lost only if they are skipped, and something else has moved the subscription over them.
    fn find_loss(&mut self, Bounds { acknowledged, .. }: Bounds) {
        let next = self.doubted.as_ref().map(|it| Place::from(it.id));
        let is_known = |end: Place| end.is_entry() && end > self.place;
        let is_skipped = match next {
            // Where a ledger ends shows only while it is there.
            Some(next) => [next.before(), acknowledged]
                .into_iter()
                .chain(self.last.filter(|it| *it < next))
                .any(is_known),
            None => self.silent_looks >= SILENT_LOOKS && is_known(acknowledged),
        };
        if is_skipped && acknowledged > self.place.max(self.reported) && self.place > Place::START {
            self.reported = acknowledged;
            self.partition.shared.lose(format!(
                "messages of {:?} between entries {} and {acknowledged} may have been removed {}: \
                 its subscription was moved past them, as by a message TTL or a backlog quota that evicts",
                self.partition.short_name(),
                self.place,
                if self.is_again {
                    "before they were finished"
                } else {
                    "unread"
                },
            ));
        }
    }

    fn add(&mut self, entry: Entry) {
        let count = entry.metadata.num_messages_in_batch().max(1) as u64;
        self.received = (self.received.0 + 1, self.received.1 + count);
        self.entries_left = self.entries_left.saturating_sub(1);
        (self.place, self.silent_looks) = (entry.id.into(), 0);
        self.sequence.add(entry, &mut self.ready);
    }

    async fn fill(&mut self, room: usize) -> Result<(), Fault> {
        let mut bytes = 0;
        while self.ready.len() < room.max(1) && bytes < BYTES_AT_ONCE {
            if let Some(size) = self.sequence.give_held(&mut self.ready) {
                bytes += size;
                continue;
            }
            let is_due = self.doubted.is_some() || (bytes == 0 && self.next_look <= Instant::now());
            let Some((reader, _)) = self.open.as_mut().filter(|_| !is_due) else {
                in_time(self.look()).await?;
                let is_at_end = self.last <= Some(self.place) || self.silent_looks > 1;
                if (is_at_end && !self.has_ended_once) || self.silent_looks > 1 {
                    self.has_ended_once = true;
                    break;
                }
                continue;
            };
            let entry = match reader.try_next() {
                Some(entry) => entry,
                None if bytes > 0 || !self.ready.is_empty() => break,
                None => match timeout_at(self.next_look, reader.next()).await {
                    Ok(entry) => entry?,
                    Err(_) => continue,
                },
            };
            bytes += entry.payload.len() + 1;
            match Place::from(entry.id).before() == self.place {
                true => self.add(entry),
                false => self.doubted = Some(entry),
            }
        }
        Ok(())
    }
}

impl Reader for PartitionReader {
    fn next(&mut self, room: usize) -> BrokerFuture<'_, Batch> {
        Box::pin(async move {
            if let Err(fault) = self.fill(room).await {
                (self.open, self.doubted) = (None, None);
                return Err(self.partition.explain(fault));
            }
            let (entries, messages) = self.received;
            Ok(Batch {
                deliveries: std::mem::take(&mut self.ready),
                reached: self.sequence.reached,
                backlog: self.entries_left.saturating_mul(messages.max(1)) / entries.max(1),
                loss: self.partition.shared.loss.take(),
            })
        })
    }
}
