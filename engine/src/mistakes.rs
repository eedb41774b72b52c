//! The start-up checks that need no broker.

use std::collections::HashSet;

use crate::{
    Problem, PulsarSubscription,
    broker::Family,
    copies::Route,
    mount::Plan,
    source::{Core, Kind},
};

/// Gives bare sources their meaning on this broker, and Core sources their routes.
pub(crate) fn resolve(plans: &mut [Plan], family: Family, app: &str, instance: &str) {
    for plan in plans.iter_mut() {
        let Kind::Bare(name) = &plan.source else {
            continue;
        };
        plan.source = match family {
            Family::Pulsar => Kind::Pulsar(PulsarSubscription::new(name, app)),
            Family::Memory if plan.out_retry.is_none() => continue,
            Family::Memory | Family::Nats => Kind::Core(Core::bare(name.clone())),
        };
    }
    for index in 0..plans.len() {
        plans[index].route = Route::of(&plans[index], plans, instance);
    }
}

/// What is wrong with one mount.
pub(crate) fn of(plan: &Plan, family: Family) -> Vec<String> {
    let mut mistakes = plan.source.mistakes();
    mistakes.extend(wrong_broker(&plan.source, family));
    if plan.name.trim() != &*plan.name
        || plan.name.is_empty()
        || plan.name.contains(char::is_control)
    {
        mistakes
            .push("a name must be visible text on one line; set another with `.name(..)`".into());
    }

    mistakes.extend(plan.settings.mistakes());
    mistakes.extend(shape_mistake(plan).map(str::to_owned));
    mistakes.extend(retry_mistake(plan));
    mistakes.extend(dead_letter_mistake(plan));
    mistakes
}

fn wrong_broker(source: &Kind, family: Family) -> Option<String> {
    let (its, needed) = match (source, family) {
        (Kind::Pulsar(_), Family::Nats) => ("NatsBroker", "PulsarBroker"),
        (Kind::Core(_) | Kind::JetStream(_), Family::Pulsar) => ("PulsarBroker", "NatsBroker"),
        _ => return None,
    };
    Some(format!(
        "a {its} cannot read {:?}; mount it on a {needed}",
        source.to_string()
    ))
}

/// A setting that does not fit the handler's signature.
fn shape_mistake(plan: &Plan) -> Option<&'static str> {
    let keeps_no_inbox = matches!(plan.source, Kind::JetStream(_) | Kind::Pulsar(_));
    if plan.is_batch && plan.replies {
        Some("a batch handler cannot return a `Reply`; send its results with a `Publisher`")
    } else if !plan.is_batch && plan.settings.batch.is_some() {
        Some("batch(..) is set, and the handler takes one message; take a slice, as in `&[Order]`")
    } else if !plan.replies && plan.reply_to.is_some() {
        Some("reply_to(..) is set, and the handler returns no `Reply`; return one, or remove it")
    } else if plan.replies && plan.reply_to.is_none() && keeps_no_inbox {
        Some(
            "the handler returns a `Reply`, and a stored message has no requester; name a destination with `.reply_to(..)`",
        )
    } else {
        None
    }
}

fn retry_mistake(plan: &Plan) -> Option<String> {
    match (&plan.source, &plan.out_retry) {
        (Kind::Core(_), Some(subject)) => plan
            .source
            .destination_mistake("out_retry subject", subject),
        (Kind::Core(source), None) if source.is_wildcard => Some(format!(
            "the wildcard {:?} reads many subjects, so a retry has none to go to; \
             name one on the mount with `.out_retry(\"some.subject\")`",
            source.subject
        )),
        (_, Some(subject)) => Some(format!(
            "out_retry({subject:?}) is for Core subjects, and this broker holds retries itself; remove it"
        )),
        (_, None) => None,
    }
}

fn dead_letter_mistake(plan: &Plan) -> Option<String> {
    let destination = plan.dead_letter.as_ref()?;
    let source = &plan.source;
    let mistake = source.destination_mistake("dead_letter destination", destination);
    if mistake.is_some() || !source.reads(destination) {
        return mistake;
    }
    Some(format!(
        "dead_letter({destination:?}) would be read again by this subscription, on {:?}; \
         choose a destination outside that",
        source.to_string()
    ))
}

/// The server gives a queue group's message to any member, whatever handler that is.
fn rival_for_copies(plan: &Plan, plans: &[Plan]) -> Option<Problem> {
    let route = plan
        .route
        .as_ref()
        .filter(|route| route.source.group.is_some())?;
    let takers = plans.iter().filter(|it| {
        it.route
            .as_ref()
            .is_some_and(|its| its.takes_copies_of(route))
    });
    let takers: Vec<_> = takers.map(|it| &*it.name).collect();
    let text = format!(
        "its retries on {:?} could reach any of {takers:?}, which share a queue group; give each its own group or `out_retry`",
        route.destination
    );
    (takers.len() > 1).then(|| Problem::of(&plan.name, text))
}

/// Names used twice in the app, and durables used twice on a broker.
pub(crate) fn clashes<'a>(brokers: impl Iterator<Item = &'a [Plan]>) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut names = HashSet::new();
    for plans in brokers {
        problems.extend(
            plans
                .iter()
                .filter_map(|plan| rival_for_copies(plan, plans)),
        );
        for (index, plan) in plans.iter().enumerate() {
            if !names.insert(&plan.name) {
                let text = "two subscriptions have this name; give one another with `.name(..)`";
                problems.push(Problem::of(&plan.name, text));
            }
            let mut earlier = plans[..index].iter();
            if let Some(durable) = earlier.find_map(|it| plan.source.shared_durable(&it.source)) {
                let text = format!(
                    "another handler of this app reads {durable}, so each would get a part of the \
                     messages; give this one its own"
                );
                problems.push(Problem::of(&plan.name, text));
            }
        }
    }
    problems
}
