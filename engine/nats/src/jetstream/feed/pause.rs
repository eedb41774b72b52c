//! Leaving a paused subscription's messages to other replicas, and going on in order after it.

use std::time::Duration;

use callboard_core::broker::{Delivery, Dispatcher};
use futures_util::FutureExt;
use tokio::time::timeout;

use super::{Response, StreamFeed};
use crate::jetstream::settlements::ack_subject;

/// A consumer that does not answer by then has no leader, or this user may not hear it.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// What is known of the messages that a pause handed back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HandBacks {
    Confirmed,
    Unconfirmed,
    Asked,
}

impl StreamFeed {
    pub(super) async fn let_go(&mut self, dispatcher: &mut Dispatcher, batch: &mut Vec<Delivery>) {
        if self.pulls.is_open() {
            if self.pulls.owed() > 0 {
                // They are on their way to this inbox, and would wait out their leases.
                return;
            }
            self.drop_pulls(dispatcher, batch).await;
        }
        dispatcher.intake().hand_back_queue(false);
        self.hand_backs = HandBacks::Unconfirmed;
        self.make_way(dispatcher).await;
    }

    /// A pull cannot be called off, but the server drops one that nothing listens to.
    pub(super) async fn drop_pulls(
        &mut self,
        dispatcher: &mut Dispatcher,
        batch: &mut Vec<Delivery>,
    ) {
        self.link.quiesce([&mut self.inbox]).await;
        self.receive(None, dispatcher, batch);
        let old = self.pulls.subscription();
        self.pulls.move_to(self.link.client.new_inbox());
        self.link.resubscribed(&old, self.pulls.subscription());
        // It fails only on a closed client.
        if let Ok(inbox) = self.link.client.subscribe(self.pulls.subscription()).await {
            self.inbox = inbox;
        }
    }

    /// Sends all settlements. The future that it returns ends once the server has processed them.
    pub(super) async fn flushed(&mut self) -> impl Future<Output = ()> + use<> {
        let outgoing = self.settlements.take_all();
        self.send(outgoing).await;
        // The renewal of a message that does not exist is answered from the same queue.
        let subject = ack_subject(&self.settlements.prefix, 1 << 59);
        let link = self.link.clone();
        let answer = timeout(ANSWER_TIME, async move {
            let mut inbox = link.answers.inbox().await.ok()?;
            let reply = inbox.reply_subject(0);
            let sent = link
                .client
                .publish_with_reply(subject, reply, "+WPI".into());
            sent.await.ok()?;
            inbox.arrivals.recv().await
        });
        answer.map(drop)
    }

    /// Whether the server has processed them; if not, this asks it to say so. It queues NAKs apart
    /// from pulls, so a pull right behind one would bring later messages first.
    pub(super) async fn confirm_hand_backs(&mut self, dispatcher: &Dispatcher) -> bool {
        // The last of them may be among the instructions.
        if self.hand_backs == HandBacks::Unconfirmed && !dispatcher.has_instructions() {
            self.hand_backs = HandBacks::Asked;
            let flushed = self.flushed().await;
            self.request(flushed.map(|()| Response::HandedBack));
        }
        self.hand_backs == HandBacks::Confirmed
    }

    pub(super) fn handed_back(&mut self) {
        // Another pause may have begun since.
        if self.hand_backs == HandBacks::Asked {
            self.hand_backs = HandBacks::Confirmed;
        }
    }
}
