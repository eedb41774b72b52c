//! Going through selected letters, to list or purge them.

use std::collections::HashSet;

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
    let (mut purged, mut cursors) = (0, cursors(registry, selection)?);
    // First, so that a purge which is refused has deleted nothing.
    for cursor in &mut cursors {
        cursor.claim().await?;
    }
    for mut cursor in cursors {
        let (entry, mut positions) = (cursor.entry.clone(), HashSet::new());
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
        if !positions.is_empty()
            && let Err(cause) = forget(registry, &mount.name, positions).await
        {
            let subscription = &*mount.name;
            tracing::warn!(
                subscription,
                "its logs keep their notes of the purged letters: {cause}"
            );
        }
        removed.map_err(|error| match purged {
            0 => error,
            _ => LetterError::Store(format!(
                "{error}; {purged} letters were deleted before that"
            )),
        })?;
    }
    Ok(purged)
}

/// Has the entities' logs forget purged letters, except where another letter has the same position.
async fn forget(
    registry: &Registry,
    subscription: &str,
    mut positions: HashSet<String>,
) -> Result<(), Box<dyn std::error::Error>> {
    let rest = Selection {
        subscription: Some(subscription.to_owned()),
        ..Selection::default()
    };
    let spare = async |_: &MountPlan, letter: StoredLetter| {
        letter
            .position
            .iter()
            .for_each(|it| _ = positions.remove(it));
        Ok(!positions.is_empty())
    };
    visit(registry, &rest, spare).await?;
    let (client, _) = registry.entity_client(subscription).await?;
    Ok(client.forget_letters(&Vec::from_iter(positions)).await?)
}
