//! Checking an app against its brokers without running it.

use callboard_actors::spawn_system;
use callboard_core::publish::Address;
use futures_util::future::join_all;
use tokio::sync::oneshot;

use crate::{
    Engine, Problem,
    app::Blueprint,
    survey::{Side, survey},
};

/// What [`Engine::check`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckReport {
    /// What would keep the app from starting, or from keeping a message, a letter, a retry or a reply.
    pub problems: Vec<Problem>,
    /// What could not be found out without writing, or with this user's permissions.
    pub unchecked: Vec<Problem>,
}

/// How much a review may ask of a broker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Depth {
    /// Only what starting has not shown, and what leaves no trace in the broker's log.
    Start,
    Check,
}

/// Adds to a report under one name.
#[allow(dead_code, reason = "each broker is a feature")]
pub(crate) struct Notes<'a>(&'a mut CheckReport, Option<&'a str>);

#[allow(dead_code, reason = "each broker is a feature")]
impl CheckReport {
    pub(crate) fn general(&mut self) -> Notes<'_> {
        Notes(self, None)
    }

    pub(crate) fn of<'a>(&'a mut self, subscription: &'a str) -> Notes<'a> {
        Notes(self, Some(subscription))
    }

    pub(crate) fn add(&mut self, more: Self) {
        self.problems.extend(more.problems);
        self.unchecked.extend(more.unchecked);
    }
}

#[allow(dead_code, reason = "each broker is a feature")]
impl Notes<'_> {
    pub(crate) fn problems(&mut self, texts: impl IntoIterator<Item = String>) {
        for text in texts {
            self.0.problems.push(self.note(text));
        }
    }

    pub(crate) fn unchecked(&mut self, text: impl Into<String>) {
        self.0.unchecked.push(self.note(text.into()));
    }

    fn note(&self, text: String) -> Problem {
        let subscription = self.1.map(str::to_owned);
        Problem { subscription, text }
    }
}

impl<S> Engine<S> {
    /// Finds all that can be learnt without writing about whether the app would start, and could
    /// store a dead letter, a retry and a reply. It runs no hook, takes no message, and does not
    /// wait for a broker.
    pub fn check(self) -> impl Future<Output = CheckReport> + Send {
        let blueprint = self.blueprint;
        async {
            let (report, reported) = oneshot::channel();
            let _ = spawn_system(async || drop(report.send(check(blueprint).await)));
            reported.await.unwrap_or_else(|_| CheckReport {
                problems: vec![Problem::general("the engine's thread failed")],
                unchecked: Vec::new(),
            })
        }
    }
}

async fn check(blueprint: Blueprint) -> CheckReport {
    let mut report = CheckReport::default();
    #[cfg(feature = "admin")]
    report.problems.extend(blueprint.admin.check().err());
    let identity = blueprint.identity();
    identity.wait.end();
    match survey(blueprint.brokers, &blueprint.layers, &identity).await {
        Ok((sides, _)) => {
            report.add(review(&sides, Depth::Check).await);
            join_all(sides.iter().map(|side| side.connection.close())).await;
        }
        Err(problems) => {
            report.problems.extend(problems);
            report
                .general()
                .unchecked("permissions, limits and stores, until the problems are mended");
        }
    }
    report
}

/// What start-up does not refuse, and is worth knowing.
pub(crate) async fn review(sides: &[Side], depth: Depth) -> CheckReport {
    let mut report = CheckReport::default();
    for (broker, side) in sides.iter().enumerate() {
        let plans = sides.iter().flat_map(|side| &side.plans);
        let replies = plans.filter_map(|plan| Some((&*plan.name, plan.reply_address.as_ref()?)));
        let replies: Vec<(&str, &Address)> =
            replies.filter(|(_, it)| it.broker == broker).collect();
        report.add(side.connection.review(&side.plans, &replies, depth).await);
    }
    report
}
