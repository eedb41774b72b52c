use std::fmt;

use callboard_core::{
    broker::{BrokerSource, Parameters, Plan, Source, mistake},
    settle::Capabilities,
};

use super::{PROTOCOL, Route};
use crate::subject;

/// One NATS Core subject. Core keeps nothing: a retry is a copy, published here after its delay.
#[derive(Clone, Debug)]
pub struct CoreSubject(Core);

/// The NATS Core subjects that match a pattern. Its mount must name where retries go, with
/// `out_retry`.
///
/// A pattern that begins with a wildcard skips the protocol's own subjects, which begin with `_`
/// or `$`.
#[derive(Clone, Debug)]
pub struct CoreWildcard(Core);

/// What a [`CoreSubject`] and a [`CoreWildcard`] become as a [`Source`].
#[derive(Clone, Debug)]
pub struct Core {
    pub(crate) subject: String,
    pub(crate) is_wildcard: bool,
    pub(crate) group: Option<String>,
    parameters: Parameters,
}

impl CoreSubject {
    /// Reads `subject`.
    pub fn new(subject: impl Into<String>) -> Self {
        Self(Core {
            is_wildcard: false,
            ..Core::bare(subject.into())
        })
    }

    /// Shares the messages among the group's members. Without one, each replica gets them all.
    #[must_use]
    pub fn queue_group(mut self, group: impl Into<String>) -> Self {
        self.0.group = Some(group.into());
        self
    }
}

impl CoreWildcard {
    /// Reads what matches `pattern`, where `*` or `{name}` stands for one token and a final `>` for the rest.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self(Core {
            is_wildcard: true,
            ..Core::bare(pattern.into())
        })
    }

    /// Shares the messages among the group's members. Without one, each replica gets them all.
    #[must_use]
    pub fn queue_group(mut self, group: impl Into<String>) -> Self {
        self.0.group = Some(group.into());
        self
    }
}

impl Core {
    /// A subject or a pattern, in no queue group.
    pub fn bare(subject: String) -> Self {
        let mut parameters = Parameters::default();
        let subject = parameters.add(subject);
        Self {
            parameters,
            is_wildcard: subject::has_wildcard(&subject),
            subject,
            group: None,
        }
    }

    /// Its queue group.
    pub fn group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    fn retry_mistake(&self, plan: &Plan) -> Option<String> {
        match &plan.out_retry {
            Some(subject) => mistake("out_retry subject", subject, subject::check_literal),
            None => self.is_wildcard.then(|| {
                format!(
                    "the wildcard {:?} reads many subjects, so a retry has none to go to; \
                 name one on the mount with `.out_retry(\"some.subject\")`",
                    self.subject
                )
            }),
        }
    }

    /// The server gives a queue group's message to any member, whatever handler that is.
    fn rival_for_copies(&self, plan: &Plan, siblings: &[Plan]) -> Option<String> {
        self.group.as_ref()?;
        let route = Route::of(plan, siblings, "")?;
        let is_taker = |it: &&Plan| {
            // Finding a route looks at every sibling, so most are ruled out first.
            let is_near = it.source.reads(&route.destination)
                || it.out_retry.as_deref() == Some(&route.destination);
            is_near && Route::of(it, siblings, "").is_some_and(|its| its.takes_copies_of(&route))
        };
        let takers = siblings.iter().filter(is_taker);
        let takers: Vec<_> = takers.map(|it| &*it.name).collect();
        (takers.len() > 1).then(|| format!(
            "its retries on {:?} could reach any of {takers:?}, which share a queue group; give each its own group or `out_retry`",
            route.destination
        ))
    }
}

impl fmt::Display for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.subject)
    }
}

impl BrokerSource for Core {
    fn protocol(&self) -> &'static str {
        PROTOCOL
    }

    fn addresses(&self) -> Vec<&str> {
        vec![&self.subject]
    }

    fn reads(&self, destination: &str) -> bool {
        subject::covers(&self.subject, destination)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::FORGETS
    }

    fn has_requesters(&self) -> bool {
        true
    }

    fn parameters(&self) -> Option<&Parameters> {
        Some(&self.parameters)
    }

    fn plan_mistakes(&self, plan: &Plan, siblings: &[Plan]) -> Vec<String> {
        let mistakes = [
            self.retry_mistake(plan),
            plan.dead_letter_mistake(subject::check_literal),
            self.rival_for_copies(plan, siblings),
        ];
        mistakes.into_iter().flatten().collect()
    }

    fn mistakes(&self) -> Vec<String> {
        let check = match self.is_wildcard {
            true => subject::check_pattern,
            false => check_one_subject,
        };
        let subject = mistake("subject", &self.subject, check);
        let group = self
            .group
            .as_ref()
            .and_then(|it| mistake("queue group", it, subject::check_literal));
        subject.into_iter().chain(group).collect()
    }
}

fn check_one_subject(subject: &str) -> Result<(), &'static str> {
    subject::check_pattern(subject)?;
    match subject::has_wildcard(subject) {
        true => Err("has a wildcard or a parameter; use `CoreWildcard::new` for it"),
        false => Ok(()),
    }
}

impl From<CoreSubject> for Source {
    fn from(source: CoreSubject) -> Self {
        source.0.into()
    }
}

impl From<CoreWildcard> for Source {
    fn from(source: CoreWildcard) -> Self {
        source.0.into()
    }
}
