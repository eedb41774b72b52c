//! What a subscription tells health: its backlog, and what is wrong.

use std::{rc::Rc, sync::Arc};

use callboard_core::broker::{Backlog, Concern, Dispatcher};
use foldhash::HashMap;
use futures_util::{FutureExt, future::join_all};
use pulsar::proto::{CommandConsumerStatsResponse, ServerError};
use tokio::time::{Instant, sleep};

use super::{Done, PulsarFeed, TICK};
use crate::{
    SubscriptionType,
    client::stats,
    consumer::{notes::SubscriptionNotes, reader::Reader},
    protocol::fault::Fault,
    source::topic,
};

/// The backlog is read every tick, or with more topics than this at the same cost, down to every fifth.
const BACKLOGS_PER_TICK: usize = 16;

/// The brokers' answers about each wanted reader.
pub(super) struct Reading {
    answers: Vec<Answer>,
    /// The least that each retry topic should have had.
    expected: Vec<(Rc<str>, u64)>,
}

struct Answer {
    consumer: Option<u64>,
    /// The retry topic that it is about, if it is about one.
    copies_in: Option<Rc<str>>,
    stats: Option<CommandConsumerStatsResponse>,
    /// See `Session::backlog_terms`.
    terms: (u64, f64),
}

impl PulsarFeed {
    pub(super) fn ask_for_backlog(&mut self) {
        let expected = self.retry_topics.expected_backlogs(Instant::now());
        let wanted = self.readers.iter_mut().filter(|(_, it)| it.is_wanted);
        let answers = join_all(wanted.map(|(_, reader)| {
            let stats = reader.consumer.as_ref().map(stats);
            let (here, size) = reader.session.backlog_terms();
            let mut answer = Answer {
                consumer: reader.consumer.as_ref().map(|it| it.id),
                copies_in: reader.reads_copies().then(|| reader.retry_topic.clone()),
                stats: None,
                terms: (here, if reader.may_read() { size } else { 0.0 }),
            };
            async move {
                if let Some(stats) = stats {
                    answer.stats = stats.await;
                }
                answer
            }
        }));
        self.tasks.push(Box::pin(
            answers.map(|answers| Done::Backlog(Reading { answers, expected })),
        ));
    }

    /// The broker counts unacknowledged entries, so a producer's batch is one.
    pub(super) fn take_backlog(
        &mut self,
        Reading { answers, expected }: Reading,
        dispatcher: &Dispatcher,
    ) {
        let mut backlog = Some(Backlog {
            total: 0,
            available: 0,
        });
        let mut missing: HashMap<_, _> = expected.into_iter().collect();
        for Answer {
            consumer,
            copies_in,
            stats,
            terms: (here, size),
        } in answers
        {
            let entries = stats.as_ref().and_then(|it| it.msg_backlog);
            match (entries, &mut backlog) {
                (Some(entries), Some(backlog)) => {
                    backlog.total += entries;
                    backlog.available += (entries.saturating_sub(here) as f64 * size) as u64;
                }
                _ if copies_in.is_none() => backlog = None,
                _ => {}
            }
            let number = consumer.and_then(|it| self.by_consumer.get(&it));
            if let Some(number) = number {
                self.readers[*number].has_backlog = entries > Some(here);
            }
            let Some(name) = copies_in else { continue };
            if let Some(missing) = missing.get_mut(&name) {
                *missing = entries.map_or(0, |it| missing.saturating_sub(it));
            }
            if number
                .zip(stats)
                .is_some_and(|(number, it)| self.readers[*number].expiry.has_struck(&it))
            {
                self.retry_topics.report_loss(&name, "retries");
            }
        }
        for (name, missing) in missing {
            self.retry_topics.count_missing(&name, missing);
        }
        if let Some(backlog) = backlog {
            dispatcher
                .intake()
                .set_backlog_gauge(Arc::new(move || backlog));
        }
        let ticks = self.readers.len().div_ceil(BACKLOGS_PER_TICK).clamp(1, 5);
        self.tasks.push(Box::pin(
            sleep(TICK * ticks as u32).map(|()| Done::BacklogIsDue),
        ));
    }

