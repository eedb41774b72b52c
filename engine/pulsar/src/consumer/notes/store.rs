//! The topic that holds a subscription's notes. Every replica appends to it and follows it.
//!
//! A durable subscription, which is sent nothing, keeps the entries from the oldest note that still
//! stands. Any replica moves it forward, and writes again the old notes that hold it back.

use std::{
    cell::RefCell, collections::VecDeque, convert::Infallible, rc::Rc, sync::Arc, time::Duration,
};

use callboard_core::broker::Concern;
use futures_util::future::join_all;
use pulsar::proto::{
    self, MessageIdData,
    command_ack::AckType,
    command_subscribe::{InitialPosition, SubType},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::table::{Key, Table};
use crate::{
    connection::{
        link::{Attachment, Incoming, Role, new_id},
        lookup::Lookup,
        pool::Pool,
    },
    producer::Producer,
    protocol::{
        entry::{Entry, EntryId},
        fault::{Fault, patiently, pause},
        frame,
        frame::{Arrival, command},
    },
    source::topic,
};

/// How long a message or a retry waits for the store before it goes on without.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
const PERMITS: u32 = 1000;
/// The topic may have this many entries more than twice its notes.
const SLACK: usize = 1000;
const WRITES_PER_UPKEEP: usize = 10_000;

/// Closed once the table has all that was stored when it was sent, or cannot get it.
pub(super) type Question = oneshot::Sender<()>;

pub(super) struct Store {
    pub(super) lookup: Arc<Lookup>,
    pub(super) producer: Producer,
    pub(super) topic: String,
    /// The name of the durable subscription.
    pub(super) subscription: String,
    pub(super) consumer_name: String,
    pub(super) table: Rc<RefCell<Table>>,
    /// The topic, or its first partition if it has any. `None` while it is not being followed.
    pub(super) partition: RefCell<Option<String>>,
    /// Why it cannot be used.
    pub(super) fault: RefCell<Option<String>>,
}

/// One connection's reading of the topic.
struct Follower<'a> {
    store: &'a Store,
    durable: Attachment,
    reader: Attachment,
    arrivals: mpsc::Receiver<Vec<Incoming>>,
    /// The entries that were read and are not yet acknowledged.
    entries: VecDeque<EntryId>,
    /// Those up to this one need no reading.
    read_to: Option<EntryId>,
    has_news: bool,
}

impl Store {
    /// Sends what the table has for `key` at once. If that fails, the upkeep tries again.
    pub(super) fn write(&self, key: Key) -> impl Future<Output = Result<(), Fault>> + use<> {
        let message = self.table.borrow().message(key);
        let partition = self.partition.borrow();
        let receipt = partition.as_ref();
        let receipt = receipt.map(|it| timeout(PATIENCE, self.producer.send(it, message, None)));
        let table = self.table.clone();
        async move {
            let result = match receipt {
                Some(receipt) => receipt.await.unwrap_or_else(|_| Err(silence().into())),
                None => Err(callboard_core::BrokerError::unavailable(
                    "it is not connected",
                )),
            };
            result.map_err(|error| {
                table.borrow_mut().mark_unsaved(key);
                Fault::new(Concern::Notes, error.to_string())
            })
        }
    }

    pub(super) fn set_fault(&self, fault: &Fault) {
        *self.fault.borrow_mut() = Some(format!(
            "failures are counted in this process alone, until the app can produce to and consume \
             from {:?}: {}",
            topic::short(&self.topic),
            fault.text
        ));
    }

