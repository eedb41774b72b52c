//! Publishes delayed messages when they fall due.
//!
//! One that comes sooner is sent back with the rest of its delay, so the server keeps the timers,
//! and a replica that dies has next to nothing in hand.

use std::{rc::Rc, sync::Arc, time::Duration};

use async_nats::{StatusCode, Subject, Subscriber};
use bytes::Bytes;
use callboard_core::{
    BrokerError, Position, after,
    publish::{Outgoing, Producer},
    since_epoch, until,
};
use futures_util::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::{
    held,
    stream::DelayStream,
    troubles::{Trouble, Troubles},
};
use crate::{
    connection::{
        api::{ApiError, CONSUMER_NOT_FOUND, STREAM_NOT_FOUND, limit},
        streams::nanos,
        wire::{Reader, for_each_arrived},
    },
    jetstream::leases::Stamp,
    publish::NatsProducer,
};

/// How often it looks for a stream that another replica may have made.
const INTERVAL: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(1);
const BATCH: usize = 512;
const MAX_BYTES: usize = 4 << 20;
const EXPIRY: Duration = Duration::from_secs(2);
/// Batches that wait for their receipts. One whose stream has no leader must not hold up the rest.
const MAX_BATCHES: usize = 16;
/// Each delayed NAK puts off the server's one timer, so they leave together.
const GATHER: Duration = Duration::from_millis(100);

/// A message in hand.
struct Taken {
    ack: Subject,
    sequence: u64,
    /// By the server's clock, since the Unix epoch.
    due: Duration,
}

type Published = Vec<(Taken, Result<(), BrokerError>)>;

pub(super) struct Relay {
    stream: Rc<DelayStream>,
    producer: Rc<NatsProducer>,
    is_stopping: watch::Receiver<bool>,
    /// An instant, and a time that the server's clock had reached by then. Delays count from that
    /// clock's stamps, so a replica's own cannot make them early.
    clock: (Instant, Duration),
    publishing: FuturesUnordered<LocalBoxFuture<'static, Published>>,
    /// What goes back, and when it is to come again.
    early: Vec<(Subject, Instant)>,
    gathered_at: Option<Instant>,
    troubles: Troubles,
}

impl Relay {
    pub(super) fn new(
        stream: Rc<DelayStream>,
        producer: Rc<NatsProducer>,
        troubles: Troubles,
        is_stopping: watch::Receiver<bool>,
    ) -> Self {
        Self {
            stream,
            producer,
            is_stopping,
            clock: (Instant::now(), Duration::ZERO),
            publishing: FuturesUnordered::new(),
            early: Vec::new(),
            gathered_at: None,
            troubles,
        }
    }

    pub(super) async fn run(mut self, has_stream: Rc<Notify>) {
        let (stream, mut is_stopping) = (self.stream.clone(), self.is_stopping.clone());
        let mut is_known = false;
        while !*is_stopping.borrow() {
            let look = async {
                match stream.api.is_expected() {
                    true => stream.consumer_info().await,
                    false => Err(ApiError::Unserved),
                }
            };
            let info = tokio::select! {
                info = look => info,
                _ = is_stopping.changed() => break,
            };
            let (result, pause) = match info {
                Ok(info) => {
                    is_known = true;
                    (self.serve(&info).await, Duration::ZERO)
                }
                Err(error) if error.is(CONSUMER_NOT_FOUND) => {
                    (stream.create_consumer().await.map_err(Into::into), GATHER)
                }
                Err(error) if error.is(STREAM_NOT_FOUND) && std::mem::take(&mut is_known) => {
                    let cause = "it was deleted, and the messages that waited there are lost";
                    self.troubles.report(Trouble::Lost, cause);
                    (Ok(()), PAUSE)
                }
                Err(error) if is_known => (Err(error.into()), PAUSE),
                // Such a user could delay nothing either, and the server logs each denial.
                Err(error) if error.is_denied() => (Ok(()), Duration::MAX),
                Err(_) => (Ok(()), INTERVAL),
            };
            let pause = match result {
                Ok(()) => pause,
                Err(error) => {
                    self.troubles.report(Trouble::Unserved, error);
                    PAUSE
                }
            };
            if !pause.is_zero() {
                self.finish().await;
                tokio::select! {
                    () = sleep(pause) => {}
                    () = has_stream.notified() => is_known = true,
                    _ = is_stopping.changed() => {}
                }
            }
        }
        self.finish().await;
    }

