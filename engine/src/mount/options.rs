//! One subscription's settings.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use callboard_actors::{KeyOf, Settings, Workers};
use callboard_core::{
    Key, Needs,
    broker::{Plan, Source},
    publish::Address,
};

use super::{kinds::KindPlan, schema::Schema};
use crate::{
    Backoff, CircuitBreaker, Codec, Dedupe, Destination, Message, Middleware, Payload, Rate,
    Supervision, partitions::store::HandledType,
};

/// One subscription's settings, in any order. Start-up checks them.
pub struct Mount {
    pub(crate) plan: MountPlan,
}

type Decode = fn(&Message, &Codec) -> Result<(), String>;

/// All that is known of a mount but its handler.
#[derive(Clone)]
pub(crate) struct MountPlan {
    pub(crate) name: Arc<str>,
    pub(crate) source: Source,
    pub(crate) is_batch: bool,
    pub(crate) replies: bool,
    /// Whether its answers can name their own destination.
    pub(crate) has_envelope: bool,
    /// Reads a message as the handler would, for a replay's dry run.
    pub(crate) decode: Option<Decode>,
    /// Whether the handler's arguments can be taken from a source.
    pub(crate) check_source: fn(&Source) -> Result<(), String>,
    pub(crate) needs: Needs,
    /// The types of payload that it takes.
    pub(crate) handled: Vec<HandledType>,
    pub(crate) partitions: Option<u32>,
    /// The place of the subject's token that is the key, if one is.
    pub(crate) key_token: Option<usize>,
    /// Its handlers, if they were included as kinds.
    pub(crate) kinds: Option<Arc<[KindPlan]>>,
    /// Of the payload, and of the reply.
    #[cfg_attr(not(feature = "asyncapi"), allow(dead_code))]
    pub(crate) schemas: (Schema, Schema),
    pub(crate) settings: Settings,
    pub(crate) dead_letter: Option<String>,
    pub(crate) out_retry: Option<String>,
    /// It applies only if the source, once that is known, needs one.
    pub(crate) default_out_retry: Option<String>,
    pub(crate) reply_to: Option<Destination>,
    /// The checks work this out.
    pub(crate) reply_address: Option<Address>,
}

impl Default for MountPlan {
    fn default() -> Self {
        Self {
            name: Arc::default(),
            source: "".into(),
            is_batch: false,
            replies: false,
            has_envelope: false,
            decode: None,
            check_source: |_| Ok(()),
            needs: Needs::default(),
            handled: Vec::new(),
            partitions: None,
            key_token: None,
            kinds: None,
            schemas: Default::default(),
            settings: Settings::default(),
            dead_letter: None,
            out_retry: None,
            default_out_retry: None,
            reply_to: None,
            reply_address: None,
        }
    }
}

impl MountPlan {
    pub(crate) fn codec(&self) -> Codec {
        self.settings.codec.clone().unwrap_or_default()
    }

    pub(crate) fn for_broker(&self) -> Plan {
        let mut plan = Plan::new(self.name.clone(), self.source.clone());
        plan.dead_letter.clone_from(&self.dead_letter);
        plan.out_retry.clone_from(&self.out_retry);
        plan.policy = self.settings.policy;
        plan.retry_bytes = self.settings.retry_bytes;
        (plan.has_log, plan.partitions) = (self.has_log(), self.partitions);
        plan.is_keyed = self.settings.key.is_some();
        plan
    }
}

impl Mount {
    /// Names the subscription in logs, health and dead letters. The default is the handler's name.
    ///
    /// Saved Core retries and dead letters find their handler by this name, so keep it stable.
    pub fn name(&mut self, name: impl Into<String>) -> &mut Self {
        self.plan.name = name.into().into();
        self
    }

    /// Reads this source instead of the one that the handler names.
    pub fn source(&mut self, source: impl Into<Source>) -> &mut Self {
        self.plan.source = source.into();
        self
    }

    /// How many calls run at once. The default is one, so first attempts run in order. Calls share
    /// a thread while they are cheap, and spread over the cores when they are not.
    pub fn workers(&mut self, workers: usize) -> &mut Self {
        self.plan.settings.workers = Some(Workers::Fixed(workers));
        self
    }

    /// Lets the number of workers follow what the handler's dependencies can take: it rises while
    /// that raises throughput, and falls while it only raises latency or failures.
    pub fn workers_auto(&mut self, range: RangeInclusive<usize>) -> &mut Self {
        self.plan.settings.workers = Some(Workers::Auto(range));
        self
    }

