//! What the server refuses a connection. It says so in an event, and never in an answer.

use std::convert::Infallible;

use callboard_core::BrokerError;
use futures_util::FutureExt;
use tokio::{
    sync::broadcast::{self, error::RecvError},
    task::unconstrained,
};

/// It does not say which subscription was one too many.
pub(crate) const TOO_MANY_SUBSCRIPTIONS: &str = "maximum subscriptions exceeded";

/// Whether an error of the server's is a refusal, after which the connection goes on.
pub(crate) fn is_denial(error: &str) -> bool {
    error.starts_with("Permissions Violation") || error == TOO_MANY_SUBSCRIPTIONS
}

/// Whether `denial` is, or may be, of `subject`.
pub(crate) fn names(denial: &str, subject: &str) -> bool {
    denial == TOO_MANY_SUBSCRIPTIONS || denial.contains(&format!("to \"{subject}\""))
}

pub(crate) fn explain(denial: &str) -> String {
    let remedy = match denial {
        TOO_MANY_SUBSCRIPTIONS => "raise max_subscriptions for this user's account",
        _ => "allow that for this user",
    };
    format!("the server says: {denial}; {remedy}")
}

/// What the server has refused since this was made.
pub(crate) struct Refusals {
    denials: broadcast::Receiver<String>,
    heard: Vec<String>,
    has_missed: bool,
}

impl Refusals {
    pub(crate) fn new(denials: broadcast::Receiver<String>) -> Self {
        Self {
            denials,
            heard: Vec::new(),
            has_missed: false,
        }
    }

    /// Waits for one more.
    pub(crate) async fn next(&mut self) {
        match self.denials.recv().await {
            Ok(denial) if !self.heard.contains(&denial) => self.heard.push(denial),
            Ok(_) => {}
            Err(RecvError::Lagged(_)) => self.has_missed = true,
            Err(RecvError::Closed) => std::future::pending().await,
        }
    }

    /// Hears each as it comes, so that none is missed during a long wait.
    pub(crate) async fn keep_up(&mut self) -> Infallible {
        loop {
            self.next().await;
        }
    }

    /// Waits until one of `subjects` is refused, and says why.
    pub(crate) async fn of_any(&mut self, subjects: &[&str]) -> BrokerError {
        loop {
            if let Some(cause) = subjects.iter().find_map(|subject| self.of(subject)) {
                return cause;
            }
            self.next().await;
        }
    }

    /// Why `subject` was refused, if it was or may have been.
    pub(crate) fn of(&mut self, subject: &str) -> Option<BrokerError> {
        while !self.denials.is_empty() {
            unconstrained(self.next()).now_or_never()?;
        }
        let denial = self.heard.iter().find(|denial| names(denial, subject));
        let missed = || {
            self.has_missed.then(|| {
                "the server's permissions refused too many messages to tell which".to_owned()
            })
        };
        denial
            .map(|denial| explain(denial))
            .or_else(missed)
            .map(BrokerError::denied)
    }
}
