//! Deliveries on their way from a broker to a mailbox.
//!
//! Passing a message's own allocations to another core and back costs as much as decoding it. So a
//! small one with nothing to remember travels as bytes beside its neighbours'. The thread that
//! runs it makes it anew, in the allocations of one that it has finished.
//!
//! Measured on `core-128`: without the bytes, 10% less throughput and 18% more CPU; with the bytes
//! and fresh allocations, 17% less and 25% more.

use std::{array::from_fn, cell::RefCell, collections::VecDeque, sync::Arc};

use bytes::{Bytes, BytesMut};

use super::Delivery;
use crate::Message;

/// The most that a message may [weigh](Message::weight) and still be copied.
const SMALL: usize = 768;
/// In place of a small message's lengths.
const WHOLE: u16 = u16::MAX;
/// How many finished messages a thread keeps: 3 MiB at most.
const MAX_FINISHED: usize = 4096;

thread_local!(static FINISHED: RefCell<Vec<Arc<Message>>> = const { RefCell::new(Vec::new()) });

/// Deliveries in order.
#[derive(Debug, Default)]
pub struct Deliveries {
    /// For each small message, the lengths of its payload and subject, its number of headers, its
    /// attempt, and the lengths of the headers' names and values. Whole
    /// deliveries after the last have no entry.
    lengths: Vec<u16>,
    text: String,
    payloads: Vec<u8>,
    /// How far each of those three has been read.
    read: [usize; 3],
    whole: VecDeque<Delivery>,
    /// How many of `whole` have an entry in `lengths`.
    marked: usize,
    small: usize,
    small_weight: usize,
    is_weighed: bool,
}

impl From<Vec<Delivery>> for Deliveries {
    fn from(deliveries: Vec<Delivery>) -> Self {
        Self {
            whole: deliveries.into(),
            ..Self::default()
        }
    }
}

/// Leaves the vector empty, with room for as many again.
impl From<&mut Vec<Delivery>> for Deliveries {
    fn from(deliveries: &mut Vec<Delivery>) -> Self {
        if deliveries.is_empty() {
            return Self::default();
        }
        let mut deliveries = std::mem::replace(deliveries, Vec::with_capacity(deliveries.len()));
        if deliveries.capacity() > deliveries.len() * 4 {
            deliveries.shrink_to_fit();
        }
        deliveries.into()
    }
}

impl Deliveries {
    /// How many are left.
    pub fn len(&self) -> usize {
        self.small + self.whole.len()
    }

    /// Whether none are.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Leaves none, and room for as much again.
    pub fn take(&mut self) -> Self {
        let next = Self {
            lengths: Vec::with_capacity(self.lengths.len()),
            text: String::with_capacity(self.text.len()),
            payloads: Vec::with_capacity(self.payloads.len()),
            whole: VecDeque::with_capacity(self.whole.len()),
            ..Self::default()
        };
        let mut taken = std::mem::replace(self, next);
        // It must not hold much more memory than it weighs.
        if taken.whole.capacity() * 64 + taken.payloads.capacity() > taken.len() * SMALL {
            taken.lengths.shrink_to_fit();
            taken.text.shrink_to_fit();
            taken.payloads.shrink_to_fit();
            taken.whole.shrink_to_fit();
        }
        taken
    }

    /// Adds a delivery as it is.
    #[inline]
    pub fn push(&mut self, delivery: Delivery) {
        self.whole.push_back(delivery);
    }

