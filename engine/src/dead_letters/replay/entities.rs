//! Replaying an entity's letters, which only its owner can run.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::time::{Instant, sleep_until};

use super::run::Run;
use crate::{
    Cause, LetterError, StoredLetter,
    dead_letters::cursor::Cursor,
    mount::MountPlan,
    partitions::requests::{ASK_HEADER, ENTITY_HEADER, Letter},
};

const PATIENCE: Duration = Duration::from_secs(30);
const KILLS_OWNER: &str = "it has killed its process, and would run in the replica that owns its \
    entity; to replay it, select it by its id or its cause";

impl Run<'_> {
    /// One at a time, so that a key's letters run in their order.
    pub(super) async fn through_owners(&self, cursor: &mut Cursor<'_>) -> Result<(), LetterError> {
        let store = |cause: callboard_core::BrokerError| LetterError::Store(cause.to_string());
        let name = cursor.entry.placed.mount.name.clone();
        let (client, mount) = self.registry.entity_client(&name).await.map_err(store)?;
        let pause =
            (self.options.rate).map_or(Duration::ZERO, |it| Duration::from_secs(1) / it.get());
        let is_named = cursor.selection.cause.is_some() || cursor.selection.id.is_some();
        let mut next = Instant::now();
        while let Some((place, mut letter)) = cursor.next().await? {
            if next > Instant::now() {
                sleep_until(next).await;
            }
            self.may_go_on()?;
            next = Instant::now() + pause;
            let mut result = match letter.cause == Cause::KilledProcess.to_string() && !is_named {
                true => Err(KILLS_OWNER.to_owned()),
                false => self.entity_of(&mount, &letter).await,
            };
            letter.message.headers.remove(ASK_HEADER);
            if let Ok(key) = result.clone() {
                for _ in 0..self.options.attempts.map_or(1, |it| it.get()) {
                    let position = letter.position.clone().unwrap_or_default();
                    let message = (&letter.message).into();
                    let ran = client
                        .replay(&key, Letter { position, message }, PATIENCE)
                        .await;
                    result = ran
                        .map_err(|it| store(it.context(&letter.id)))?
                        .map(|()| Vec::new());
                    if result.is_ok() {
                        break;
                    }
                }
            }
            if result.is_ok() {
                cursor.remove(&place).await?;
            }
            self.note(letter.id, result.map(drop));
        }
        Ok(())
    }

    async fn entity_of(&self, mount: &MountPlan, letter: &StoredLetter) -> Result<Vec<u8>, String> {
        letter.defect().map_or(Ok(()), Err)?;
        if let Some(key) = letter.message.headers.get_str(ENTITY_HEADER) {
            return BASE64_STANDARD
                .decode(key)
                .map_err(|_| "its entity's key cannot be read".into());
        }
        let (key, codec, message) = (
            mount.settings.key.clone(),
            mount.codec(),
            letter.message.clone(),
        );
        let find = move || {
            let mut bytes = Vec::new();
            let hash = key.map_or(Ok(None), |it| it.find(&message, &codec, &mut bytes))?;
            hash.map(|_| bytes)
                .ok_or_else(|| "it has no key, and so names no entity".to_owned())
        };
        // A key function is users' code, which never runs on the engine's thread.
        match self.registry.is_virtual {
            true => find(),
            false => tokio::task::spawn_blocking(find)
                .await
                .map_err(|it| it.to_string())?,
        }
    }
}
