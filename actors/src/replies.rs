//! Replies: a message is acknowledged only once the broker has confirmed its reply.

use std::{collections::BTreeMap, sync::Arc};

use callboard_core::{
    Encode, MESSAGE_ID_HEADER, Message, Outcome,
    publish::{Address, Outgoing, Parcel, Receipts},
    transport::{Concern, Delivery},
};

use crate::{mailbox::Finished, subscription::Subscription};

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

/// The messages whose replies are on their way, by parcel.
#[derive(Default)]
pub(crate) struct Unconfirmed {
    parcels: BTreeMap<u64, Vec<Delivery>>,
    sent: u64,
}

impl Unconfirmed {
    pub(crate) fn take_all(&mut self) -> impl Iterator<Item = Delivery> + use<> {
        std::mem::take(&mut self.parcels).into_values().flatten()
    }
}

impl Subscription {
    /// Encodes a reply, on the handler's thread. `None` if nobody waits for one.
    pub(crate) fn draft_reply(
        &self,
        value: &dyn Encode,
        input: &Message,
    ) -> Result<Option<Box<Outgoing>>, String> {
        let (route, publisher) = (&self.replies, &self.site.publisher);
        let mut reply = match (&route.address, input.reply()) {
            (Some(address), _) => publisher.draft(address, value)?,
            (None, Some(inbox)) => publisher.draft(
                &Address {
                    broker: route.broker,
                    name: inbox.into(),
                    needs_stream: false,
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
        reply.is_awaited = self.abilities.keeps;
        publisher.inspect(&mut reply.message, Some(input))?;
        Ok(Some(Box::new(reply)))
    }

    /// Sends replies in order. Their receipts are awaited on the engine's thread.
    pub(crate) fn send_replies(self: &Arc<Self>, inputs: Vec<Delivery>, replies: Vec<Outgoing>) {
        let count = inputs.len();
        let broker = self
            .replies
            .address
            .as_ref()
            .map_or(self.replies.broker, |it| it.broker);
        let mut unconfirmed = self.unconfirmed.lock();
        unconfirmed.sent += 1;
        let number = unconfirmed.sent;
        unconfirmed.parcels.insert(number, inputs);
        let subscription = self.clone();
        let confirm = Box::new(move |receipts| subscription.confirm_replies(number, receipts));
        let posted = self
            .site
            .publisher
            .post(broker, Parcel::Replies(replies, confirm));
        drop(unconfirmed);
        if let Err(cause) = posted {
            self.confirm_replies(number, vec![Err(cause); count]);
        }
    }

    fn confirm_replies(self: &Arc<Self>, number: u64, receipts: Receipts) {
        // Shutdown may have handed them back.
        let Some(inputs) = self.unconfirmed.lock().parcels.remove(&number) else {
            return;
        };
        let explain = |cause: &String| format!("its reply was not published: {cause}");
        let refusal = receipts.iter().find_map(|receipt| receipt.as_ref().err());
        self.set_trouble(
            Concern::Replies,
            refusal.map(|cause| format!("a message is retried because {}", explain(cause))),
        );
        self.mailbox
            .lock()
            .break_order(receipts.iter().filter(|receipt| receipt.is_err()).count());
        let mut receipts = receipts.iter();
        let finished = inputs.into_iter().map(|input| {
            let outcome = match receipts.next() {
                Some(Ok(_)) => Outcome::Ack,
                Some(Err(cause)) => Outcome::Failed(explain(cause)),
                None => Outcome::Failed("its reply got no receipt".to_owned()),
            };
            Finished::new(input, outcome)
        });
        self.settle(finished.collect::<Vec<_>>().into());
    }
}
