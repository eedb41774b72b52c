//! Moving retries to a subscription's retry topics. Each is made when it is first needed.
//!
//! A message is acknowledged only once its copy is stored. Until then it waits in its session, and
//! runs from there if it falls due.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use callboard_core::{BrokerError, ErrorKind, after, broker::Delivery};
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    retry_copy,
    session::{SHORT_WAIT, Session},
};
use crate::{
    client::PulsarConnection,
    producer::Producer,
    protocol::fault::pause,
    retention::{
        Content, LOSS_SHOWS, Provided,
        policies::{self, Action, Threat},
        provide,
    },
    source::topic,
};

/// Copies without a receipt, for each topic: as a rule, and while it refuses them.
const IN_FLIGHT: (usize, usize) = (2048, 16);
/// How long a topic is trusted to exist, and to keep its policies.
const CHECK_LASTS: Duration = Duration::from_secs(60);
/// A topic that confirms nothing for this long is in trouble.
const MAX_SILENCE: Duration = Duration::from_secs(10);
/// Room for a copy's own properties.
const COPY_OVERHEAD: usize = 4096;

pub(super) struct RetryTopics {
    connection: PulsarConnection,
    producer: Producer,
    subscription: String,
    topics: BTreeMap<Rc<str>, RetryTopic>,
    tasks: FuturesUnordered<LocalBoxFuture<'static, (Rc<str>, Done)>>,
}

#[derive(Default)]
struct RetryTopic {
    /// Until when copies may be sent.
    open_until: Option<Instant>,
    is_opening: bool,
    max_message_bytes: usize,
    /// Why the last opening or copy failed, and how many did in a row.
    fault: Option<(BrokerError, u32)>,
    failed_at: Option<Instant>,
    /// Its policies that remove copies, or why those are not known.
    threats: Vec<Threat>,
    in_flight: usize,
    /// Since when a receipt is awaited.
    silent_since: Option<Instant>,
    /// How many copies of this process the broker is to hold until about each time.
    held_until: BTreeMap<Instant, u64>,
    seems_short: bool,
    /// What the broker has removed, and until when that counts.
    loss: Option<(String, Instant)>,
}

enum Done {
    Opened(Result<(Provided, Vec<Threat>), BrokerError>),
    /// With the retry's due time, and when the broker is to deliver the copy.
    Sent(Delivery, Instant, Result<Instant, BrokerError>),
}

pub(super) enum Event {
    /// The topic has these partitions, which must be read.
    Opened(Rc<str>, Vec<String>),
    Moved(Delivery),
    Failed(Delivery, Instant),
}

fn silence() -> BrokerError {
    BrokerError::unavailable("it confirms no copy")
}

impl RetryTopic {
    fn is_silent(&self, now: Instant) -> bool {
        self.silent_since
            .is_some_and(|since| now - since >= MAX_SILENCE)
    }

    fn trouble(&self, now: Instant) -> Option<BrokerError> {
        let fault = self.fault.as_ref().map(|(error, _)| error.clone());
        fault.or_else(|| self.is_silent(now).then(silence))
    }

    fn fail(&mut self, error: BrokerError) {
        // Copies that were sent together count as one failure.
        let is_new = self.open_until.take().is_some() || self.is_opening;
        let failures = self.fault.as_ref().map_or(0, |it| it.1);
        self.failed_at = Some(Instant::now());
        self.fault = Some((error, failures.saturating_add(is_new.into())));
    }

    /// Whether a copy would be there when it is due.
    fn keeps(&self, delivery: &Delivery, wait: Duration, now: Instant) -> bool {
        self.loss.as_ref().is_none_or(|(_, until)| *until <= now)
            && self
                .threats
                .iter()
                .all(|it| wait + SHORT_WAIT < it.safe_for)
            && delivery.message.weight() + COPY_OVERHEAD <= self.max_message_bytes
    }
}

impl RetryTopics {
    pub(super) fn new(connection: &PulsarConnection, subscription: &str) -> Self {
        Self {
            producer: connection
                .producer
                .for_retries(subscription, retry_copy::POSTDATE),
            connection: connection.clone(),
            subscription: subscription.to_owned(),
            topics: BTreeMap::new(),
            tasks: FuturesUnordered::new(),
        }
    }

    /// Sends copies of the messages that are to leave `session`, as far as the topic takes them now.
    pub(super) fn send(&mut self, name: &Rc<str>, session: &mut Session, now: Instant) {
        let topic = self.topics.entry(name.clone()).or_default();
        if topic.open_until.is_none_or(|until| until <= now) {
            if !std::mem::replace(&mut topic.is_opening, true) {
                let wait = topic
                    .fault
                    .as_ref()
                    .map_or(Duration::ZERO, |it| pause(it.1));
                let opening = open(
                    self.connection.clone(),
                    name.clone(),
                    self.subscription.clone(),
                );
                let name = name.clone();
                self.tasks.push(Box::pin(async move {
                    sleep(wait).await;
                    (name, Done::Opened(opening.await))
                }));
            }
            return;
        }
        let most = if topic.fault.is_some() {
            IN_FLIGHT.1
        } else {
            IN_FLIGHT.0
        };
        while topic.in_flight < most
            && let Some((delivery, due)) = session.take_leaving()
        {
            if !topic.keeps(&delivery, due - now, now) {
                session.put_back(delivery, due, false);
                continue;
            }
            let (copy, stay) = retry_copy::write(&delivery, due - now, &self.subscription);
            let receipt = self.producer.send(name, copy, Some(stay));
            topic.in_flight += 1;
            topic.silent_since.get_or_insert(now);
            // A copy that is given up on may yet be stored, so that is done only to let the retry run.
            let receipt =
                timeout_at(due.max(now + MAX_SILENCE), receipt).map(move |receipt| match receipt {
                    Ok(receipt) => receipt.map(|_| after(now, stay)),
                    Err(_) => Err(silence()),
                });
            let name = name.clone();
            self.tasks.push(Box::pin(
                receipt.map(move |it| (name, Done::Sent(delivery, due, it))),
            ));
        }
    }

