//! A subscription's entities as its logs have them, for backups and for looking at.

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use callboard_core::{BrokerError, Key, one_line};

use super::reading::key_bytes;
use crate::{
    Error, Message,
    mount::{MountPlan, registry::Registry, remote::Remote},
    partitions::{
        Client, entries,
        entries::{REMINDER, Reminder, STATE},
        log::Table,
    },
};

/// The entities of one subscription. It reads their logs, so no replica needs to be running.
#[derive(Clone)]
pub struct Entities {
    remote: Remote,
    subscription: String,
}

/// One entity, as it is committed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredEntity {
    /// See [`Key`].
    pub key: Vec<u8>,
    /// MessagePack with field names. One that has only set reminders has none.
    pub state: Option<Vec<u8>>,
    /// By name.
    pub reminders: Vec<StoredReminder>,
}

/// A pending reminder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredReminder {
    /// Its name.
    pub name: String,
    /// When it is due.
    pub due: SystemTime,
    /// What the handler then gets.
    pub message: Message,
}

impl Entities {
    pub(crate) fn new(remote: Remote, subscription: &str) -> Self {
        let subscription = subscription.to_owned();
        Self {
            remote,
            subscription,
        }
    }

    /// Runs `task` on the engine's thread.
    pub(super) async fn with<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(Rc<Client>, Rc<MountPlan>) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, Error> {
        self.with_registry(async move |registry, name| {
            let (client, mount) = registry.entity_client(name).await?;
            task(client, mount).await
        })
        .await
    }

    /// The same, with the subscription's name.
    pub(super) async fn with_registry<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(&Registry, &str) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, Error> {
        let name = self.subscription.clone();
        let result = self
            .remote
            .ask(async move |registry| task(&registry, &name).await);
        let result = result
            .await
            .unwrap_or_else(|| Err(callboard_core::publish::stopped()));
        let name = one_line(&self.subscription, 120);
        result.map_err(|cause| Error::Entity(cause.context(format!("the entities of `{name}`"))))
    }

    /// How many partitions they are in.
    pub async fn partitions(&self) -> Result<u32, Error> {
        self.with(async |client, _| Ok(client.layout.partitions))
            .await
    }

    /// One entity. It reads its partition's whole log, so a service should use
    /// [`RunningApp::entity`](crate::RunningApp::entity).
    pub async fn get(&self, key: impl Key) -> Result<Option<StoredEntity>, Error> {
        let key = key_bytes(key)?;
        self.with(async move |client, _| {
            let (layout, is_wanted) = (&client.layout, |it: &[u8]| entity_of(it) == Some(&key));
            let restored = layout.read(layout.partition_of(&key), is_wanted).await?;
            Ok(entities(&restored.table)?.pop())
        })
        .await
    }

    /// Those of one partition as of one commit, by key.
    pub async fn list(&self, partition: u32) -> Result<Vec<StoredEntity>, Error> {
        self.with(async move |client, _| {
            if partition >= client.layout.partitions {
                return Err(BrokerError::invalid(format!(
                    "there is no partition {partition}"
                )));
            }
            let restored = client.layout.read(partition, |it| entity_of(it).is_some());
            entities(&restored.await?.table)
        })
        .await
    }
}

/// The entity that an entry of a table belongs to.
pub(super) fn entity_of(key: &[u8]) -> Option<&[u8]> {
    match *key.first()? {
        STATE => Some(&key[1..]),
        REMINDER => Some(entries::split_reminder_key(key).0),
        _ => None,
    }
}

pub(super) fn entities(table: &Table) -> Result<Vec<StoredEntity>, BrokerError> {
    let mut all = BTreeMap::<&[u8], StoredEntity>::new();
    for (key, state) in table.of_kind(STATE) {
        all.entry(&key[1..]).or_default().state = Some(state.to_vec());
    }
    for (key, value) in table.of_kind(REMINDER) {
        let ((entity, name), reminder) = (entries::split_reminder_key(key), entries::decode(value));
        let Reminder { due, message, .. } = reminder?;
        all.entry(entity)
            .or_default()
            .reminders
            .push(StoredReminder {
                name: String::from_utf8_lossy(name).into_owned(),
                due: UNIX_EPOCH + Duration::from_nanos(due),
                message: message.into(),
            });
    }
    let finish = |(key, mut entity): (&[u8], StoredEntity)| {
        entity.reminders.sort_by(|a, b| a.name.cmp(&b.name));
        StoredEntity {
            key: key.to_vec(),
            ..entity
        }
    };
    Ok(all.into_iter().map(finish).collect())
}
