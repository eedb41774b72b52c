//! What a feed does beyond the rest where its mount keeps keys in order.

use std::{mem::take, time::Duration};

use callboard_core::{
    TimerQueue, after,
    broker::{Concern, Delivery, Dispatcher, Settlement, Verdict},
};
use futures_util::FutureExt;
use tokio::time::Instant;

use super::{Response, StreamFeed};
use crate::{
    dead_letters::notes::ConsumerNotes,
    jetstream::{
        leases::place,
        order::{Look, Order, Step},
    },
};

/// A change of owner takes longer, so a retry that is due sooner needs no note.
const SHORT_WAIT: Duration = Duration::from_millis(200);
/// A retry counts as due this much early, since the server's clock may run a little faster.
const TOLERANCE: Duration = Duration::from_millis(10);
/// How long a pull for recalled messages waits for more.
const RECALL_EXPIRY: Duration = Duration::from_millis(50);
/// How long order may be in doubt before health says so.
const LONG_DOUBT: Duration = Duration::from_secs(15);

pub(super) struct Keyed {
    pub(super) order: Order,
    notes: ConsumerNotes,
    /// The dispatcher's count when it last took over. `None` while it is paused.
    pub(super) takeovers: Option<u64>,
    /// Whether it has said since then that it holds nothing.
    has_let_go: bool,
    /// Retries that were recalled on their last delivery, and so must wait here.
    pub(super) last_retries: TimerQueue<Delivery>,
}

impl Keyed {
    pub(super) fn new(notes: ConsumerNotes, expects_rival: bool) -> Self {
        Self {
            order: Order::new(expects_rival),
            notes,
            takeovers: None,
            has_let_go: false,
            last_retries: TimerQueue::default(),
        }
    }

    /// All that it holds, for the engine to hand back.
    pub(super) fn give_up(&mut self) -> Vec<Delivery> {
        self.takeovers = None;
        let mut held = self.order.give_up();
        held.extend(std::iter::from_fn(|| Some(self.last_retries.pop()?.1)));
        held
    }
}

/// Has a retry's due time saved before its NAK, for the next owner.
pub(super) fn note_wait(Settlement { delivery, verdict }: &mut Settlement) {
    if let Verdict::Retry(delay) = *verdict
        && (delay >= SHORT_WAIT || delivery.history.as_ref().is_some_and(|it| it.attempts > 0))
    {
        delivery.note_wait(delay);
    }
}

impl StreamFeed {
    /// Follows changes of owner, and fetches what was recalled. Says whether new messages may be.
    pub(super) async fn keep_order(&mut self, dispatcher: &mut Dispatcher) -> bool {
        let (Some(keyed), now) = (&mut self.keyed, Instant::now()) else {
            return true;
        };
        if dispatcher.is_paused() {
            dispatcher.deliver(keyed.give_up());
            dispatcher.intake().report(Concern::KeyOrder, None);
            return false;
        }
        dispatcher.deliver(Vec::from_iter(std::iter::from_fn(|| {
            keyed.last_retries.pop_due(now)
        })));
        if keyed.takeovers.replace(dispatcher.takeovers()) != Some(dispatcher.takeovers()) {
            keyed.has_let_go = false;
            let stale = keyed.order.take_over(now);
            self.send_back(stale);
        }
        if !self.link.is_up() {
            return false;
        }
        if self.order().is_some_and(Order::take_stray_pull) {
            self.drop_pulls(dispatcher, &mut Vec::new()).await;
            self.inquiry.hurry();
        }
        let may_pull = self.pulls.may_open() && self.pulls.owed() == 0;
        let Some(order) = self
            .keyed
            .as_mut()
            .map(|it| &mut it.order)
            .filter(|it| it.is_in_doubt())
        else {
            return true;
        };
        self.inquiry.is_urgent = true;
        match may_pull.then(|| order.next_pull()).flatten() {
            Some(0) => self.inquiry.hurry(),
            Some(messages) => self.pull(messages, RECALL_EXPIRY).await,
            None => {}
        }
        false
    }

    pub(super) fn order(&mut self) -> Option<&mut Order> {
        self.keyed.as_mut().map(|it| &mut it.order)
    }

    /// Only those that come again will run, as when another owner may have finished them.
    fn send_back(&mut self, stale: Vec<Delivery>) {
        let verdict = Verdict::HandBack;
        for delivery in stale {
            if let Some(settlement) = self.admission.settle(Settlement { delivery, verdict }) {
                self.tell(settlement, Instant::now());
            }
        }
    }

    /// Gives the mailbox deliveries that have their notes.
    pub(super) fn pass_on(&mut self, deliveries: &mut Vec<Delivery>, dispatcher: &mut Dispatcher) {
        if let Some(keyed) = self.keyed.as_ref().filter(|_| !deliveries.is_empty()) {
            if keyed.order.is_taking_over() {
                return self.send_back(take(deliveries));
            }
            let counts_recalls = self.consumer.limit("max_deliver").is_some();
            for delivery in &mut *deliveries {
                let Some(note) = delivery.history.as_ref().filter(|it| it.attempts > 0) else {
                    continue;
                };
                delivery.attempt = match note.attempts.saturating_add(1) {
                    // Under its earlier number, it holds its key and waits out the rest of its delay.
                    _ if note.wait_left() > TOLERANCE => note.attempts,
                    next if counts_recalls => next.max(delivery.attempt),
                    next => next,
                };
            }
        }
        dispatcher.deliver(deliveries);
    }

