//! Passing pending copies from a stopping member of a queue group to one that goes on.
//!
//! An offer is a request whose body is the format byte 1 and then, for each copy, its remaining
//! delay in milliseconds (eight bytes), its length (four bytes), both big-endian, and its packed
//! form. The answer is `taken` or `refused`.

use std::{rc::Rc, time::Duration};

use async_nats::Message;
use bytes::{Buf, BufMut};
use callboard_core::{Packed, transport::Intake};

use tokio::time::timeout;

use super::link::{LAST_WORD, Link};
use crate::{broker::Identity, copies::Route, subject};

const FORMAT: u8 = 1;
const TAKEN: &str = "taken";
const COPY_HEAD: usize = 12;

pub(super) struct Handover {
    link: Rc<Link>,
    subject: String,
}

impl Handover {
    pub(super) fn of(link: &Rc<Link>, route: &Route, identity: &Identity) -> Option<Self> {
        let group = route
            .source
            .group
            .as_ref()
            .filter(|_| identity.keeps_copies)?;
        // Exact, since copies must never reach a subscription that reads something else.
        let source: String = route
            .source
            .subject
            .bytes()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let subject = format!(
            "_CALLBOARD.handover.{}.{source}.{group}",
            subject::token(&identity.app)
        );
        Some(Self {
            link: link.clone(),
            subject,
        })
    }

    pub(super) fn subject(&self) -> &str {
        &self.subject
    }

    /// Says for each copy whether a member has confirmed that it has it.
    pub(super) async fn offer(&self, copies: &[(Duration, Packed)]) -> Vec<bool> {
        let max_bytes = self.link.client.max_payload();
        let mut taken = Vec::new();
        while taken.len() < copies.len() && self.link.is_up() {
            let (body, count) = encode(&copies[taken.len()..], max_bytes);
            if count == 0 {
                taken.push(false);
            } else if self.send(body).await {
                taken.resize(taken.len() + count, true);
            } else {
                break;
            }
        }
        taken
    }

    async fn send(&self, body: Vec<u8>) -> bool {
        let request = async {
            self.link
                .client
                .request(self.subject.clone(), body.into())
                .await
                .map_err(|error| error.to_string())
        };
        let answer = timeout(
            LAST_WORD,
            self.link.unless_denied(&[&self.subject], request),
        )
        .await;
        matches!(answer, Ok(Ok(answer)) if answer.payload == TAKEN)
    }

    pub(super) async fn answer(link: &Link, offer: Message, intake: &dyn Intake) {
        let Some(reply) = offer.reply else {
            return;
        };
        let is_taken = decode(&offer.payload).is_some_and(|copies| intake.adopt(copies));
        let _ = link
            .client
            .publish(reply, if is_taken { TAKEN } else { "refused" }.into())
            .await;
    }
}

/// The first copies that fit, and how many those are.
fn encode(copies: &[(Duration, Packed)], max_bytes: usize) -> (Vec<u8>, usize) {
    let mut body = vec![FORMAT];
    let mut count = 0;
    for (delay, copy) in copies {
        let copy = copy.as_bytes();
        if body.len() + COPY_HEAD + copy.len() > max_bytes {
            break;
        }
        body.put_u64(delay.as_millis() as u64 + 1);
        body.put_u32(copy.len() as u32);
        body.put_slice(copy);
        count += 1;
    }
    (body, count)
}

fn decode(body: &[u8]) -> Option<Vec<(Duration, Packed)>> {
    let mut body = body.strip_prefix(&[FORMAT])?;
    let mut copies = Vec::new();
    while !body.is_empty() {
        let delay = Duration::from_millis(body.try_get_u64().ok()?);
        let length = body.try_get_u32().ok()? as usize;
        copies.push((delay, Packed::from_bytes(body.split_off(..length)?)?));
    }
    Some(copies)
}
