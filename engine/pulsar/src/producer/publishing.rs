//! Replies and published messages on Pulsar.

use std::sync::Arc;

use callboard_core::{
    BrokerError,
    publish::{self, Hindrances, InFlight, Outgoing, Receipt},
};
use futures_util::{FutureExt, future::LocalBoxFuture};

use super::{
    Producer, about,
    pending::{Caller, Kind, Pending},
};
use crate::source::topic;

/// Refuses what Pulsar has no way to carry.
pub(crate) fn check(outgoing: &Outgoing) -> Result<(), BrokerError> {
    match outgoing.needs_stream {
        true => Err(BrokerError::invalid(
            "expectations are for JetStream, and this is Pulsar",
        )),
        false => Ok(()),
    }
}

impl publish::Producer for Producer {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let (count, first_reply) = (batch.len(), batch.first().filter(|it| it.is_reply));
        // A caller of `publish` adds the name itself.
        let replies_go_to = first_reply.map(|it| it.message.subject.clone());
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
                receipts[place] = Err(match &replies_go_to {
                    Some(topic) => about(topic, error),
                    None => error,
                });
            }
            receipts
        });
        Box::pin(async { InFlight(receipts.boxed_local()) })
    }

    fn confirms_together(&self) -> bool {
        true
    }

    fn precheck(&self) -> Option<publish::Precheck> {
        Some(Arc::new(check))
    }

    fn hindrances(&self) -> Option<Hindrances> {
        let topics = Arc::downgrade(&self.topics);
        Some(Arc::new(move |name| {
            let topics = topics.upgrade()?;
            topics.lock().get(topic::short(name))?.0.hindrance()
        }))
    }
}
