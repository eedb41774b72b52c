//! Reading a topic from a position, and the durable subscription that keeps what follows one.

use std::{collections::VecDeque, time::Duration};

use pulsar::proto::{
    self, CommandSubscribe, MessageIdData, command_ack::AckType, command_subscribe::InitialPosition,
};
use tokio::{sync::mpsc, time::timeout};

use crate::{
    client::PulsarConnection,
    connection::{
        link::{Attachment, Incoming, abandoned},
        pool::Pool,
    },
    protocol::{
        entry::{Entry, EntryId},
        fault::{Fault, patiently},
        frame::{self, command},
        place::Place,
    },
};

/// How long the broker may take for one step.
const PATIENCE: Duration = Duration::from_secs(10);

/// Gives up on a broker that does not answer.
pub(crate) async fn in_time<T>(step: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let silence = |_| Err(Fault::connection(format!("no answer came in {PATIENCE:?}")));
    timeout(PATIENCE, step).await.unwrap_or_else(silence)
}

/// What a durable subscription keeps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    /// All through here is acknowledged.
    pub(crate) acknowledged: Place,
    /// The topic's last entry, if it has any.
    pub(crate) last: Option<Place>,
}

pub(crate) async fn bounds(consumer: &Attachment) -> Result<Bounds, Fault> {
    let consumer_id = consumer.id;
    let answer = consumer.link.request(|request_id| {
        command!(GetLastMessageId, get_last_message_id: proto::CommandGetLastMessageId {
            consumer_id,
            request_id,
        })
    });
    let answer = answer.await?.get_last_message_id_response;
    let answer = answer.unwrap_or_default();
    let place = |id: &MessageIdData| Place::from(EntryId::from(id));
    Ok(Bounds {
        acknowledged: (answer.consumer_mark_delete_position.as_ref()).map_or(Place::START, place),
        last: Some(place(&answer.last_message_id)).filter(|it| it.is_entry()),
    })
}

/// Acknowledges all through `place`. The broker does not answer.
pub(crate) fn acknowledge(consumer: &Attachment, place: Place) {
    consumer.link.send(&command!(Ack, ack: proto::CommandAck {
        consumer_id: consumer.id,
        ack_type: AckType::Cumulative.into(),
        message_id: vec![place.id().into()],
        ..Default::default()
    }));
}

/// Reads a partition's entries in order, on a connection of its own, and leaves nothing behind.
pub(crate) struct TopicReader {
    pub(crate) consumer: Attachment,
    arrivals: mpsc::Receiver<Vec<Incoming>>,
    inbox: VecDeque<Incoming>,
    /// The last entry that it gave, or where it began.
    pub(crate) place: Place,
    /// How many messages the broker may send ahead, and how many of those were taken.
    window: u32,
    taken: u32,
}

impl TopicReader {
    /// Its name begins with `subscription`, which is what `Prefix` authorisation goes by.
    pub(crate) async fn open(
        connection: &PulsarConnection,
        partition: &str,
        subscription: &str,
        after: Place,
        window: u32,
    ) -> Result<Self, Fault> {
        let (sender, arrivals) = mpsc::channel(4);
        let pool = Pool::new(connection.lookup.pool.dialer.clone(), Some(sender));
        let command = CommandSubscribe {
            topic: partition.to_owned(),
            subscription: format!("{subscription}-reader-{:016x}", fastrand::u64(..)),
            durable: Some(false),
            initial_position: Some(InitialPosition::Earliest.into()),
            start_message_id: Some(after.id().into()),
            force_topic_creation: Some(false),
            ..Default::default()
        };
        let consumer = patiently(|| connection.read(&pool, &command)).await?;
        consumer.link.send(&frame::flow(consumer.id, window));
        Ok(Self {
            consumer,
            arrivals,
            inbox: VecDeque::new(),
            place: after,
            window,
            taken: 0,
        })
    }

    /// The next entry, if it has arrived.
    pub(crate) fn try_next(&mut self) -> Option<Entry> {
        loop {
            let arrival = match self.inbox.pop_front() {
                Some(Incoming::Entry(arrival)) => arrival,
                Some(Incoming::Active(..)) => continue,
                None => {
                    self.inbox = self.arrivals.try_recv().ok()?.into();
                    continue;
                }
            };
            let id = EntryId::from(&arrival.command.message_id);
            let entry = Entry::parse(id, 0, arrival.entry).with_schema(arrival.schema);
            let count = entry.metadata.num_messages_in_batch().max(1) as u32;
            self.taken = self.taken.saturating_add(count);
            if self.taken >= self.window.div_ceil(2) {
                let flow = frame::flow(self.consumer.id, std::mem::take(&mut self.taken));
                self.consumer.link.send(&flow);
                // Or its cursor would show as a backlog, and hold storage.
                acknowledge(&self.consumer, id.into());
            }
            if Place::from(id) > self.place {
                self.place = id.into();
                return Some(entry);
            }
        }
    }

    /// Waits for the next entry. It may be cancelled.
    pub(crate) async fn next(&mut self) -> Result<Entry, Fault> {
        loop {
            if let Some(entry) = self.try_next() {
                return Ok(entry);
            }
            self.consumer.end().map_or(Ok(()), Err)?;
            // The news of an end is dropped if there is no room for it.
            if let Ok(arrivals) = timeout(Duration::from_secs(1), self.arrivals.recv()).await {
                let ended = || self.consumer.end().unwrap_or_else(abandoned);
                self.inbox = arrivals.ok_or_else(ended)?.into();
            }
        }
    }
}
