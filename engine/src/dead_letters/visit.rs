//! Going through selected letters, to list or purge them.

use super::{LetterError, Selection, StoredLetter, cursor::cursors};
use crate::mount::{MountPlan, registry::Registry};

/// Shows `each` the selected letters, for as long as it answers `true`.
pub(super) async fn visit(
    registry: &Registry,
    selection: &Selection,
    mut each: impl AsyncFnMut(&MountPlan, StoredLetter) -> Result<bool, LetterError>,
) -> Result<(), LetterError> {
    if selection.subscription.is_none() && selection.id.is_none() {
        warn_of_strays(registry).await;
    }
    let mut goes_on = true;
    for mut cursor in cursors(registry, selection)? {
        while goes_on && cursor.has_place().await? {
            while goes_on && let Some((_, letter)) = cursor.next().await? {
                goes_on = each(&cursor.entry.placed.mount, letter).await?;
            }
            cursor.leave_place().await?;
        }
    }
    Ok(())
}

async fn warn_of_strays(registry: &Registry) {
    let entries = registry.entries.lock().clone();
    let names: Vec<_> = entries.iter().map(|it| &*it.placed.mount.name).collect();
    for connection in registry.brokers.connections() {
        if let Some(warning) = connection.stray_letters(&names).await {
            tracing::warn!("{warning}");
        }
    }
}

pub(super) async fn purge(registry: &Registry, selection: &Selection) -> Result<u64, LetterError> {
    let mut purged = 0;
    for mut cursor in cursors(registry, selection)? {
        cursor.claim().await?;
        let (entry, mut positions) = (cursor.entry.clone(), Vec::new());
        let mount = &entry.placed.mount;
        let removed = async {
            while cursor.has_place().await? {
                while let Some((key, letter)) = cursor.next().await? {
                    cursor.remove(&key).await?;
                    positions.extend(letter.position.filter(|_| mount.has_entities()));
                    purged += 1;
                }
                cursor.leave_place().await?;
            }
            Ok::<_, LetterError>(())
        };
        let removed = removed.await;
        if !positions.is_empty() {
            let client = registry.entity_client(&mount.name);
            let forgotten = async { client.await?.0.forget_letters(&positions).await };
            if let Err(cause) = forgotten.await {
                let subscription = &*mount.name;
                tracing::warn!(
                    subscription,
                    "its logs keep their notes of the purged letters: {cause}"
                );
            }
        }
        removed?;
    }
    Ok(purged)
}
