//! Passing pending copies from a stopping member of a queue group to one that goes on.
//!
//! An offer is a request whose body is the format byte 1 and then, for each copy, its remaining
//! delay in milliseconds (eight bytes), its length (four bytes), both big-endian, and its packed
//! form. The answer is `taken` once they are saved, `unsaved` if they are held in memory only, or
//! `refused`.
//!
//! An offer that no message can hold goes in parts. The first is the format byte 2, the offer's
//! length (four bytes) and its start. The answer to each but the last is `more`, with a reply
//! subject for the next, so that one member gets them all.

use std::{rc::Rc, sync::Arc, time::Duration};

use async_nats::{Client, Message, Subject};
use bytes::{Buf, BufMut, Bytes};
use callboard_core::{
    BrokerError, Packed,
    broker::{AppInstance, Intake, Taken},
};
use futures_util::StreamExt;
use tokio::{task::spawn_local, time::timeout};

use crate::{connection::link::Link, source::copies::Route, subject};

const WHOLE: u8 = 1;
const IN_PARTS: u8 = 2;
const TAKEN: &str = "taken";
const UNSAVED: &str = "unsaved";
const REFUSED: &str = "refused";
const MORE: &str = "more";
const COPY_HEAD: usize = 12;
/// Long enough for a busy disk: copies that are taken after this are held by both members.
const PATIENCE: Duration = Duration::from_secs(3);
/// A member that is full or stopping refuses, and the server may pick another the next time.
const TRIES: usize = 8;

pub(crate) struct Handover {
    link: Rc<Link>,
    subject: String,
}

impl Handover {
    pub(crate) fn of(link: &Rc<Link>, route: &Route, instance: &AppInstance) -> Option<Self> {
        let group = route
            .source
            .group
            .as_ref()
            .filter(|_| instance.keeps_copies)?;
        // Exact, since copies must never reach a subscription that reads something else.
        let source: String = route
            .source
            .subject
            .bytes()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let subject = format!(
            "_CALLBOARD.handover.{}.{source}.{group}",
            subject::token(&instance.app)
        );
        Some(Self {
            link: link.clone(),
            subject,
        })
    }

    pub(crate) fn subject(&self) -> &str {
        &self.subject
    }

    /// See [`CopyPublisher::offer`](callboard_core::broker::CopyPublisher::offer).
    pub(crate) async fn offer(&self, copies: &[(Duration, Packed)]) -> Vec<Taken> {
        let max_bytes = self.link.client.max_payload();
        let mut answers = Vec::new();
        while answers.len() < copies.len() && self.link.is_up() {
            let (offer, count) = encode(&copies[answers.len()..], max_bytes);
            match self.place(&offer, max_bytes).await {
                // The first release refuses an offer in parts, and still takes the others.
                Some(Taken::No) if offer.len() <= max_bytes => break,
                Some(taken) => answers.resize(answers.len() + count, taken),
                None => break,
            }
        }
        answers
    }

    /// `None` if no member answers. A silent one may yet take the offer, so it is not made again.
    async fn place(&self, offer: &Bytes, max_bytes: usize) -> Option<Taken> {
        for _ in 0..TRIES {
            match self.send(offer.clone(), max_bytes).await?.payload {
                answer if answer == TAKEN => return Some(Taken::Saved),
                answer if answer == UNSAVED => return Some(Taken::InMemory),
                answer if answer == REFUSED => {}
                _ => return None,
            }
        }
        Some(Taken::No)
    }

    async fn send(&self, mut offer: Bytes, max_bytes: usize) -> Option<Message> {
        if offer.len() > max_bytes {
            let length = (offer.len() as u32).to_be_bytes();
            offer = [&[IN_PARTS], &length[..], &offer].concat().into();
        }
        let mut subject = Subject::from(&*self.subject);
        loop {
            let part = offer.split_to(max_bytes.min(offer.len()));
            let request = self.link.client.request(subject.clone(), part);
            let request = async { request.await.map_err(BrokerError::unavailable) };
            let answer = timeout(PATIENCE, self.link.unless_denied(&[&subject], request)).await;
            let answer = answer.ok()?.ok()?;
            if answer.payload != MORE || offer.is_empty() {
                return Some(answer);
            }
            subject = answer.reply?;
        }
    }

    /// Answers in a task of its own, since that waits for the disk.
    pub(crate) fn answer(link: &Link, offer: Message, intake: &Arc<dyn Intake>) {
        let (client, intake) = (link.client.clone(), intake.clone());
        spawn_local(async move {
            let (offer, reply) = receive(&client, offer).await?;
            let answer = match decode(&offer).is_some_and(|copies| intake.adopt(copies)) {
                true => intake.flush().await.map_or(UNSAVED, |()| TAKEN),
                false => REFUSED,
            };
            client.publish(reply, answer.into()).await.ok()
        });
    }
}

/// The whole offer that begins with `first`, and where its answer goes.
async fn receive(client: &Client, first: Message) -> Option<(Bytes, Subject)> {
    let mut reply = first.reply?;
    let Some(mut start) = first.payload.strip_prefix(&[IN_PARTS]) else {
        return Some((first.payload, reply));
    };
    let (length, mut offer) = (start.try_get_u32().ok()? as usize, start.to_vec());
    let inbox = client.new_inbox();
    let mut parts = client.subscribe(inbox.clone()).await.ok()?;
    while offer.len() < length {
        let asked = client.publish_with_reply(reply, inbox.clone(), MORE.into());
        asked.await.ok()?;
        let part = timeout(PATIENCE, parts.next()).await.ok()??;
        offer.extend_from_slice(&part.payload);
        reply = part.reply?;
    }
    Some((offer.into(), reply))
}

/// The first copies that fit, or the first alone if it does not, and how many those are.
fn encode(copies: &[(Duration, Packed)], max_bytes: usize) -> (Bytes, usize) {
    let mut body = vec![WHOLE];
    let mut count = 0;
    for (delay, copy) in copies {
        let copy = copy.as_bytes();
        if count > 0 && body.len() + COPY_HEAD + copy.len() > max_bytes {
            break;
        }
        body.put_u64(delay.as_millis() as u64 + 1);
        body.put_u32(copy.len() as u32);
        body.put_slice(copy);
        count += 1;
    }
    (body.into(), count)
}

fn decode(body: &[u8]) -> Option<Vec<(Duration, Packed)>> {
    let mut body = body.strip_prefix(&[WHOLE])?;
    let mut copies = Vec::new();
    while !body.is_empty() {
        let delay = Duration::from_millis(body.try_get_u64().ok()?);
        let length = body.try_get_u32().ok()? as usize;
        copies.push((delay, Packed::from_bytes(body.split_off(..length)?)?));
    }
    Some(copies)
}
