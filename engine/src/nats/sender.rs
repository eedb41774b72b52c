//! Replies and published messages on NATS.

use std::{rc::Rc, sync::Arc, time::Duration};

use async_nats::{StatusCode, client::traits::Publisher, message::OutboundMessage};
use callboard_core::{
    Message, Position,
    publish::{InFlight, Outgoing, Receipt, Sender},
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use serde::Deserialize;
use tokio::{
    task::{unconstrained, yield_now},
    time::{Instant, timeout_at},
};

use super::{
    answers::{Answers, Tray},
    link::{Link, PATIENCE, Refusals},
    trips::Trips,
    wire::{Reader, Writer},
};
use crate::subject;

/// A round trip behind a reply holds up the requester's next request, so few replies get one.
const GATHER: Duration = Duration::from_millis(25);

pub(super) struct NatsSender {
    link: Rc<Link>,
    answers: Rc<Answers>,
    prompt_trips: Trips,
    lazy_trips: Trips,
}

/// A message between being sent and being confirmed.
enum Fate {
    AwaitsStream(async_nats::Subject),
    AwaitsServer(async_nats::Subject),
    Known(Result<Receipt, String>),
}

impl NatsSender {
    pub(super) fn new(link: Rc<Link>) -> Self {
        Self {
            answers: Answers::new(link.client.clone()),
            prompt_trips: Trips::new(link.clone(), Duration::ZERO),
            lazy_trips: Trips::new(link.clone(), GATHER),
            link,
        }
    }

    async fn enqueue(
        &self,
        index: usize,
        outgoing: Outgoing,
        tray: &mut Option<Tray>,
        writer: &mut Writer,
        is_up: bool,
    ) -> Result<Fate, String> {
        if outgoing.delay.is_some() {
            return Err("NATS cannot delay a message".to_owned());
        }
        let mut message = checked(writer, outgoing.message)?;
        if !is_up {
            return Err(self.link.down());
        }
        let subject = message.subject.clone();
        if outgoing.needs_stream {
            let tray = match tray {
                Some(tray) => tray,
                None => tray.insert(self.answers.tray().await?),
            };
            message.reply = Some(tray.reply_subject(index));
        }
        self.link
            .client
            .publish_message(message)
            .await
            .map_err(|error| error.to_string())?;
        Ok(if outgoing.needs_stream {
            Fate::AwaitsStream(subject)
        } else {
            Fate::AwaitsServer(subject)
        })
    }
}

/// Refuses what the client would splice into the protocol, or silently alter.
fn checked(writer: &mut Writer, message: Message) -> Result<OutboundMessage, String> {
    if writer.subject() != Some(&message.subject) {
        subject::check_literal(&message.subject).map_err(|fault| format!("the subject {fault}"))?;
    }
    if let Some((name, _)) = message
        .headers
        .iter()
        .find(|(_, value)| value.contains('\r') || value.contains('\n'))
    {
        return Err(format!(
            "the value of header {name:?} contains a line break"
        ));
    }
    if message
        .details
        .as_ref()
        .is_some_and(|details| details.key.is_some())
    {
        return Err("NATS messages have no key; use the subject or a header".to_owned());
    }
    writer.write(message)
}

impl Sender for NatsSender {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        Box::pin(async move {
            let (link, count, deadline) =
                (self.link.clone(), batch.len(), Instant::now() + PATIENCE);
            let (connection, mut refusals) = (link.connection(), link.refusals());
            let is_awaited = batch.iter().any(|outgoing| outgoing.is_awaited);
            let (mut fates, mut tray) = (Vec::with_capacity(count), None);
            let enqueue = async {
                let (mut writer, is_up) = (Writer::default(), link.is_up());
                for (index, outgoing) in batch.into_iter().enumerate() {
                    let fate = self
                        .enqueue(index, outgoing, &mut tray, &mut writer, is_up)
                        .await;
                    fates.push(fate.unwrap_or_else(|cause| Fate::Known(Err(cause))));
                }
            };
            let _ = timeout_at(deadline, unconstrained(enqueue)).await;
            fates.resize_with(count, || Fate::Known(Err(link.down())));
            let trip = fates
                .iter()
                .any(|fate| matches!(fate, Fate::AwaitsServer(_)))
                .then(|| {
                    if is_awaited {
                        &self.prompt_trips
                    } else {
                        &self.lazy_trips
                    }
                    .next()
                });

            let receipts = async move {
                if let Some(tray) = &mut tray {
                    let _ =
                        timeout_at(deadline, await_streams(tray, &mut fates, &mut refusals)).await;
                }
                let mut received = Ok(Receipt::default());
                if let Some(trip) = trip {
                    let answer = tokio::select! {
                        biased;
                        answer = trip => answer,
                        never = refusals.keep_up() => match never {},
                    };
                    let is_answered = answer.is_ok() && link.connection() == connection;
                    // A refusal travels through a task of the client's, which must get its turn.
                    yield_now().await;
                    received = if is_answered {
                        received
                    } else {
                        Err(link.down())
                    };
                }
                let receipts = fates.into_iter().map(|fate| match fate {
                    Fate::Known(receipt) => receipt,
                    Fate::AwaitsServer(subject) => {
                        refusals.of(&subject).map_or_else(|| received.clone(), Err)
                    }
                    Fate::AwaitsStream(_) => {
                        Err(format!("no stream confirmed it within {PATIENCE:?}"))
                    }
                });
                receipts.collect()
            };
            InFlight(receipts.boxed_local())
        })
    }

    fn confirms_together(&self) -> bool {
        true
    }

    fn request(&self, request: Message) -> LocalBoxFuture<'static, Result<Message, String>> {
        let (link, answers) = (self.link.clone(), self.answers.clone());
        Box::pin(async move {
            let mut request = checked(&mut Writer::default(), request)?;
            if !link.is_up() {
                return Err(link.down());
            }
            let (mut tray, mut refusals, subject) = (
                answers.tray().await?,
                link.refusals(),
                request.subject.clone(),
            );
            request.reply = Some(tray.reply_subject(0));
            link.client
                .publish_message(request)
                .await
                .map_err(|error| error.to_string())?;
            loop {
                tokio::select! {
                    Some((_, mut answer)) = tray.arrivals.recv() => return match answer.status {
                        Some(StatusCode::NO_RESPONDERS) => Err("nothing is subscribed to it".to_owned()),
                        _ => Ok(Arc::unwrap_or_clone(Reader::default().read(&mut answer, Position::Nowhere))),
                    },
                    () = refusals.next() => refusals.of(&subject).map_or(Ok(()), Err)?,
                }
            }
        })
    }
}