    pub(super) async fn run(self: Rc<Self>, mut questions: mpsc::UnboundedReceiver<Question>) {
        let (mut failures, mut asked) = (0_u32, None);
        loop {
            let began = Instant::now();
            let fault = match Follower::start(&self).await {
                Ok(follower) => {
                    self.fault.take();
                    drop(asked.take());
                    let Err(fault) = follower.follow(&mut questions, &mut asked).await;
                    // A topic that has moved is followed again before anything goes on without it.
                    if began.elapsed() > UPKEEP_INTERVAL {
                        failures = 0;
                        continue;
                    }
                    fault
                }
                Err(fault) => fault,
            };
            self.set_fault(&fault);
            self.partition.take();
            drop(asked.take());
            while questions.try_recv().is_ok() {}
            failures = failures.saturating_add(1);
            sleep(pause(failures)).await;
        }
    }

    async fn subscribe(
        &self,
        pool: &Pool,
        partition: &str,
        subscribe: proto::CommandSubscribe,
    ) -> Result<Attachment, Fault> {
        patiently(|| async {
            let link = pool.link(&self.lookup.owner(partition).await?).await?;
            let consumer = Attachment::new(link, Role::Consumer);
            let answer = consumer.link.request(|request_id| {
                command!(Subscribe, subscribe: proto::CommandSubscribe {
                    topic: partition.to_owned(),
                    consumer_id: consumer.id,
                    request_id,
                    consumer_name: Some(self.consumer_name.clone()),
                    initial_position: Some(InitialPosition::Earliest.into()),
                    ..subscribe.clone()
                })
            });
            answer.await?;
            Ok(consumer)
        })
        .await
    }
}

pub(super) fn silence() -> Fault {
    Fault::connection(format!("no answer came in {PATIENCE:?}"))
}

/// The topic's last entry, and the last that the durable subscription has acknowledged.
async fn bounds(durable: &Attachment) -> Result<proto::CommandGetLastMessageIdResponse, Fault> {
    let consumer_id = durable.id;
    let answer = durable.link.request(|request_id| {
        command!(GetLastMessageId, get_last_message_id: proto::CommandGetLastMessageId {
            consumer_id,
            request_id,
        })
    });
    let answer = answer.await?.get_last_message_id_response;
    Ok(answer.unwrap_or_default())
}

/// The broker writes -1 for no entry.
fn entry_at(id: &MessageIdData) -> Option<EntryId> {
    (id.ledger_id != u64::MAX && id.entry_id != u64::MAX).then(|| id.into())
}

impl<'a> Follower<'a> {
    /// Returns once the table has all that is stored, and writing is known to work.
    async fn start(store: &'a Store) -> Result<Self, Fault> {
        let lookup = &store.lookup;
        let partition = patiently(|| lookup.partitions(&store.topic)).await?;
        let partition = &partition[0];
        // Failover, as each replica may then join it and acknowledge cumulatively.
        let durable = proto::CommandSubscribe {
            subscription: store.subscription.clone(),
            sub_type: SubType::Failover.into(),
            ..Default::default()
        };
        let durable = store.subscribe(&lookup.pool, partition, durable).await?;
        let start = bounds(&durable).await?.consumer_mark_delete_position;
        let (sender, arrivals) = mpsc::channel(1);
        let reader = proto::CommandSubscribe {
            subscription: format!(
                "{}-{}-{}",
                store.subscription,
                store.consumer_name,
                new_id()
            ),
            durable: Some(false),
            start_message_id: start.clone(),
            ..Default::default()
        };
        let pool = Pool::new(lookup.pool.dialer.clone(), Some(sender));
        let reader = store.subscribe(&pool, partition, reader).await?;
        reader.link.send(&frame::flow(reader.id, PERMITS));
        let mut follower = Self {
            store,
            durable,
            reader,
            arrivals,
            entries: VecDeque::new(),
            read_to: start.as_ref().and_then(entry_at),
            has_news: false,
        };
        *store.partition.borrow_mut() = Some(partition.clone());
        // The removal of a note that no message has.
        store.write(Key::default()).await?;
        follower.catch_up().await?;
        if let Some(first) = follower.entries.front() {
            store.table.borrow_mut().forget_before(*first);
        }
        Ok(follower)
    }

