//! How a feed notices that its consumer does not serve it, says why, and carries on.

use std::{collections::BTreeSet, mem::take, time::Duration};

use callboard_core::{
    BrokerError,
    broker::{Concern, Delivery, Dispatcher, Verdict},
};
use futures_util::FutureExt;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{Response, StreamFeed};
use crate::{
    connection::{api::STREAM_NOT_FOUND, link::Condition, refusals::explain},
    jetstream::{
        inquiry::Answer,
        leases::{Place, place},
        order::Order,
        seek::time_of,
        settlements::ack_subject,
        unparsable::{Findings, Suspicion},
    },
};

/// The server's limit, past which its redelivery timer yields to acknowledgements.
const CROWD: u64 = 1024;
/// Unexplained ends of the connection, with the same message unsettled, that health mentions.
const MANY_DROPS: u32 = 3;
/// How long shutdown waits for each answer, so that it can ask again after an election.
const LAST_ANSWER: Duration = Duration::from_millis(600);

pub(super) struct Recovery {
    connection: u64,
    /// Whether settlements may have been lost since the consumer was last seen in order.
    is_disturbed: bool,
    /// Whether the consumer has yet to be seen as far as this feed has been, since then. A server
    /// that is killed forgets its latest deliveries.
    may_be_behind: bool,
    /// Whether the next pull waits for an inquiry. After an election, a pull would fetch what those
    /// settlements were to prevent. Without a quorum, pulls pile up and are all filled at once.
    awaits_inquiry: bool,
    /// Whether the last pull got no answer at all.
    was_ignored: bool,
    /// Whether the server denies pulls or acknowledgements.
    is_denied: bool,
    /// Whether health shows what an inquiry found, which the next may find to be over.
    shows_inquiry: bool,
    /// Whether the consumer is another one, whose stream has not been looked at.
    is_remade: bool,
    suspicion: Suspicion,
    /// Above the ack floor, the messages that searches have found.
    unparsable: BTreeSet<Place>,
    /// The ack floor when a search last failed, how often that happened there, and why.
    failed_searches: (u64, u32, String),
}

impl Recovery {
    pub(super) fn new(connection: u64) -> Self {
        Self {
            connection,
            is_disturbed: false,
            may_be_behind: false,
            awaits_inquiry: false,
            was_ignored: false,
            is_denied: false,
            shows_inquiry: false,
            is_remade: false,
            suspicion: Suspicion::default(),
            unparsable: BTreeSet::new(),
            failed_searches: Default::default(),
        }
    }

    pub(super) fn may_be_behind(&self, connection: u64) -> bool {
        self.may_be_behind || self.is_disturbed || connection != self.connection
    }

    pub(super) fn allows_pulls(&self) -> bool {
        !self.awaits_inquiry && !self.is_denied
    }
}

impl StreamFeed {
    pub(super) fn doubt(&mut self) {
        self.pulls.abandon();
        self.order().into_iter().for_each(Order::disturbed);
        (self.recovery.is_disturbed, self.recovery.awaits_inquiry) = (true, true);
        self.inquiry.is_urgent = true;
    }

    pub(super) fn served(&mut self, dispatcher: &Dispatcher) {
        self.recovery.was_ignored = false;
        if !self.recovery.is_denied {
            dispatcher.intake().report(Concern::Subscription, None);
        }
    }

    pub(super) fn link_changed(&mut self, condition: Condition) {
        let known = std::mem::replace(&mut self.recovery.connection, condition.connection);
        if known != condition.connection && condition.follows_unexplained_end {
            self.recovery.suspicion.raise(self.received);
        }
        self.doubt();
    }

    /// Permissions can be taken away at any time.
    pub(super) fn denied(&mut self, denial: &str, dispatcher: &Dispatcher) {
        let is_own = |start: &str| denial.contains(&format!("Publish to \"{start}"));
        if is_own(&self.settlements.prefix)
            || is_own(&format!("{}\"", self.consumer.pull_subject()))
        {
            dispatcher
                .intake()
                .report(Concern::Subscription, Some(explain(denial)));
            (self.recovery.is_denied, self.recovery.is_disturbed) = (true, true);
            self.pulls.abandon();
        }
    }

