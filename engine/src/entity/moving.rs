//! Exporting entities with their position in the source, and importing them.

use std::{collections::BTreeMap, time::UNIX_EPOCH};

use callboard_core::{BrokerError, one_line};
use tokio::sync::mpsc;

use super::{
    Entities, MAX_NAME_BYTES, MAX_STATE_BYTES, StoredEntity, StoredReminder,
    stored::{entities, entity_of},
};
use crate::{
    Error,
    partitions::{
        MAX_KEY_BYTES,
        entries::{self, STATE},
        positions::{SourcePosition, Start},
        store::Data,
    },
};

/// What `entity import` is given.
#[derive(Debug, Default)]
pub(crate) struct Import {
    /// Each key once.
    pub(crate) entities: Vec<StoredEntity>,
    /// Those of every exported partition, for a subscription that has not run yet. It goes on from
    /// there, wherever its source says to start. One that has run takes none, and keeps its own.
    pub(crate) positions: Vec<SourcePosition>,
    /// Whether an entity that exists is overwritten. Otherwise it is left alone.
    pub(crate) replace: bool,
    /// Leaves positions aside. Every message that the subscription has yet to read is applied on top
    /// of the states, even one that they hold already.
    pub(crate) states_only: bool,
}

impl Entities {
    /// Gives `each` the entities of one partition after another, with their position, each as of one
    /// commit. It works although the mount or its topic now has another count of partitions.
    #[cfg_attr(not(feature = "macros"), allow(dead_code))]
    pub(crate) async fn export<E: From<Error>>(
        &self,
        mut each: impl FnMut(Vec<StoredEntity>, SourcePosition) -> Result<(), E>,
    ) -> Result<(), E> {
        let (sender, mut parts) = mpsc::channel(1);
        let read = self.with_registry(async move |registry, name| {
            let layout = registry.stored_entities(name).await?;
            for partition in 0..layout.partitions {
                let Ok(place) = sender.reserve().await else {
                    break;
                };
                let is_wanted = |it: &[u8]| entity_of(it).is_some() || SourcePosition::needs(it);
                let restored = layout.read(partition, is_wanted).await?;
                let position = SourcePosition::of(&layout, partition, &restored).await?;
                place.send((entities(&restored.table)?, position));
            }
            Ok(())
        });
        let given = async move {
            while let Some((entities, position)) = parts.recv().await {
                each(entities, position)?;
            }
            Ok(())
        };
        let (read, given) = tokio::join!(read, given);
        given.and(read.map_err(E::from))
    }

    /// Adds entities, and returns how many of them were new. One that exists is left alone, unless
    /// it is to be `replaced`. If any is not valid, none is added.
    ///
    /// Each partition takes its share in one commit. Its owner then starts again from its log, and
    /// applies what it has yet to read on top. To move entities or to restore a backup, use the
    /// `entity` subcommands, which carry the position in the source too.
    pub async fn import(
        &self,
        entities: Vec<StoredEntity>,
        replaced: bool,
    ) -> Result<usize, Error> {
        let import = Import {
            entities,
            positions: Vec::new(),
            replace: replaced,
            states_only: true,
        };
        self.import_with(import).await
    }

    /// It also adds none if an input could then be applied twice, or never.
    pub(crate) async fn import_with(&self, mut import: Import) -> Result<usize, Error> {
        let checks = self
            .with(async |_, mount| Ok(mount.needs.entities.clone()))
            .await?;
        for entity in &import.entities {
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
            let (layout, positions) = (&client.layout, &mut import.positions);
            layout.subscribe().await?;
            let mut shares = BTreeMap::<_, Vec<_>>::new();
            if import.states_only {
                positions.clear();
            } else if !positions.is_empty() {
                SourcePosition::check(positions, layout).await?;
                shares.extend((0..layout.partitions).map(|it| (it, Vec::new())));
            }
            for entity in import.entities {
                let partition = layout.partition_of(&entity.key);
                shares.entry(partition).or_default().push(entity);
            }
            for &partition in shares.keys().filter(|_| !import.states_only) {
                let log = layout.read(partition, Start::needs).await?;
                let start = Start::new(positions, layout, partition);
                start.check(&log.head.unwrap_or_default(), &log.table)?;
            }
            let mut added = 0;
            for (partition, share) in shares {
                let start = Start::new(positions, layout, partition);
                let amended = layout.amend(partition, |head, data| {
                    if !import.states_only {
                        // A replica may have started meanwhile.
                        start.check(head, &data.table)?;
                        start.write(head, &mut data.table);
                    }
                    let is_new = |it: &&StoredEntity| it.add_to(data, import.replace);
                    Ok(share.iter().filter(is_new).count())
                });
                added += amended.await?;
                // An idle owner would not learn of the new reminders before its next commit.
                if let Some(first) = share.first() {
                    client.prompt(&first.key).await?;
                }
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

    /// Says whether it is new.
    fn add_to(&self, data: &mut Data, replace: bool) -> bool {
        let key = entries::key(STATE, &self.key);
        let is_new = data.table.get(&key).is_none() && !data.has_reminders(&self.key);
        if !is_new && !replace {
            return false;
        }
        data.cancel_all(&self.key);
        match &self.state {
            Some(state) => data.table.put(&key, state),
            None => data.table.remove(&key),
        }
        for StoredReminder { name, due, message } in &self.reminders {
            let due = due.duration_since(UNIX_EPOCH).unwrap_or_default();
            let key = entries::reminder_key(&self.key, name);
            data.remind(&key, due.as_nanos().try_into().unwrap_or(u64::MAX), message);
        }
        is_new
    }
}