    /// `None` if there is nothing to wait for. Safe to cancel.
    pub(super) async fn next(&mut self) -> Option<Vec<Event>> {
        let (done, now) = (
            (&mut self.tasks).ready_chunks(64).next().await?,
            Instant::now(),
        );
        let events = done.into_iter().filter_map(|(name, done)| {
            let topic = self.topics.get_mut(&name)?;
            match done {
                Done::Opened(opened) => {
                    let opened = opened.map_err(|error| topic.fail(error));
                    topic.is_opening = false;
                    let (provided, threats) = opened.ok()?;
                    (topic.open_until, topic.threats) = (Some(now + CHECK_LASTS), threats);
                    topic.max_message_bytes = provided.max_message_bytes;
                    Some(Event::Opened(name, provided.partitions))
                }
                Done::Sent(delivery, due, receipt) => {
                    topic.in_flight -= 1;
                    topic.silent_since = (topic.in_flight > 0).then_some(now);
                    let Ok(until) = receipt.map_err(|error| topic.fail(error)) else {
                        return Some(Event::Failed(delivery, due));
                    };
                    topic.fault = None;
                    let near = topic.held_until.range_mut(..=until).next_back();
                    match near.filter(|(time, _)| until - **time < Duration::from_secs(1)) {
                        Some((_, count)) => *count += 1,
                        None => _ = topic.held_until.insert(until, 1),
                    }
                    Some(Event::Moved(delivery))
                }
            }
        });
        Some(events.collect())
    }

    /// Whether it is of no use to wait for a topic. One failure, or an old one, does not show that.
    pub(super) fn is_failing(&self, name: &str, now: Instant) -> bool {
        self.topics.get(name).is_some_and(|topic| {
            let is_recent = topic.failed_at.is_some_and(|at| now - at < MAX_SILENCE);
            topic.is_silent(now) || (is_recent && topic.fault.as_ref().is_some_and(|it| it.1 > 1))
        })
    }

    pub(super) fn has_copies_in_flight(&self) -> bool {
        self.topics.values().any(|it| it.in_flight > 0)
    }

    /// For each topic, how many copies its backlog must have if it is read now.
    pub(super) fn expected_backlogs(&mut self, now: Instant) -> Vec<(Rc<str>, u64)> {
        let each = self.topics.iter_mut().map(|(name, topic)| {
            // The clocks of the broker and of other replicas may be ahead.
            topic.held_until = topic.held_until.split_off(&(now + SHORT_WAIT));
            (name.clone(), topic.held_until.values().sum())
        });
        each.collect()
    }

    /// Takes in how many of those were `missing`. The broker's count is rough, so it takes two readings.
    pub(super) fn count_missing(&mut self, name: &Rc<str>, missing: u64) {
        let topic = self.topics.entry(name.clone()).or_default();
        if std::mem::replace(&mut topic.seems_short, missing > 0) && missing > 0 {
            self.report_loss(name, &format!("at least {missing} retries"));
        }
    }

    pub(super) fn report_loss(&mut self, name: &Rc<str>, what: &str) {
        let text = format!(
            "the broker has removed {what} from {:?} before they ran, so retries wait in this process \
             for an hour; look for a backlog quota that evicts, or a message TTL, which {} ends",
            topic::short(name),
            policies::ttl_command(name),
        );
        tracing::error!("{text}");
        let topic = self.topics.entry(name.clone()).or_default();
        topic.held_until.clear();
        topic.loss = Some((text, Instant::now() + LOSS_SHOWS));
    }

    /// For health. `is_needed` says whether retries wait to move to a topic.
    pub(super) fn cause(&self, is_needed: impl Fn(&str) -> bool, now: Instant) -> Option<String> {
        self.topics.iter().find_map(|(name, topic)| {
            let loss = topic.loss.as_ref().filter(|(_, until)| now < *until);
            let trouble = topic.trouble(now).filter(|_| topic.in_flight > 0 || is_needed(name));
            let trouble = trouble.map(|error| {
                let lack = match error.kind() {
                    ErrorKind::Denied => "the app's role has `produce` and `consume` on",
                    _ => "the app can use",
                };
                format!(
                    "retries wait in this process, and a restart resets their delays and attempts, until \
                     {lack} {:?}: {error}",
                    topic::short(name)
                )
            });
            let threat = || topic.threats.first().map(|it| it.text.clone());
            loss.map(|(text, _)| text.clone()).or(trouble).or_else(threat)
        })
    }
}

async fn open(
    connection: PulsarConnection,
    name: Rc<str>,
    subscription: String,
) -> Result<(Provided, Vec<Threat>), BrokerError> {
    let provided = provide(&connection, &name, &subscription, Content::Retries).await?;
    let threats = policies::threats(&connection, &name, Content::Retries, Action::Override).await;
    // Policies that cannot be read are no worse than with no admin API.
    let unknown = |text| {
        vec![Threat {
            text,
            safe_for: Duration::MAX,
        }]
    };
    Ok((
        provided,
        threats.unwrap_or_else(|fault| unknown(fault.text)),
    ))
}
