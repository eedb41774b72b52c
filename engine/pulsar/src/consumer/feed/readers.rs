//! Keeping a consumer on each topic that a subscription reads, and on no other.

use std::{pin::pin, rc::Rc, time::Duration};

use callboard_core::broker::{AT_ONCE, Dispatcher};
use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use pulsar::proto::{ServerError, command_subscribe::InitialPosition};
use tokio::time::sleep;

use super::{Done, PulsarFeed};
use crate::{
    SubscriptionType,
    connection::link::Attachment,
    consumer::{
        discovery::{Partition, Partitions, discover},
        owner::Owner,
        reader::Reader,
        session::{MAX_SESSIONS, Session},
    },
    protocol::{
        entry::Origin,
        fault::{Fault, patiently, pause},
    },
};

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(10);
/// Failed looks for new topics, in a row, before health mentions them.
const DISCOVERY_FAILURES: u32 = 3;

impl PulsarFeed {
    /// At start-up. The retry topics can follow later, since their subscriptions exist.
    pub(super) async fn subscribe_all(&mut self) -> Result<(), Fault> {
        let subscriber = self.subscriber.clone();
        self.adopt(
            patiently(|| discover(&subscriber.connection.lookup, &subscriber.source, true)).await?,
        );
        let start = match subscriber.source.starts_at_latest {
            true => InitialPosition::Latest,
            false => InitialPosition::Earliest,
        };
        let sources = self
            .readers
            .iter()
            .filter(|(_, reader)| !reader.reads_copies());
        let topics = Vec::from_iter(sources.map(|(number, reader)| (number, reader.topic.clone())));
        let consumers = stream::iter(topics).map(async |(number, topic)| {
            (
                number,
                patiently(|| subscriber.subscribe(&topic, start)).await,
            )
        });
        let mut consumers = pin!(consumers.buffer_unordered(AT_ONCE));
        loop {
            tokio::select! {
                next = consumers.next() => match next {
                    // A busy subscription exists, so it keeps the messages until this consumer gets in.
                    Some((_, Err(fault))) if fault.code != Some(ServerError::ConsumerBusy) => return Err(fault),
                    Some((number, consumer)) => self.subscribed(number, consumer),
                    None => break,
                },
                // Failover's notices come between the answers, and must not hold the link up.
                Some(notices) = self.arrivals.recv() => self.inbox.extend(notices),
            }
        }
        self.discover_after(DISCOVERY_INTERVAL);
        Ok(())
    }

    fn discover_after(&mut self, wait: Duration) {
        let subscriber = self.subscriber.clone();
        self.tasks.push(Box::pin(async move {
            sleep(wait).await;
            Done::Discovered(
                discover(&subscriber.connection.lookup, &subscriber.source, false).await,
            )
        }));
    }

    pub(super) fn discovered(&mut self, found: Result<Partitions, Fault>) {
        match found {
            Ok(found) => {
                self.discovery = (0, None);
                self.adopt(found);
                self.discover_after(DISCOVERY_INTERVAL);
            }
            Err(fault) => {
                let failures = self.discovery.0.saturating_add(1);
                self.discovery = (failures, (failures >= DISCOVERY_FAILURES).then_some(fault));
                self.discover_after(pause(failures));
            }
        }
    }

    fn adopt(&mut self, found: Partitions) {
        // A retry topic may be newer than this list. Its own consumer learns when it is gone.
        for (_, reader) in &mut self.readers {
            reader.is_wanted &= reader.reads_copies();
        }
        self.add(found);
    }

    pub(super) fn adopt_retry_topic(&mut self, name: &str, partitions: Vec<String>) {
        let Some((_, source)) = self.readers.iter().find(|(_, it)| *it.retry_topic == *name) else {
            return;
        };
        let partition = Partition {
            subject: source.subject.clone(),
            retry_topic: name.to_owned(),
            has_copies: true,
        };
        self.add(
            partitions
                .into_iter()
                .map(|it| (it, partition.clone()))
                .collect(),
        );
    }

    fn add(&mut self, mut found: Partitions) {
        for (_, reader) in &mut self.readers {
            reader.is_wanted |= found.remove(&reader.topic).is_some();
        }
        for (topic, it) in found.into_iter().take(MAX_SESSIONS - self.readers.len()) {
            let mut session = Session::new(
                self.readers.vacant_key(),
                Origin::new(&topic, &it.subject),
                self.rules,
            );
            session.copies_of = it.has_copies.then(|| self.subscriber.source.name.clone());
            let mut reader = Reader::new(topic, it.subject, it.retry_topic.into(), session);
            reader.owner = (self.rules.has_owner && !it.has_copies).then(Owner::default);
            self.readers.insert(reader);
        }
    }

