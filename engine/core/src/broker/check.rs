//! What checking an app finds.

use std::fmt;

/// How many subscriptions are checked or opened at once on one broker.
pub const AT_ONCE: usize = 32;

/// One thing that keeps an app from starting, or that a check has found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The subscription's name, unless it concerns a broker or the whole app.
    pub subscription: Option<String>,
    /// What is wrong, and how to fix it.
    pub text: String,
}

impl Problem {
    /// One of the named subscription.
    pub fn of(subscription: &str, text: impl fmt::Display) -> Self {
        Self {
            subscription: Some(subscription.to_owned()),
            ..Self::general(text)
        }
    }

    /// One of a broker or the whole app.
    pub fn general(text: impl fmt::Display) -> Self {
        Self {
            subscription: None,
            text: text.to_string(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(subscription) = &self.subscription {
            write!(f, "`{}`: ", subscription.escape_debug())?;
        }
        f.write_str(&self.text)
    }
}

/// What `Engine::check` found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckReport {
    /// What would keep the app from starting, or from keeping a message, a letter, a retry or a reply.
    pub problems: Vec<Problem>,
    /// What could not be found out without writing, or with this user's permissions.
    pub unchecked: Vec<Problem>,
}

/// How much a review may ask of a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Only what starting has not shown, and what leaves no trace in the broker's log.
    Start,
    /// All that can be learnt without writing.
    Check,
}

/// Adds to a report under one name.
pub struct Findings<'a>(&'a mut CheckReport, Option<&'a str>);

impl CheckReport {
    /// For what concerns a broker or the whole app.
    pub fn general(&mut self) -> Findings<'_> {
        Findings(self, None)
    }

    /// For what concerns the named subscription.
    pub fn of<'a>(&'a mut self, subscription: &'a str) -> Findings<'a> {
        Findings(self, Some(subscription))
    }

    /// Appends another report.
    pub fn add(&mut self, more: Self) {
        self.problems.extend(more.problems);
        self.unchecked.extend(more.unchecked);
    }
}

impl Findings<'_> {
    /// Adds to [`CheckReport::problems`].
    pub fn problems(&mut self, texts: impl IntoIterator<Item = impl fmt::Display>) {
        for text in texts {
            self.0.problems.push(self.problem(text));
        }
    }

    /// Adds to [`CheckReport::unchecked`].
    pub fn unchecked(&mut self, text: impl fmt::Display) {
        self.0.unchecked.push(self.problem(text));
    }

    fn problem(&self, text: impl fmt::Display) -> Problem {
        Problem {
            subscription: self.1.map(str::to_owned),
            text: text.to_string(),
        }
    }
}
