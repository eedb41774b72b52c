//! One batch of outgoing messages, from being sent until each is confirmed or has failed.

use std::{rc::Rc, time::Duration};

use async_nats::{StatusCode, Subject, client::traits::Publisher, message::OutboundMessage};
use callboard_core::{
    BrokerError, MESSAGE_ID_HEADER,
    publish::{Receipt, Receipts},
};
use serde::Deserialize;
use tokio::{
    task::{unconstrained, yield_now},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    Shared,
    resends::Waiting,
    unseen::{ANSWER_TIME, Need, Sign},
};
use crate::connection::{
    answers::Inbox,
    api::{ELECTION, UNAVAILABLE, UNSTORED_ID},
    link::PATIENCE,
    refusals::Refusals,
    round_trips::RoundTrip,
};

const PAUSE: Duration = Duration::from_millis(100);
const NO_STREAM: &str = "no stream stores that subject";

pub(crate) struct Batch {
    shared: Rc<Shared>,
    number: u64,
    connection: u64,
    pub(crate) start: Instant,
    refusals: Refusals,
    inbox: Option<Inbox>,
    progress: Vec<Progress>,
    /// By their places, the messages that an election could make it send again.
    kept: Vec<(usize, OutboundMessage)>,
    waiting: Option<Waiting>,
}

enum Progress {
    Awaits(Need, Subject),
    /// No stream has taken it, for a reason that may pass.
    Unavailable(String),
    Known(Result<Receipt, BrokerError>),
}