    /// Runs calls on this many threads of their own, for a handler that blocks. Unless set,
    /// `workers` is the same number.
    pub fn threads(&mut self, threads: usize) -> &mut Self {
        self.plan.settings.threads = Some(threads);
        self
    }

    /// Handles the messages of one key in order, also across retries, and different keys side by
    /// side. The key is Pulsar's own, or NATS's concrete subject.
    ///
    /// The order holds across replicas, restarts and outages. On a JetStream durable one replica works
    /// and the others stand by, and on Pulsar the subscription is `Failover` unless it declares a type.
    /// A Core queue group and a `Shared` subscription keep it only while there is one replica.
    pub fn by_key(&mut self) -> &mut Self {
        self.keyed(false, |message, _, bytes| {
            Ok(message.key().write_key(bytes))
        })
    }

    /// Like [`by_key`](Self::by_key), with this header as the key. A message without it has no order.
    pub fn by_header(&mut self, name: impl Into<String>) -> &mut Self {
        let name = name.into();
        self.keyed(false, move |message, _, bytes| {
            Ok(message.headers.get_str(&name).write_key(bytes))
        })
    }

    /// Like [`by_key`](Self::by_key), with one token of the subject as the key. They are counted
    /// from 0, so in `ledger.42.debit` token 1 is `42`. A subject without it has no order.
    ///
    /// Start-up refuses a token that the source never has, or that is fixed while another varies.
    pub fn by_token(&mut self, place: usize) -> &mut Self {
        self.keyed(false, move |message, _, bytes| {
            Ok(message.subject.split('.').nth(place).write_key(bytes))
        });
        self.plan.key_token = Some(place);
        self
    }

    /// Like [`by_key`](Self::by_key), with a function of the payload, or of the whole [`Message`].
    /// The payload is decoded once more for it, and a message that it cannot read is a dead letter.
    pub fn by_key_of<In: Payload, K: Key>(
        &mut self,
        key: impl Fn(&In) -> K + Send + Sync + 'static,
    ) -> &mut Self {
        self.keyed(true, move |message, codec, bytes| {
            let explain = |cause| format!("its key cannot be read: {cause}");
            Ok(key(&In::decode(message, codec).map_err(explain)?).write_key(bytes))
        })
    }

    /// Two keys with one hash are merely kept in order with each other.
    fn keyed(
        &mut self,
        is_users: bool,
        write: impl Fn(&Message, &Codec, &mut Vec<u8>) -> Result<bool, String> + Send + Sync + 'static,
    ) -> &mut Self {
        let write = Arc::new(write);
        self.plan.settings.key = Some(KeyOf { write, is_users });
        self.plan.key_token = None;
        self
    }

    /// Shares the keys of a JetStream mount out over the replicas, in this many parts: at most
    /// 4,096. Choose several times the most replicas that you will run, since it is hard to change.
    ///
    /// Each part's owner keeps its position in a log of its own, so the stream needs limits
    /// retention. Without it one replica works, and the others stand by. Pulsar uses its topic's.
    pub fn partitions(&mut self, partitions: u32) -> &mut Self {
        self.plan.partitions = Some(partitions);
        self
    }

    /// The most messages in one call of a handler that takes a slice. The default is 256.
    pub fn batch(&mut self, messages: usize) -> &mut Self {
        self.plan.settings.batch = Some(messages);
        self
    }

    /// How long a batch that is not full waits for more. The default is 10 ms.
    pub fn batch_wait(&mut self, wait: Duration) -> &mut Self {
        self.plan.settings.batch_wait = wait;
        self
    }

    /// Starts calls for at most `messages` in each `per`, evenly spaced, in this replica. On
    /// JetStream and Pulsar the rest stay at the broker.
    pub fn rate_limit(&mut self, messages: u32, per: Duration) -> &mut Self {
        self.plan.settings.rate = Some(Rate { messages, per });
        self
    }

    /// Starts no call until it is [resumed](crate::Tuner::resume). It subscribes all the same.
    pub fn start_paused(&mut self) -> &mut Self {
        self.plan.settings.starts_paused = true;
        self
    }

    /// Stops calls while they mostly fail.
    pub fn circuit_breaker(&mut self, breaker: CircuitBreaker) -> &mut Self {
        self.plan.settings.breaker = Some(breaker);
        self
    }

    /// Where the handler's [`Reply`](crate::Reply) goes, instead of to the requester. A bare NATS
    /// subject that a stream stores at start-up is treated as [`Destination::stream`].
    pub fn reply_to(&mut self, destination: impl Into<Destination>) -> &mut Self {
        self.plan.reply_to = Some(destination.into());
        self
    }

