//! What the workers of one consumer share.

use std::sync::Arc;

use callboard_core::{
    HandlerOutcome, Message, Outcome, broker::Instruction, one_line, settle::UNAVAILABLE_PAUSE,
};
use tokio::time::{Instant, timeout};

use super::slice::TimeSlice;
use crate::{
    mailbox::{Activity, Call, CallId, CallResult, Mailbox, UserCode, reached},
    subscription::{Subscription, hand_back},
};

/// The part of a worker that does not depend on the handler's types.
pub struct WorkerContext {
    pub(super) subscription: Arc<Subscription>,
    /// The consumer's number at the mailbox.
    pub(super) consumer: usize,
    pub(super) activity: Arc<Activity>,
    pub(super) slice: TimeSlice,
}

impl WorkerContext {
    pub(crate) fn new(
        subscription: Arc<Subscription>,
        consumer: usize,
        activity: Arc<Activity>,
    ) -> Self {
        Self {
            slice: TimeSlice::new(subscription.linger()),
            subscription,
            consumer,
            activity,
        }
    }

    /// Notes that this call is about to be polled. Says whether it may be.
    #[inline]
    pub(super) fn enter(&self, call: &Call) -> bool {
        self.activity.enter(UserCode::Call(call.id().serial));
        !self.is_cancelled(call)
    }

    #[inline]
    pub(super) fn is_cancelled(&self, call: &Call) -> bool {
        self.activity.is_replaced() && self.is_void(call.id())
    }

    #[cold]
    fn is_void(&self, id: CallId) -> bool {
        !self.subscription.mailbox.with(|it| it.is_valid(id))
    }

    /// If `outcome` is a timeout, moves `since` on by the time that others blocked the call's
    /// thread. Says whether the call goes on.
    #[inline]
    pub(super) fn extend(
        &self,
        call: &Call,
        outcome: &HandlerOutcome,
        since: &mut Instant,
    ) -> bool {
        if !matches!(outcome.outcomes(), [Outcome::TimedOut(_)]) {
            return false;
        }
        let more = self
            .subscription
            .mailbox
            .with(|it| it.grant_time(call.id()));
        *since += more;
        !more.is_zero()
    }

    /// Waits after [`Outcome::Unavailable`]. Says whether the call is to be made again.
    pub(super) async fn pause(&self, call: &Call, cause: &str) -> bool {
        let Subscription { info, monitor, .. } = &*self.subscription;
        if monitor.may_log() {
            tracing::warn!(
                subscription = &*info.name,
                "a call waits: {}",
                one_line(cause, 512)
            );
        }
        let mut stopping = info.stopping.clone();
        let is_stopping = timeout(UNAVAILABLE_PAUSE, stopping.wait_for(|it| *it))
            .await
            .is_ok();
        !is_stopping && (self.subscription.mailbox).with(|it| it.repeat(call.id(), Instant::now()))
    }

    /// Ends `call` and makes it the next one, leaving `result` empty for that. Says whether there is one.
    #[inline]
    pub(super) fn finish(&self, call: &mut Call, result: &mut CallResult) -> bool {
        self.slice.count(call.deliveries().len());
        if let Some(handled) = &self.subscription.dedupe
            && !self.is_cancelled(call)
        {
            let deliveries = reached(call.deliveries(), &result.early).enumerate();
            let done = deliveries.filter(|(index, _)| *result.outcome.of(*index) == Outcome::Ack);
            done.for_each(|(_, delivery)| handled.lock().end(&delivery.message, true));
        }
        // A handler that never waits would otherwise never give the thread back.
        let goes_on = result.since.is_some() || !self.slice.is_over();
        let has_next = self.subscription.mailbox.finish(call, result, goes_on);
        result.since = None;
        has_next
    }

    /// Runs the mount's key function, which may be users' code.
    pub(super) fn find_keys(&self, messages: &[Arc<Message>]) {
        let Subscription {
            settings,
            codec,
            mailbox,
            feed,
            ..
        } = &*self.subscription;
        let (mut keys, mut bytes) = (Vec::with_capacity(messages.len()), Vec::new());
        for message in messages.iter().take_while(|_| !self.activity.is_replaced()) {
            self.activity.enter(UserCode::key_of(message));
            let found = settings
                .key
                .as_ref()
                .map(|it| it.find(message, codec, &mut bytes));
            keys.push(found.unwrap_or(Ok(None)));
        }
        self.activity.leave();
        if mailbox.set_keys(self.consumer, messages, keys) {
            feed.instruct(Instruction::Recheck);
        }
        if self.subscription.is_stopping() {
            hand_back(
                &self.subscription,
                mailbox.with(Mailbox::take_behind_retries),
            );
        }
    }
}
