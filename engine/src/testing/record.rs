//! What has happened in a test, across restarts.

use std::{collections::HashMap, sync::Arc};

use callboard_actors::Observer;
use tokio::{sync::watch, time::Instant};

use super::Call;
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
    pub(super) calls: HashMap<String, Vec<Call>>,
    /// Each with its broker's place in the app.
    pub(super) published: Vec<(usize, Arc<Message>)>,
    pub(super) letters: Vec<DeadLetter>,
    history: Vec<String>,
}

impl Record {
    pub(super) fn new() -> Self {
        Self {
            start: Instant::now(),
            facts: watch::Sender::default(),
        }
    }

    pub(super) fn observer(&self) -> Observer {
        let record = self.clone();
        Arc::new(move |name, delivery, outcome, action| {
            let call = Call {
                message: delivery.message.clone(),
                attempt: delivery.attempt,
                outcome: outcome.clone(),
                refusal: action.refusal(),
                at: record.start.elapsed(),
            };
            record.add(format!("`{name}` finished {call}"), |facts| {
                facts.calls.entry(name.to_owned()).or_default().push(call);
            });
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
        let history = &self.facts.borrow().history;
        match history.len().saturating_sub(SHOWN) {
            0 => history.join("\n"),
            cut => format!("({cut} earlier lines)\n{}", history[cut..].join("\n")),
        }
    }

    fn add(&self, line: String, change: impl FnOnce(&mut Facts)) {
        let at = self.start.elapsed();
        self.facts.send_modify(|facts| {
            facts.history.push(format!("at {at:?}: {line}"));
            change(facts);
        });
    }
}