    /// Adds a delivery of a message that has only these parts, and says so, if it is small. It has
    /// no receipt, so this is for a broker that needs no settlement.
    #[inline]
    pub fn push_small<'a>(
        &mut self,
        subject: &str,
        headers: impl Iterator<Item = (&'a str, &'a str)> + Clone,
        payload: &[u8],
        attempt: u32,
    ) -> bool {
        let weight = Message::weight_of(subject, headers.clone(), payload);
        if weight > SMALL || attempt > u16::MAX.into() {
            return false;
        }
        while self.marked < self.whole.len() {
            self.lengths.push(WHOLE);
            self.marked += 1;
        }
        let lengths = [
            payload.len(),
            subject.len(),
            headers.clone().count(),
            attempt as usize,
        ];
        self.lengths.extend(lengths.map(|it| it as u16));
        self.payloads.extend_from_slice(payload);
        self.text.push_str(subject);
        for text in headers.flat_map(<[_; 2]>::from) {
            self.lengths.push(text.len() as u16);
            self.text.push_str(text);
        }
        self.small += 1;
        self.small_weight += weight;
        true
    }

    /// Those that were added as they are.
    pub fn whole(&self) -> impl Iterator<Item = &Delivery> {
        self.whole.iter()
    }

    /// The same, to change.
    pub fn whole_mut(&mut self) -> impl Iterator<Item = &mut Delivery> {
        self.whole.iter_mut()
    }

    /// Has each delivery carry its [`weight`](Delivery::weight), and returns their sum.
    pub fn weigh(&mut self) -> usize {
        self.is_weighed = true;
        let weights = self.whole.iter_mut().map(|delivery| {
            delivery.weight = delivery.message.weight();
            delivery.weight
        });
        weights.sum::<usize>() + self.small_weight
    }

    /// What one of its heavier messages weighs, if it has any. A sample is enough, and leaves most
    /// messages untouched until their handler reads them.
    pub(super) fn typical_weight(&self) -> Option<usize> {
        let sample = self.whole.iter().step_by(16).map(|it| it.message.weight());
        sample.max().max(self.small_weight.checked_div(self.small))
    }

    /// All that are left.
    pub fn into_vec(mut self) -> Vec<Delivery> {
        let mut deliveries = VecDeque::new();
        self.unpack(usize::MAX, &mut deliveries);
        deliveries.into()
    }

    /// Moves the first `count` to the back of `queue`.
    pub fn unpack(&mut self, count: usize, queue: &mut VecDeque<Delivery>) {
        let mut left = count.min(self.len());
        queue.reserve(left);
        FINISHED.with_borrow_mut(|finished| {
            while left > 0
                && let Some(next) = self.lengths.get(self.read[0])
            {
                left -= 1;
                if *next == WHOLE {
                    (self.read[0], self.marked) = (self.read[0] + 1, self.marked - 1);
                    queue.extend(self.whole.pop_front());
                } else {
                    let blank = || Message::new(Arc::default(), Bytes::new()).into();
                    self.next_small(finished.pop().unwrap_or_else(blank), queue);
                }
            }
        });
        queue.extend(self.whole.drain(..left));
    }

    /// Keeps the allocations of a finished delivery that travelled as bytes. Returns any other.
    #[inline]
    pub fn recycle(delivery: Delivery) -> Option<Delivery> {
        if !delivery.was_bytes {
            return Some(delivery);
        }
        FINISHED.with_borrow_mut(|finished| {
            if finished.len() < MAX_FINISHED {
                finished.push(delivery.message);
            }
        });
        None
    }

    /// Makes it in `spare`, and adds it to `queue`.
    #[inline]
    fn next_small(&mut self, mut spare: Arc<Message>, queue: &mut VecDeque<Delivery>) {
        let [at, text_at, payload_at] = &mut self.read;
        let [payload, subject, headers, attempt] =
            from_fn(|it| usize::from(self.lengths[*at + it]));
        let headers = &self.lengths[*at + 4..][..headers * 2];
        let payload = &self.payloads[*payload_at..][..payload];
        *at += 4 + headers.len();
        *payload_at += payload.len();
        let mut text = |length: usize| {
            *text_at += length;
            &self.text[*text_at - length..*text_at]
        };

        let message = Arc::make_mut(&mut spare);
        let subject = text(subject);
        if *message.subject != *subject {
            message.subject = subject.into();
        }
        let headers = headers.chunks(2);
        (message.headers).refill(headers.map(|it| (text(it[0].into()), text(it[1].into()))));
        // Once split, a buffer turns into `Bytes` and back with no allocation.
        let buffer = std::mem::take(&mut message.payload).try_into_mut();
        let mut buffer =
            buffer.unwrap_or_else(|_| BytesMut::with_capacity(payload.len()).split_off(0));
        buffer.clear();
        buffer.extend_from_slice(payload);
        message.payload = buffer.freeze();

        let weight = message.weight();
        (self.small, self.small_weight) = (self.small - 1, self.small_weight - weight);
        // Set in place, since the move would wait for these writes.
        let delivery = queue.push_back_mut(Delivery::new(spare, 0, attempt as u32));
        delivery.was_bytes = true;
        delivery.weight = if self.is_weighed { weight } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn message() -> impl Strategy<Value = Message> {
        let headers = vec(("[Aaé]{0,2}", "[xé]{0,9}"), 0..4);
        ("[abé]{0,2}", headers, 0..SMALL, any::<u8>()).prop_map(|(subject, headers, size, byte)| {
            let mut message = Message::new(subject, vec![byte; size]);
            if byte < 20 {
                message.details_mut().reply = Some("inbox".into());
            }
            message.with_headers(headers.into_iter().collect())
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_come_out_as_they_went_in_whatever_their_spares_held(
            steps in vec((vec(message(), 0..6), 0..7_usize, 0..4), 0..30),
        ) {
            let (mut deliveries, mut model, mut held) = (Deliveries::default(), VecDeque::new(), Vec::new());
            for (messages, count, reader) in steps {
                model.extend(messages.clone());
                for it in messages {
                    if it.details.is_some() || !deliveries.push_small(&it.subject, it.headers.iter(), &it.payload, 1) {
                        deliveries.push(Delivery::new(it, 0, 1));
                    }
                }
                prop_assert_eq!(deliveries.weigh(), model.iter().map(Message::weight).sum::<usize>());
                let mut queue = VecDeque::new();
                deliveries.unpack(count, &mut queue);
                prop_assert_eq!(queue.len(), count.min(model.len()));
                for (delivery, sent) in queue.into_iter().zip(model.drain(..count.min(model.len()))) {
                    prop_assert_eq!((&*delivery.message, delivery.weight), (&sent, sent.weight()));
                    // What a handler still holds must not change.
                    match reader {
                        0 => held.push((delivery.message.clone(), sent)),
                        1 => held.push((Message::clone(&delivery.message).into(), sent)),
                        _ => {}
                    }
                    Deliveries::recycle(delivery);
                }
                prop_assert_eq!(deliveries.len(), model.len());
            }
            prop_assert!(held.iter().all(|(kept, sent)| **kept == *sent));
        }
    }
}
