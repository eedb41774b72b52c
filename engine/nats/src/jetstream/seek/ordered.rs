//! An ordered consumer: an ephemeral pull consumer without acknowledgements, which is given up at
//! the first doubt that every message has arrived. Its user then opens another.

use std::{future::poll_fn, rc::Rc, task::Poll, time::Duration};

use async_nats::{Message, StatusCode, Subject, Subscriber};
use callboard_core::{BrokerError, Position};
use futures_util::{FutureExt, StreamExt};
use serde_json::{Value, json};
use tokio::{
    task::unconstrained,
    time::{Instant, sleep_until, timeout},
};

use crate::{
    connection::{
        api::{Api, limit},
        link::{Link, PATIENCE},
        stored::Stored,
    },
    jetstream::{consumer::filters, leases::Stamp},
};

const EXPIRY: Duration = Duration::from_secs(10);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// The server deletes a consumer that has had no pull for five seconds.
const UNUSED: Duration = Duration::from_secs(4);
/// What one pull asks for. Nothing is leased, so reading ahead costs only memory.
const MIN_MESSAGES: usize = 1024;
const MAX_MESSAGES: usize = 8192;
const MAX_BYTES: usize = 4 << 20;

pub(crate) struct Ordered {
    pub(crate) api: Api,
    /// Messages come through this.
    link: Rc<Link>,
    pub(crate) stream: String,
    filters: Vec<String>,
    consumer: Option<Ephemeral>,
    /// How often in a row the server was too slow. It gets more time with each.
    timeouts: u32,
}

/// What is known of a message's place.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) sequence: u64,
    /// In nanoseconds since the Unix epoch.
    pub(crate) stored_at: u64,
    /// How many follow it.
    pub(crate) pending: u64,
    pub(crate) position: Position,
}

struct Ephemeral {
    link: Rc<Link>,
    connection: u64,
    inbox: Subscriber,
    reply: Subject,
    pull_subject: Subject,
    delete_subject: String,
    max_batch: usize,
    max_bytes: usize,
    expiry: Duration,
    /// The consumer sequence of the last message.
    received: u64,
    /// What the open pulls may still bring.
    messages: i64,
    bytes: i64,
    heard_at: Instant,
}

impl Drop for Ephemeral {
    fn drop(&mut self) {
        // If this is lost, the server deletes it a few seconds later.
        let subject = std::mem::take(&mut self.delete_subject);
        unconstrained(self.link.client.publish(subject, "".into())).now_or_never();
    }
}

