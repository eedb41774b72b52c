//! The task of one partition: it keeps a producer there, and sends again what was not confirmed.
//!
//! Each of its producers has the same name, and an entry keeps its sequence id. A broker with
//! deduplication therefore stores an entry once, however often it is sent.

use std::{pin::pin, sync::Arc, time::Duration};

use callboard_core::{BrokerError, Schema, broker::Concern};
use pulsar::proto::{self, ServerError};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::{
    outage::Outage,
    pending::{Kind, Pending},
    queue::Queue,
    topic::Topic,
    versions::{Versions, is_refusal},
};
use crate::{
    connection::{
        link::{Attachment, Link, Role, SendResult, abandoned},
        schemas::fetch,
    },
    protocol::{
        fault::Fault,
        frame::command,
        outgoing::{Envelope, Writer},
        schema,
    },
};

const TICK: Duration = Duration::from_secs(1);
/// How long a subscription that keeps the messages is trusted to exist. Making a producer restores it.
const SUBSCRIPTION_LASTS: Duration = Duration::from_secs(1);
/// How long a receipt may take before health hears of it, and before an internal message fails.
const SLOW_RECEIPT: Duration = Duration::from_secs(3);
const MAX_RECEIPT_TIME: Duration = Duration::from_secs(30);

pub(super) struct Partition {
    topic: Arc<Topic>,
    /// The full name.
    name: String,
    producer_name: String,
    /// How many producers it has had.
    epoch: u64,
    messages: mpsc::UnboundedReceiver<Vec<Pending>>,
    queue: Queue,
    outage: Outage,
}

/// A producer at the broker.
struct Attached {
    producer: Attachment,
    results: mpsc::UnboundedReceiver<SendResult>,
    writer: Writer,
    versions: Versions,
    since: Instant,
}

impl Partition {
    /// The task ends once the sender is dropped and its messages are finished.
    pub(super) fn start(topic: Arc<Topic>, name: String) -> mpsc::UnboundedSender<Vec<Pending>> {
        let (sender, messages) = mpsc::unbounded_channel();
        let partition = Self {
            producer_name: format!("{}-{:016x}", topic.shared.name, fastrand::u64(..)),
            queue: Queue::new(topic.settings.batching),
            topic,
            name,
            epoch: 0,
            messages,
            outage: Outage::default(),
        };
        tokio::spawn(partition.run());
        sender
    }

    async fn run(mut self) {
        let mut attached = None;
        while let Some(messages) = self.messages.recv().await {
            self.queue.add(messages);
            self.topic.set_busy(true);
            while !self.queue.is_empty() {
                match self.serve(attached.take()).await {
                    Ok(kept) => attached = Some(kept),
                    Err(fault) => self.recover(fault).await,
                }
            }
            self.progress();
            self.topic.set_busy(false);
        }
    }

    fn take_waiting(&mut self) {
        while let Ok(messages) = self.messages.try_recv() {
            self.queue.add(messages);
        }
    }

    fn progress(&mut self) {
        self.outage = Outage::default();
        self.topic.report(&self.name, None);
    }

    async fn recover(&mut self, fault: Fault) {
        self.queue.rewind();
        self.take_waiting();
        self.queue
            .fail_where(self.outage.note(&fault, self.epoch > 0));
        match self.queue.since() {
            Some(since) => {
                self.topic.report(&self.name, Some((since, fault.text)));
                self.outage.pause().await;
            }
            // The topic may have been made again, with other partitions.
            None => self.topic.doubt_partitions(),
        }
    }

    /// Sends until nothing is left, and returns the producer for next time.
    async fn serve(&mut self, last: Option<Attached>) -> Result<Attached, Fault> {
        let mut attached = self.renew(last).await?;
        let mut next_tick = Instant::now() + TICK;
        let (mut alarm, mut results) = (pin!(sleep_until(next_tick)), Vec::new());
        let (mut is_open, mut is_slow) = (true, true);
        loop {
            self.take_waiting();
            let now = Instant::now();
            if now >= next_tick {
                next_tick = now + TICK;
                is_slow = self.review(now);
            }
            self.send(&mut attached, now).await?;
            if self.queue.is_empty() {
                return Ok(attached);
            }
            let due = self.queue.lingers_until().filter(|it| *it > now);
            if due.unwrap_or(next_tick) != alarm.deadline() {
                alarm.as_mut().reset(due.unwrap_or(next_tick));
            }
            tokio::select! {
                biased;
                count = attached.results.recv_many(&mut results, usize::MAX) => {
                    if count == 0 {
                        return Err(attached.producer.end().unwrap_or_else(abandoned));
                    }
                    results.drain(..).try_for_each(|it| self.hear(it))?;
                    if is_slow && self.queue.since().is_none_or(|it| now - it < SLOW_RECEIPT) {
                        is_slow = false;
                        self.progress();
                    }
                }
                messages = self.messages.recv(), if is_open => match messages {
                    Some(messages) => self.queue.add(messages),
                    None => is_open = false,
                },
                () = &mut alarm => {}
            }
        }
    }