    /// Pulls until it is time to look at the consumer and its clock again.
    async fn serve(&mut self, info: &Value) -> Result<(), BrokerError> {
        let time = info["ts"].as_str().and_then(|it| it.parse().ok());
        let time = time.map(|it: jiff::Timestamp| it.as_duration().unsigned_abs());
        self.clock = (Instant::now(), time.unwrap_or_else(since_epoch));
        let most = limit(&info["config"], "max_ack_pending");
        if let Some(most) = most.filter(|it| info["num_ack_pending"].as_u64() >= Some(*it))
            && let Some(behind) = limit(info, "num_pending")
        {
            self.troubles.report(Trouble::Crowded, format!(
                "{behind} may be late, as the server lets only {most} wait; raise max_ack_pending"
            ));
        } else {
            self.troubles.end(Trouble::Crowded);
        }
        self.stream.rehearse().await?;
        let client = &self.stream.api.link.client.clone();
        let inbox = client.new_inbox();
        let arrivals = client.subscribe(inbox.clone()).await;
        let mut arrivals = arrivals.map_err(BrokerError::unavailable)?;
        let mut result = Ok(());
        while result.is_ok() && self.clock.0.elapsed() < INTERVAL && !*self.is_stopping.borrow() {
            result = self.pull(&inbox, &mut arrivals, &info["config"]).await;
            if result.is_ok() {
                self.troubles.end(Trouble::Unserved);
            }
        }
        self.stream.api.link.quiesce([&mut arrivals]).await;
        self.take(None, &mut arrivals);
        result
    }

    async fn pull(
        &mut self,
        inbox: &str,
        arrivals: &mut Subscriber,
        config: &Value,
    ) -> Result<(), BrokerError> {
        let link = self.stream.api.link.clone();
        while self.publishing.len() >= MAX_BATCHES {
            self.send_back().await;
            let published = self.publishing.select_next_some().await;
            self.settle(published).await;
        }
        if !link.is_up() {
            return Err(link.down());
        }
        let mut left = BATCH.min(limit(config, "max_batch").map_or(BATCH, |it| it as usize));
        let bytes = MAX_BYTES.max(2 * link.client.server_info().max_payload);
        let pull = json!({ "batch": left, "max_bytes": bytes, "expires": nanos(EXPIRY) });
        let (subject, pull) = (self.stream.pull_subject(), pull.to_string().into());
        let sent = (link.client).publish_with_reply(subject, inbox.to_owned(), pull);
        sent.await.map_err(BrokerError::unavailable)?;
        // A pull that a lost connection or a new leader has dropped ends without a word.
        let deadline = Instant::now() + EXPIRY + PAUSE;
        while left > 0 {
            tokio::select! {
                biased;
                _ = self.is_stopping.changed() => break,
                () = until(self.gathered_at) => self.send_back().await,
                Some(published) = self.publishing.next() => self.settle(published).await,
                Some(first) = arrivals.next() => match self.take(Some(first), arrivals) {
                    (_, Some(end)) => return end,
                    (count, None) => left = left.saturating_sub(count),
                },
                () = until(Some(deadline)) => break,
            }
        }
        Ok(())
    }

