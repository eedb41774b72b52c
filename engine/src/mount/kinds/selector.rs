//! Which messages are of one kind.

use std::fmt;

use callboard_core::{
    Message, Position,
    broker::{BrokerSource, Parameters, Source, mistake},
    one_line,
};
use callboard_nats::subject;
use callboard_pulsar::PulsarSubscription;

#[derive(Clone)]
pub(crate) enum Selector {
    /// A name and a value.
    Header(String, String),
    /// A NATS pattern, and the same text as a topic, which has several spellings and may have partitions.
    Subject(String, Box<PulsarSubscription>),
    /// No message of the source, so only reminders.
    Reminder,
}

impl Selector {
    pub(super) fn subject(pattern: String) -> Self {
        let topic = Box::new(PulsarSubscription::new(pattern.clone(), ""));
        Self::Subject(Parameters::default().add(pattern), topic)
    }

    #[inline]
    pub(super) fn matches(&self, message: &Message) -> bool {
        match self {
            Self::Header(name, value) => message.headers.get_str(name) == Some(value),
            Self::Subject(pattern, topic) => {
                subject::covers(pattern, &message.subject)
                    || matches!(message.position, Position::Entry { .. })
                        && topic.reads(&message.subject)
            }
            Self::Reminder => false,
        }
    }

    /// Whether it matches every message that `other` does.
    pub(super) fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Header(name, value), Self::Header(its_name, its_value)) => {
                name.eq_ignore_ascii_case(its_name) && value == its_value
            }
            (Self::Subject(pattern, _), Self::Subject(its, _)) => subject::covers(pattern, its),
            _ => false,
        }
    }

    /// Whether a message from this one of a source's addresses can match.
    pub(crate) fn may_match(&self, source: &Source, address: &str) -> bool {
        match self {
            Self::Header(..) => true,
            Self::Reminder => false,
            Self::Subject(pattern, topic) if source.get::<PulsarSubscription>().is_some() => {
                // An address that the source does not read is a pattern of topics.
                topic.reads(address) || !source.reads(address) || subject::has_wildcard(pattern)
            }
            Self::Subject(pattern, _) => subject::overlap(pattern, address),
        }
    }

    /// Why no message of `source` could match.
    pub(super) fn mistake(&self, source: &Source) -> Option<String> {
        let is_read = || (source.addresses().iter()).any(|it| self.may_match(source, it));
        match self {
            Self::Header(name, _) => mistake("header name", name, |name| {
                let is_plain = !name.is_empty() && !name.contains(char::is_whitespace);
                is_plain.then_some(()).ok_or("is empty or has white space")
            }),
            Self::Reminder => None,
            Self::Subject(pattern, _) => mistake("subject", pattern, subject::check_pattern)
                .or_else(|| {
                    let mut parameters = Parameters::default();
                    parameters.add(pattern.clone());
                    parameters.mistakes().next()
                })
                .or_else(|| (!is_read()).then(|| format!("{self} is no part of {source}"))),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name, value) => {
                write!(
                    f,
                    "the header {:?}",
                    one_line(&format!("{name}: {value}"), 200)
                )
            }
            Self::Reminder => f.write_str("reminders"),
            Self::Subject(pattern, _) => write!(f, "the subject {:?}", one_line(pattern, 200)),
        }
    }
}
