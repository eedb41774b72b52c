//! What the notes' topic has for the owners of topics: a lock and a note of progress for each.

use callboard_core::{broker::BrokerFuture, key_hash};

use super::{SubscriptionNotes, ask, table::Key};
use crate::{
    connection::link::Attachment, consumer::progress::ProgressNote, protocol::fault::Fault,
};

fn key(topic: &str) -> Key {
    Key::Progress(key_hash(topic.as_bytes()).get())
}

impl SubscriptionNotes {
    /// An exclusive subscription that is sent nothing, and ends with its connection. It is not on
    /// `topic` itself, so that it outlasts a move of that.
    pub(crate) fn lock(
        &self,
        topic: &str,
    ) -> impl Future<Output = Result<Attachment, Fault>> + use<> {
        let (store, questions) = (self.store.clone(), self.questions.clone());
        let hash = key_hash(topic.as_bytes());
        let name = format!("{}-callboard-owner-{hash:016x}", store.subscription);
        async move {
            if store.partition.borrow().is_none() && store.is_usable() {
                ask(store.clone(), &questions).await;
            }
            let partition = store.partition.borrow().clone();
            let partition = partition.as_ref().unwrap_or(&store.topic);
            let lock = store.connection.take_name(partition, &name).await;
            lock.map_err(|it| it.during(format_args!("subscribe to the notes as {name:?}")))
        }
    }

    pub(crate) fn progress(&self, topic: &str) -> Option<ProgressNote> {
        self.store.table.borrow().progress(key(topic)).cloned()
    }

    pub(crate) fn set_progress(
        &self,
        topic: &str,
        note: Option<ProgressNote>,
    ) -> BrokerFuture<'static, ()> {
        self.store.table.borrow_mut().set_progress(key(topic), note);
        self.store.save(key(topic))
    }
}
