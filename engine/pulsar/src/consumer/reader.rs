//! One topic or partition of a subscription: its session, and the consumer that serves it.

use std::{rc::Rc, time::Duration};

use callboard_core::broker::Concern;
use tokio::time::Instant;

use super::{
    feed::Stranded,
    owner::{Owner, Stage},
    session::Session,
    subscriber::about,
};
use crate::{connection::link::Attachment, protocol::fault::Fault, retention::Expiry};

/// The least time between two commands with acknowledgements. Each costs the broker a write to the
/// cursor, which holds up its dispatching.
const ACK_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Reader {
    /// The full name.
    pub(crate) topic: String,
    /// The topic of its messages, as the source spells it.
    pub(crate) subject: String,
    /// Where its long retries wait.
    pub(crate) retry_topic: Rc<str>,
    pub(crate) session: Session,
    pub(crate) consumer: Option<Attachment>,
    /// Why there is no consumer.
    pub(crate) fault: Option<Fault>,
    /// Attempts to subscribe since a consumer last lasted.
    pub(crate) failures: u32,
    pub(crate) is_subscribing: bool,
    /// Whether the source still stands for it.
    pub(crate) is_wanted: bool,
    /// Whether another replica gets the messages, on Exclusive and Failover. A retry topic's reader
    /// stands by when all readers of its source topic do.
    pub(crate) stands_by: bool,
    /// Whether the broker has said which it is.
    pub(crate) has_notice: bool,
    /// Where [one replica works at a time](super::session::Rules::has_owner).
    pub(crate) owner: Option<Owner>,
    /// Whether an entry has come since the last tick.
    pub(crate) is_busy: bool,
    /// Whether the broker holds messages back until more are acknowledged.
    pub(crate) is_blocked: bool,
    /// Whether the broker has unacknowledged entries that are not here.
    pub(crate) has_backlog: bool,
    pub(crate) stranded: Stranded,
    pub(crate) expiry: Expiry,
    acks_wait_until: Instant,
}

impl Reader {
    pub(crate) fn new(
        topic: String,
        subject: String,
        retry_topic: Rc<str>,
        session: Session,
    ) -> Self {
        Self {
            topic,
            subject,
            retry_topic,
            session,
            consumer: None,
            fault: None,
            failures: 0,
            is_subscribing: false,
            is_wanted: true,
            stands_by: false,
            has_notice: false,
            owner: None,
            is_busy: false,
            is_blocked: false,
            has_backlog: false,
            stranded: Stranded::default(),
            expiry: Expiry::default(),
            acks_wait_until: Instant::now(),
        }
    }

    /// Whether it reads a retry topic.
    pub(crate) fn reads_copies(&self) -> bool {
        self.session.copies_of.is_some()
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.consumer.as_ref().is_some_and(|it| it.end().is_none())
    }

    /// Whether the broker would send this consumer the topic's messages.
    pub(crate) fn is_active(&self) -> bool {
        self.consumer.is_some() && !self.stands_by
    }

    /// Whether it may ask for messages, and take those that come.
    pub(crate) fn may_read(&self) -> bool {
        self.owner
            .as_ref()
            .is_none_or(|it| it.stage == Stage::Working)
    }

    /// Whether an owner has stored all that it can of what is finished.
    pub(crate) fn is_saved(&self) -> bool {
        let Some(owner) = &self.owner else {
            return true;
        };
        let session = &self.session;
        let progress = session.progress.as_ref().filter(|_| self.is_connected());
        let is_stored = progress.is_none_or(|progress| {
            let is_told = !session.has_acks() && session.progress_due.is_none();
            is_told && !progress.is_unsaved() && (progress.is_confirmed() || owner.is_unanswered)
        });
        is_stored && owner.writes == 0 && !owner.is_confirming
    }

    /// When there will be something to send or to save.
    pub(crate) fn flush_due(&self) -> Option<Instant> {
        let acks = (self.session.has_acks() && self.is_connected()).then_some(self.acks_wait_until);
        let save = self.owner.as_ref().and_then(|it| it.save_due);
        [acks, self.session.progress_due, save]
            .into_iter()
            .flatten()
            .min()
    }

    pub(crate) fn flush_if_due(&mut self, now: Instant) {
        if self.session.progress_due.is_some_and(|due| due <= now) {
            self.session.save_progress();
        }
        if self.session.has_requests() || (self.session.has_acks() && self.acks_wait_until <= now) {
            self.acks_wait_until = now + ACK_INTERVAL;
            // Or after a kill, a batch's finished message would run again behind a later one.
            if self.session.is_keyed() {
                self.session.save_progress();
            }
            self.send_commands();
        }
    }

    /// Tells the broker all that is finished. Without a consumer, that waits for the next one.
    pub(crate) fn flush(&mut self) {
        self.session.save_progress();
        self.send_commands();
    }

    fn send_commands(&mut self) {
        let Some(consumer) = &self.consumer else {
            return;
        };
        // The feed may hear of a consumer's end only at its next tick.
        if !self.session.has_acks() || consumer.end().is_none() {
            if let Some(owner) = &mut self.owner {
                owner.is_unanswered &= !self.session.has_acks();
            }
            (self.session).send_commands(consumer.id, |command| consumer.link.send(command));
        }
    }

    /// Lets go of a consumer that has ended, and returns its id.
    pub(crate) fn take_ended(&mut self) -> Option<u64> {
        let fault = self.consumer.as_ref()?.end()?;
        if fault.concern == Concern::Subscription {
            self.session.doubt_progress();
        }
        self.fault = Some(about(&self.topic, fault));
        self.is_blocked = false;
        self.session.detach();
        self.consumer.take().map(|consumer| consumer.id)
    }

    /// Closes the consumer, and says whether the broker has every acknowledgement.
    pub(crate) async fn close(&mut self) -> bool {
        self.take_ended();
        self.flush();
        match self.consumer.as_ref().and_then(Attachment::close) {
            Some(answer) => answer.await.is_ok(),
            None => !self.session.has_acks(),
        }
    }

    /// Closes a consumer that has no delivery out, to leave its messages to other replicas, and
    /// returns its id.
    pub(crate) fn release(&mut self, now: Instant) -> Option<u64> {
        self.flush();
        self.session.release(now);
        self.is_blocked = false;
        self.consumer.take().map(|consumer| consumer.id)
    }
}
