//! What a Core retry copy looks like at the broker, and which subscription runs it.
//!
//! The instance that holds a retry runs it, so its copy names an owner that no subscription answers
//! to. The first release named a queue group instead, and such a copy is still taken.

use std::sync::Arc;

use callboard_core::{
    DeadLetter, Headers, Message, Packed, RETRY_COUNT_HEADER,
    broker::{Delivery, Plan},
};

use super::Core;
use crate::subject;

pub(crate) const OWNER: &str = "x-callboard-owner";
pub(crate) const SUBJECT: &str = "x-callboard-subject";
/// Replaces `Nats-`. It must not contain that, as old servers find headers by substring.
const ESCAPED: &str = "x-callboard-kept-";

/// One Core subscription's view of copies: where it sends its own, and which it takes.
#[derive(Clone, Debug)]
pub struct Route {
    pub(crate) source: Core,
    /// The owner of the copies that it takes from the broker, if it is in a queue group.
    group: Option<String>,
    pub(crate) destination: Arc<str>,
    /// Another mount of the app that runs this one's retries.
    pub retry_handler: Option<Arc<str>>,
    /// The `group` of whichever runs them.
    retry_group: Option<String>,
    /// The instance and the subscription that do.
    owner: String,
}

impl Route {
    /// `None` unless `plan` reads Core. `instance` is the id of this run of the app.
    pub fn of(plan: &Plan, siblings: &[Plan], instance: &str) -> Option<Self> {
        let source = plan.source.get::<Core>()?;
        let group_of = |source: &Core| source.group.as_ref().map(|it| format!("group {it}"));
        let destination = plan.out_retry.as_ref().unwrap_or(&source.subject);
        let others = if source.subject == *destination {
            &[]
        } else {
            siblings
        };
        let other = others.iter().find_map(|other| {
            let its = other.source.get::<Core>()?;
            (its.subject == *destination).then_some((&other.name, its))
        });
        let (name, its_source) = other.unwrap_or((&plan.name, source));
        Some(Self {
            source: source.clone(),
            group: group_of(source),
            destination: destination.as_str().into(),
            retry_handler: other.map(|(name, _)| name.clone()),
            retry_group: group_of(its_source),
            owner: format!("{instance} {name}"),
        })
    }

    /// Where the subscription must listen, besides its own subject, to get its group's copies.
    pub fn extra_subject(&self) -> Option<&str> {
        let is_needed = self.retry_handler.is_none()
            && !subject::covers(&self.source.subject, &self.destination);
        is_needed.then_some(&*self.destination)
    }

    /// Whether this subscription would take the copies of `sender` in the first release.
    pub(crate) fn takes_copies_of(&self, sender: &Self) -> bool {
        let listens = subject::covers(&self.source.subject, &sender.destination)
            || self.extra_subject() == Some(&sender.destination);
        listens && self.group.is_some() && self.group == sender.retry_group
    }

    /// Makes a pending copy ready to publish.
    pub fn stamp(&self, copy: &Packed) -> Message {
        let mut copy = copy.unpack();
        escape(&mut copy.headers, |name| name != "Nats-Msg-Id");
        copy.headers.insert(OWNER, self.owner.clone());
        if copy.subject != self.destination {
            copy.headers.insert(SUBJECT, &*copy.subject);
            copy.subject = self.destination.clone();
        }
        copy
    }

    /// The delivery that an arriving message makes, unless it is not for this subscription.
    #[inline]
    pub fn accept(&self, message: Arc<Message>, on_extra_subject: bool) -> Option<Delivery> {
        let marks = Marks::of(message.headers.iter());
        let (attempt, is_copy) = (marks.attempt, marks.owner.is_some());
        self.takes(&message.subject, &marks, on_extra_subject)
            .then(|| delivery(message, attempt, is_copy))
    }

    /// Does as [`accept`](Self::accept) into `deliveries`, and says so, if the message is small and no
    /// copy, or is to be skipped.
    #[cfg(feature = "client")]
    #[inline]
    pub(crate) fn accept_small<'a>(
        &self,
        (subject, payload): (&str, &[u8]),
        headers: impl Iterator<Item = (&'a str, &'a str)> + Clone,
        on_extra_subject: bool,
        deliveries: &mut callboard_core::broker::Deliveries,
    ) -> bool {
        let marks = Marks::of(headers.clone());
        if !self.takes(subject, &marks, on_extra_subject) {
            return true;
        }
        marks.owner.is_none() && deliveries.push_small(subject, headers, payload, marks.attempt)
    }

    #[inline]
    fn takes(&self, subject: &str, marks: &Marks, on_extra_subject: bool) -> bool {
        match marks.owner {
            Some(owner) => Some(owner) == self.group.as_deref(),
            None => !on_extra_subject && !self.is_protocol_traffic(subject),
        }
    }

    /// Reading it would turn the traffic of storing one dead letter into more dead letters.
    fn is_protocol_traffic(&self, subject: &str) -> bool {
        self.source.is_wildcard
            && self.source.subject.starts_with(['*', '>'])
            && subject.starts_with(['_', '$'])
    }
}

/// What the engine's own headers say of a message.
struct Marks<'a> {
    owner: Option<&'a str>,
    attempt: u32,
}

impl<'a> Marks<'a> {
    #[inline]
    fn of(headers: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let (mut owner, mut retries) = (None, None);
        for (name, value) in headers {
            if name.eq_ignore_ascii_case(OWNER) {
                owner.get_or_insert(value);
            } else if name.eq_ignore_ascii_case(RETRY_COUNT_HEADER) {
                retries.get_or_insert(value);
            }
        }
        // Anyone can write the header, so what is no count is taken as none.
        let retries = retries.and_then(|count| count.parse::<u128>().ok());
        let retries = u32::try_from(retries.unwrap_or(0)).unwrap_or(u32::MAX);
        Self {
            owner,
            attempt: retries.saturating_add(1),
        }
    }
}

/// Renames the server's control headers, which would act again on a copy or a dead letter.
pub(crate) fn escape(headers: &mut Headers, is_wanted: impl Fn(&str) -> bool) {
    headers.rename(|name| {
        Some(format!(
            "{ESCAPED}{}",
            name.strip_prefix("Nats-").filter(|_| is_wanted(name))?
        ))
    });
}

#[inline]
fn delivery(mut message: Arc<Message>, attempt: u32, is_copy: bool) -> Delivery {
    if is_copy {
        unstamp(Arc::make_mut(&mut message));
    }
    let mut delivery = Delivery::new(message, 0, attempt);
    delivery.is_copy = is_copy;
    delivery
}

/// Undoes [`Route::stamp`].
pub(crate) fn unstamp(copy: &mut Message) {
    copy.headers.remove(OWNER);
    copy.headers
        .rename(|name| Some(format!("Nats-{}", name.strip_prefix(ESCAPED)?)));
    if let Some(subject) = copy.headers.remove(SUBJECT) {
        copy.subject = subject.into();
    }
}

/// A dead letter as a NATS message. It has no retry count, so whoever reads it starts afresh.
pub fn letter_message(letter: &DeadLetter) -> Message {
    let mut message = Message::new(
        letter.message.subject.clone(),
        letter.message.payload.clone(),
    );
    message.headers = letter.message.headers.clone();
    message.headers.remove(RETRY_COUNT_HEADER);
    escape(&mut message.headers, |_| true);
    letter.describe(&mut message.headers);
    message
}