    pub(super) fn report(&mut self, dispatcher: &Dispatcher) {
        let intake = dispatcher.intake();
        let misrouted = self
            .readers
            .iter_mut()
            .map(|(_, it)| (&*it.topic, std::mem::take(&mut it.session.misrouted)));
        self.key_order.review(&**intake, misrouted);
        let faults = |of_copies| {
            let readers = self.readers.iter().map(|(_, reader)| reader);
            let readers = readers.filter(move |it| it.is_wanted && it.reads_copies() == of_copies);
            readers.filter_map(|it| it.fault.as_ref())
        };
        for concern in [
            Concern::Connection,
            Concern::Subscription,
            Concern::Permission,
        ] {
            let fault = faults(false)
                .chain(&self.discovery.1)
                .find(|it| it.concern == concern && !self.is_kept_out(it));
            intake.report(concern, fault.map(|it| it.text.clone()));
        }
        intake.report(Concern::Flow, self.hindrance());
        let notes = self.notes.as_ref().and_then(SubscriptionNotes::fault);
        intake.report(Concern::Notes, notes.or_else(|| self.lock_fault()));
        let readers = self.readers.iter().map(|(_, reader)| reader);
        let mut sources = readers
            .filter(|it| it.is_wanted && !it.reads_copies())
            .peekable();
        let is_inactive = |it: &Reader| match &it.fault {
            Some(fault) => self.is_kept_out(fault) && !self.is_failover(),
            None => it.consumer.is_some() && it.stands_by && it.has_notice,
        };
        intake.set_standing_by(sources.peek().is_some() && sources.all(is_inactive));

        let is_needed = |name: &str| {
            self.readers
                .iter()
                .any(|(_, it)| it.session.leaving() > 0 && *it.retry_topic == *name)
        };
        let unread = faults(true)
            .next()
            .map(|it| format!("retries do not run: {}", it.text));
        let cause = self
            .retry_topics
            .cause(is_needed, Instant::now())
            .or(unread);
        // An outage has one cause.
        intake.report(
            Concern::RetryTopic,
            cause.filter(|_| !faults(false).any(|it| it.is_away)),
        );
    }

    /// Whether other consumers keep a keyed mount out: the owner of an `Exclusive` subscription, or
    /// those of another type. It stays ready meanwhile, or a rolling deploy would never stop them.
    fn is_kept_out(&self, fault: &Fault) -> bool {
        self.rules.has_owner && fault.code == Some(ServerError::ConsumerBusy)
    }

    pub(super) fn is_failover(&self) -> bool {
        self.subscriber.kind == SubscriptionType::Failover
    }

    /// What keeps fresh messages away although the broker serves the subscription.
    fn hindrance(&self) -> Option<String> {
        let mut faults = self.readers.iter().filter_map(|(_, it)| it.fault.as_ref());
        if let Some(fault) = faults.find(|it| self.is_kept_out(it) && self.is_failover()) {
            return Some(format!(
                "this keyed mount is a Failover consumer, and begins once the subscription's \
                 consumers of another type have left: {}",
                fault.text
            ));
        }
        if let Some(cause) = self.awaited_owner().or_else(|| self.stranded()) {
            return Some(cause);
        }
        let waiting = self.sum(|reader| reader.session.waiting());
        if self.waiting_bytes() >= self.max_waiting_bytes {
            return Some(format!(
                "{waiting} messages that wait for a retry fill retry_bytes({}), so no new ones \
                 are taken",
                self.max_waiting_bytes
            ));
        }
        let (_, blocked) = self.readers.iter().find(|(_, reader)| reader.is_blocked)?;
        Some(format!(
            "the broker holds back new messages of {:?} until more are acknowledged, and \
             {waiting} wait for a retry; raise its maxUnackedMessagesPerConsumer",
            topic::short(&blocked.topic)
        ))
    }
}
