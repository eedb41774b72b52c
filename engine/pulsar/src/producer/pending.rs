//! A message on its way, and the caller that waits for it.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::AcqRel},
    },
    time::Duration,
};

use callboard_core::{BrokerError, MAX_DELAY, Message, Schema, since_epoch};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use crate::{connection::link::abandoned, protocol::outgoing::member_size};

/// What a message is, which decides how long it waits for the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// It waits for as long as it takes, since failing would run its input again.
    Reply,
    /// It waits out back-pressure and a short outage.
    Publish,
    /// A letter, a retry or a note. Its sender has other things to store, and tells health.
    Internal,
}

/// The place of each message that failed, and why.
pub(super) type Failures = Vec<(usize, BrokerError)>;

/// Waits for several messages.
pub(super) struct Caller {
    pub(super) kind: Kind,
    pub(super) since: Instant,
    left: AtomicUsize,
    answer: Mutex<(Failures, Option<oneshot::Sender<Failures>>)>,
}

pub(super) struct Pending {
    pub(super) message: Message,
    /// In milliseconds since the Unix epoch.
    pub(super) deliver_at: Option<i64>,
    /// What it takes in a batch.
    pub(super) size: usize,
    pub(super) caller: Arc<Caller>,
    pub(super) place: usize,
}

impl Caller {
    /// The future is ready once `count` messages have finished.
    pub(super) fn new(
        kind: Kind,
        count: usize,
    ) -> (Arc<Self>, impl Future<Output = Failures> + use<>) {
        let (answer, answered) = oneshot::channel();
        let caller = Self {
            kind,
            since: Instant::now(),
            left: count.into(),
            answer: Mutex::new((Vec::new(), (count > 0).then_some(answer))),
        };
        let all_failed = move |_| (0..count).map(|it| (it, abandoned().into())).collect();
        (Arc::new(caller), async move {
            answered.await.unwrap_or_else(all_failed)
        })
    }

    pub(super) fn has_left(&self) -> bool {
        (self.answer.lock().1.as_ref()).is_none_or(oneshot::Sender::is_closed)
    }
}

impl Pending {
    pub(super) fn new(
        caller: &Arc<Caller>,
        place: usize,
        message: Message,
        delay: Option<Duration>,
    ) -> Self {
        Self {
            size: member_size(&message),
            message,
            deliver_at: delay.map(|it| (since_epoch() + it.min(MAX_DELAY)).as_millis() as i64),
            caller: caller.clone(),
            place,
        }
    }

    pub(super) fn schema(&self) -> Option<&Schema> {
        self.message.details.as_ref()?.schema.as_ref()
    }

    pub(super) fn fail(self, error: BrokerError) {
        self.caller.answer.lock().0.push((self.place, error));
        self.finish();
    }

    pub(super) fn finish(self) {
        if self.caller.left.fetch_sub(1, AcqRel) == 1
            && let (failures, Some(answer)) = mem::take(&mut *self.caller.answer.lock())
        {
            let _ = answer.send(failures);
        }
    }
}