    pub(super) fn rehearsed(&mut self, result: Result<(), BrokerError>, dispatcher: &Dispatcher) {
        if result.is_ok() && take(&mut self.recovery.is_denied) {
            dispatcher.intake().report(Concern::Subscription, None);
            self.doubt();
        }
    }

    pub(super) fn inquiry_due(&self) -> Option<Instant> {
        let is_idle = !self.has_delivered
            && self.consumer.unacknowledged() + self.consumer.backlog() == 0
            && self.consumer.info["paused"] != true
            && self.pulls.is_open();
        let is_possible = !self.is_stopping && self.link.is_up();
        self.inquiry.due(is_idle).filter(|_| is_possible)
    }

    pub(super) fn ring(&mut self) {
        if self.pulls.is_silent() {
            self.recovery.was_ignored = true;
            self.doubt();
        }
        if self.inquiry_due().is_some_and(|due| due <= Instant::now()) {
            let is_still = !self.pulls.is_open() && self.pulls.owed() == 0;
            self.order()
                .into_iter()
                .for_each(|it| it.is_still = is_still);
            let inquiry = (self.inquiry).begin(&self.consumer, self.retention.look_for());
            self.request(inquiry.map(Response::Inquired));
            if self.recovery.is_denied {
                let rehearsal = self.consumer.rehearse(&self.settlements.prefix);
                self.request(rehearsal.map(Response::Rehearsed));
            }
        }
    }

    pub(super) async fn inquired(&mut self, answer: Answer, dispatcher: &mut Dispatcher) {
        self.inquiry.end();
        // What raised a doubt meanwhile may be later than this answer.
        self.recovery.awaits_inquiry &= self.inquiry.is_urgent;
        let has_delivered = take(&mut self.has_delivered);
        let name = self.consumer.name.clone();
        let fault = match answer.consumer {
            Ok(Some(info)) => match self.learn(info) {
                true => {
                    self.review(answer.stream, answer.missing, has_delivered, dispatcher);
                    return self.review_order(dispatcher).await;
                }
                false => {
                    self.recovery.awaits_inquiry |= !self.pulls.is_open() && !has_delivered;
                    self.inquiry.is_urgent = true;
                    "most of its replicas do not answer".to_owned()
                }
            },
            Err(error) if !error.is(STREAM_NOT_FOUND) => {
                self.settlements.unseen();
                self.inquiry.is_urgent |= self.recovery.is_disturbed && !error.is_denied();
                error.to_string()
            }
            _ => match self.recreate(dispatcher).await {
                Ok(()) => return,
                Err(fault) => fault.to_string(),
            },
        };
        // While messages come, a slow answer is no trouble; while the link is down, it is told already.
        if !has_delivered && self.link.is_up() && !self.recovery.is_denied {
            let cause = format!("consumer {name:?} is not being served: {fault}");
            self.recovery.shows_inquiry = true;
            dispatcher
                .intake()
                .report(Concern::Subscription, Some(cause));
        }
    }

    /// Takes in a description of the consumer, and repeats settlements if they may have been lost.
    /// Says whether it has a quorum.
    fn learn(&mut self, info: Value) -> bool {
        let leadership = self.consumer.leadership();
        if !self.consumer.learn(info) {
            self.forget();
        }
        self.recovery.is_disturbed |= self.consumer.leadership() != leadership
            || self.link.connection() != self.recovery.connection;
        if !self.consumer.has_quorum() {
            self.recovery.is_disturbed = true;
            return false;
        }
        match self.recovery.is_disturbed {
            true if self.recovery.is_denied => {}
            true => {
                (self.recovery.is_disturbed, self.recovery.may_be_behind) = (false, true);
                self.settlements.repeat(self.consumer.ack_floor);
            }
            false => {
                let delivered = self.consumer.delivered();
                self.recovery.may_be_behind &=
                    delivered < self.received && self.consumer.backlog() > 0;
                let is_behind = self.recovery.may_be_behind;
                (self.settlements).undisturbed(if is_behind { delivered } else { u64::MAX });
            }
        }
        true
    }

