//! Reading the source, and finding each message's key and partition.

use std::{num::NonZeroU64, ops::Range, rc::Rc};

use callboard_actors::KeyOf;
use callboard_core::{
    BrokerError, Codec, ErrorKind, Outcome,
    broker::{Concern, Delivery, Offset, Reader},
    key_hash,
};
use tokio::task::spawn_blocking;

use super::{MAX_KEY_BYTES, entries::Place, progress::Input, shared::Shared};

/// How many messages are read at once.
const AT_ONCE: usize = 4096;

/// A message that has been read.
pub(super) struct Found {
    pub(super) input: Input,
    /// `None` if that depends on a key which users' code could not read. Other code, on a replica
    /// that is newer or older, may read it and leave it to any partition, so each must see to it.
    pub(super) partition: Option<u32>,
    /// Where in its chunk's `keys` the key is.
    pub(super) key: Range<usize>,
    pub(super) delivery: Delivery,
}

/// What one read has given.
pub(super) struct Chunk {
    pub(super) found: std::vec::IntoIter<Found>,
    pub(super) keys: Vec<u8>,
    pub(super) reached: Offset,
    pub(super) backlog: u64,
    pub(super) loss: Option<String>,
    /// When its last message was published, in nanoseconds since the Unix epoch.
    pub(super) published: Option<u64>,
}

/// One pass over the source, or over one of its own partitions.
pub(super) struct Scan {
    shared: Rc<Shared>,
    own_partition: Option<u32>,
    reader: Box<dyn Reader>,
    position: Offset,
}

impl Scan {
    pub(super) fn new(
        shared: &Rc<Shared>,
        own_partition: Option<u32>,
        after: Offset,
        is_again: bool,
    ) -> Self {
        Self {
            reader: (shared.setup.layout.source).reader(own_partition, after, is_again),
            shared: shared.clone(),
            own_partition,
            position: after,
        }
    }

    /// It fails only if its offsets no longer hold.
    pub(super) async fn next(&mut self) -> Result<Chunk, BrokerError> {
        let (shared, mut failures) = (&*self.shared, 0);
        let trouble = (Concern::Subscription, self.own_partition.unwrap_or(0));
        let batch = loop {
            match self.reader.next(AT_ONCE).await {
                Ok(batch) => break batch,
                Err(cause) if cause.kind() == ErrorKind::Invalid => return Err(cause),
                Err(cause) => shared.failed(&mut failures, trouble, cause).await,
            }
        };
        shared.report(trouble.0, trouble.1, None);
        let last = batch.deliveries.last();
        let published = last.and_then(|it| it.1.message.position.published_at());
        let reached = (last.map_or(0, |it| it.0).max(batch.reached)).max(self.position);
        let finder = Finder {
            key: shared.setup.key.clone(),
            codec: shared.setup.rules.codec.clone(),
            has_entities: shared.setup.has_entities,
            partitions: shared.setup.layout.partitions.into(),
            own_partition: self.own_partition,
        };
        let is_users = finder.key.as_ref().is_some_and(|it| it.is_users);
        let is_apart = is_users && !shared.setup.is_virtual && last.is_some();
        let (before, deliveries) = (self.position, batch.deliveries);
        let find = move || finder.find(before, deliveries);
        let (mut found, keys) = match is_apart {
            true => spawn_blocking(find).await.map_err(BrokerError::invalid)?,
            false => find(),
        };
        if let Some(own) = self.own_partition.filter(|_| shared.setup.has_entities) {
            for one in found.iter_mut().filter(|it| it.delivery.defect.is_none()) {
                let right = shared.setup.layout.partition_of(&keys[one.key.clone()]);
                if right != own {
                    one.spoil(format!(
                        "it is on partition {own}, and its key belongs on {right}; check the \
                         producer's routing, and the key hash that the source declares"
                    ));
                }
            }
        }
        self.position = reached;
        Ok(Chunk {
            found: found.into_iter(),
            keys,
            reached,
            backlog: batch.backlog,
            loss: batch.loss,
            published: published.map(|it| it.as_nanos() as u64),
        })
    }
}

/// The key of a message that is in no order with any other.
fn own_key(offset: Offset) -> NonZeroU64 {
    key_hash(&offset.to_le_bytes())
}

impl Found {
    fn spoil(&mut self, reason: String) {
        self.input.key = own_key(self.input.place.offset);
        self.delivery.defect = Some(Box::new(Outcome::Undecodable(reason)));
    }
}

struct Finder {
    key: Option<KeyOf>,
    codec: Codec,
    has_entities: bool,
    partitions: u64,
    own_partition: Option<u32>,
}

impl Finder {
    fn find(
        &self,
        mut before: Offset,
        deliveries: Vec<(Offset, Delivery)>,
    ) -> (Vec<Found>, Vec<u8>) {
        let (mut found, mut keys, mut bytes) =
            (Vec::with_capacity(deliveries.len()), vec![], vec![]);
        for (offset, mut delivery) in deliveries {
            let hash = match self.key.as_ref().filter(|_| delivery.defect.is_none()) {
                Some(key) => key.find(&delivery.message, &self.codec, &mut bytes),
                None => Ok(None),
            };
            let is_unknown = hash.is_err();
            let hash = match hash {
                Ok(Some(_)) if self.has_entities && bytes.len() > MAX_KEY_BYTES => Err(format!(
                    "its key has {} bytes, and an entity's may have {MAX_KEY_BYTES}",
                    bytes.len()
                )),
                Ok(None) if self.has_entities && delivery.defect.is_none() => {
                    Err("it has no key, and so names no entity".to_owned())
                }
                other => other,
            };
            let key = hash.as_ref().ok().and_then(|it| *it);
            let start = keys.len();
            if self.has_entities && key.is_some() {
                keys.extend_from_slice(&bytes);
            }
            let key = key.unwrap_or_else(|| own_key(offset));
            let by_key = (!is_unknown).then(|| (key.get() % self.partitions) as u32);
            let place = Place { offset, local: 0 };
            delivery.receipt = 0;
            let mut one = Found {
                input: Input { before, place, key },
                partition: self.own_partition.or(by_key),
                key: start..keys.len(),
                delivery,
            };
            if let Err(reason) = hash {
                one.spoil(reason);
            }
            found.push(one);
            before = offset;
        }
        (found, keys)
    }
}