    /// The format of serde payloads, and of what the handler sends to the same broker: a [`Codec`]
    /// or a `Format` of your own. The default is JSON.
    pub fn codec(&mut self, codec: impl Into<Codec>) -> &mut Self {
        self.plan.settings.codec = Some(codec.into());
        self
    }

    /// Adds middleware, inside what was added before.
    pub fn layer(&mut self, middleware: impl Middleware) -> &mut Self {
        self.plan.settings.layers.push(middleware);
        self
    }

    /// Skips messages that repeat one that was handled lately. It knows only this process, so a
    /// repeat on another replica or after a restart runs again.
    pub fn dedupe(&mut self, dedupe: Dedupe) -> &mut Self {
        self.plan.settings.dedupe = Some(dedupe);
        self
    }

    /// How many messages may wait for a worker.
    ///
    /// On JetStream and Pulsar the rest stay at the broker, and the default follows the handler's
    /// speed, up to 8,192. Core cannot hold them: past this limit they are dropped and counted, and
    /// the default is [`mailbox_bytes`](Self::mailbox_bytes) alone. Messages behind a key that is
    /// held up count only toward that.
    pub fn mailbox(&mut self, messages: usize) -> &mut Self {
        self.plan.settings.mailbox = Some(messages);
        self
    }

    /// How much memory waiting messages may take. The default is 256 MiB, except that a Core
    /// subscription with a [`mailbox`](Self::mailbox) size is limited by that alone.
    pub fn mailbox_bytes(&mut self, bytes: usize) -> &mut Self {
        self.plan.settings.mailbox_bytes = Some(bytes);
        self
    }

    /// Cancels a call that takes longer, and retries its message. The default is ten minutes; on
    /// Pulsar it is the subscription's `ack_timeout`, or none.
    pub fn timeout(&mut self, limit: Duration) -> &mut Self {
        self.plan.settings.timeout = Some(limit);
        self
    }

    /// Makes a message a dead letter once it has had this many deliveries, the first included.
    /// One that ends in `retry_after` counts too. Without it, retries never end.
    pub fn max_attempts(&mut self, attempts: u32) -> &mut Self {
        self.plan.settings.policy.max_attempts = Some(attempts);
        self
    }

    /// Makes a message a dead letter once this many of its attempts have ended in an error,
    /// `retry()`, a panic or a timeout. A `retry_after`, a hand-back and a deploy do not count.
    ///
    /// The count holds across restarts and replicas, at the cost of a write to the broker for each
    /// failure.
    pub fn max_failures(&mut self, failures: u32) -> &mut Self {
        self.plan.settings.policy.max_failures = Some(failures);
        self
    }

    /// Makes a message a dead letter instead of retrying it later than `age` after it was published.
    /// Core does not say when that was, so there it counts from the end of the first attempt.
    ///
    /// A message that is older when it arrives still gets one attempt.
    pub fn give_up_after(&mut self, age: Duration) -> &mut Self {
        self.plan.settings.policy.give_up_after = Some(age);
        self
    }

    /// The wait before a retry whose delay the handler did not name: a [`Backoff`], which
    /// grows with the message's failures, or a fixed `Duration`.
    pub fn backoff(&mut self, backoff: impl Into<Backoff>) -> &mut Self {
        self.plan.settings.policy.backoff = backoff.into();
        self
    }

    /// The subject or topic for dead letters, instead of the default store. If no stream retains
    /// that subject, letters are published there and kept in the default store too.
    pub fn dead_letter(&mut self, destination: impl Into<String>) -> &mut Self {
        self.plan.dead_letter = Some(destination.into());
        self
    }

    /// The Core subject that retry copies are published to, instead of the one that is read.
    ///
    /// If the app has a mount on exactly that subject, it handles the copies. Otherwise this one does.
    pub fn out_retry(&mut self, subject: impl Into<String>) -> &mut Self {
        self.plan.out_retry = Some(subject.into());
        self
    }

    /// How much memory messages that wait for a retry may take: 2 GiB unless set. Past it, a Core
    /// message that asks for a retry becomes a dead letter, and Pulsar takes no new messages.
    pub fn retry_bytes(&mut self, bytes: usize) -> &mut Self {
        self.plan.settings.retry_bytes = bytes;
        self
    }

    /// What happens when the handler keeps crashing. By default it just goes on.
    pub fn supervision(&mut self, supervision: Supervision) -> &mut Self {
        self.plan.settings.supervision = supervision;
        self
    }
}
