//! What has happened in a test, across restarts.

use std::{
    collections::{HashMap, VecDeque},
    fmt::{self, Display},
    sync::Arc,
    time::Duration,
};

use callboard_actors::Observer;
use tokio::{sync::watch, time::Instant};

use super::{
    Call,
    link::{Life, Link},
};
use crate::{DeadLetter, Message};

/// How many lines of history are shown.
const SHOWN: usize = 200;

#[derive(Clone)]
pub(super) struct Record {
    start: Instant,
    pub(super) facts: watch::Sender<Facts>,
}

#[derive(Default)]
pub(super) struct Facts {
    pub(super) calls: HashMap<Arc<str>, Vec<Call>>,
    /// Each with its broker's place in the app.
    pub(super) published: Vec<(usize, Arc<Message>)>,
    pub(super) letters: Vec<DeadLetter>,
    /// The last lines, which are put into words only if someone asks.
    history: VecDeque<(Duration, Box<dyn Display + Send + Sync>)>,
    lines: usize,
}

impl Record {
    pub(super) fn new() -> Self {
        Self {
            start: Instant::now(),
            facts: watch::Sender::default(),
        }
    }

    pub(super) fn observer(&self, replica: usize, link: Link) -> Observer {
        let record = self.clone();
        Arc::new(move |name, delivery, outcome, action| {
            if link.life() == Life::Killed {
                return;
            }
            let call = Call {
                replica,
                message: delivery.message.clone(),
                attempt: delivery.attempt,
                outcome: outcome.clone(),
                refusal: action.refusal(),
                at: record.start.elapsed(),
            };
            let (named, told) = (name.clone(), call.clone());
            record.add(
                fmt::from_fn(move |f| write!(f, "`{named}` finished {told}")),
                |facts| {
                    facts.calls.entry(name.clone()).or_default().push(call);
                },
            );
        })
    }

    pub(super) fn published(&self, broker: usize, message: Message) {
        self.add(format!("the app published {}", message.label()), |facts| {
            facts.published.push((broker, message.into()));
        });
    }

    pub(super) fn letter(&self, letter: &DeadLetter) {
        let line = format!("{} became a dead letter", letter.message.label());
        self.add(line, |facts| facts.letters.push(letter.clone()));
    }

    pub(super) fn note(&self, line: String) {
        self.add(line, |_| {});
    }

    pub(super) fn history(&self) -> String {
        let facts = self.facts.borrow();
        let cut = facts.lines - facts.history.len();
        let cut = (cut > 0).then(|| format!("({cut} earlier lines)"));
        let lines = facts
            .history
            .iter()
            .map(|(at, line)| format!("at {at:?}: {line}"));
        Vec::from_iter(cut.into_iter().chain(lines)).join("\n")
    }

    fn add(&self, line: impl Display + Send + Sync + 'static, change: impl FnOnce(&mut Facts)) {
        let at = self.start.elapsed();
        self.facts.send_modify(|facts| {
            if facts.history.len() == SHOWN {
                facts.history.pop_front();
            }
            facts.history.push_back((at, Box::new(line)));
            facts.lines += 1;
            change(facts);
        });
    }
}
