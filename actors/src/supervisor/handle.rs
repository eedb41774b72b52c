//! The supervisor's handle on one consumer.

use std::{rc::Rc, sync::Arc, time::Duration};

use actix::Addr;
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::Instant,
};

use super::threads::Thread;
use crate::{
    consumer::{Consumer, Ping},
    mailbox::Activity,
};

pub(super) struct ConsumerHandle {
    pub(super) address: Addr<Consumer>,
    /// `None` if it runs on the supervisor's, or has given its own up.
    pub(super) thread: Option<Rc<Thread>>,
    pub(super) activity: Arc<Activity>,
    /// It takes no more calls, and its end is no death.
    pub(super) is_closed: bool,
    /// Since when it has not been needed.
    pub(super) idle_since: Option<Instant>,
    ping: Option<(Instant, oneshot::Receiver<()>)>,
}

impl ConsumerHandle {
    pub(super) fn new(
        address: Addr<Consumer>,
        thread: Option<Rc<Thread>>,
        activity: Arc<Activity>,
    ) -> Self {
        Self {
            address,
            thread,
            activity,
            is_closed: false,
            idle_since: None,
            ping: None,
        }
    }

    pub(super) fn is_on(&self, thread: &Thread) -> bool {
        self.thread.as_ref().is_some_and(|it| it.id == thread.id)
    }

    /// Sends a ping, unless one is unanswered.
    pub(super) fn ping(&mut self, now: Instant) {
        if self.ping.is_none() && !self.is_closed {
            let (question, answer) = oneshot::channel();
            self.address.do_send(Ping(question));
            self.ping = Some((now, answer));
        }
    }

    /// How long it has left a ping unanswered, if it has.
    pub(super) fn silence(&mut self, now: Instant) -> Option<Duration> {
        (self.ping)
            .take_if(|(_, answer)| self.is_closed || answer.try_recv() != Err(TryRecvError::Empty));
        self.ping.as_ref().map(|(sent_at, _)| now - *sent_at)
    }
}