    fn forget(&mut self) {
        self.settlements.forget();
        self.recovery.is_remade = true;
        self.retention.forget(&self.consumer);
        self.received = self.consumer.ack_floor;
        let floor = self.received;
        self.order().into_iter().for_each(|it| it.restart(floor));
    }

    /// Acts on an inquiry that found the consumer able to deliver.
    fn review(
        &mut self,
        stream: Option<Value>,
        missing: Vec<u64>,
        has_delivered: bool,
        dispatcher: &mut Dispatcher,
    ) {
        let intake = dispatcher.intake().clone();
        self.settlements.is_crowded = self.consumer.unacknowledged() > CROWD;
        intake.set_backlog(self.consumer.backlog());
        intake.set_max_deliveries(self.consumer.max_deliveries());
        let filter = self.scope.review(&self.consumer);
        intake.report(Concern::Flow, self.hindrance(has_delivered).or(filter));
        if let Some(stream) = stream
            .as_ref()
            .filter(|_| take(&mut self.recovery.is_remade))
        {
            self.leases.end_before(time_of(&stream["created"]));
        }
        let cause = self.crowded_out();
        let was_shown = std::mem::replace(&mut self.recovery.shows_inquiry, cause.is_some());
        if (was_shown || cause.is_some()) && !self.recovery.is_denied {
            intake.report(Concern::Subscription, cause);
        }
        self.retention.count(self.consumer.deliveries(), 0);
        let order = self.keyed.as_ref().map(|it| &it.order);
        (self.histories).trim(self.consumer.ack_floor, |place| {
            order.is_some_and(|it| it.awaits(place))
        });
        self.retention
            .learn(stream, &self.consumer, &self.leases, &*intake);
        let dropped = self.retention.take_dropped(&self.consumer, missing);
        if let Some(order) = self.order() {
            dropped
                .iter()
                .for_each(|it| order.dropped(place(it.message.position)));
        }
        if !self.is_stopping {
            dispatcher.deliver(dropped);
        }
        let suspicion = &mut self.recovery.suspicion;
        if let Some(search) = suspicion.begin(&self.control_api, &self.consumer, self.leases.len())
        {
            self.request(search.map(Response::Searched));
        }
    }

    async fn recreate(&mut self, dispatcher: &Dispatcher) -> Result<(), BrokerError> {
        let (stream, name) = (self.consumer.stream.clone(), self.consumer.name.clone());
        let cause = format!("consumer {name:?} has been deleted");
        (self.recovery.shows_inquiry, self.inquiry.is_urgent) = (true, true);
        dispatcher
            .intake()
            .report(Concern::Subscription, Some(cause));
        let unfinished = self.consumer.backlog() + self.consumer.unacknowledged();
        let start = self.consumer.recreate().await?;
        let info = &self.consumer.stream_info;
        self.leases.end_before(time_of(&info["created"]));
        if info["config"]["retention"] == "interest" {
            let cause = format!(
                "consumer {name:?} was deleted, so stream {stream:?} has dropped what only it wanted: \
                 about {unfinished} messages, and all that came before it was made again"
            );
            self.retention.report(cause, &**dispatcher.intake());
        }
        tracing::error!(
            "consumer {name:?} was deleted, and is made again from sequence {start} of {stream:?}; some messages may repeat"
        );
        self.pulls.abandon();
        self.forget();
        Ok(())
    }

    /// The server drops a pull past `max_waiting` without a word.
    fn crowded_out(&self) -> Option<String> {
        let limit = self.consumer.limit("max_waiting")?;
        let is_full = self.consumer.info["num_waiting"].as_u64() >= Some(limit);
        (is_full && self.recovery.was_ignored).then(|| {
            format!(
                "consumer {:?} ignores this replica, since others fill its max_waiting({limit}); \
                 run fewer readers, or use a durable that allows more",
                self.consumer.name
            )
        })
    }

