//! Which topics and partitions a source stands for, and which retry topics it has.

use std::collections::BTreeMap;

use callboard_core::broker::{BrokerSource, Concern};
use futures_util::future::{join_all, try_join_all};

use super::session::MAX_SESSIONS;
use crate::{
    PulsarSubscription,
    connection::lookup::Lookup,
    protocol::fault::{Fault, patiently},
    source::{Topics, topic},
};

/// By the full name of each topic or partition.
pub(super) type Partitions = BTreeMap<String, Partition>;

#[derive(Clone)]
pub(super) struct Partition {
    /// The topic of its messages, as the source spells it.
    pub(super) subject: String,
    pub(super) retry_topic: String,
    /// Whether it is itself a part of that retry topic.
    pub(super) has_copies: bool,
}

pub(super) async fn discover(
    lookup: &Lookup,
    source: &PulsarSubscription,
    is_start_up: bool,
) -> Result<Partitions, Fault> {
    let partition = |subject: &str, has_copies| Partition {
        subject: subject.to_owned(),
        retry_topic: source.retry_topic(subject),
        has_copies,
    };
    let found: Partitions = match &source.topics {
        Topics::Named(topics) => {
            let each = topics.iter().map(async |topic| {
                let names = lookup.partitions(topic).await;
                let names = names.map_err(|it| it.during(format_args!("look up {topic:?}")))?;
                // A role that may not see it learns so when a retry is to move there.
                let retries = match lookup.existing_partitions(&source.retry_topic(topic)).await {
                    Err(fault) if fault.is_away || fault.is_passing() => return Err(fault),
                    Err(fault) if is_start_up => {
                        let name = source.retry_topic(topic);
                        tracing::warn!(
                            "any retries that wait in {name:?} do not run: {}",
                            fault.text
                        );
                        Vec::new()
                    }
                    retries => retries.unwrap_or_default(),
                };
                let names = names
                    .into_iter()
                    .map(|name| (name, partition(topic, false)));
                Ok(Vec::from_iter(
                    names.chain(
                        retries
                            .into_iter()
                            .map(|name| (name, partition(topic, true))),
                    ),
                ))
            });
            try_join_all(each).await?.into_iter().flatten().collect()
        }
        Topics::Matching(pattern) => {
            let (names, suffix) = (
                lookup.topics(&pattern.namespace).await?,
                source.retry_suffix(),
            );
            let found = names.into_iter().filter_map(|name| {
                let whole = topic::split(&name).0;
                let (read, has_copies) = whole
                    .strip_suffix(&suffix)
                    .map_or((whole, false), |it| (it, true));
                let partition = source
                    .reads(read)
                    .then(|| partition(&pattern.spell(read), has_copies))?;
                Some((name, partition))
            });
            found.collect()
        }
    };
    // Half, to leave room for topics that are gone and still have messages in hand.
    if found.len() > MAX_SESSIONS / 2 {
        let text = format!("{} topics and partitions are too many", found.len());
        return Err(Fault::new(Concern::Subscription, text));
    }
    Ok(found)
}

/// What the broker has against a source and its dead-letter topic. It makes no topic.
pub(crate) async fn check(
    lookup: &Lookup,
    source: &PulsarSubscription,
    dead_letter: Option<&str>,
) -> Vec<Fault> {
    let (topics, listing) = match &source.topics {
        Topics::Named(topics) => (&topics[..], None),
        Topics::Matching(_) => (
            &[][..],
            patiently(|| discover(lookup, source, false)).await.err(),
        ),
    };
    let dead_letter = dead_letter.filter(|name| topic::check(name).is_ok());
    let names = topics.iter().map(String::as_str).chain(dead_letter);
    let faults = join_all(names.map(async |name| {
        let full = topic::full(name);
        let fault = patiently(|| lookup.owner(&full)).await.err()?;
        Some(fault.during(format_args!("look up {name:?}")))
    }));
    faults.await.into_iter().flatten().chain(listing).collect()
}
