//! Replies and published messages on Pulsar.

use std::sync::Arc;

use callboard_core::{
    BrokerError,
    publish::{self, Hindrances, InFlight, Outgoing, Receipt},
};
use futures_util::{FutureExt, future::LocalBoxFuture};

use super::{
    Producer, check_name,
    pending::{Caller, Kind, Pending},
};
use crate::{protocol::outgoing, source::topic};

/// Refuses what Pulsar has no way to carry.
pub(crate) fn check(outgoing: &Outgoing) -> Result<(), BrokerError> {
    match outgoing.needs_stream {
        true => Err(BrokerError::invalid(
            "expectations are for JetStream, and this is Pulsar",
        )),
        false => Ok(()),
    }
}

/// Also what only sending would find otherwise.
pub(crate) fn check_whole(outgoing: &Outgoing) -> Result<(), BrokerError> {
    check(outgoing).and_then(|()| check_name(&outgoing.message.subject))
}

impl publish::Producer for Producer {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let (count, first_reply) = (batch.len(), batch.first().filter(|it| it.is_reply));
        let (caller, failures) =
            Caller::new(first_reply.map_or(Kind::Publish, |_| Kind::Reply), count);
        let mut messages = Vec::<Pending>::with_capacity(count);
        let enqueue = |messages: Vec<Pending>| {
            if let Some(topic) = messages.first().map(|it| it.message.subject.clone()) {
                self.enqueue(&topic, messages);
            }
        };
        for (place, outgoing) in batch.into_iter().enumerate() {
            let checked = check(&outgoing);
            let pending = Pending::new(&caller, place, outgoing.message, outgoing.delay);
            if messages
                .last()
                .is_some_and(|it| it.message.subject != pending.message.subject)
            {
                enqueue(std::mem::take(&mut messages));
            }
            match checked {
                Ok(()) => messages.push(pending),
                Err(error) => pending.fail(error),
            }
        }
        enqueue(messages);
        let receipts = failures.map(move |failures| {
            let mut receipts = vec![Ok(Receipt::default()); count];
            for (place, error) in failures {
                receipts[place] = Err(error);
            }
            receipts
        });
        Box::pin(async { InFlight(receipts.boxed_local()) })
    }

    fn confirms_together(&self) -> bool {
        true
    }

    fn precheck(&self) -> Option<publish::Precheck> {
        let shared = self.shared.clone();
        Some(Arc::new(move |it| {
            check_whole(it)?;
            let compression = || {
                shared
                    .settings_of(topic::short(&it.message.subject))
                    .compression
            };
            outgoing::check_size(&it.message, shared.max_message_bytes, compression)
        }))
    }

    fn hindrances(&self) -> Option<Hindrances> {
        let topics = Arc::downgrade(&self.topics);
        Some(Arc::new(move |name| {
            let topics = topics.upgrade()?;
            topics.lock().get(topic::short(name))?.0.hindrance()
        }))
    }
}
