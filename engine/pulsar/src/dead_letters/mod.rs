//! Dead letters, named and labelled as the Java client's are.

mod cursor;
mod raw;
mod reader;
pub(crate) mod watch;

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    time::Duration,
};

use callboard_core::{
    BrokerError, DeadLetter, Message,
    broker::{BrokerFuture, BrokerSource, DeadLetterStore, LetterCursor, Plan},
};
use futures_util::{TryFutureExt, future::LocalBoxFuture};
use pulsar::proto::ServerError;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    PulsarSubscription,
    client::PulsarConnection,
    consumer::origin_properties,
    producer::Producer,
    protocol::fault::{Fault, patiently},
    retention::{
        Content,
        policies::{self, Action},
        provide,
    },
    source::{Topics, topic},
};

/// How long a letter topic is trusted to exist.
const CHECK_LASTS: Duration = Duration::from_secs(30);

pub(crate) struct TopicLetters {
    connection: PulsarConnection,
    /// One for each of the [`subscription_names`].
    producers: [Producer; 2],
    /// For each topic, which of those it has, and since when that is known.
    provided: Mutex<HashMap<String, (usize, Instant)>>,
    plan: Plan,
    source: PulsarSubscription,
}

/// The subscription that keeps letters, and its name where `Prefix` authorisation denies the first.
/// The mount's own subscription then begins with the role.
fn subscription_names(source: &PulsarSubscription) -> [String; 2] {
    let usual = PulsarSubscription::DEAD_LETTERS;
    [usual.to_owned(), format!("{}-{usual}", source.name)]
}

/// Gives `attempt` the name of the subscription that keeps the letters, and returns its index. The
/// second stands once it exists, so that all roles see the same letters.
async fn with_subscription<T>(
    connection: &PulsarConnection,
    source: &PulsarSubscription,
    partition: Option<&str>,
    attempt: impl AsyncFn(&str) -> Result<T, Fault>,
) -> (usize, Result<T, Fault>) {
    let [usual, prefixed] = subscription_names(source);
    if let Some(partition) = partition
        && connection.has_subscription(partition, &prefixed).await
    {
        return (1, attempt(&prefixed).await);
    }
    match attempt(&usual).await {
        Err(fault) if is_denial(&fault) => match attempt(&prefixed).await {
            Err(again) if is_denial(&again) => (0, Err(fault)),
            result => (1, result),
        },
        result => (0, result),
    }
}

fn is_denial(fault: &Fault) -> bool {
    fault.code == Some(ServerError::AuthorizationError)
}

/// The full names of a source's default dead-letter topics, which outlive the topics that it reads.
async fn default_topics(
    connection: &PulsarConnection,
    source: &PulsarSubscription,
) -> Result<BTreeSet<String>, Fault> {
    let suffix = source.letter_suffix();
    let whole = |name: &String| topic::full(topic::split(name).0);
    match &source.topics {
        Topics::Named(topics) => Ok(topics.iter().map(|it| whole(it) + &suffix).collect()),
        Topics::Matching(pattern) => {
            let names = patiently(|| connection.lookup.topics(&pattern.namespace)).await?;
            let is_ours = |name: &String| {
                name.strip_suffix(&suffix)
                    .is_some_and(|it| source.reads(it))
            };
            Ok(names.iter().map(whole).filter(is_ours).collect())
        }
    }
}

/// Where a mount's letters go. Of a pattern's default topics, those that exist.
pub(crate) async fn letter_topics(
    connection: &PulsarConnection,
    plan: &Plan,
    source: &PulsarSubscription,
) -> Result<BTreeSet<String>, Fault> {
    match &plan.dead_letter {
        Some(name) => Ok([topic::full(name)].into()),
        None => default_topics(connection, source).await,
    }
}

impl TopicLetters {
    pub(crate) fn new(
        connection: &PulsarConnection,
        plan: &Plan,
        source: &PulsarSubscription,
    ) -> Self {
        Self {
            connection: connection.clone(),
            producers: subscription_names(source).map(|it| connection.producer.keeping_for(&it)),
            provided: Mutex::default(),
            plan: plan.clone(),
            source: source.clone(),
        }
    }

    /// Makes the topic if need be. What fails here is left to the producer, which tries too.
    async fn producer_for(&self, name: &str) -> Result<&Producer, BrokerError> {
        let (connection, mut provided) = (&self.connection, self.provided.lock().await);
        provided.retain(|_, (_, since)| since.elapsed() < CHECK_LASTS);
        if let Some((index, _)) = provided.get(name) {
            return Ok(&self.producers[*index]);
        }
        let partitions = patiently(|| connection.lookup.existing_partitions(name)).await;
        let partitions = partitions
            .map_err(|it| it.during(format_args!("publish to {:?}", topic::short(name))))?;
        let attempt = async |subscription: &str| {
            provide(connection, name, subscription, Content::Letters).await
        };
        let first = partitions.first().map(String::as_str);
        let (index, result) = with_subscription(connection, &self.source, first, attempt).await;
        if result.is_ok_and(|it| it.is_new) {
            // What remains is for the subscription's watch to report.
            let _ = policies::threats(connection, name, Content::Letters, Action::Override).await;
        }
        provided.insert(name.to_owned(), (index, Instant::now()));
        Ok(&self.producers[index])
    }
}

impl DeadLetterStore for TopicLetters {
    fn watch<'a>(&'a self, report: &'a dyn Fn(Option<String>)) -> LocalBoxFuture<'a, Infallible> {
        Box::pin(watch::run(
            &self.connection,
            &self.plan,
            &self.source,
            report,
        ))
    }

    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        Box::pin(cursor::open(&self.connection, &self.plan, &self.source).err_into())
    }

    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()> {
        Box::pin(async {
            let mut message = Message::clone(&letter.message);
            let origin = match self.plan.source.get::<PulsarSubscription>() {
                Some(_) => topic::split(&message.subject).0,
                None => self.source.addresses()[0],
            };
            let default = topic::full(origin) + &self.source.letter_suffix();
            for (name, value) in origin_properties(&message, &self.source.name) {
                message.headers.insert(name, value);
            }
            letter.describe(&mut message.headers);
            let name = self.plan.dead_letter.as_ref().unwrap_or(&default);
            let stored = self
                .producer_for(name)
                .await?
                .send(name, message, None)
                .await;
            if stored.is_err() {
                self.provided.lock().await.remove(name);
            }
            stored
        })
    }
}