    /// What holds messages up although the consumer is there.
    fn hindrance(&self, has_delivered: bool) -> Option<String> {
        let (floor, unacknowledged) = (self.consumer.ack_floor, self.consumer.unacknowledged());
        let (stuck_at, drops, cause) = &self.recovery.failed_searches;
        if *stuck_at == floor && *drops >= MANY_DROPS && unacknowledged > 0 {
            return Some(format!(
                "the connection has dropped {drops} times while stream {:?} was stuck at sequence {}, \
                 and the engine cannot look for a message that the client cannot parse: {cause}",
                self.consumer.stream,
                floor + 1
            ));
        }
        let is_starved = self.pulls.is_open() && !has_delivered && self.consumer.backlog() > 0;
        let are_elsewhere = unacknowledged > self.leases.len() as u64;
        let limit = self.consumer.limit("max_ack_pending");
        let full = limit.filter(|limit| is_starved && are_elsewhere && unacknowledged >= *limit);
        self.consumer
            .pause()
            .or(self.long_doubt())
            .or(full.map(|limit| {
                format!(
                    "max_ack_pending({limit}) is full of messages that wait for a retry or another \
                 replica, so {} new ones are held back; raise it",
                    self.consumer.backlog()
                )
            }))
    }

    pub(super) fn searched(&mut self, findings: Findings, dispatcher: &mut Dispatcher) {
        self.recovery.suspicion.end(&findings);
        match findings.found {
            Ok(found) if found.is_empty() || self.is_stopping => {}
            Ok(found) => return self.take_unparsable(found, dispatcher),
            Err(cause) => {
                let (floor, (stuck_at, drops, _)) = (
                    self.consumer.ack_floor,
                    take(&mut self.recovery.failed_searches),
                );
                let drops = if stuck_at == floor { drops + 1 } else { 1 };
                self.recovery.failed_searches = (floor, drops, cause.to_string());
            }
        }
        // If it was a message all the same, that must not take many others with it again.
        dispatcher.slow_start();
    }

    fn take_unparsable(&mut self, mut found: Vec<Delivery>, dispatcher: &mut Dispatcher) {
        let floor = self.consumer.ack_floor;
        self.recovery
            .unparsable
            .retain(|(sequence, _)| *sequence > floor);
        found.retain(|delivery| {
            let position = delivery.message.position;
            // While the floor is held below it, later searches find it again.
            let subject = ack_subject(&self.settlements.prefix, place(position).0);
            if self.recovery.unparsable.insert(place(position)) {
                return self.leases.take(position, subject);
            }
            // Its settlement may have been lost.
            if !self.leases.has(position) {
                (self.settlements).add(place(position), subject, Verdict::Ack, Instant::now());
            }
            false
        });
        if let Some(first) = found.first() {
            let message = first.message.label();
            tracing::warn!(
                "the connection was dropped by {message}, which the client cannot parse"
            );
        }
        dispatcher.deliver(found);
    }

    /// Returns once the last settlements are with a leader that was there before them.
    pub(super) async fn confirm(&mut self) {
        loop {
            let _ = timeout(LAST_ANSWER, self.link.round_trip()).await;
            let (api, stream, name) = (
                &self.consumer.api,
                &self.consumer.stream,
                &self.consumer.name,
            );
            match timeout(LAST_ANSWER, api.consumer(stream, name)).await {
                Ok(Ok(Some(info))) => {
                    let has_quorum = self.learn(info);
                    let repeated = self.settlements.take_all();
                    self.send(repeated).await;
                    if has_quorum {
                        return drop(self.link.round_trip().await);
                    }
                }
                Ok(Ok(None)) => return,
                Ok(Err(error))
                    if error.is_denied() || error.is(STREAM_NOT_FOUND) || !self.link.is_up() =>
                {
                    return;
                }
                _ => {}
            }
            sleep(LAST_ANSWER / 6).await;
        }
    }
}
