//! Reading an entity's state, and awaiting its reply, from outside its handler.

use std::time::Duration;

use callboard_core::{BrokerError, Key, Payload, publish::Publish};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{Entities, read_state};
use crate::{
    Error, Message,
    partitions::requests::{ASK_HEADER, ask_mark},
};

pub(super) fn key_bytes(key: impl Key) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    match key.write_key(&mut bytes) {
        true => Ok(bytes),
        false => Err(Error::Entity(BrokerError::invalid("`None` is no key"))),
    }
}

impl Entities {
    /// See [`RunningApp::entity`](crate::RunningApp::entity).
    pub(crate) async fn state<T: DeserializeOwned>(
        &self,
        key: impl Key,
    ) -> Result<Option<T>, Error> {
        let key = key_bytes(key)?;
        let state = self
            .with(async move |client, _| client.state(&key).await)
            .await?;
        let state = state.map(|it| read_state(&it)).transpose();
        state.map_err(|it| {
            Error::Entity(BrokerError::invalid(it).context("its state cannot be read"))
        })
    }

    /// See [`RunningApp::ask`](crate::RunningApp::ask).
    pub(crate) async fn ask<R: Payload>(
        &self,
        message: Publish,
        limit: Duration,
    ) -> Result<R, Error> {
        let (stamp, stamped) = tokio::sync::oneshot::channel();
        let answer = self.with(async move |client, mount| {
            let mut expected = client.expect().await?;
            let _ = stamp.send(format!(
                "{}{:x}",
                ask_mark(&client.layout.name),
                expected.token
            ));
            let answer = (&mut expected.answer)
                .await
                .map_err(BrokerError::unavailable)?;
            let answer = answer
                .map_err(|it| BrokerError::refused(it).context("the message was not applied"))?;
            Ok((answer, mount.codec()))
        });
        // Here and not on the engine's thread, since middleware is users' code.
        let send = async {
            let Ok(stamp) = stamped.await else {
                return Ok(());
            };
            let sent = message.header(ASK_HEADER, stamp).await;
            sent.map(drop)
                .map_err(|it| Error::Entity(BrokerError::new(it.kind, it)))
        };
        let late = |_| {
            let text = format!("no reply within {limit:?}; the message may still be applied");
            Error::Entity(BrokerError::unavailable(text))
        };
        let both = timeout(limit.min(callboard_core::MAX_DELAY), async {
            tokio::try_join!(answer, send)
        });
        let ((answer, codec), ()) = both.await.map_err(late)??;
        let invalid = |cause: String| {
            Error::Entity(BrokerError::invalid(cause).context("the message was applied"))
        };
        // A handler that gives none answers with `()`, or `None`.
        let payload = answer.map_or_else(|| crate::Encode::encode(&Nothing, &codec), Ok);
        let reply = Message::new("", payload.map_err(invalid)?);
        R::decode(&reply, &codec).map_err(|it| invalid(format!("its reply cannot be read: {it}")))
    }
}

struct Nothing;

impl crate::Encode for Nothing {
    fn encode(&self, _codec: &crate::Codec) -> Result<bytes::Bytes, String> {
        #[cfg(feature = "json")]
        return ().encode(_codec);
        #[cfg(not(feature = "json"))]
        Ok(bytes::Bytes::new())
    }
}
