//! One topic or partition of a subscription: its session, and the consumer that serves it.

use std::time::Duration;

use callboard_core::broker::Concern;
use tokio::time::Instant;

use super::{
    session::Session,
    subscriber::{about, stats},
};
use crate::{connection::link::Attachment, protocol::fault::Fault};

/// The least time between two lots of acknowledgements. Each command costs the broker a write to
/// the cursor, which holds up its dispatching.
const ACK_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Reader {
    /// The full name.
    pub(crate) topic: String,
    pub(crate) session: Session,
    pub(crate) consumer: Option<Attachment>,
    /// Why there is no consumer.
    pub(crate) fault: Option<Fault>,
    /// Attempts to subscribe since a consumer last lasted.
    pub(crate) failures: u32,
    pub(crate) is_subscribing: bool,
    /// Whether the source still stands for it.
    pub(crate) is_wanted: bool,
    /// Whether an entry has come since the last tick.
    pub(crate) is_busy: bool,
    /// Whether the broker holds messages back until more are acknowledged.
    pub(crate) is_blocked: bool,
    acks_wait_until: Instant,
}

impl Reader {
    pub(crate) fn new(topic: String, session: Session) -> Self {
        Self {
            topic,
            session,
            consumer: None,
            fault: None,
            failures: 0,
            is_subscribing: false,
            is_wanted: true,
            is_busy: false,
            is_blocked: false,
            acks_wait_until: Instant::now(),
        }
    }

    /// When [`speak_if_due`](Self::speak_if_due) will have something to say.
    pub(crate) fn speech_due(&self) -> Option<Instant> {
        let acks = self.session.has_acks().then_some(self.acks_wait_until);
        let acks = acks.filter(|_| self.consumer.as_ref().is_some_and(|it| it.end().is_none()));
        acks.into_iter().chain(self.session.progress_due).min()
    }

    pub(crate) fn speak_if_due(&mut self, now: Instant) {
        if self.session.progress_due.is_some_and(|due| due <= now) {
            self.session.save_progress();
        }
        if self.session.has_requests() || (self.session.has_acks() && self.acks_wait_until <= now) {
            self.acks_wait_until = now + ACK_INTERVAL;
            self.speak();
        }
    }

    /// Sends what the session has to say. Without a consumer, that waits for the next one.
    pub(crate) fn speak(&mut self) {
        let Some(consumer) = &self.consumer else {
            return;
        };
        // The feed may hear of a consumer's end only at its next tick.
        if !self.session.has_acks() || consumer.end().is_none() {
            (self.session).speak(consumer.id, |command| consumer.link.send(command));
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
        self.session.save_progress();
        self.take_ended();
        self.speak();
        match self.consumer.as_ref().and_then(Attachment::close) {
            Some(answer) => answer.await.is_ok(),
            None => !self.session.has_acks(),
        }
    }

    /// Closes the consumer for a pause, if no call would be repeated for it, and returns its id.
    pub(crate) fn let_go(&mut self, now: Instant) -> Option<u64> {
        if self.consumer.as_ref()?.end().is_some() || self.session.has_deliveries_out() {
            return None;
        }
        self.session.save_progress();
        self.speak();
        self.session.release(now);
        self.is_blocked = false;
        self.consumer.take().map(|consumer| consumer.id)
    }

    /// Asks the broker whether it [is blocked](Self::is_blocked), which it never says unasked.
    pub(crate) fn ask_if_blocked(&self) -> Option<impl Future<Output = bool> + use<>> {
        let stats = stats(self.consumer.as_ref()?);
        Some(async {
            stats
                .await
                .is_some_and(|it| it.blocked_consumer_on_unacked_msgs())
        })
    }
}
