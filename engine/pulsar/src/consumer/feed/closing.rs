//! Leaving messages to other replicas: during a pause, on standby, and at shutdown.
//!
//! Closing a consumer gives back all that it has not acknowledged, and counts no attempt. The retries
//! among that would begin afresh, so they first move to the retry topic.

use std::time::Duration;

use callboard_core::broker::Dispatcher;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};

use super::{PulsarFeed, TICK};
use crate::consumer::session::session_in;

/// How long closing may take. It does so only if the broker is there and slow.
pub(crate) const CLOSING_TIME: Duration = Duration::from_secs(10);
/// The part of that which is kept for the last acknowledgements.
const LAST_ACKS: Duration = Duration::from_millis(1500);

/// The part in which the rest of a chunked message may come.
const LAST_CHUNKS: Duration = Duration::from_secs(3);

impl PulsarFeed {
    pub(super) fn leave_to_others(&mut self, dispatcher: &Dispatcher, now: Instant) {
        let is_paused = dispatcher.is_paused();
        if is_paused {
            dispatcher.intake().hand_back_queue(true);
        }
        // Calls that end soon are worth waiting for, since closing counts no attempt.
        let has_waited = is_paused && now - *self.paused_at.get_or_insert(now) >= TICK;
        let stays = self.stays_while_paused();
        for (number, reader) in self.readers.iter_mut().filter(|(_, it)| it.owner.is_none()) {
            let is_idle = || stays && reader.session.is_empty() && !reader.session.has_permits();
            if !(is_paused || (reader.stands_by && reader.reads_copies())) || is_idle() {
                continue;
            }
            let is_half_way = stays && reader.session.expects_chunk();
            if reader.is_connected() && !reader.session.has_deliveries_out() && !is_half_way {
                reader.session.move_all(now);
                if (reader.session.leaving() == 0
                    || self.retry_topics.is_failing(&reader.retry_topic, now))
                    && let Some(id) = reader.release(now)
                {
                    self.by_consumer.remove(&id);
                    (dispatcher.intake()).forget_retries(&|_, it| session_in(it) == number);
                }
            } else if has_waited && self.rules.broker_redelivers && self.redeliveries_are_free {
                reader.session.redeliver_handed_back(now);
            }
        }
    }

    /// Takes no more messages, and begins to move retries while the last calls run.
    pub(super) fn stop(&mut self, dispatcher: &mut Dispatcher) {
        self.is_stopping = true;
        if let Some(notes) = &mut self.notes {
            dispatcher.deliver(notes.stop());
        }
        self.move_all();
    }

    fn move_all(&mut self) {
        let now = Instant::now();
        // Without a consumer the source could not be acknowledged, and would run beside its copy.
        let connected = self.readers.iter_mut().filter(|(_, it)| it.is_connected());
        connected.for_each(|(_, reader)| reader.session.move_all(now));
    }

    pub(super) async fn close(mut self) {
        let began = Instant::now();
        let _ = timeout(LAST_CHUNKS, self.finish_chunks()).await;
        // The answers come after entries that nobody wants now.
        self.arrivals.close();
        // A replica that stands by has no consumer, and no outage either.
        if self
            .readers
            .iter()
            .any(|(_, it)| it.is_connected() || it.fault.as_ref().is_some_and(|it| !it.is_away))
            || self.paused_at.is_some()
        {
            let _ = timeout_at(began + CLOSING_TIME - LAST_ACKS, self.save_retries()).await;
        }
        let unsaved = self.sum(|reader| reader.session.leaving());
        let closings = join_all(self.readers.iter_mut().map(|(_, reader)| reader.close()));
        let closed = timeout(LAST_ACKS, closings).await;
        let source = &self.subscriber.source;
        if closed.ok().is_none_or(|it| it.contains(&false)) {
            tracing::warn!(
                "the broker did not confirm the last acks of {source}; those messages may run again"
            );
        }
        if unsaved > 0 {
            let cause = self.retry_topics.cause(|_| true, Instant::now());
            let cause = cause
                .as_deref()
                .unwrap_or("the broker did not store them in time");
            tracing::warn!("{unsaved} retries of {source} lose their delays and attempts: {cause}");
        }
    }

    async fn save_retries(&mut self) {
        // What is finished must not wait for the rest.
        self.readers
            .iter_mut()
            .for_each(|(_, reader)| reader.flush());
        while let Some(notes) = &mut self.notes
            && let Some(settlement) = notes.next_last().await
        {
            self.settle([settlement]);
        }
        self.move_all();
        loop {
            let now = Instant::now();
            self.flush(now);
            if self.moving(now).next().is_none() && !self.retry_topics.has_copies_in_flight() {
                break;
            }
            let Some(events) = self.retry_topics.next().await else {
                break;
            };
            self.take_moves(events);
        }
        self.save_all().await;
        if let Some(notes) = &mut self.notes {
            notes.close().await;
        }
    }
}
