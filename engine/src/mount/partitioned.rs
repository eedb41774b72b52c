//! Mounts whose position is in a log: their checks, and what their feed is made of.

use std::{ptr, rc::Rc, sync::Arc};

use callboard_core::{
    BrokerError,
    broker::{DeadLetterStore, Feed, Plan, Source},
    publish::Router,
};

use super::{MountPlan, brokers::Placed, registry::Registry};
use crate::{
    partitions::{Client, IsStored, Layout, MAX_PARTITIONS, PartitionFeed, Setup, store::Rules},
    schedule::Schedule,
};

/// What the messages of held keys may take, unless the mount sets `mailbox_bytes`.
const HELD_BYTES: usize = 64 << 20;

pub(crate) type EntityClient = (Rc<Client>, Rc<MountPlan>);

impl MountPlan {
    pub(crate) fn has_entities(&self) -> bool {
        !self.needs.entities.is_empty()
    }

    pub(crate) fn has_log(&self) -> bool {
        self.partitions.is_some() || self.has_entities() || self.source.get::<Schedule>().is_some()
    }
}

pub(super) fn mistake(mount: &MountPlan) -> Option<String> {
    let what = if mount.has_entities() {
        "an `Entity`"
    } else {
        "partitions(..)"
    };
    let text = if let Some(count) = mount
        .partitions
        .filter(|it| !(1..=MAX_PARTITIONS).contains(it))
    {
        format!("partitions({count}) is out of range; use 1 to {MAX_PARTITIONS}")
    } else if mount.partitions.is_none() && !mount.has_entities() {
        return None;
    } else if mount.settings.key.is_none() {
        format!(
            "{what} needs a key; add `by_key()`, `by_token(..)`, `by_header(..)` or `by_key_of(..)`"
        )
    } else if !mount.source.capabilities().keeps {
        format!(
            "{what} needs messages that can be read again; use a `JetStreamSubject` or a Pulsar topic"
        )
    } else if mount.has_entities() && mount.is_batch {
        "a batch has many keys, so its handler cannot take an `Entity`; take one message".to_owned()
    } else if mount.has_entities() && mount.settings.dedupe.is_some() {
        "`dedupe` would skip an input whose commit was lost, and an `Entity` has no need of it; \
         remove it, and let the broker drop what a producer sends twice"
            .to_owned()
    } else if let [(first, _), (second, _), ..] = mount.needs.entities[..] {
        format!(
            "a key has one state, and this takes an `Entity` of `{first}` and one of `{second}`; keep one"
        )
    } else {
        return None;
    };
    Some(text)
}

impl Registry {
    /// Also returns where its dead letters must go.
    pub(super) async fn open_partitions(
        &self,
        Placed { broker, mount }: &Placed,
        router: Arc<Router>,
        plans: &[Vec<Plan>],
    ) -> Result<(Box<dyn Feed>, Rc<dyn DeadLetterStore>), BrokerError> {
        let (connection, plan) = (self.brokers.connection(*broker), mount.for_broker());
        let layout = Layout::open(connection, &plan, &plans[*broker]).await?;
        layout.subscribe().await?;
        let setup = Setup {
            layout,
            subscription: mount.name.clone(),
            replica: self.brokers.instance.id.clone(),
            key: mount.settings.key.clone(),
            has_entities: mount.has_entities(),
            has_cap: mount.settings.policy.cap().is_some(),
            rules: Arc::new(Rules {
                codec: mount.codec(),
                handled: mount.handled.clone(),
                broker: *broker,
            }),
            capabilities: mount.source.capabilities(),
            held_bytes: mount.settings.mailbox_bytes.unwrap_or(HELD_BYTES),
            letters: connection.dead_letters(&plan),
            is_stored: is_stored(router.clone(), mount, plans),
            router,
            is_virtual: self.is_virtual,
        };
        let (feed, letters) = PartitionFeed::open(setup).await?;
        Ok((Box::new(feed), letters))
    }

    /// The way to a subscription's entities, whether or not this process runs it.
    pub(crate) async fn entity_client(&self, name: &str) -> Result<EntityClient, BrokerError> {
        if let Some(known) = self.clients.borrow().get(name) {
            return Ok(known.clone());
        }
        let entries = self.entries.lock().clone();
        let Placed { broker, mount } = with_entities(entries.iter().map(|it| &it.placed), name)?;
        let plans = self.brokers.plans(entries.iter().map(|it| &it.placed));
        let layout = Layout::open(
            self.brokers.connection(*broker),
            &mount.for_broker(),
            &plans[*broker],
        )
        .await?;
        let new = (Rc::new(Client::new(layout)), Rc::new(mount.clone()));
        // It may have been unmounted meanwhile, and its name must then not lead here.
        if !(self.entries.lock().iter()).any(|it| ptr::eq(&it.placed.mount, mount)) {
            return Ok(new);
        }
        let mut clients = self.clients.borrow_mut();
        Ok(clients.entry(mount.name.clone()).or_insert(new).clone())
    }

    /// The logs of a subscription's entities, with the count of partitions that they were written with.
    pub(crate) async fn stored_entities(&self, name: &str) -> Result<Layout, BrokerError> {
        let entries = self.entries.lock().clone();
        let all = || entries.iter().map(|it| &it.placed);
        let Placed { broker, mount } = with_entities(all(), name)?;
        let (connection, plans) = (self.brokers.connection(*broker), self.brokers.plans(all()));
        Layout::open_stored(connection, &mount.for_broker(), &plans[*broker]).await
    }
}

fn with_entities<'a>(
    all: impl Iterator<Item = &'a Placed> + Clone,
    name: &str,
) -> Result<&'a Placed, BrokerError> {
    let all = all.filter(|it| it.mount.has_entities());
    all.clone()
        .find(|it| *it.mount.name == *name)
        .ok_or_else(|| {
            let names = Vec::from_iter(all.map(|it| &it.mount.name));
            BrokerError::invalid(match names[..] {
                [] => "no subscription of this app takes an `Entity`".to_owned(),
                _ => format!(
                    "no subscription of this name takes an `Entity`; those that do are {names:?}"
                ),
            })
        })
}

fn is_stored(router: Arc<Router>, mount: &MountPlan, plans: &[Vec<Plan>]) -> IsStored {
    // Only entities have outputs, and an app may have thousands of other mounts with a log.
    let is_kept = |it: &&Source| mount.has_entities() && it.stream().is_some();
    let streams =
        Vec::from_iter(plans.iter().map(|plans| {
            Vec::from_iter(plans.iter().map(|it| &it.source).filter(is_kept).cloned())
        }));
    Box::new(move |broker, subject| {
        let is_read = |sources: &Vec<Source>| sources.iter().any(|it| it.reads(&subject));
        let is_read = streams.get(broker).map(is_read);
        let router = router.clone();
        Box::pin(async move {
            if is_read.ok_or_else(|| BrokerError::invalid("the app no longer has its broker"))? {
                return Ok(true);
            }
            router.is_stored(broker, subject).await
        })
    })
}
