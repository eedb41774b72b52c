//! What an account's limits say of a stream that is yet to be made.

use serde_json::Value;

use super::api::{Api, limit};
use crate::{Storage, StreamSettings};

pub(crate) struct Account<'a> {
    api: &'a Api,
    /// `Null` if this user may not see it.
    info: Value,
}

impl<'a> Account<'a> {
    pub(crate) async fn of(api: &'a Api) -> Self {
        let info = api.call("INFO", &Value::Null).await.unwrap_or_default();
        Self { api, info }
    }

    pub(crate) fn limit(&self, name: &str) -> Option<u64> {
        limit(&self.info["limits"], name)
    }

    /// Why the stream could not be made, as far as that shows without trying.
    pub(crate) async fn refuses_stream(
        &self,
        name: &str,
        subjects: &[&str],
        settings: &StreamSettings,
    ) -> Option<String> {
        if self.api.link.is_own
            && let Err(cause) = self.api.permits(&format!("STREAM.CREATE.{name}")).await
        {
            return Some(cause.to_string());
        }
        for subject in subjects {
            if let Ok(Some(other)) = self.api.stream_of(subject).await {
                return Some(format!("stream {other:?} stores {subject:?} already"));
            }
        }
        if let Some(most) = self
            .limit("max_streams")
            .filter(|it| self.info["streams"].as_u64() >= Some(*it))
        {
            return Some(format!(
                "the account has all the {most} streams that it may have"
            ));
        }
        if !self.api.link.has_peers.get() && settings.replicas > Some(1) {
            return Some("replicas need a cluster, and this server is alone".to_owned());
        }
        let kinds = [(Storage::File, "storage"), (Storage::Memory, "memory")];
        let mut kinds = kinds
            .into_iter()
            .filter(|(it, _)| settings.storage.is_none_or(|own| own == *it));
        let has_room = kinds.any(|(_, kind)| self.has_room(kind, settings.max_bytes.unwrap_or(1)));
        (!has_room).then(|| "the account's storage limits leave no room for it".to_owned())
    }

    fn has_room(&self, kind: &str, bytes: u64) -> bool {
        let number = |value: &Value| value.as_u64();
        // An account with a limit for each number of replicas has zeros here.
        let most = number(&self.info["limits"][format!("max_{kind}")])
            .filter(|_| self.info["tiers"].is_null());
        let reserved = number(&self.info[format!("reserved_{kind}")]).unwrap_or(0);
        most.is_none_or(|most| bytes <= most.saturating_sub(reserved))
            && self
                .limit(&format!("{kind}_max_stream_bytes"))
                .is_none_or(|most| bytes <= most)
    }
}
