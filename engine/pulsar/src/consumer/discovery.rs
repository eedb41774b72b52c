//! Which topics and partitions a source stands for.

use std::collections::BTreeMap;

use callboard_core::broker::{BrokerSource, Concern};
use futures_util::future::{join_all, try_join_all};

use super::session::MAX_SESSIONS;
use crate::{
    PulsarSubscription,
    connection::lookup::Lookup,
    protocol::{
        entry::Origin,
        fault::{Fault, patiently},
    },
    source::{Topics, topic},
};

/// By the full name of each topic or partition.
pub(crate) type Found = BTreeMap<String, Origin>;

pub(crate) async fn discover(lookup: &Lookup, source: &PulsarSubscription) -> Result<Found, Fault> {
    let found = |name: String, subject: &str| {
        let origin = Origin::new(&name, subject);
        (name, origin)
    };
    let found: Found = match &source.topics {
        Topics::Named(topics) => {
            let each = topics.iter().map(async |topic| {
                let names = lookup.partitions(topic).await;
                let names = names.map_err(|it| it.during(format_args!("look up {topic:?}")))?;
                Ok::<_, Fault>(names.into_iter().map(|name| found(name, topic)))
            });
            try_join_all(each).await?.into_iter().flatten().collect()
        }
        Topics::Matching(pattern) => {
            let names = lookup.topics(&pattern.namespace).await?;
            let names = names.into_iter().filter(|name| source.reads(name));
            names
                .map(|name| found(name.clone(), &pattern.spell(topic::split(&name).0)))
                .collect()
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
        Topics::Matching(_) => (&[][..], patiently(|| discover(lookup, source)).await.err()),
    };
    let dead_letter = dead_letter.filter(|name| topic::check(name).is_ok());
    let names = topics.iter().map(String::as_str).chain(dead_letter);
    let faults = join_all(names.map(async |name| {
        let full = topic::full(name);
        let fault = patiently(|| lookup.owner(&full)).await.err()?;
        Some(fault.during(format_args!("look up {name:?}")))
    }));
    let faults = faults.await.into_iter().flatten().chain(listing);
    faults.collect()
}
