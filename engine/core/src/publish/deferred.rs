//! Messages that are made now, kept somewhere, and sent later, perhaps by another process.

use tokio::sync::oneshot;

use super::{Outgoing, ProduceRequest, ProducerHandle, Publish, PublishError, Publisher, stopped};
use crate::BrokerError;

impl Publish {
    /// The message as it would be sent, once the middleware has seen it.
    pub fn prepare(self) -> Result<Outgoing, PublishError> {
        let Publisher { router, cause } = &self.publisher;
        let prepared = self.draft.and_then(|mut outgoing| {
            router.intercept(&mut outgoing.message, cause.as_deref())?;
            Ok(outgoing)
        });
        prepared.map_err(|cause| PublishError::new(&self.name, cause))
    }
}

impl Publisher {
    /// Refuses a prepared message that its broker could never take.
    pub fn precheck(&self, outgoing: &Outgoing) -> Result<(), BrokerError> {
        let check = &self.brokers()?[outgoing.broker].precheck;
        check.as_ref().map_or(Ok(()), |check| check(outgoing))
    }

    /// Whether the broker of a prepared message carries keys.
    pub fn carries_keys(&self, outgoing: &Outgoing) -> bool {
        (self.brokers()).is_ok_and(|it| it[outgoing.broker].carries_details())
    }

    /// See [`Router::broker_name`](super::Router::broker_name).
    pub fn broker_name(&self, place: usize) -> Result<String, BrokerError> {
        self.router.broker_name(place)
    }

    /// The reverse of [`broker_name`](Self::broker_name).
    pub fn broker_place(&self, name: &str) -> Result<usize, BrokerError> {
        self.router.broker_place(name)
    }

    /// Sends a prepared message, and returns once its broker has confirmed it.
    pub async fn send_prepared(
        &self,
        mut outgoing: Outgoing,
    ) -> Result<super::Receipt, BrokerError> {
        outgoing.is_awaited = true;
        let (confirm, confirmed) = oneshot::channel();
        (self.router).send(outgoing.broker, ProduceRequest::Publish(outgoing, confirm))?;
        confirmed.await.map_err(|_| stopped())?
    }

    /// The same for a message that was kept until now, and is deleted once it is confirmed. Where a
    /// stream stores its subject, that takes the stream's receipt.
    pub async fn send_kept(&self, mut outgoing: Outgoing) -> Result<super::Receipt, BrokerError> {
        if !outgoing.needs_stream {
            let name = outgoing.message.subject.clone();
            outgoing.needs_stream = self.router.is_stored(outgoing.broker, name).await?;
        }
        self.send_prepared(outgoing).await
    }

    fn brokers(&self) -> Result<&[ProducerHandle], BrokerError> {
        Ok(&self.router.connected()?.0)
    }
}
