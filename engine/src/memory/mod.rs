//! A broker inside the process.

mod backlog;
mod bus;
mod feed;
mod sender;
mod shelf;

use std::{rc::Rc, sync::Arc};

use bytes::Bytes;
use callboard_core::{
    DeadLetter, Headers, Message,
    publish::{PublishError, Sender},
    transport::Feed,
};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;

use self::{bus::Bus, feed::MemoryFeed};
use crate::{
    broker::{Broker, Connection, Family, Identity, Transport},
    dead::Shelf,
    mount::Plan,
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
        self.bus.lock().letters.clone()
    }

    /// Removes and returns the dead letters, which are otherwise kept for good.
    pub fn take_dead_letters(&self) -> Vec<DeadLetter> {
        std::mem::take(&mut self.bus.lock().letters)
    }
}

#[cfg(feature = "testing")]
impl MemoryBroker {
    pub(crate) fn publish_after(
        &self,
        message: Message,
        delay: Option<std::time::Duration>,
    ) -> Result<(), String> {
        self.bus.lock().publish(message, delay).map(drop)
    }

    /// The same for its clones, and for no other broker.
    pub(crate) fn identity(&self) -> String {
        format!("{:p}", self.bus)
    }
}

impl From<MemoryBroker> for Broker {
    fn from(broker: MemoryBroker) -> Self {
        Self(Box::new(broker))
    }
}

impl Transport for MemoryBroker {
    fn family(&self) -> Family {
        Family::Memory
    }

    fn address(&self) -> String {
        "memory".to_owned()
    }

    fn connect(
        self: Box<Self>,
        _: Rc<Identity>,
    ) -> LocalBoxFuture<'static, Result<Box<dyn Connection>, String>> {
        Box::pin(async { Ok(self as _) })
    }

    #[cfg(feature = "testing")]
    fn as_memory(&self) -> Option<&MemoryBroker> {
        Some(self)
    }
}

impl Connection for MemoryBroker {
    fn shelves<'a>(
        &'a self,
        plan: &'a Plan,
    ) -> LocalBoxFuture<'a, Result<Vec<Box<dyn Shelf>>, String>> {
        Box::pin(async {
            Ok(vec![
                Box::new(shelf::MemoryShelf::new(self, &plan.name)) as _
            ])
        })
    }

    fn sender(&self) -> Rc<dyn Sender> {
        Rc::new(self.clone())
    }

    fn is_streamed<'a>(
        &'a self,
        destination: &'a str,
    ) -> LocalBoxFuture<'a, Result<Option<bool>, String>> {
        Box::pin(async {
            crate::subject::check_literal(destination)
                .map(|()| None)
                .map_err(|fault| format!("the subject {fault}"))
        })
    }

    fn open<'a>(
        &'a self,
        plan: &'a Plan,
        _: &'a [Plan],
    ) -> LocalBoxFuture<'a, Result<Box<dyn Feed>, String>> {
        Box::pin(async { Ok(Box::new(MemoryFeed::open(self.bus.clone(), plan)) as _) })
    }
}
