//! Replies: a message is acknowledged only once the broker has confirmed its reply.

use std::{collections::BTreeMap, mem, sync::Arc};

use callboard_core::{
    BrokerError, Encode, Envelope, MESSAGE_ID_HEADER, Message, Outcome,
    broker::{Concern, Delivery},
    one_line,
    publish::{Address, Outgoing, ProduceRequest, PublishError, Receipts, Router},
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
    /// Whether a message of its source may have a requester.
    pub has_requesters: bool,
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
    batches: BTreeMap<u64, Batch>,
    sent: u64,
}

struct Batch {
    broker: usize,
    /// Where the reply to each input goes.
    subjects: Vec<Arc<str>>,
    inputs: Vec<Delivery>,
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
        batches.into_values().flat_map(|it| it.inputs).collect()
    }

    /// Why they wait, if they do.
    pub(super) fn hindrance(&self) -> Option<String> {
        self.unconfirmed.lock().batches.values().find_map(|batch| {
            let name = batch.subjects.first()?;
            let cause = self.router.hindrance(batch.broker, name)?;
            Some(format!(
                "replies to {:?} wait: {cause}",
                one_line(name, 256)
            ))
        })
    }

    /// Encodes a reply, on the handler's thread. `None` if nobody waits for one.
    pub(crate) fn draft(
        &self,
        value: &dyn Encode,
        envelope: Option<&Envelope>,
        input: &Message,
    ) -> Result<Option<Box<Outgoing>>, BrokerError> {
        let (route, router) = (&self.route, &self.router);
        let own = envelope.and_then(|it| it.destination.as_ref());
        let own = own.map(|it| router.find(it)).transpose()?;
        let address = own.as_ref().or(route.address.as_ref());
        let mut reply = match (address, input.reply()) {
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
            (None, None) if route.has_requesters => return Ok(None),
            (None, None) => {
                return Err(BrokerError::invalid(
                    "it has no destination; name one with `Response::to` or the mount's `reply_to`",
                ));
            }
        };
        if let Some(envelope) = envelope {
            reply.message.headers.clone_from(&envelope.headers);
        }
        if address.is_some()
            && reply.message.headers.get_str(MESSAGE_ID_HEADER).is_none()
            && let Some(position) = input.position.id()
        {
            reply
                .message
                .headers
                .append(MESSAGE_ID_HEADER, [&*route.id_prefix, &position].concat());
        }
        if let Some(key) = envelope.and_then(|it| it.key.clone()) {
            reply.message.details_mut().key = Some(key);
        } else if address.is_some_and(|it| it.keeps_key)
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
    let route = &subscription.replies.route;
    // A batch is as slow as its slowest receipt, so it has one destination, or only ones like a
    // requester's, which a round trip confirms.
    let is_plain =
        |it: &Outgoing| route.has_requesters && it.broker == route.broker && !it.needs_stream;
    let batches = replies.chunk_by(|a, b| {
        (is_plain(a) && is_plain(b))
            || (a.broker, &a.message.subject) == (b.broker, &b.message.subject)
    });
    let batches = Vec::from_iter(batches.map(|it| (it[0].broker, it.len())));
    let (mut inputs, mut replies) = (inputs.into_iter(), replies.into_iter());
    for (broker, count) in batches {
        let inputs = inputs.by_ref().take(count).collect();
        send_batch(
            subscription,
            broker,
            inputs,
            replies.by_ref().take(count).collect(),
        );
    }
}

fn send_batch(
    subscription: &Arc<Subscription>,
    broker: usize,
    inputs: Vec<Delivery>,
    replies: Vec<Outgoing>,
) {
    let Replies {
        router,
        unconfirmed,
        ..
    } = &subscription.replies;
    let (count, mut unconfirmed) = (inputs.len(), unconfirmed.lock());
    unconfirmed.sent += 1;
    let (number, owner) = (unconfirmed.sent, subscription.clone());
    let subjects = replies
        .iter()
        .map(|it| it.message.subject.clone())
        .collect();
    unconfirmed.batches.insert(
        number,
        Batch {
            broker,
            subjects,
            inputs,
        },
    );
    let confirmed = Box::new(move |receipts| confirm(&owner, number, receipts));
    let sent = router.send(broker, ProduceRequest::Replies(replies, confirmed));
    drop(unconfirmed);
    if let Err(cause) = sent {
        confirm(subscription, number, vec![Err(cause); count]);
    }
}

fn confirm(subscription: &Arc<Subscription>, number: u64, receipts: Receipts) {
    // Shutdown may have handed them back.
    let Some(Batch {
        subjects, inputs, ..
    }) = subscription
        .replies
        .unconfirmed
        .lock()
        .batches
        .remove(&number)
    else {
        return;
    };
    let explain = |place: usize, cause: &BrokerError| {
        let error = PublishError::new(&subjects[place], cause.clone());
        format!("its reply was not published: {error}")
    };
    let mut refusals = receipts.iter().enumerate();
    let cause = refusals.find_map(|(place, it)| Some(explain(place, it.as_ref().err()?)));
    let cause = cause.map(|cause| format!("a message is retried because {cause}"));
    subscription.monitor.report(Concern::Replies, cause);
    let finished = inputs.into_iter().enumerate().map(|(place, input)| {
        let outcome = match receipts.get(place) {
            Some(Ok(_)) => Outcome::Ack,
            Some(Err(cause)) => Outcome::Failed(explain(place, cause)),
            None => Outcome::Failed("its reply got no receipt".to_owned()),
        };
        Finished::new(input, outcome)
    });
    settle(subscription, finished.collect());
}
