//! A subscription's entities as its logs have them, for backups and for looking at.

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use callboard_core::{BrokerError, ErrorKind, Key, one_line};

use super::{MAX_NAME_BYTES, MAX_STATE_BYTES, reading::key_bytes};
use crate::{
    Error, Message,
    mount::{MountPlan, remote::Remote},
    partitions::{
        Client, Layout, MAX_KEY_BYTES,
        entries::{self, REMINDER, Reminder, STATE},
        log::{Committer, Table},
        store::Data,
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
        let name = self.subscription.clone();
        let result = self.remote.ask(async move |registry| {
            let (client, mount) = registry.entity_client(&name).await?;
            task(client, mount).await
        });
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

    /// Adds entities, and returns how many of them were new. One that exists is left alone, unless
    /// it is to be `replaced`. If any is not valid, none is added.
    ///
    /// Each partition takes its share in one commit. A running owner then starts again from its log.
    pub async fn import(
        &self,
        entities: Vec<StoredEntity>,
        replaced: bool,
    ) -> Result<usize, Error> {
        let checks = self
            .with(async |_, mount| Ok(mount.needs.entities.clone()))
            .await?;
        for entity in &entities {
            let unreadable = || {
                let state = entity.state.as_ref()?;
                checks.iter().find_map(|(_, check)| check(state).err())
            };
            if let Some(fault) = entity.fault().or_else(unreadable) {
                let key = one_line(&String::from_utf8_lossy(&entity.key), 120);
                let text = format!("nothing is imported, because of the entity {key:?}: {fault}");
                return Err(Error::Entity(BrokerError::invalid(text)));
            }
        }
        self.with(async move |client, _| {
            let (mut shares, mut added) = (BTreeMap::<_, Vec<_>>::new(), 0);
            for entity in entities {
                let partition = client.layout.partition_of(&entity.key);
                shares.entry(partition).or_default().push(entity);
            }
            for (partition, share) in shares {
                let mut result = import(&client.layout, partition, &share, replaced).await;
                // The owner may have claimed its log back.
                for _ in 0..8 {
                    if result
                        .as_ref()
                        .is_err_and(|it| it.kind() == ErrorKind::Busy)
                    {
                        result = import(&client.layout, partition, &share, replaced).await;
                    }
                }
                added += result.map_err(|it| it.context(format!("partition {partition}")))?;
                // An idle owner would not learn of the new reminders before its next commit.
                client.prompt(&share[0].key).await?;
            }
            Ok(added)
        })
        .await
    }
}

impl StoredEntity {
    fn fault(&self) -> Option<String> {
        let name = self.reminders.iter().map(|it| it.name.len()).max();
        let sizes = [
            ("its key", self.key.len(), MAX_KEY_BYTES),
            (
                "its state",
                self.state.as_ref().map_or(0, Vec::len),
                MAX_STATE_BYTES,
            ),
            ("a reminder's name", name.unwrap_or(0), MAX_NAME_BYTES),
        ];
        let (what, bytes, limit) = sizes.into_iter().find(|it| it.1 > it.2)?;
        Some(format!(
            "{what} has {bytes} bytes, and the limit is {limit}"
        ))
    }
}

/// The entity that an entry of a table belongs to.
fn entity_of(key: &[u8]) -> Option<&[u8]> {
    match *key.first()? {
        STATE => Some(&key[1..]),
        REMINDER => Some(entries::split_reminder_key(key).0),
        _ => None,
    }
}

fn entities(table: &Table) -> Result<Vec<StoredEntity>, BrokerError> {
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

async fn import(
    layout: &Layout,
    partition: u32,
    share: &[StoredEntity],
    replaced: bool,
) -> Result<usize, BrokerError> {
    let (mut writer, restored) = layout.claim(partition).await?;
    let (mut committer, table) = Committer::new(
        restored,
        entries::random(),
        layout.partitions,
        layout.logs.max_record(),
    );
    let (mut data, mut added) = (Data::restore(table, committer.head.reminders)?, 0);
    for entity in share {
        let key = entries::key(STATE, &entity.key);
        let is_new = data.table.get(&key).is_none() && !data.has_reminders(&entity.key);
        added += usize::from(is_new);
        if !is_new && !replaced {
            continue;
        }
        data.cancel_all(&entity.key);
        match &entity.state {
            Some(state) => data.table.put(&key, state),
            None => data.table.remove(&key),
        }
        for StoredReminder { name, due, message } in &entity.reminders {
            let due = due
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_nanos();
            let key = entries::reminder_key(&entity.key, name);
            data.remind(&key, due.try_into().unwrap_or(u64::MAX), message);
        }
    }
    committer.head.reminders = data.last_id();
    let mut commit = committer.commit(&mut data.table, tokio::time::Instant::now());
    writer.write(&mut commit).await.map(|()| added)
}
