//! The test's own way to the app's brokers, and which broker and format a subject belongs to.

use std::{sync::Arc, time::Duration};

use callboard_core::{
    BrokerError, MAX_DELAY,
    publish::{Outgoing, ProduceRequest, stopped},
};
use tokio::sync::{mpsc, oneshot};

use super::broker::Shared;
use crate::{
    Codec, Message, Receipt,
    mount::{MountPlan, registry::Entries},
};

/// One for each of the app's brokers, in its own order.
pub(super) struct Clients(pub(super) Vec<Client>);

pub(super) struct Client {
    /// The same for two clients of one broker.
    pub(super) address: String,
    pub(super) shared: Arc<Shared>,
    /// The subscriptions of the whole app.
    pub(super) entries: Entries,
    pub(super) codec: Codec,
    pub(super) requests: mpsc::UnboundedSender<ProduceRequest>,
}

impl Clients {
    /// One for each broker on which the app reads `subject`, or else the first.
    pub(super) fn of(&self, subject: &str) -> Vec<&Client> {
        let mut clients: Vec<&Client> = Vec::new();
        for client in &self.0 {
            let is_new = clients.iter().all(|known| known.address != client.address);
            if is_new && client.find(|it| it.source.reads(subject)).is_some() {
                clients.push(client);
            }
        }
        if clients.is_empty() {
            clients.push(&self.0[0]);
        }
        clients
    }
}

impl Client {
    /// The format of the first mount on this broker that `is_wanted`.
    pub(super) fn find(&self, is_wanted: impl Fn(&MountPlan) -> bool) -> Option<Codec> {
        let entries = self.entries.lock();
        let mut mounts = entries.iter().map(|it| &it.placed);
        let found = mounts.find(|it| it.broker == self.shared.place && is_wanted(&it.mount));
        found.map(|it| it.mount.codec())
    }

    /// The format of the mount that reads `subject`, or that replies there, or else the broker's.
    pub(super) fn codec(&self, subject: &str) -> Codec {
        let replies_there =
            |it: &MountPlan| it.reply_to.as_ref().is_some_and(|to| to.name() == subject);
        (self.find(|it| it.source.reads(subject)))
            .or_else(|| self.find(replies_there))
            .unwrap_or_else(|| self.codec.clone())
    }

    pub(super) async fn send(&self, message: Message) -> Result<Receipt, BrokerError> {
        let streams_it =
            |it: &MountPlan| it.source.stream().is_some() && it.source.reads(&message.subject);
        let outgoing = Outgoing {
            broker: self.shared.place,
            needs_stream: self.find(streams_it).is_some(),
            message,
            is_awaited: true,
            is_reply: false,
            delay: None,
        };
        self.shared.declared.check_outgoing(&outgoing)?;
        let (confirm, confirmed) = oneshot::channel();
        let _ = self
            .requests
            .send(ProduceRequest::Publish(outgoing, confirm));
        confirmed.await.map_err(|_| stopped())?
    }

    pub(super) async fn request(
        &self,
        request: Message,
        timeout: Duration,
    ) -> Result<Message, BrokerError> {
        let (answer, answered) = oneshot::channel();
        let _ = (self.requests).send(ProduceRequest::Request(
            request,
            timeout.min(MAX_DELAY),
            answer,
        ));
        answered.await.map_err(|_| stopped())?
    }
}