    /// Sorts what has arrived. Says how many messages that was, and how the pull ended if it has.
    fn take(
        &mut self,
        first: Option<async_nats::Message>,
        arrivals: &mut Subscriber,
    ) -> (usize, Option<Result<(), BrokerError>>) {
        let (mut reader, mut count, mut end) = (Reader::default(), 0, None);
        let (mut taken, mut due_messages, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
        let now = self.now();
        for_each_arrived(first, arrivals, |arrived| {
            if let Some(status) = arrived.status {
                return end = Some(ending(status, arrived.description.as_deref()));
            }
            let ack = arrived.reply.take().unwrap_or_else(|| "".into());
            let Some(Position::Stream {
                sequence,
                stored_at,
                ..
            }) = Stamp::parse(&ack).map(|it| it.position)
            else {
                return;
            };
            count += 1;
            let mut message = Arc::unwrap_or_clone(reader.read(arrived, Position::Nowhere));
            let delay = held::unwrap(&mut message);
            let due = Duration::from_nanos(stored_at) + delay.unwrap_or_default();
            let it = Taken { ack, sequence, due };
            if delay.is_none() {
                let cause = BrokerError::invalid("this release does not know its format");
                unknown.push((it, Err(cause)));
            } else if due > now {
                self.put_off(it.ack, due - now);
            } else {
                taken.push(it);
                due_messages.push(Outgoing {
                    message,
                    broker: 0,
                    needs_stream: true,
                    is_awaited: true,
                    is_reply: false,
                    delay: None,
                });
            }
        });
        if !(taken.is_empty() && unknown.is_empty()) {
            let producer = self.producer.clone();
            self.publishing.push(Box::pin(async move {
                let subjects =
                    Vec::from_iter(due_messages.iter().map(|it| it.message.subject.clone()));
                let receipts = producer.send(due_messages).await.0.await;
                let results = receipts.into_iter().zip(subjects).map(|(receipt, to)| {
                    let explain = |it: BrokerError| it.context(format!("cannot publish to {to:?}"));
                    receipt.map(drop).map_err(explain)
                });
                taken.into_iter().zip(results).chain(unknown).collect()
            }));
        }
        (count, end)
    }

    async fn settle(&mut self, published: Published) {
        for (taken, result) in published {
            match result {
                Ok(()) => {
                    self.troubles.end(Trouble::Refused(taken.sequence));
                    self.answer(taken.ack, Bytes::new()).await
                }
                Err(error) => {
                    let (sequence, late) = (taken.sequence, self.now().saturating_sub(taken.due));
                    self.troubles.report(
                        Trouble::Refused(sequence),
                        format!("message {sequence} is kept and tried again: {error}"),
                    );
                    self.put_off(taken.ack, (late / 4).clamp(PAUSE, 3 * INTERVAL));
                }
            }
        }
    }

    fn put_off(&mut self, ack: Subject, wait: Duration) {
        let now = Instant::now();
        self.early.push((ack, after(now, wait)));
        self.gathered_at.get_or_insert(now + GATHER);
    }

    async fn send_back(&mut self) {
        self.gathered_at = None;
        for (ack, again) in std::mem::take(&mut self.early) {
            let wait = nanos(again.saturating_duration_since(Instant::now())).max(1);
            (self.answer(ack, format!("-NAK {{\"delay\":{wait}}}").into())).await;
        }
    }

    /// If it is lost, the message comes again after the consumer's `ack_wait`.
    async fn answer(&self, ack: Subject, word: Bytes) {
        let link = &self.stream.api.link;
        if link.is_up() {
            let _ = link.client.publish(ack, word).await;
        }
    }

    /// Settles all that is in hand.
    async fn finish(&mut self) {
        self.send_back().await;
        while let Some(published) = self.publishing.next().await {
            self.settle(published).await;
            self.send_back().await;
        }
    }

    fn now(&self) -> Duration {
        self.clock.1 + self.clock.0.elapsed()
    }
}

/// Whether a pull that ends with this status was served.
fn ending(status: StatusCode, text: Option<&str>) -> Result<(), BrokerError> {
    match (status.as_u16(), text.unwrap_or_default()) {
        (404 | 408, _) | (409, "Batch Completed" | "Message Size Exceeds MaxBytes") => Ok(()),
        (409, "Leadership Change") => Ok(()),
        (code, text) => Err(BrokerError::unavailable(format!(
            "the server does not deliver: {code} {text}"
        ))),
    }
}
