//! The messages that a test gives to its app.

use std::time::Duration;

use bytes::Bytes;

use super::{TestApp, client::Client};
use crate::{BrokerError, Encode, Message, Payload, PublishError, Status, SubscriptionHealth};

impl TestApp {
    /// Publishes `value` on each broker where a mount reads `subject`, in that mount's format.
    ///
    /// # Panics
    /// If `value` cannot be written in that format, or `subject` cannot be published to.
    pub async fn publish(&self, subject: &str, value: &(impl Encode + ?Sized)) {
        let encode = |client: &Client| {
            Ok(Message::new(
                subject,
                value
                    .encode(&client.codec(subject))
                    .map_err(BrokerError::invalid)?,
            ))
        };
        self.send(subject, encode).await;
    }

    /// Publishes bytes as they are.
    pub async fn publish_raw(&self, subject: &str, payload: impl Into<Bytes>) {
        self.publish_message(Message::new(subject, payload)).await;
    }

    /// Publishes a message with headers.
    pub async fn publish_message(&self, message: Message) {
        self.send(&message.subject, |_| Ok(message.clone())).await;
    }

    async fn send(&self, subject: &str, message: impl Fn(&Client) -> Result<Message, BrokerError>) {
        let clients = self.clients();
        let send = async |client: &Client| {
            // Nothing comes to a subscription that is paused or has stopped.
            let is_reader = |it: &SubscriptionHealth| {
                client
                    .find(|plan| *plan.name == it.name && plan.source.reads(subject))
                    .is_some()
                    && !matches!(it.status, Status::Paused | Status::Stopping)
            };
            let received = || {
                let all = self
                    .replicas()
                    .into_iter()
                    .flat_map(|it| it.health().subscriptions);
                let readers = all.filter(is_reader);
                readers.map(|it| it.counts.received).reduce(|a, b| a + b)
            };
            let before = self.environment.is_live().then(received).flatten();
            if !client.send(message(client)?).await?.is_duplicate && before.is_some() {
                self.environment
                    .await_delivery(|| received() != before)
                    .await;
            }
            Ok::<_, BrokerError>(())
        };
        let line = format!("the test published a message on `{subject}`");
        self.environment.record.note(line);
        for client in clients.of(subject) {
            if let Err(error) = self.run(send(client)).await {
                panic!("cannot publish: {error}");
            }
        }
        self.upset().await;
    }

    /// Sends `value` as a request in the format of the mount that reads `subject`, and returns the
    /// answer. Time passes as far as that needs, up to `timeout`.
    pub async fn request<R: Payload>(
        &self,
        subject: &str,
        value: &(impl Encode + ?Sized),
        timeout: Duration,
    ) -> Result<R, PublishError> {
        let clients = self.clients();
        let client = clients.of(subject)[0];
        let codec = client.codec(subject);
        let answer = async {
            let request =
                Message::new(subject, value.encode(&codec).map_err(BrokerError::invalid)?);
            R::decode(&client.request(request, timeout).await?, &codec)
                .map_err(|error| BrokerError::invalid(error).context("its answer cannot be read"))
        };
        let answer = self.run(answer).await;
        answer.map_err(|cause| PublishError::new(subject, cause))
    }
}
