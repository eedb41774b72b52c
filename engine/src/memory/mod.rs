//! A broker inside the process.

mod bus;
mod dead_letters;
mod feed;
mod logs;
mod producer;
mod seekable;
mod source;
mod streams;

use std::{rc::Rc, sync::Arc};

use bytes::Bytes;
use callboard_core::{
    DeadLetter, Headers, Message,
    broker::{
        AppInstance, BrokerFuture, Connect, Connection, DeadLetterStore, Feed, LogStore, Plan,
        Seekable, Source,
    },
    publish::{Destination, Producer, PublishError},
};
use callboard_nats::Core;
use parking_lot::Mutex;

use self::{
    bus::{Bus, check_subject},
    dead_letters::MemoryLetters,
    feed::MemoryFeed,
    logs::MemoryLogs,
    seekable::MemorySeekable,
    source::Subject,
};

/// A broker inside the process, with wildcards, groups, acknowledgements and delays. Clones share
/// it, also between apps.
///
/// It serves every kind of [`Source`](crate::Source) as its own broker would. A message goes to
/// the subscriptions that exist when it is published; a durable one goes on collecting while no
/// app reads it. Nothing outlives the process.
#[derive(Clone, Default)]
pub struct MemoryBroker {
    bus: Arc<Mutex<Bus>>,
}

impl MemoryBroker {
    /// An empty broker.
    pub fn new() -> Self {
        Self::default()
    }

    /// Publishes a message with no headers.
    pub fn publish(&self, subject: &str, payload: impl Into<Bytes>) -> Result<(), PublishError> {
        self.publish_with_headers(subject, Headers::new(), payload)
    }

    /// Publishes a message. It is refused, and no subscription gets it, if one of them already has
    /// 33,554,432 waiting.
    pub fn publish_with_headers(
        &self,
        subject: &str,
        headers: Headers,
        payload: impl Into<Bytes>,
    ) -> Result<(), PublishError> {
        let payload = payload.into();
        let mut bus = self.bus.lock();
        let message = Message::new(bus.intern(subject), payload).with_headers(headers);
        bus.publish(message, None)
            .map(drop)
            .map_err(|cause| PublishError::new(subject, cause))
    }

    /// Every dead letter so far, oldest first.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        self.bus.lock().letters.values().cloned().collect()
    }

    /// Removes and returns the dead letters, which are otherwise kept for good.
    pub fn take_dead_letters(&self) -> Vec<DeadLetter> {
        std::mem::take(&mut self.bus.lock().letters)
            .into_values()
            .collect()
    }
}

#[cfg(feature = "testing")]
impl MemoryBroker {
    /// Makes the stream that `source` reads, as an operator would before the app starts.
    pub(crate) fn provide(&self, source: &Source) {
        self.bus.lock().streams.provide(source);
    }

    pub(crate) fn has_stream(&self, subject: &str) -> bool {
        self.bus.lock().streams.stream_of(subject).is_some()
    }

    /// The same for its clones, and for no other broker.
    pub(crate) fn identity(&self) -> String {
        format!("{:p}", self.bus)
    }
}

impl Connect for MemoryBroker {
    fn protocol(&self) -> &'static str {
        source::PROTOCOL
    }

    fn serves_any_protocol(&self) -> bool {
        true
    }

    fn address(&self) -> String {
        "memory".to_owned()
    }

    fn source(&self, name: &str, plan: &Plan, _: &str) -> Source {
        match plan.out_retry {
            Some(_) => Core::bare(name.to_owned()).into(),
            None => Subject::new(name).into(),
        }
    }

    fn connect(&self, instance: Rc<AppInstance>) -> BrokerFuture<'_, Box<dyn Connection>> {
        let app = instance.app.to_string();
        let space = self
            .bus
            .lock()
            .spaces
            .entry(app.clone())
            .or_default()
            .clone();
        let connection = MemoryConnection {
            bus: self.bus.clone(),
            app,
            logs: Rc::new(MemoryLogs::new(space)),
        };
        Box::pin(async { Ok(Box::new(connection) as _) })
    }
}

struct MemoryConnection {
    bus: Arc<Mutex<Bus>>,
    app: String,
    logs: Rc<MemoryLogs>,
}

impl Connection for MemoryConnection {
    fn check_reply_to<'a>(
        &'a self,
        destination: &'a Destination,
        plans: &'a [Plan],
    ) -> BrokerFuture<'a, bool> {
        let is_streamed =
            |it: &Plan| it.source.stream().is_some() && it.source.reads(destination.name());
        let needs_stream =
            destination.needs_stream() || destination.is_bare() && plans.iter().any(is_streamed);
        let checked = check_subject(destination.name());
        Box::pin(async move { checked.map(|()| needs_stream) })
    }

    fn subscribe<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> BrokerFuture<'a, Box<dyn Feed>> {
        Box::pin(async { Ok(Box::new(MemoryFeed::open(self.bus.clone(), plan, siblings)) as _) })
    }

    fn seekable<'a>(&'a self, plan: &'a Plan, _: &'a [Plan]) -> BrokerFuture<'a, Rc<dyn Seekable>> {
        Box::pin(async {
            Ok(Rc::new(MemorySeekable::open(self.bus.clone(), &self.app, plan)) as _)
        })
    }

    fn logs(&self) -> Option<Rc<dyn LogStore>> {
        Some(self.logs.clone())
    }

    fn producer(&self) -> Rc<dyn Producer> {
        Rc::new(MemoryBroker {
            bus: self.bus.clone(),
        })
    }

    fn dead_letters(&self, plan: &Plan) -> Rc<dyn DeadLetterStore> {
        Rc::new(MemoryLetters {
            bus: self.bus.clone(),
            plan: plan.clone(),
        })
    }
}
