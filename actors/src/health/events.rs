//! What the supervisor sees, as a stream.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::SystemTime,
};

use callboard_core::Cause;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tokio::sync::broadcast::{self, error::RecvError};

const KEPT: usize = 1024;

/// Something that happened to a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The subscription's name. Empty for [`EventKind::Missed`].
    pub subscription: Arc<str>,
    /// What happened.
    pub kind: EventKind,
    /// When.
    pub time: SystemTime,
}

/// What happened to a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// It began to take messages.
    Started,
    /// A call panicked or timed out.
    Crashed {
        /// The panic's text, or the time limit.
        cause: String,
        /// Which message it was handling.
        message: String,
    },
    /// One of its actors died and was replaced.
    Restarted {
        /// `"consumer"` or `"timer"`.
        actor: &'static str,
    },
    /// It lost its broker.
    Disconnected {
        /// As health gives it.
        cause: String,
    },
    /// Something else went wrong, which health now shows.
    Troubled {
        /// As health gives it.
        cause: String,
    },
    /// A disconnection or another trouble is over.
    Recovered {
        /// What had been wrong.
        cause: String,
    },
    /// A dead letter was stored.
    DeadLettered {
        /// Why the message was given up on.
        cause: Cause,
        /// Which message it was.
        message: String,
    },
    /// It has shut down.
    Stopped,
    /// The reader fell behind, and this many events were skipped.
    Missed(u64),
}

/// An app's last 1,024 events and then each new one. It ends when the app has stopped.
pub struct Events(BoxStream<'static, Event>);

impl Events {
    /// The next event.
    pub async fn recv(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

pub(crate) struct EventLog(Mutex<Log>);

struct Log {
    recent: VecDeque<Event>,
    live: Option<broadcast::Sender<Event>>,
}

impl EventLog {
    pub(crate) fn new() -> Self {
        let live = Some(broadcast::Sender::new(KEPT));
        Self(Mutex::new(Log {
            recent: VecDeque::new(),
            live,
        }))
    }

    pub(crate) fn announce(&self, subscription: Arc<str>, kind: EventKind) {
        let event = Event {
            subscription,
            kind,
            time: callboard_core::now(),
        };
        let mut log = self.0.lock();
        if let Some(live) = &log.live {
            // It fails only when nobody listens.
            let _ = live.send(event.clone());
        }
        if log.recent.len() == KEPT {
            log.recent.pop_front();
        }
        log.recent.push_back(event);
    }

    pub(crate) fn close(&self) {
        self.0.lock().live = None;
    }

    pub(crate) fn follow(&self) -> Events {
        let log = self.0.lock();
        let live = log.live.as_ref().map(broadcast::Sender::subscribe);
        let live = stream::unfold(live, async |mut live| {
            let event = match live.as_mut()?.recv().await {
                Ok(event) => event,
                Err(RecvError::Lagged(count)) => Event {
                    subscription: "".into(),
                    kind: EventKind::Missed(count),
                    time: callboard_core::now(),
                },
                Err(RecvError::Closed) => return None,
            };
            Some((event, live))
        });
        Events(stream::iter(log.recent.clone()).chain(live).fuse().boxed())
    }
}
