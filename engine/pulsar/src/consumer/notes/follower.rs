//! Reading the topic of a subscription's notes into the table, and keeping that topic short.
//!
//! A durable subscription, which is sent nothing, keeps the entries from the oldest note that still
//! stands. Any replica moves it forward, and writes again the old notes that hold it back.
//!
//! A replica's run has a note too, until it stops cleanly. Its reader has an exclusive subscription
//! named after that note, so a note whose name is free is that of a replica that died.

use std::{collections::VecDeque, convert::Infallible, rc::Rc, time::Duration};

use callboard_core::{BrokerError, History, since_epoch};
use futures_util::future::{join, join_all};
use pulsar::proto::{self, command_subscribe::InitialPosition};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    store::{PATIENCE, Store, WRITER, silence},
    table::{Key, size_of_entry},
};
use crate::{
    connection::{
        link::{Attachment, Incoming},
        pool::Pool,
    },
    position::{acknowledge, bounds},
    protocol::{
        entry::{Entry, EntryId, Origin},
        fault::{Fault, patiently, pause},
        frame::{self, Arrival},
    },
    retention::{
        Content,
        policies::{self, Action},
        provide,
    },
};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
const PERMITS: u32 = 1000;
/// The topic may have this many entries more than twice its notes.
const SLACK: usize = 1000;
const WRITES_PER_UPKEEP: usize = 10_000;
const MAX_ENTRY_BYTES: usize = 8 << 20;
/// Until a process has lived this long, those that start after it learn of the deaths that it found.
const SURVIVAL: Duration = Duration::from_secs(60);

/// Closed once the table has all that was stored when it was sent, or cannot get it.
pub(super) type Question = oneshot::Sender<()>;

/// One connection's reading of the topic.
struct Follower<'a> {
    store: &'a Rc<Store>,
    durable: Attachment,
    reader: Attachment,
    arrivals: mpsc::Receiver<Vec<Incoming>>,
    /// The entries that were read and are not yet acknowledged. A large one is here several times.
    entries: VecDeque<EntryId>,
    /// Those up to this one need no reading.
    read_to: Option<EntryId>,
    has_news: bool,
    since: Instant,
}

pub(super) async fn run(store: Rc<Store>, questions: mpsc::UnboundedReceiver<Question>) {
    join(follow(&store, questions), protect(&store)).await;
}

async fn protect(store: &Store) {
    while store.connection.admin.is_some() && store.partition.borrow().is_none() {
        sleep(UPKEEP_INTERVAL).await;
    }
    // A note is younger than its message, so what is not overridden takes the message first.
    if let Err(fault) = policies::threats(
        &store.connection,
        &store.topic,
        Content::Notes,
        Action::Override,
    )
    .await
    {
        tracing::warn!("{}", fault.text);
    }
}

async fn follow(store: &Rc<Store>, mut questions: mpsc::UnboundedReceiver<Question>) {
    let (mut failures, mut asked) = (0_u32, None);
    loop {
        let began = Instant::now();
        let error = match Follower::start(store).await {
            Ok(follower) => {
                store.fault.take();
                drop(asked.take());
                let Err(error) = follower.follow(&mut questions, &mut asked).await;
                // A topic that has moved is followed again before anything goes on without it.
                if began.elapsed() > UPKEEP_INTERVAL {
                    failures = 0;
                    continue;
                }
                error
            }
            Err(error) => error,
        };
        store.set_fault(&error);
        store.partition.take();
        drop(asked.take());
        while questions.try_recv().is_ok() {}
        failures = failures.saturating_add(1);
        sleep(pause(failures)).await;
    }
}

fn reader_name(store: &Store, run: u64) -> String {
    format!("{}-callboard-{run:016x}", store.subscription)
}

impl<'a> Follower<'a> {
    /// Returns once the table has all that is stored, and writing is known to work.
    async fn start(store: &'a Rc<Store>) -> Result<Self, BrokerError> {
        let (connection, lookup) = (&store.connection, &store.connection.lookup);
        let provided = provide(
            connection,
            &store.topic,
            &store.subscription,
            Content::Notes,
        )
        .await?;
        let partition = &provided.partitions[0];
        let durable = Content::Notes.subscription(partition, &store.subscription);
        let durable = patiently(|| connection.subscribe(&lookup.pool, &durable)).await?;
        let start = bounds(&durable).await?.acknowledged;
        let ((sender, arrivals), run) = (mpsc::channel(1), fastrand::u64(..));
        let reader = proto::CommandSubscribe {
            topic: partition.clone(),
            subscription: reader_name(store, run),
            durable: Some(false),
            initial_position: Some(InitialPosition::Earliest.into()),
            start_message_id: Some(start.id().into()),
            ..Default::default()
        };
        let pool = Pool::new(lookup.pool.dialer.clone(), Some(sender));
        let reader = patiently(|| connection.subscribe(&pool, &reader)).await?;
        reader.link.send(&frame::flow(reader.id, PERMITS));
        let mut follower = Self {
            store,
            durable,
            reader,
            arrivals,
            entries: VecDeque::new(),
            read_to: start.is_entry().then(|| start.id()),
            has_news: false,
            since: Instant::now(),
        };
        *store.partition.borrow_mut() = Some(partition.clone());
        // Without a note for the run, this removes one that never was.
        let run = Key::Run(run);
        if store.notes_runs {
            let mut table = store.table.borrow_mut();
            table.set(run, Some(&History::default()));
            if let Some(earlier) = store.run.replace(Some(run)) {
                table.set(earlier, None);
                table.mark_unsaved(earlier);
            }
        }
        store.send(run).await?;
        follower.catch_up().await?;
        if let Some(first) = follower.entries.front() {
            store.table.borrow_mut().forget_before(*first);
        }
        if store.notes_runs && store.dead_runs.borrow().is_none() {
            find_deaths(store, partition).await;
        }
        Ok(follower)
    }

