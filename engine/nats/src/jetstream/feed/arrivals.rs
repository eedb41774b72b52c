//! From the inbox to the mailbox.

use std::mem::take;

use callboard_core::{
    Position,
    broker::{Admission, Concern, Delivery, Dispatcher, NoteUse, Verdict},
};
use tokio::time::Instant;

use super::{StreamFeed, keyed::Keyed};
use crate::{
    connection::wire,
    jetstream::{
        leases::{Stamp, ack_prefix, place},
        pull::News,
    },
};

impl StreamFeed {
    /// Takes all that has arrived.
    pub(super) fn receive(
        &mut self,
        first: Option<async_nats::Message>,
        dispatcher: &mut Dispatcher,
        batch: &mut Vec<Delivery>,
    ) {
        let (mut messages, mut bytes, mut statuses) = (0, 0, Vec::new());
        let max_deliveries = self.consumer.limit("max_deliver");
        let is_owner = |it: &&mut Keyed| it.takeovers.is_some();
        let mut order = self.keyed.as_mut().filter(is_owner).map(|it| &mut it.order);
        let may_be_behind = self.recovery.may_be_behind(self.link.connection());
        let mut finished = Vec::new();
        wire::for_each_arrived(first, &mut self.inbox, |arrived| {
            // A stored message can carry a status line too, but only it has an ack subject.
            let ack_subject = arrived.reply.take();
            let stamp = ack_subject.as_deref().and_then(Stamp::parse);
            let (Some(ack_subject), Some(stamp)) = (ack_subject, stamp) else {
                return statuses.push((take(&mut messages), take(&mut bytes), arrived.clone()));
            };
            if messages == 0 && !ack_subject.starts_with(&self.settlements.prefix) {
                self.settlements.prefix = ack_prefix(&ack_subject).to_owned();
            }
            messages += 1;
            bytes += arrived.length as u64;
            let place = place(stamp.position);
            let is_repeat = stamp.deliveries > 1 || (may_be_behind && place.0 <= self.received);
            self.received = self.received.max(place.0);
            if let Position::Stream {
                consumer_sequence, ..
            } = stamp.position
            {
                self.retention.count(consumer_sequence, 1);
                if let Some(order) = &mut order {
                    order.count(consumer_sequence, place.0);
                }
            }
            // Its acknowledgement was lost, and later messages of its key may have run.
            if is_repeat && order.is_some() && self.settlements.has_acknowledged(place) {
                return finished.push((place, ack_subject));
            }
            let mut history = None;
            if stamp.deliveries > 1 || order.as_ref().is_some_and(|it| it.awaits(place)) {
                let comes_again = max_deliveries.is_none_or(|it| u64::from(stamp.deliveries) < it);
                if self.settlements.defers(place, &ack_subject, comes_again) {
                    return order.iter_mut().for_each(|it| it.deferred(place));
                }
                self.retention.release(place.0);
                history = self.histories.take(place);
            }
            let message = self.reader.read(arrived, stamp.position);
            if !self.leases.take(stamp.position, ack_subject) {
                return;
            }
            let mut delivery = Delivery::new(message, 0, stamp.deliveries);
            delivery.history = history;
            delivery.defect = self
                .scope
                .defect(&delivery.message.subject, stamp.deliveries > 1)
                .map(Box::new);
            let delivery = match &mut order {
                Some(order) => order.admit(delivery),
                None => Some(delivery),
            };
            if let Some(delivery) = delivery {
                Self::admit(&mut self.admission, self.trusted, delivery, false, batch);
            }
        });
        for (place, subject) in finished {
            (self.settlements).add(place, subject, Verdict::Ack, Instant::now());
        }
        for (messages_before, bytes_before, status) in statuses {
            self.count(messages_before, bytes_before, dispatcher);
            self.status(&status, dispatcher);
        }
        self.count(messages, bytes, dispatcher);
        // They came before any doubt that this burst has raised.
        self.pass_on(batch, dispatcher);
        self.reader.end_burst(&self.link.client);
    }

    /// Adds `delivery` to `batch`, unless it must wait for a note.
    #[inline]
    pub(super) fn admit(
        admission: &mut Admission,
        trusted: Option<u32>,
        delivery: Delivery,
        may_have_note: bool,
        batch: &mut Vec<Delivery>,
    ) {
        let note_use = match delivery.attempt {
            attempt if trusted.is_some_and(|it| attempt > it) => NoteUse::Watch,
            2.. if admission.notes.has_failures => NoteUse::Read,
            _ if may_have_note => NoteUse::Read,
            _ => NoteUse::None,
        };
        if note_use == NoteUse::None && delivery.history.as_ref().is_some_and(|it| it.attempts > 0)
        {
            admission.notes.assume(&delivery);
        }
        admission.add(delivery, note_use, batch);
    }

    fn count(&mut self, messages: usize, bytes: u64, dispatcher: &Dispatcher) {
        if messages == 0 {
            return;
        }
        self.pulls.delivered(messages, bytes);
        if !std::mem::replace(&mut self.has_delivered, true) {
            self.served(dispatcher);
        }
    }

    fn status(&mut self, message: &async_nats::Message, dispatcher: &Dispatcher) {
        match self.pulls.status(message) {
            News::Served => self.served(dispatcher),
            News::Doubt => self.doubt(),
            News::Refused(cause) => {
                dispatcher
                    .intake()
                    .report(Concern::Subscription, Some(cause));
                self.inquiry.is_urgent = true;
            }
            News::Stale => {}
        }
    }
}