async fn await_streams(tray: &mut Tray, fates: &mut [Fate], refusals: &mut Refusals) {
    let mut open = fates
        .iter()
        .filter(|fate| matches!(fate, Fate::AwaitsStream(_)))
        .count();
    let mut answers = Vec::new();
    while open > 0 {
        tokio::select! {
            biased;
            _ = tray.arrivals.recv_many(&mut answers, usize::MAX) => {
                for (index, answer) in answers.drain(..) {
                    // A plain subscriber of the subject may answer too, and is not listened to.
                    if let (Some(fate @ Fate::AwaitsStream(_)), Some(receipt)) = (fates.get_mut(index), receipt(&answer)) {
                        *fate = Fate::Known(receipt);
                        open -= 1;
                    }
                }
            }
            () = refusals.next() => {
                for fate in fates.iter_mut() {
                    if let Fate::AwaitsStream(subject) = fate && let Some(cause) = refusals.of(subject) {
                        *fate = Fate::Known(Err(cause));
                        open -= 1;
                    }
                }
            }
        }
    }
}

fn receipt(answer: &async_nats::Message) -> Option<Result<Receipt, String>> {
    #[derive(Deserialize)]
    struct PubAck {
        seq: Option<u64>,
        #[serde(default)]
        duplicate: bool,
        error: Option<Refusal>,
    }

    #[derive(Deserialize)]
    struct Refusal {
        description: String,
    }

    match answer.status {
        Some(StatusCode::NO_RESPONDERS) => {
            return Some(Err("no stream stores that subject".to_owned()));
        }
        Some(status) => {
            return Some(Err(format!(
                "the server answered {status} {}",
                answer.description.as_deref().unwrap_or_default()
            )));
        }
        None => {}
    }
    let ack: PubAck = serde_json::from_slice(&answer.payload).ok()?;
    match ack.error {
        Some(refusal) => Some(Err(format!(
            "the stream refused it: {}",
            refusal.description
        ))),
        None => Some(Ok(Receipt::stored(ack.seq?, ack.duplicate))),
    }
}