    /// A question that it could not answer is left in `asked`.
    async fn follow(
        mut self,
        questions: &mut mpsc::UnboundedReceiver<Question>,
        asked: &mut Option<Question>,
    ) -> Result<Infallible, BrokerError> {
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

    async fn catch_up(&mut self) -> Result<(), BrokerError> {
        let last = bounds(&self.durable).await?.last.map(|it| it.id());
        while self.read_to < last {
            let arrivals = timeout(PATIENCE, self.arrivals.recv()).await;
            self.read(arrivals.map_err(|_| silence())?)?;
        }
        Ok(())
    }

    fn read(&mut self, arrivals: Option<Vec<Incoming>>) -> Result<(), Fault> {
        let (mut table, mut permits) = (self.store.table.borrow_mut(), 0_u32);
        let origin = Origin::new("", "");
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
            let size = size_of_entry(entry.payload.len());
            self.entries.extend(std::iter::repeat_n(entry.id, size));
            // What cannot be read is no note.
            let _ = entry.unpack(&origin, MAX_ENTRY_BYTES, |_, message| {
                let key = message
                    .details
                    .as_ref()
                    .and_then(|it| Key::parse(it.key.as_ref()?));
                match key {
                    // Another cluster numbers its entries differently.
                    Some(Key::Progress(_)) if entry.metadata.replicated_from.is_some() => {}
                    Some(key) if message.headers.get_str(WRITER) == Some(&self.store.writer) => {
                        table.place(key, entry.id)
                    }
                    Some(key) => table.read(key, &message.payload, entry.id),
                    None => {}
                }
            });
        }
        if permits > 0 {
            self.reader.link.send(&frame::flow(self.reader.id, permits));
        }
        self.reader.end().map_or(Ok(()), Err)
    }

    /// Trims the topic, and writes what is unsaved or keeps it long.
    async fn keep_up(&mut self) -> Result<(), BrokerError> {
        let store = self.store;
        if let Some(fault) = self.durable.end().or_else(|| self.reader.end()) {
            return Err(fault.into());
        }
        if self.since.elapsed() >= SURVIVAL {
            join_all(store.clear_dead_runs()).await;
        }
        let mut keys = store.table.borrow_mut().take_unsaved(WRITES_PER_UPKEEP);
        if std::mem::take(&mut self.has_news) {
            self.trim();
            let table = store.table.borrow();
            let size = table.size();
            if self.entries.len() > 2 * size + SLACK {
                let first_kept = self.entries[self.entries.len() - size - SLACK / 2];
                let mut old = Vec::from_iter(table.places().filter(|(_, it)| *it < first_kept));
                old.sort_unstable_by_key(|(_, place)| *place);
                keys.extend(old.iter().take(WRITES_PER_UPKEEP).map(|(key, _)| key));
            }
        }
        let writes = join_all(keys.into_iter().map(|key| store.send(key)));
        writes.await.into_iter().collect::<Result<(), _>>()?;
        // A wait that ran out may have set one.
        store.fault.take();
        Ok(())
    }

    fn trim(&mut self) {
        let oldest = self.store.table.borrow().places().map(|(_, it)| it).min();
        let spent = (self.entries).partition_point(|it| oldest.is_none_or(|oldest| *it < oldest));
        if let Some(last) = self.entries.drain(..spent).next_back() {
            acknowledge(&self.durable, last.into());
        }
    }
}

async fn find_deaths(store: &Store, partition: &str) {
    let runs = Vec::from_iter(
        store
            .table
            .borrow()
            .runs()
            .filter(|it| Some(Key::Run(*it)) != store.run.get()),
    );
    let dead = runs.into_iter().map(async |run| {
        let is_free = store
            .connection
            .try_name(partition, &reader_name(store, run))
            .await
            .is_ok();
        is_free.then_some(Key::Run(run))
    });
    let dead = Vec::from_iter(join_all(dead).await.into_iter().flatten());
    store
        .death_found_at
        .set((!dead.is_empty()).then(|| since_epoch().as_millis() as u64));
    *store.dead_runs.borrow_mut() = Some(dead);
}
