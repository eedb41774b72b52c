//! A consumer or a producer on a link.

use std::sync::Arc;

use pulsar::proto;
use tokio::sync::mpsc;

use super::{Answer, Attached, Link, SendResult, TopicSchemas, new_id};
use crate::protocol::{fault::Fault, frame::command};

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Consumer,
    Producer,
}

/// A consumer or a producer on a link. Dropping it closes it.
pub(crate) struct Attachment {
    pub(crate) link: Arc<Link>,
    pub(crate) id: u64,
    role: Role,
}

impl Attachment {
    /// Make it before the broker is asked, so that one that answers too late is closed as well.
    pub(crate) fn new(link: Arc<Link>, role: Role) -> Self {
        let id = new_id();
        link.shared
            .state
            .lock()
            .attached
            .insert(id, Attached::default());
        Self { link, id, role }
    }

    /// Why it has ended, if it has.
    pub(crate) fn end(&self) -> Option<Fault> {
        self.link.shared.state.lock().end_of(self.id)
    }

    /// Has each of a consumer's entries arrive with the schema that it names.
    pub(crate) fn read_with(&self, schemas: Arc<TopicSchemas>) {
        self.edit(|it| it.schemas = Some(schemas));
    }

    /// What the broker says of a producer's entries, until the producer has ended.
    pub(crate) fn send_results(&self) -> mpsc::UnboundedReceiver<SendResult> {
        let (sender, results) = mpsc::unbounded_channel();
        self.edit(|it| it.results = Some(sender));
        results
    }

    fn edit(&self, edit: impl FnOnce(&mut Attached)) {
        let mut state = self.link.shared.state.lock();
        if state.end.is_none() {
            state.attached.get_mut(&self.id).map(edit);
        }
    }

    /// Sends the frames that `write` appends, unless it has ended.
    pub(crate) fn write<T>(&self, write: impl FnOnce(&mut Vec<u8>) -> T) -> Result<T, Fault> {
        let shared = &self.link.shared;
        let mut state = shared.state.lock();
        if let Some(fault) = state.end_of(self.id) {
            return Err(fault);
        }
        shared.has_output.notify_one();
        Ok(write(&mut state.output))
    }

    /// Closes it. The broker answers once it has acted on everything that was sent before.
    pub(crate) fn close(&self) -> Option<impl Future<Output = Answer> + use<>> {
        let (id, role) = (self.id, self.role);
        let attached = self.link.shared.state.lock().attached.remove(&id);
        let close = move |request_id| match role {
            Role::Consumer => command!(CloseConsumer, close_consumer: proto::CommandCloseConsumer {
                consumer_id: id,
                request_id,
            }),
            Role::Producer => command!(CloseProducer, close_producer: proto::CommandCloseProducer {
                producer_id: id,
                request_id,
            }),
        };
        let has_ended = attached.is_none() && self.link.is_alive();
        (!has_ended).then(|| self.link.request(close))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.close();
    }
}