impl Batch {
    pub(crate) fn new(shared: Rc<Shared>, count: usize) -> Self {
        let link = &shared.api.link;
        Self {
            number: shared.resends.number(),
            connection: link.connection(),
            start: Instant::now(),
            refusals: link.refusals(),
            inbox: None,
            progress: Vec::with_capacity(count),
            kept: Vec::new(),
            waiting: None,
            shared,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.progress.len()
    }

    pub(crate) fn fail(&mut self, cause: BrokerError) {
        self.progress.push(Progress::Known(Err(cause)));
    }

    pub(crate) async fn send(
        &mut self,
        mut message: OutboundMessage,
        need: Need,
    ) -> Result<(), BrokerError> {
        let (link, index, subject) = (
            &self.shared.api.link,
            self.progress.len(),
            message.subject.clone(),
        );
        if need != Need::Server {
            let inbox = match &mut self.inbox {
                Some(inbox) => inbox,
                none => none.insert(link.answers.inbox().await?),
            };
            message.reply = Some(inbox.reply_subject(index));
        }
        if need == Need::Stream && link.has_peers.get() {
            self.kept.push((index, message.clone()));
            if self.shared.resends.is_behind(self.number, &subject) {
                (self.waiting)
                    .get_or_insert_with(|| self.shared.resends.wait(self.number, subject));
                self.progress
                    .push(Progress::Unavailable("its stream has no leader".to_owned()));
                return Ok(());
            }
        }
        let sent = link.client.publish_message(message).await;
        sent.map_err(BrokerError::unavailable)?;
        self.progress.push(Progress::Awaits(need, subject));
        Ok(())
    }

    /// Whether any message may be confirmed by a round trip alone.
    pub(crate) fn needs_round_trip(&self) -> bool {
        let needs =
            |it: &Progress| matches!(it, Progress::Awaits(need, _) if *need != Need::Stream);
        self.progress.iter().any(needs)
    }

    pub(crate) async fn receipts(mut self, trip: Option<RoundTrip>) -> Receipts {
        if self.inbox.is_some() {
            let is_asking = |it: &Progress| {
                matches!(it, Progress::Awaits(Need::Either { is_likely: false }, _))
            };
            let limit = if self.progress.iter().any(is_asking) {
                ANSWER_TIME
            } else {
                PATIENCE
            };
            let _ = timeout_at(self.start + limit, self.await_streams()).await;
            if (timeout_at(self.start + ELECTION, self.resend()).await).is_err() {
                for progress in &mut self.progress {
                    if let Progress::Unavailable(cause) = progress
                        && cause == NO_STREAM
                    {
                        *cause += &format!(", or it has had no leader for {ELECTION:?}");
                    }
                }
            }
            self.waiting = None;
        }
        let link = &self.shared.api.link;
        let mut received = Ok(Receipt::default());
        if let Some(trip) = trip {
            let answer = tokio::select! {
                biased;
                answer = trip => answer,
                never = self.refusals.keep_up() => match never {},
            };
            let is_same = link.connection() == self.connection;
            // A refusal travels through a task of the client's, which must run first.
            yield_now().await;
            received = if answer.is_ok() && is_same {
                received
            } else {
                Err(link.down())
            };
        }
        let receipts = self.progress.into_iter().map(|progress| match progress {
            Progress::Known(receipt) => receipt,
            Progress::Unavailable(cause) => Err(BrokerError::unavailable(cause)),
            Progress::Awaits(Need::Stream, _) => Err(BrokerError::unavailable(format!(
                "no stream confirmed it within {PATIENCE:?}"
            ))),
            Progress::Awaits(need, subject) => {
                let receipt = self
                    .refusals
                    .of(&subject)
                    .map_or_else(|| received.clone(), Err);
                if need != Need::Server && receipt.is_ok() {
                    self.shared.unseen.learn(&subject, Sign::Silence);
                }
                receipt
            }
        });
        receipts.collect()
    }

    async fn await_streams(&mut self) {
        let Some(inbox) = &mut self.inbox else {
            return;
        };
        let is_open = |progress: &Progress| matches!(progress, Progress::Awaits(need, _) if *need != Need::Server);
        let mut open = self.progress.iter().filter(|it| is_open(it)).count();
        let mut answers = Vec::new();
        while open > 0 {
            tokio::select! {
                biased;
                _ = inbox.arrivals.recv_many(&mut answers, usize::MAX) => {
                    for (index, answer) in answers.drain(..) {
                        if let Some(progress) = self.progress.get_mut(index)
                            && let Progress::Awaits(need, subject) = progress
                            && let Some(known) = read(&answer, *need)
                        {
                            if *need != Need::Stream {
                                let is_unheard = answer.status == Some(StatusCode::NO_RESPONDERS);
                                self.shared.unseen.learn(subject, if is_unheard { Sign::NoListener } else { Sign::Receipt });
                            }
                            *progress = known;
                            open -= 1;
                        }
                    }
                }
                () = self.refusals.next() => {
                    for progress in self.progress.iter_mut().filter(|it| is_open(it)) {
                        let Progress::Awaits(need, subject) = progress else { continue };
                        let inbox = self.refusals.of(&inbox.pattern).filter(|_| *need == Need::Stream);
                        if let Some(cause) = self.refusals.of(subject).or(inbox) {
                            *progress = Progress::Known(Err(cause));
                            open -= 1;
                        }
                    }
                }
            }
        }
    }

    /// Sends again what no stream has, and what a stream would know by its id.
    async fn resend(&mut self) {
        let (shared, mut is_first) = (self.shared.clone(), true);
        loop {
            self.kept
                .retain(|(index, message)| match self.progress.get(*index) {
                    Some(Progress::Unavailable(_)) => true,
                    Some(Progress::Awaits(..)) => (message.headers.as_ref())
                        .is_some_and(|it| it.get(MESSAGE_ID_HEADER).is_some()),
                    _ => false,
                });
            let Some(subject) = self.kept.first().map(|(_, it)| it.subject.clone()) else {
                return;
            };
            let waiting = (self.waiting)
                .get_or_insert_with(|| shared.resends.wait(self.number, subject.clone()));
            let was_behind = waiting.first().await;
            if !was_behind {
                if std::mem::take(&mut is_first) && shared.lacks_stream(&subject).await {
                    return;
                }
                sleep(PAUSE).await;
            }
            for (index, message) in &self.kept {
                self.progress[*index] = Progress::Awaits(Need::Stream, message.subject.clone());
                let _ =
                    unconstrained(shared.api.link.client.publish_message(message.clone())).await;
            }
            // The batch before it has got through, so those behind it need not wait for receipts.
            self.waiting.take_if(|_| was_behind);
            let _ = timeout(PATIENCE, self.await_streams()).await;
        }
    }
}

/// `None` for the answer of a plain subscriber of the subject.
fn read(answer: &async_nats::Message, need: Need) -> Option<Progress> {
    #[derive(Deserialize)]
    struct PubAck {
        #[serde(rename = "stream")]
        _stream: serde::de::IgnoredAny,
        seq: Option<u64>,
        #[serde(default)]
        duplicate: bool,
        error: Option<Refusal>,
    }

    #[derive(Deserialize)]
    struct Refusal {
        #[serde(default)]
        err_code: u64,
        description: String,
    }

    match (answer.status, need) {
        (None, _) => {}
        (Some(StatusCode::NO_RESPONDERS), Need::Either { is_likely: false }) => {
            return Some(Progress::Known(Ok(Receipt::default())));
        }
        (Some(StatusCode::NO_RESPONDERS), Need::Either { .. }) => {
            let cause = "nothing listens there, and a stream that cannot be seen from here may be \
                away; if none is meant, name the destination with `Destination::subject`";
            return Some(Progress::Known(Err(BrokerError::unavailable(cause))));
        }
        (Some(StatusCode::NO_RESPONDERS), _) => {
            return Some(Progress::Unavailable(NO_STREAM.to_owned()));
        }
        (Some(status), _) => {
            let text = answer.description.as_deref().unwrap_or_default();
            let cause = format!("the server answered {status} {text}");
            return Some(if status == 429 {
                Progress::Unavailable(cause)
            } else {
                Progress::Known(Err(BrokerError::refused(cause)))
            });
        }
    }
    let ack: PubAck = serde_json::from_slice(&answer.payload).ok()?;
    let Some(refusal) = ack.error else {
        return Some(Progress::Known(match ack.seq? {
            0 => Err(BrokerError::unavailable(UNSTORED_ID)),
            sequence => Ok(Receipt::stored(sequence, ack.duplicate)),
        }));
    };
    let cause = format!("the stream refused it: {}", refusal.description);
    Some(match UNAVAILABLE.contains(&refusal.err_code) {
        true => Progress::Unavailable(cause),
        false => Progress::Known(Err(BrokerError::refused(cause))),
    })
}