    async fn send(&mut self, attached: &mut Attached, now: Instant) -> Result<(), Fault> {
        while let Some(entry) = self.queue.next(now) {
            let (first, sequence_id) = (&entry.messages[0], entry.sequence_id);
            let (deliver_at, is_copy) = (first.deliver_at, first.caller.kind == Kind::Internal);
            let schema_version = match attached.versions.get(first.schema()) {
                Some(version) => version,
                None => {
                    let (lookup, schema) = (&self.topic.shared.lookup, first.schema().cloned());
                    match attached
                        .versions
                        .learn(lookup, schema.clone(), is_copy)
                        .await
                    {
                        Err(fault) if is_refusal(&fault) => {
                            let error = BrokerError::from(fault);
                            let has_it = |pending: &Pending| pending.schema() == schema.as_ref();
                            self.queue
                                .fail_where(|it| has_it(it).then(|| error.clone()));
                            continue;
                        }
                        version => version?,
                    }
                }
            };
            if is_copy {
                schema::describe(&mut entry.messages[0].message, schema_version);
            }
            let envelope = Envelope {
                sequence_id,
                schema_version,
                deliver_at,
            };
            let messages = entry.messages.iter().map(|it| &it.message);
            let write = |out: &mut Vec<u8>| attached.writer.write(out, envelope, messages);
            match attached.producer.write(write)? {
                Ok(frames) => self.queue.mark_sent(frames),
                Err(error) => self.queue.refuse(sequence_id, &error, true),
            }
        }
        Ok(())
    }

    fn hear(&mut self, (sequence_id, result): SendResult) -> Result<(), Fault> {
        use ServerError::{ChecksumError, MetadataError, NotAllowedError, TopicTerminatedError};
        let Err(fault) = result else {
            self.outage = Outage::default();
            self.queue.confirm(sequence_id);
            return Ok(());
        };
        // After these the broker goes on with later entries, so it would take this one for a repeat.
        let Some(code @ (ChecksumError | MetadataError | NotAllowedError | TopicTerminatedError)) =
            fault.code
        else {
            return Err(fault);
        };
        self.queue
            .refuse(sequence_id, &fault.into(), code == NotAllowedError);
        Ok(())
    }

    /// Says whether receipts are slow. That is no fault: a broker throttles by not reading.
    fn review(&mut self, now: Instant) -> bool {
        let Some(since) = self.queue.since().filter(|it| now - *it >= SLOW_RECEIPT) else {
            self.topic.report(&self.name, None);
            return false;
        };
        let text = "the broker is slow to confirm them, as when it enforces a publish rate";
        self.topic
            .report(&self.name, Some((since, text.to_owned())));
        self.queue.fail_where(|pending| {
            let caller = &pending.caller;
            let is_late = caller.kind == Kind::Internal && now - caller.since >= MAX_RECEIPT_TIME;
            let error = || format!("no receipt came in {} s", MAX_RECEIPT_TIME.as_secs());
            (is_late || caller.has_left()).then(|| BrokerError::unavailable(error()))
        });
        true
    }

    /// Keeps the last producer if it is still good, or makes one.
    async fn renew(&mut self, last: Option<Attached>) -> Result<Attached, Fault> {
        if let Some(last) = last.filter(|it| it.producer.end().is_none()) {
            if self.topic.shared.subscription.is_none() || last.since.elapsed() < SUBSCRIPTION_LASTS
            {
                return Ok(last);
            }
            // Its name is not free until then.
            if let Some(closed) = last.producer.close() {
                closed.await?;
            }
        }
        let lookup = &self.topic.shared.lookup;
        let link = self
            .topic
            .pool
            .link(&lookup.owner(&self.name).await?)
            .await?;
        let attached = match self.attach(&link, None).await {
            // The topic demands a schema. Each entry still names its own.
            Err(fault) if is_refusal(&fault) => {
                let latest = fetch(lookup, &self.name, None).await?.ok_or(fault)?;
                self.attach(&link, Some(&latest)).await
            }
            attached => attached,
        }?;
        self.epoch += 1;
        Ok(attached)
    }

    async fn attach(&self, link: &Arc<Link>, schema: Option<&Schema>) -> Result<Attached, Fault> {
        let producer = Attachment::new(link.clone(), Role::Producer);
        let (results, subscription) = (producer.send_results(), &self.topic.shared.subscription);
        let answer = link.request(|request_id| {
            command!(Producer, producer: proto::CommandProducer {
                topic: self.name.clone(),
                producer_id: producer.id,
                request_id,
                producer_name: Some(self.producer_name.clone()),
                epoch: Some(self.epoch),
                schema: schema.map(|it| schema::to_wire(Some(it))),
                initial_subscription_name: subscription.clone(),
                ..Default::default()
            })
        });
        answer.await.map_err(|fault| match fault.code {
            // Another producer on the link is throttled, so the broker has not read the request.
            None if link.is_alive() && fault.is_away => Fault::new(Concern::Flow, fault.text),
            _ => fault,
        })?;
        Ok(Attached {
            writer: Writer {
                producer_id: producer.id,
                producer_name: self.producer_name.clone(),
                compression: self.topic.settings.compression,
                limit: link.max_message_bytes,
                makes_chunks: subscription.is_some(),
                postdate: self.topic.shared.postdate,
                batch: Vec::new(),
            },
            versions: Versions::new(&self.name, link.route.clone(), schema.is_none()),
            producer,
            results,
            since: Instant::now(),
        })
    }
}
