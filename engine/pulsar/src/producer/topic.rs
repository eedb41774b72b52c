//! The task of one topic: it shares messages out to the partitions, and ends when it is not used.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

use super::{
    Shared, Topics, outage::Outage, partition::Partition, pending::Pending, queue::sift,
    settings::ProducerSettings,
};
use crate::connection::pool::Pool;

const IDLE: Duration = Duration::from_secs(60);
/// How long the number of a topic's partitions is trusted.
const PARTITIONS_LAST: Duration = Duration::from_secs(20);
/// How long messages wait before the cause is worth telling. A move takes less.
const NOTICEABLE: Duration = Duration::from_secs(3);

/// What the tasks of a topic and of its partitions share.
pub(super) struct Topic {
    /// The short name.
    name: String,
    pub(super) shared: Arc<Shared>,
    pub(super) settings: ProducerSettings,
    pub(super) pool: Arc<Pool>,
    /// Why messages wait, by partition.
    hindrances: Mutex<BTreeMap<String, String>>,
    /// How many partitions have messages.
    busy: AtomicIsize,
    has_doubt: AtomicBool,
}

impl Topic {
    pub(super) fn new(name: &str, shared: &Arc<Shared>) -> Self {
        Self {
            name: name.to_owned(),
            settings: shared.settings_of(name),
            pool: shared.pool(),
            shared: shared.clone(),
            hindrances: Mutex::default(),
            busy: AtomicIsize::new(0),
            has_doubt: AtomicBool::new(false),
        }
    }

    /// Notes since when and why a partition's messages wait, or with `None` that they do not.
    pub(super) fn report(&self, partition: &str, wait: Option<(Instant, String)>) {
        let mut hindrances = self.hindrances.lock();
        match wait.filter(|(since, _)| since.elapsed() >= NOTICEABLE) {
            Some((_, cause)) => {
                if hindrances.is_empty() {
                    tracing::warn!("messages for {:?} wait: {cause}", self.name);
                }
                hindrances.insert(partition.to_owned(), cause);
            }
            None => _ = hindrances.remove(partition),
        }
    }

    pub(super) fn hindrance(&self) -> Option<String> {
        self.hindrances.lock().values().next().cloned()
    }

    pub(super) fn set_busy(&self, is_busy: bool) {
        self.busy.fetch_add(if is_busy { 1 } else { -1 }, Relaxed);
    }

    pub(super) fn doubt_partitions(&self) {
        self.has_doubt.store(true, Relaxed);
    }
}

pub(super) async fn run(
    topic: Arc<Topic>,
    mut messages: mpsc::UnboundedReceiver<Vec<Pending>>,
    topics: Weak<Topics>,
) {
    let mut router = Router {
        topic,
        partitions: Vec::new(),
        recount_at: Instant::now(),
        next: fastrand::usize(..1024),
    };
    loop {
        match timeout(IDLE, messages.recv()).await {
            Ok(Some(first)) => {
                let waiting = router.count_partitions(first, &mut messages).await;
                router.route(waiting);
            }
            Ok(None) => return,
            Err(_) => {
                let Some(topics) = topics.upgrade() else {
                    return;
                };
                // Under the lock, no message can come between the look and the removal.
                let mut topics = topics.lock();
                if messages.is_empty() && router.topic.busy.load(Relaxed) == 0 {
                    topics.remove(&router.topic.name);
                }
            }
        }
    }
}

struct Router {
    topic: Arc<Topic>,
    partitions: Vec<(String, mpsc::UnboundedSender<Vec<Pending>>)>,
    recount_at: Instant,
    /// For messages without a key, which take the partitions in turn.
    next: usize,
}

impl Router {
    /// Returns the messages that have not given up meanwhile. If there are any, there are partitions.
    async fn count_partitions(
        &mut self,
        mut waiting: Vec<Pending>,
        later: &mut mpsc::UnboundedReceiver<Vec<Pending>>,
    ) -> Vec<Pending> {
        let topic = &self.topic;
        let is_due = topic.has_doubt.swap(false, Relaxed) || Instant::now() >= self.recount_at;
        if !is_due && !self.partitions.is_empty() {
            return waiting;
        }
        let mut outage = Outage::default();
        while let Some(since) = waiting.first().map(|it| it.caller.since) {
            match topic.shared.lookup.partitions(&topic.name).await {
                Ok(names) => {
                    let mut known: HashMap<_, _> = self.partitions.drain(..).collect();
                    self.partitions.extend(names.into_iter().map(|name| {
                        let start = || Partition::start(topic.clone(), name.clone());
                        let sender = known.remove(&name).unwrap_or_else(start);
                        (name, sender)
                    }));
                    break;
                }
                // Their tasks meet the same fault, if it matters.
                Err(_) if !self.partitions.is_empty() => break,
                Err(fault) => {
                    waiting.extend(std::iter::from_fn(|| later.try_recv().ok()).flatten());
                    waiting = sift(waiting, outage.note(&fault, false));
                    if !waiting.is_empty() {
                        topic.report("", Some((since, fault.text)));
                        outage.pause().await;
                    }
                }
            }
        }
        topic.report("", None);
        self.recount_at = Instant::now() + PARTITIONS_LAST;
        waiting
    }

    fn route(&mut self, messages: Vec<Pending>) {
        let count = self.partitions.len();
        if count == 1 {
            let _ = self.partitions[0].1.send(messages);
            return;
        }
        let mut shares = BTreeMap::<usize, Vec<Pending>>::new();
        let declared = self
            .topic
            .shared
            .key_hashes
            .lock()
            .get(&self.topic.name)
            .copied();
        let hash = declared.unwrap_or(self.topic.settings.key_hash);
        for pending in messages {
            let index = hash.partition(&pending.message, count);
            let next_turn = (self.next + 1) % count;
            let index = index.unwrap_or_else(|| mem::replace(&mut self.next, next_turn) % count);
            shares.entry(index).or_default().push(pending);
        }
        for (index, messages) in shares {
            let _ = self.partitions[index].1.send(messages);
        }
    }
}