impl Ordered {
    pub(crate) fn new(api: &Api, link: &Rc<Link>, stream: &str, filters: Vec<String>) -> Self {
        Self {
            api: api.clone(),
            link: link.clone(),
            stream: stream.to_owned(),
            filters,
            consumer: None,
            timeouts: 0,
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.consumer.is_some()
    }

    pub(crate) fn close(&mut self) {
        self.consumer = None;
    }

    /// The first message from `start` on that it would get, as the stream's leader has it.
    pub(super) async fn first_from(&self, start: u64) -> Result<Option<Stored>, BrokerError> {
        let mut found = Vec::new();
        for filter in &self.filters {
            found.extend(Stored::get(&self.api, &self.stream, filter, start).await?);
        }
        Ok(found.into_iter().min_by_key(|it| it.sequence))
    }

    /// Short at first, since a cluster may put the consumer on a server that has just died.
    fn patience(&self) -> Duration {
        (HEARTBEAT * self.timeouts.max(2).saturating_add(1)).min(PATIENCE)
    }

    /// Makes a consumer that starts at sequence `start`, and says how many messages it has.
    pub(crate) async fn open(&mut self, start: u64) -> Result<u64, BrokerError> {
        self.close();
        let api = self.api.clone();
        api.patiently(async || self.open_once(start).await).await
    }

    async fn open_once(&mut self, start: u64) -> Result<u64, BrokerError> {
        let made = timeout(self.patience(), self.make(start)).await;
        let made = made.unwrap_or_else(|_| {
            self.timeouts += 1;
            Err(BrokerError::unavailable("JetStream did not answer in time"))
        });
        let explain = |error: BrokerError| {
            error.context(format!("cannot make a consumer of stream {}", self.stream))
        };
        let (consumer, pending) = made.map_err(explain)?;
        self.consumer = Some(consumer);
        Ok(pending)
    }

    /// Why this user may not make or read such a consumer. It makes none.
    pub(crate) async fn rehearse(&self) -> Result<(), BrokerError> {
        let (name, config) = self.config(1);
        self.subscribe(&name).await?;
        let operation = filters::create_operation(&self.stream, &name, &config);
        self.api.permits(&operation).await
    }

    fn config(&self, start: u64) -> (String, Value) {
        let name = format!("callboard-{:016x}", fastrand::u64(..));
        let mut config = json!({
            "name": name,
            "ack_policy": "none",
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": start.max(1),
            "num_replicas": 1,
            "mem_storage": true,
        });
        filters::set(&mut config, &self.filters);
        (name, config)
    }

    /// Where to pull, and an inbox with its subject.
    async fn subscribe(&self, name: &str) -> Result<(String, Subscriber, String), BrokerError> {
        let (link, stream) = (&self.link, &self.stream);
        let pull_subject = self
            .api
            .subject(&format!("CONSUMER.MSG.NEXT.{stream}.{name}"));
        let reply = link.client.new_inbox();
        let subscribe = async {
            // A pull with nowhere to answer does nothing unless it is denied.
            let sent = link.client.publish(pull_subject.clone(), "".into()).await;
            sent.map_err(BrokerError::unavailable)?;
            let inbox = link.client.subscribe(reply.clone()).await;
            inbox.map_err(BrokerError::unavailable)
        };
        let inbox = link
            .confirmed(&[&reply, &pull_subject], None, subscribe)
            .await?;
        Ok((pull_subject, inbox, reply))
    }

    async fn make(&self, start: u64) -> Result<(Ephemeral, u64), BrokerError> {
        let (api, link, stream) = (&self.api, &self.link, &self.stream);
        let (connection, (name, config)) = (link.connection(), self.config(start));
        let (pull_subject, inbox, reply) = self.subscribe(&name).await?;
        let operation = filters::create_operation(stream, &name, &config);
        let request = json!({ "stream_name": stream, "config": config, "action": "create" });
        let info = api.call(&operation, &request).await?;
        let most = |field| limit(&info["config"], field).unwrap_or(u64::MAX);
        let max_bytes = MAX_BYTES.max(2 * link.client.max_payload()) as u64;
        let consumer = Ephemeral {
            link: link.clone(),
            connection,
            inbox,
            reply: reply.into(),
            pull_subject: pull_subject.into(),
            delete_subject: api.subject(&format!("CONSUMER.DELETE.{stream}.{name}")),
            max_batch: most("max_batch").min(MAX_MESSAGES as u64) as usize,
            max_bytes: most("max_bytes").min(max_bytes) as usize,
            expiry: Duration::from_nanos(most("max_expires")).min(EXPIRY),
            received: 0,
            messages: 0,
            bytes: 0,
            heard_at: Instant::now(),
        };
        Ok((consumer, info["num_pending"].as_u64().unwrap_or(0)))
    }

    /// Gives `take` up to `room` messages. It returns once there were any, at `deadline`, or when
    /// the consumer is given up.
    pub(crate) async fn receive(
        &mut self,
        room: usize,
        deadline: Instant,
        mut take: impl FnMut(&mut Message, Arrival),
    ) -> Result<(), BrokerError> {
        let silence = self.patience();
        let Some(consumer) = &mut self.consumer else {
            return Ok(());
        };
        let (before, mut first) = (consumer.received, None);
        let mut condition = self.link.condition();
        let was_unused = consumer.heard_at.elapsed() > UNUSED;
        let end = loop {
            if let Err(end) = consumer.drain(first.take(), room.max(1), &mut take) {
                break end;
            }
            let has_messages = consumer.received > before;
            let is_lost = was_unused || self.link.connection() != consumer.connection;
            if is_lost && !has_messages {
                break End::Doubt;
            } else if !is_lost {
                consumer.pull(room).await;
            }
            if has_messages {
                self.timeouts = 0;
                return Ok(());
            }
            let silent_at = consumer.heard_at + silence;
            tokio::select! {
                biased;
                message = consumer.inbox.next() => match message {
                    None => break End::Doubt,
                    message => first = message,
                },
                _ = condition.changed() => {}
                () = sleep_until(silent_at.min(deadline)) => {
                    if deadline < silent_at {
                        return Ok(());
                    }
                    self.timeouts += 1;
                    break End::Doubt;
                }
            }
        };
        let has_messages = consumer.received > before;
        self.close();
        match end {
            // The next consumer is refused the same, with no messages that an error would lose.
            End::Refused(status) if !has_messages => Err(BrokerError::refused(format!(
                "the server refuses to deliver from stream {}: {status}",
                self.stream
            ))),
            _ => Ok(()),
        }
    }
}

enum End {
    Doubt,
    Refused(String),
}

impl Ephemeral {
    /// Asks for more once half has come, so that the server need not wait.
    async fn pull(&mut self, room: usize) {
        let batch = room.max(MIN_MESSAGES).min(self.max_batch) as i64;
        let bytes = self.max_bytes as i64;
        if self.bytes <= 0 {
            // A pull that uses up its bytes exactly ends without a word.
            (self.messages, self.bytes, self.heard_at) = (0, 0, Instant::now());
        } else if self.messages > batch / 2 && self.bytes > bytes / 2 {
            return;
        }
        let body = json!({
            "batch": batch,
            "max_bytes": bytes,
            "expires": self.expiry.as_nanos() as u64,
            "idle_heartbeat": HEARTBEAT.min(self.expiry / 2).as_nanos() as u64,
        });
        let (subject, reply) = (self.pull_subject.clone(), self.reply.clone());
        let sent = (self.link.client).publish_with_reply(subject, reply, body.to_string().into());
        // A pull that was not sent shows as silence.
        let _ = timeout(HEARTBEAT, sent).await;
        self.messages += batch;
        self.bytes += bytes;
    }

