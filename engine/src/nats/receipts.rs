//! One batch of outgoing messages, from being sent until each is confirmed or has failed.

use std::{rc::Rc, time::Duration};

use async_nats::{StatusCode, Subject, client::traits::Publisher, message::OutboundMessage};
use callboard_core::{
    MESSAGE_ID_HEADER,
    publish::{Receipt, Receipts},
};
use serde::Deserialize;
use tokio::{
    task::{unconstrained, yield_now},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    answers::Inbox,
    api::UNAVAILABLE,
    link::PATIENCE,
    refusals::Refusals,
    resends::Waiting,
    sender::Shared,
    trips::Trip,
    unseen::{ANSWER_TIME, Need, Sign},
};

/// How long a message waits for its stream to have a leader. An election starts within 9 s, and
/// after a split vote so does the next.
pub(super) const ELECTION: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(100);
const NO_STREAM: &str = "no stream stores that subject";

pub(super) struct Batch {
    shared: Rc<Shared>,
    number: u64,
    connection: u64,
    pub(super) start: Instant,
    refusals: Refusals,
    inbox: Option<Inbox>,
    fates: Vec<Fate>,
    /// By their places, the messages that an election could make it send again.
    kept: Vec<(usize, OutboundMessage)>,
    waiting: Option<Waiting>,
}

enum Fate {
    Awaits(Need, Subject),
    /// No stream has taken it, for a reason that may pass.
    Unavailable(String),
    Known(Result<Receipt, String>),
}

impl Batch {
    pub(super) fn new(shared: Rc<Shared>, count: usize) -> Self {
        let link = &shared.api.link;
        Self {
            number: shared.resends.number(),
            connection: link.connection(),
            start: Instant::now(),
            refusals: link.refusals(),
            inbox: None,
            fates: Vec::with_capacity(count),
            kept: Vec::new(),
            waiting: None,
            shared,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.fates.len()
    }

    pub(super) fn fail(&mut self, cause: String) {
        self.fates.push(Fate::Known(Err(cause)));
    }

    pub(super) async fn send(
        &mut self,
        mut message: OutboundMessage,
        need: Need,
    ) -> Result<(), String> {
        let (link, index, subject) = (
            &self.shared.api.link,
            self.fates.len(),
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
                self.fates
                    .push(Fate::Unavailable("its stream has no leader".to_owned()));
                return Ok(());
            }
        }
        let sent = link.client.publish_message(message).await;
        sent.map_err(|error| error.to_string())?;
        self.fates.push(Fate::Awaits(need, subject));
        Ok(())
    }

    /// Whether any message may be confirmed by a round trip alone.
    pub(super) fn needs_trip(&self) -> bool {
        let needs = |it: &Fate| matches!(it, Fate::Awaits(need, _) if *need != Need::Stream);
        self.fates.iter().any(needs)
    }

    pub(super) async fn receipts(mut self, trip: Option<Trip>) -> Receipts {
        if self.inbox.is_some() {
            let is_asking =
                |it: &Fate| matches!(it, Fate::Awaits(Need::Either { is_likely: false }, _));
            let limit = if self.fates.iter().any(is_asking) {
                ANSWER_TIME
            } else {
                PATIENCE
            };
            let _ = timeout_at(self.start + limit, self.await_streams()).await;
            if (timeout_at(self.start + ELECTION, self.resend()).await).is_err() {
                for fate in &mut self.fates {
                    if let Fate::Unavailable(cause) = fate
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
            // A refusal travels through a task of the client's, which must get its turn.
            yield_now().await;
            received = if answer.is_ok() && is_same {
                received
            } else {
                Err(link.down())
            };
        }
        let receipts = self.fates.into_iter().map(|fate| match fate {
            Fate::Known(receipt) => receipt,
            Fate::Unavailable(cause) => Err(cause),
            Fate::Awaits(Need::Stream, _) => {
                Err(format!("no stream confirmed it within {PATIENCE:?}"))
            }
            Fate::Awaits(need, subject) => {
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
        let is_open = |fate: &Fate| matches!(fate, Fate::Awaits(need, _) if *need != Need::Server);
        let mut open = self.fates.iter().filter(|it| is_open(it)).count();
        let mut answers = Vec::new();
        while open > 0 {
            tokio::select! {
                biased;
                _ = inbox.arrivals.recv_many(&mut answers, usize::MAX) => {
                    for (index, answer) in answers.drain(..) {
                        if let Some(fate) = self.fates.get_mut(index)
                            && let Fate::Awaits(need, subject) = fate
                            && let Some(known) = read(&answer, *need)
                        {
                            if *need != Need::Stream {
                                let is_unheard = answer.status == Some(StatusCode::NO_RESPONDERS);
                                self.shared.unseen.learn(subject, if is_unheard { Sign::NoListener } else { Sign::Receipt });
                            }
                            *fate = known;
                            open -= 1;
                        }
                    }
                }
                () = self.refusals.next() => {
                    for fate in self.fates.iter_mut().filter(|it| is_open(it)) {
                        let Fate::Awaits(need, subject) = fate else { continue };
                        let inbox = self.refusals.of(&inbox.pattern).filter(|_| *need == Need::Stream);
                        if let Some(cause) = self.refusals.of(subject).or(inbox) {
                            *fate = Fate::Known(Err(cause));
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
                .retain(|(index, message)| match self.fates.get(*index) {
                    Some(Fate::Unavailable(_)) => true,
                    Some(Fate::Awaits(..)) => (message.headers.as_ref())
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
                self.fates[*index] = Fate::Awaits(Need::Stream, message.subject.clone());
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
fn read(answer: &async_nats::Message, need: Need) -> Option<Fate> {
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
            return Some(Fate::Known(Ok(Receipt::default())));
        }
        (Some(StatusCode::NO_RESPONDERS), Need::Either { .. }) => {
            let cause = "nothing listens there, and a stream that cannot be seen from here may be \
                away; if none is meant, name the destination with `Destination::subject`";
            return Some(Fate::Known(Err(cause.to_owned())));
        }
        (Some(StatusCode::NO_RESPONDERS), _) => {
            return Some(Fate::Unavailable(NO_STREAM.to_owned()));
        }
        (Some(status), _) => {
            let text = answer.description.as_deref().unwrap_or_default();
            let cause = format!("the server answered {status} {text}");
            return Some(if status == 429 {
                Fate::Unavailable(cause)
            } else {
                Fate::Known(Err(cause))
            });
        }
    }
    let ack: PubAck = serde_json::from_slice(&answer.payload).ok()?;
    let Some(refusal) = ack.error else {
        return Some(Fate::Known(Ok(Receipt::stored(ack.seq?, ack.duplicate))));
    };
    let cause = format!("the stream refused it: {}", refusal.description);
    Some(match UNAVAILABLE.contains(&refusal.err_code) {
        true => Fate::Unavailable(cause),
        false => Fate::Known(Err(cause)),
    })
}