    pub(super) fn subscribed(&mut self, number: usize, consumer: Result<Attachment, Fault>) {
        let is_failover = self.is_failover();
        let reader = &mut self.readers[number];
        reader.is_subscribing = false;
        match consumer {
            Ok(consumer) => {
                self.by_consumer.insert(consumer.id, number);
                let notice = self.early_notices.remove(&consumer.id);
                reader.has_notice = notice.is_some();
                reader.stands_by = is_failover && !reader.reads_copies() && notice != Some(true);
                (reader.consumer, reader.fault) = (Some(consumer), None);
            }
            Err(fault) => {
                reader.is_wanted &=
                    !reader.reads_copies() || fault.code != Some(ServerError::TopicNotFound);
                reader.fault = Some(fault);
            }
        }
    }

    /// Takes a notice of Failover's.
    pub(super) fn set_active(&mut self, consumer: u64, is_active: bool, dispatcher: &Dispatcher) {
        match self.by_consumer.get(&consumer).copied() {
            Some(number) => {
                let reader = &mut self.readers[number];
                (reader.stands_by, reader.has_notice) = (!is_active, true);
                match (is_active, self.follows_owner()) {
                    (true, _) => {}
                    (false, true) => self.disown(&[number], &**dispatcher.intake()),
                    (false, false) => self.readers[number].session.stand_by(),
                }
            }
            None => _ = self.early_notices.insert(consumer, is_active),
        }
    }

    /// Where one replica gets a topic's messages, that one gets their retries.
    fn find_standbys(&mut self) {
        let mut is_active = HashMap::<Rc<str>, bool>::default();
        for (_, reader) in self
            .readers
            .iter()
            .filter(|(_, it)| it.is_wanted && !it.reads_copies())
        {
            *is_active.entry(reader.retry_topic.clone()).or_default() |= reader.is_active();
        }
        for (_, reader) in self.readers.iter_mut().filter(|(_, it)| it.reads_copies()) {
            reader.stands_by = is_active.get(&reader.retry_topic) == Some(&false);
        }
    }

    /// Whether a consumer with no permits holds nothing up, so that one can stay to read the backlog.
    pub(super) fn stays_while_paused(&self) -> bool {
        self.subscriber.kind == SubscriptionType::Shared
    }

    /// Replaces the consumers that have ended, and forgets the topics that are gone.
    pub(super) fn replace_consumers(&mut self, dispatcher: &Dispatcher) {
        let mut ended = Vec::new();
        for (number, reader) in &mut self.readers {
            if let Some(id) = reader.take_ended() {
                self.by_consumer.remove(&id);
                ended.push(number);
            }
        }
        self.disown_ended(&ended, &**dispatcher.intake());
        if matches!(
            self.subscriber.kind,
            SubscriptionType::Exclusive | SubscriptionType::Failover
        ) {
            self.find_standbys();
        }
        let is_paused = dispatcher.is_paused() && !self.stays_while_paused();
        self.readers.retain(|number, reader| {
            if reader.consumer.is_some() || reader.is_subscribing {
                return true;
            }
            if !reader.is_wanted {
                return !reader.session.is_empty()
                    || reader.owner.as_ref().is_some_and(Owner::is_busy);
            }
            let reads_copies = reader.reads_copies();
            let stays_away = is_paused || (reads_copies && reader.stands_by);
            if stays_away && reader.session.is_empty() && !reader.session.has_acks() {
                reader.fault = None;
                return true;
            }
            reader.is_subscribing = true;
            reader.failures = reader.failures.saturating_add(1);
            let (subscriber, topic) = (self.subscriber.clone(), reader.topic.clone());
            let wait = pause(reader.failures);
            self.tasks.push(Box::pin(async move {
                sleep(wait).await;
                let consumer = match reads_copies {
                    true => subscriber.subscribe_to_retries(&topic).await,
                    // The topic is new, or its subscription was deleted: none of it may be skipped.
                    false => {
                        subscriber
                            .subscribe(&topic, InitialPosition::Earliest)
                            .await
                    }
                };
                Done::Subscribed(number, consumer)
            }));
            true
        });
    }
}
