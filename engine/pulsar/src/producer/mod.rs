//! Publishing. Each topic in use has a task, and so has each of its partitions.

mod outage;
mod partition;
mod pending;
pub(crate) mod publishing;
mod queue;
pub(crate) mod routing;
pub(crate) mod settings;
#[cfg(test)]
mod tests;
mod topic;
mod versions;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use callboard_core::{BrokerError, Message, one_line};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::mpsc};

use self::{
    pending::{Caller, Kind, Pending},
    routing::KeyHash,
    settings::ProducerSettings,
    topic::Topic,
};
use crate::{
    connection::{lookup::Lookup, pool::Pool},
    source::topic as name,
};

/// A broker throttles a topic by not reading its connection. So topics share none, until there are
/// more than this.
const POOLS: usize = 16;

/// Publishes to any topic of one cluster, from any thread.
#[derive(Clone)]
pub(crate) struct Producer {
    shared: Arc<Shared>,
    topics: Arc<Topics>,
}

/// The topics in use, by their short names.
type Topics = Mutex<HashMap<String, (Arc<Topic>, mpsc::UnboundedSender<Vec<Pending>>)>>;

/// The settings of single topics by their short names, and under `None` those of the others.
pub(crate) type Settings = HashMap<Option<String>, ProducerSettings>;

#[derive(Clone)]
struct Shared {
    lookup: Arc<Lookup>,
    runtime: Handle,
    /// How the names of its producers begin.
    name: String,
    settings: Settings,
    /// The broker's at start-up, for what is checked before it is sent.
    max_message_bytes: usize,
    /// The hashes that sources with partitions have declared, by their topics' short names.
    key_hashes: Arc<Mutex<HashMap<String, KeyHash>>>,
    /// A durable subscription that each topic is given first.
    subscription: Option<String>,
    /// For a retry topic: how far ahead the publish time is set.
    postdate: Option<Duration>,
    pools: Arc<Mutex<[Weak<Pool>; POOLS]>>,
}

impl Producer {
    /// Its work is done on the runtime that this is called on.
    pub(crate) fn new(lookup: Arc<Lookup>, name: &str) -> Self {
        Self::with(Shared {
            lookup,
            runtime: Handle::current(),
            name: name.to_owned(),
            settings: Settings::default(),
            max_message_bytes: usize::MAX,
            key_hashes: Arc::default(),
            subscription: None,
            postdate: None,
            pools: Arc::default(),
        })
    }

    /// One for replies and published messages, with connections of its own.
    pub(crate) fn for_publishing(&self, settings: Settings, max_message_bytes: usize) -> Self {
        Self::with(Shared {
            settings,
            max_message_bytes,
            pools: Arc::default(),
            ..Shared::clone(&self.shared)
        })
    }

    /// One for copies that must be kept. It gives each topic this subscription first, and cuts
    /// what is too large into chunks.
    pub(crate) fn keeping_for(&self, subscription: &str) -> Self {
        Self::with(Shared {
            subscription: Some(subscription.to_owned()),
            ..Shared::clone(&self.shared)
        })
    }

    /// The same for retries, which are postdated and stay in their cluster.
    pub(crate) fn for_retries(&self, subscription: &str, postdate: Duration) -> Self {
        Self::with(Shared {
            subscription: Some(subscription.to_owned()),
            postdate: Some(postdate),
            ..Shared::clone(&self.shared)
        })
    }

    /// Sends a topic's keys where the app's own subscription expects them, whatever the settings.
    pub(crate) fn route_by(&self, topic: &str, hash: KeyHash) {
        let mut hashes = self.shared.key_hashes.lock();
        hashes.insert(name::short(topic).to_owned(), hash);
    }

    fn with(shared: Shared) -> Self {
        Self {
            shared: Arc::new(shared),
            topics: Arc::default(),
        }
    }

    /// Queues a letter, a retry or a note at once, behind those of earlier calls with the same
    /// `topic`. It gets an entry of its own, which names its schema. The future only waits for the
    /// broker's receipt; the caller bounds how many it has in flight.
    ///
    /// It is sent again after a move or a short outage. After an error it may or may not be
    /// stored, and later ones may be. The message's own subject is ignored.
    pub(crate) fn send(
        &self,
        topic: &str,
        message: Message,
        delay: Option<Duration>,
    ) -> impl Future<Output = Result<(), BrokerError>> + Send + use<> {
        let (caller, failures) = Caller::new(Kind::Internal, 1);
        self.enqueue(topic, vec![Pending::new(&caller, 0, message, delay)]);
        let topic = topic.to_owned();
        async move {
            let failure = failures.await.pop();
            failure.map_or(Ok(()), |(_, error)| Err(about(&topic, error)))
        }
    }

    fn enqueue(&self, topic: &str, messages: Vec<Pending>) {
        if let Err(error) = check_name(topic) {
            return messages.into_iter().for_each(|it| it.fail(error.clone()));
        }
        let (name, mut topics) = (name::short(topic), self.topics.lock());
        if let Some((_, sender)) = topics.get(name) {
            let _ = sender.send(messages);
            return;
        }
        let (sender, receiver) = mpsc::unbounded_channel();
        let _ = sender.send(messages);
        let topic = Arc::new(Topic::new(name, &self.shared));
        topics.insert(name.to_owned(), (topic.clone(), sender));
        let task = topic::run(topic, receiver, Arc::downgrade(&self.topics));
        self.shared.runtime.spawn(task);
    }
}

fn check_name(topic: &str) -> Result<(), BrokerError> {
    name::check(topic).map_err(|fault| BrokerError::invalid(format_args!("the name {fault}")))
}

fn about(topic: &str, error: BrokerError) -> BrokerError {
    let topic = one_line(name::short(topic), 256);
    error.context(format_args!("cannot publish to {topic:?}"))
}

impl Shared {
    fn settings_of(&self, topic: &str) -> ProducerSettings {
        let names = [Some(topic), Some(name::split(topic).0), None];
        let of = |name: Option<&str>| self.settings.get(&name.map(str::to_owned));
        names.into_iter().find_map(of).copied().unwrap_or_default()
    }

    /// The pool that the fewest topics use.
    fn pool(&self) -> Arc<Pool> {
        let mut pools = self.pools.lock();
        let least = (0..POOLS).min_by_key(|it| pools[*it].strong_count());
        let place = &mut pools[least.unwrap_or_default()];
        place.upgrade().unwrap_or_else(|| {
            let pool = Arc::new(Pool::for_producers(self.lookup.pool.dialer.clone()));
            *place = Arc::downgrade(&pool);
            pool
        })
    }
}