    /// Takes what has arrived. Messages go by reference, since each move would copy 200 bytes.
    fn drain(
        &mut self,
        mut first: Option<Message>,
        room: usize,
        take: &mut impl FnMut(&mut Message, Arrival),
    ) -> Result<(), End> {
        let last = self.received.saturating_add(room as u64);
        let mut is_heard = first.is_some();
        let drain = poll_fn(|cx| {
            if let Some(first) = &mut first {
                self.read(first, take)?;
            }
            while self.received < last
                && let Poll::Ready(Some(message)) = &mut self.inbox.poll_next_unpin(cx)
            {
                is_heard = true;
                self.read(message, take)?;
            }
            Poll::Ready(Ok(()))
        });
        let drained = unconstrained(drain).now_or_never();
        if is_heard {
            self.heard_at = Instant::now();
        }
        drained.unwrap_or(Ok(()))
    }

    #[inline]
    fn read(
        &mut self,
        message: &mut Message,
        take: &mut impl FnMut(&mut Message, Arrival),
    ) -> Result<(), End> {
        // A stored message can carry a status line too, but only it has an ack subject.
        let stamp = message.reply.take().as_deref().and_then(Stamp::parse);
        let Some(
            position @ Position::Stream {
                sequence,
                stored_at,
                consumer_sequence,
                pending,
            },
        ) = stamp.map(|it| it.position)
        else {
            return self.status(message);
        };
        if consumer_sequence != self.received + 1 {
            return Err(End::Doubt);
        }
        self.received += 1;
        self.messages -= 1;
        self.bytes -= message.length as i64;
        let arrival = Arrival {
            sequence,
            stored_at,
            pending,
            position,
        };
        take(message, arrival);
        Ok(())
    }

    fn status(&mut self, message: &Message) -> Result<(), End> {
        let number = |name: &str| {
            let value = message.headers.as_ref()?.get(name)?;
            value.as_str().parse::<i64>().ok()
        };
        let status = message.status.unwrap_or(StatusCode::OK).as_u16();
        let unused_bytes = number("Nats-Pending-Bytes");
        let is_unserved = unused_bytes == Some(self.max_bytes as i64);
        match (status, message.description.as_deref().unwrap_or_default()) {
            // It shows the loss of the last messages, which no later one would.
            (100, _) => match number("Nats-Last-Consumer") {
                Some(sent) if sent as u64 > self.received => Err(End::Doubt),
                _ => Ok(()),
            },
            (409, text @ "Message Size Exceeds MaxBytes") if is_unserved => {
                Err(End::Refused(text.to_owned()))
            }
            (404 | 408, _) | (409, "Batch Completed" | "Message Size Exceeds MaxBytes") => {
                self.messages -= number("Nats-Pending-Messages").unwrap_or(0);
                self.bytes -= unused_bytes.ok_or(End::Doubt)?;
                Ok(())
            }
            (503, _) | (409, "Consumer Deleted" | "Leadership Change" | "Server Shutdown") => {
                Err(End::Doubt)
            }
            (code, text) => Err(End::Refused(format!("{code} {text}"))),
        }
    }
}
