//! Replies: a message is acknowledged only once the broker has confirmed its reply.

use std::{collections::BTreeMap, mem, sync::Arc};

use callboard_core::{
    BrokerError, Encode, MESSAGE_ID_HEADER, Message, Outcome,
    broker::{Concern, Delivery},
    publish::{Address, Outgoing, ProduceRequest, Receipts, Router},
};
use parking_lot::Mutex;

use super::{Subscription, settler::settle};
use crate::mailbox::Finished;

/// Where one subscription's replies go.
#[derive(Clone)]
pub struct ReplyRoute {
    /// The mount's `reply_to`. Without one, a reply goes to the requester.
    pub address: Option<Address>,
    /// The subscription's own broker.
    pub broker: usize,
    /// With a message's position, the id of its reply.
    pub id_prefix: String,
}

pub(crate) struct Replies {
    route: ReplyRoute,
    router: Arc<Router>,
    /// See [`Outgoing::is_awaited`].
    is_awaited: bool,
    unconfirmed: Mutex<Unconfirmed>,
}

/// The messages whose replies are on their way, by batch.
#[derive(Default)]
struct Unconfirmed {
    batches: BTreeMap<u64, Vec<Delivery>>,
    sent: u64,
}

impl Replies {
    pub(crate) fn new(route: ReplyRoute, router: Arc<Router>, is_awaited: bool) -> Self {
        Self {
            route,
            router,
            is_awaited,
            unconfirmed: Mutex::default(),
        }
    }

    pub(crate) fn take_unconfirmed(&self) -> Vec<Delivery> {
        let batches = mem::take(&mut self.unconfirmed.lock().batches);
        batches.into_values().flatten().collect()
    }

    /// Why they wait, if they do.
    pub(super) fn hindrance(&self) -> Option<String> {
        let has_replies = !self.unconfirmed.lock().batches.is_empty();
        let address = self.route.address.as_ref().filter(|_| has_replies)?;
        let cause = self.router.hindrance(address)?;
        Some(format!("replies to {:?} wait: {cause}", address.name))
    }

    /// Encodes a reply, on the handler's thread. `None` if nobody waits for one.
    pub(crate) fn draft(
        &self,
        value: &dyn Encode,
        input: &Message,
    ) -> Result<Option<Box<Outgoing>>, BrokerError> {
        let (route, router) = (&self.route, &self.router);
        let mut reply = match (&route.address, input.reply()) {
            (Some(address), _) => router.draft(address, value)?,
            (None, Some(inbox)) => router.draft(
                &Address {
                    broker: route.broker,
                    name: inbox.into(),
                    needs_stream: false,
                    schema: None,
                    keeps_key: false,
                },
                value,
            )?,
            (None, None) => return Ok(None),
        };
        if route.address.is_some()
            && let Some(position) = input.position.id()
        {
            reply
                .message
                .headers
                .append(MESSAGE_ID_HEADER, [&*route.id_prefix, &position].concat());
        }
        if route.address.as_ref().is_some_and(|it| it.keeps_key)
            && let Some(from) = &input.details
            && (from.key.is_some() || from.ordering_key.is_some())
        {
            let to = reply.message.details_mut();
            (to.key, to.key_is_base64) = (from.key.clone(), from.key_is_base64);
            to.ordering_key.clone_from(&from.ordering_key);
        }
        reply.is_reply = true;
        reply.is_awaited = self.is_awaited;
        router.intercept(&mut reply.message, Some(input))?;
        Ok(Some(Box::new(reply)))
    }
}

/// Sends replies in order. Their receipts are awaited on the engine's thread.
pub(super) fn send_replies(
    subscription: &Arc<Subscription>,
    inputs: Vec<Delivery>,
    replies: Vec<Outgoing>,
) {
    let Replies {
        route,
        router,
        unconfirmed,
        ..
    } = &subscription.replies;
    let broker = route.address.as_ref().map_or(route.broker, |it| it.broker);
    let (count, mut unconfirmed) = (inputs.len(), unconfirmed.lock());
    unconfirmed.sent += 1;
    let (number, owner) = (unconfirmed.sent, subscription.clone());
    unconfirmed.batches.insert(number, inputs);
    let confirmed = Box::new(move |receipts| confirm(&owner, number, receipts));
    let sent = router.send(broker, ProduceRequest::Replies(replies, confirmed));
    drop(unconfirmed);
    if let Err(cause) = sent {
        confirm(subscription, number, vec![Err(cause); count]);
    }
}

fn confirm(subscription: &Arc<Subscription>, number: u64, receipts: Receipts) {
    // Shutdown may have handed them back.
    let Some(inputs) = subscription
        .replies
        .unconfirmed
        .lock()
        .batches
        .remove(&number)
    else {
        return;
    };
    let explain = |cause: &BrokerError| format!("its reply was not published: {cause}");
    let refusals = || receipts.iter().filter_map(|it| it.as_ref().err());
    let cause = refusals().next().map(explain);
    let cause = cause.map(|cause| format!("a message is retried because {cause}"));
    if cause.is_some() {
        subscription
            .mailbox
            .with(|it| it.break_order(refusals().count()));
    }
    subscription.monitor.report(Concern::Replies, cause);
    let mut receipts = receipts.iter();
    let finished = inputs.into_iter().map(|input| {
        let outcome = match receipts.next() {
            Some(Ok(_)) => Outcome::Ack,
            Some(Err(cause)) => Outcome::Failed(explain(cause)),
            None => Outcome::Failed("its reply got no receipt".to_owned()),
        };
        Finished::new(input, outcome)
    });
    settle(subscription, finished.collect());
}