    /// Notes a retry that the server is to hold. Returns it unless that would not deliver it again.
    pub(super) fn await_retry(
        &mut self,
        mut delivery: Delivery,
        delay: Duration,
    ) -> Option<Delivery> {
        let Some(keyed) = &mut self.keyed else {
            return Some(delivery);
        };
        let (position, due) = (delivery.message.position, after(Instant::now(), delay));
        let limit = self.consumer.limit("max_deliver");
        match limit.and_then(|limit| {
            self.leases
                .deliveries(position)
                .filter(|it| u64::from(*it) >= limit)
        }) {
            Some(deliveries) => {
                delivery.attempt = deliveries;
                self.admission.notes.assume(&delivery);
                keyed.last_retries.push(due, delivery);
                None
            }
            None => {
                keyed.order.wait(place(position), due);
                Some(delivery)
            }
        }
    }

    /// Acts on a look at a consumer that is able to deliver.
    pub(super) async fn review_order(&mut self, dispatcher: &mut Dispatcher) {
        let is_owner = |it: &&mut Keyed| {
            it.takeovers == Some(dispatcher.takeovers()) && !dispatcher.is_paused()
        };
        let Some(keyed) = self.keyed.as_mut().filter(is_owner) else {
            return;
        };
        let (consumer, intake) = (&self.consumer, dispatcher.intake().clone());
        let pulls = consumer.info["num_waiting"].as_u64().unwrap_or(0);
        let look = Look {
            pending: consumer.unacknowledged(),
            deliveries: consumer.deliveries(),
            ack_floor: consumer.ack_floor,
            delivered: consumer.delivered(),
            backlog: consumer.backlog(),
            other_pulls: pulls.saturating_sub((!keyed.order.is_still).into()),
            leased: self.leases.count_through(consumer.delivered()),
            is_fetching: !intake.demand().paused && consumer.pause().is_none(),
            is_settled: !self.admission.is_busy() && self.admission.steps.is_empty(),
        };
        let step = keyed.order.look(look, Instant::now());
        intake.count_order_breaks(take(&mut keyed.order.breaks));
        let rival = keyed.order.has_rival().then(|| {
            format!(
                "another reader takes messages from consumer {:?} without its lease, such as a replica \
                 of an older release, so keys lose their order until that has stopped",
                consumer.name
            )
        });
        intake.report(Concern::KeyOrder, rival);
        match step {
            None => {}
            Some(Step::List) => {
                let listing = keyed.notes.clone().sequences();
                self.request(listing.map(Response::Listed));
            }
            Some(Step::Recall(_)) if consumer.pause().is_some() => keyed.order.disturbed(),
            Some(Step::Recall(sequences)) => {
                for sequence in sequences
                    .into_iter()
                    .filter(|it| !self.leases.has_sequence(*it))
                {
                    self.settlements.recall(sequence, look.deliveries);
                }
                self.flushed().await.await;
            }
            Some(Step::SendBack(early)) => {
                self.send_back(early);
                self.inquiry.hurry();
            }
            Some(Step::Release(held)) => {
                let (leases, order) = (&self.leases, &keyed.order);
                intake.forget_retries(&|it, _| !leases.has(it) && !order.awaits(place(it)));
                let mut ready = Vec::new();
                for (delivery, may_have_note) in held {
                    Self::admit(
                        &mut self.admission,
                        self.trusted,
                        delivery,
                        may_have_note,
                        &mut ready,
                    );
                }
                self.pass_on(&mut ready, dispatcher);
            }
        }
    }

    /// For health, if order has long been in doubt.
    pub(super) fn long_doubt(&self) -> Option<String> {
        let time = self
            .keyed
            .as_ref()?
            .order
            .doubted_for()
            .filter(|it| *it >= LONG_DOUBT)?;
        Some(format!(
            "to keep keys in order, new messages have waited {} s for earlier ones to come back \
             from consumer {:?}, which has {} unacknowledged",
            time.as_secs(),
            self.consumer.name,
            self.consumer.unacknowledged()
        ))
    }

    /// While it is paused: lets the next owner begin, once the server has all settlements.
    pub(super) async fn make_way(&mut self, dispatcher: &Dispatcher) {
        let is_empty = self.leases.len() == 0 && self.admission.steps.is_empty();
        if let Some(keyed) = self.keyed.as_mut().filter(|_| is_empty) {
            if !std::mem::replace(&mut keyed.has_let_go, true) {
                self.flushed().await.await;
            }
            // It may have become the owner again meanwhile.
            if dispatcher.intake().is_paused() {
                dispatcher.intake().let_go();
            }
        }
    }
}