    /// A question that it could not answer is left in `asked`.
    async fn follow(
        mut self,
        questions: &mut mpsc::UnboundedReceiver<Question>,
        asked: &mut Option<Question>,
    ) -> Result<Infallible, Fault> {
        let mut upkeep_due = Instant::now();
        loop {
            tokio::select! {
                arrivals = self.arrivals.recv() => self.read(arrivals)?,
                Some(question) = questions.recv() => {
                    *asked = Some(question);
                    self.catch_up().await?;
                    *asked = None;
                }
                () = sleep_until(upkeep_due) => {
                    self.keep_up().await?;
                    // Uneven, so that replicas seldom do the same work.
                    upkeep_due = Instant::now() + UPKEEP_INTERVAL.mul_f64(0.5 + fastrand::f64());
                }
            }
        }
    }

    async fn catch_up(&mut self) -> Result<(), Fault> {
        let last = entry_at(&bounds(&self.durable).await?.last_message_id);
        while self.read_to < last {
            let arrivals = timeout(PATIENCE, self.arrivals.recv()).await;
            self.read(arrivals.map_err(|_| silence())?)?;
        }
        Ok(())
    }

    fn read(&mut self, arrivals: Option<Vec<Incoming>>) -> Result<(), Fault> {
        let (mut table, mut permits) = (self.store.table.borrow_mut(), 0_u32);
        for incoming in arrivals.unwrap_or_default() {
            let Incoming::Entry(Arrival { command, entry, .. }) = incoming else {
                continue;
            };
            let entry = Entry::parse(EntryId::from(&command.message_id), 0, entry);
            permits = permits.saturating_add(entry.metadata.num_messages_in_batch().max(1) as u32);
            if self.read_to >= Some(entry.id) {
                continue;
            }
            (self.read_to, self.has_news) = (Some(entry.id), true);
            self.entries.push_back(entry.id);
            let key = Key::parse(entry.metadata.partition_key());
            if let Some(key) = key.filter(|_| entry.defect.is_none()) {
                table.read(key, &entry.payload, entry.id);
            }
        }
        if permits > 0 {
            self.reader.link.send(&frame::flow(self.reader.id, permits));
        }
        self.reader.end().map_or(Ok(()), Err)
    }

    /// Trims the topic, and writes what is unsaved or keeps it long.
    async fn keep_up(&mut self) -> Result<(), Fault> {
        if let Some(fault) = self.durable.end().or_else(|| self.reader.end()) {
            return Err(fault);
        }
        let mut keys = (self.store.table.borrow_mut()).take_unsaved(WRITES_PER_UPKEEP);
        if std::mem::take(&mut self.has_news) {
            self.trim();
            let table = self.store.table.borrow();
            if self.entries.len() > 2 * table.len() + SLACK {
                let first_kept = self.entries[self.entries.len() - table.len() - SLACK / 2];
                let mut old = Vec::from_iter(table.places().filter(|(_, it)| *it < first_kept));
                old.sort_unstable_by_key(|(_, place)| *place);
                keys.extend(old.iter().take(WRITES_PER_UPKEEP).map(|(key, _)| key));
            }
        }
        let writes = join_all(keys.into_iter().map(|key| self.store.write(key)));
        writes.await.into_iter().collect::<Result<(), _>>()?;
        // A wait that ran out may have set one.
        *self.store.fault.borrow_mut() = None;
        Ok(())
    }

    fn trim(&mut self) {
        let oldest = self.store.table.borrow().places().map(|(_, it)| it).min();
        let spent = (self.entries).partition_point(|it| oldest.is_none_or(|oldest| *it < oldest));
        if let Some(last) = self.entries.drain(..spent).next_back() {
            self.durable
                .link
                .send(&command!(Ack, ack: proto::CommandAck {
                    consumer_id: self.durable.id,
                    ack_type: AckType::Cumulative.into(),
                    message_id: vec![last.into()],
                    ..Default::default()
                }));
        }
    }
}
