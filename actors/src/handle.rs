//! The supervisor's handle on one consumer.

use std::{rc::Rc, sync::Arc, time::Duration};

use actix::Addr;
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::Instant,
};

use crate::{
    activity::Activity,
    consumer::{Consumer, Ping},
    threads::Thread,
};

pub(crate) struct ConsumerHandle {
    pub(crate) address: Addr<Consumer>,
    /// `None` if it runs on the supervisor's, or has given its own up.
    pub(crate) thread: Option<Rc<Thread>>,
    pub(crate) activity: Arc<Activity>,
    /// It takes no more calls, and its end is no death.
    pub(crate) is_closed: bool,
    /// Since when it has not been needed.
    pub(crate) idle_since: Option<Instant>,
    ping: Option<(Instant, oneshot::Receiver<()>)>,
}

impl ConsumerHandle {
    pub(crate) fn new(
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

    pub(crate) fn is_on(&self, thread: &Thread) -> bool {
        self.thread.as_ref().is_some_and(|it| it.id == thread.id)
    }

    /// Sends a ping, unless one is unanswered.
    pub(crate) fn ping(&mut self, now: Instant) {
        if self.ping.is_none() && !self.is_closed {
            let (question, answer) = oneshot::channel();
            self.address.do_send(Ping(question));
            self.ping = Some((now, answer));
        }
    }

    /// How long it has left a ping unanswered, if it has.
    pub(crate) fn silence(&mut self, now: Instant) -> Option<Duration> {
        (self.ping)
            .take_if(|(_, answer)| self.is_closed || answer.try_recv() != Err(TryRecvError::Empty));
        self.ping.as_ref().map(|(sent_at, _)| now - *sent_at)
    }
}
