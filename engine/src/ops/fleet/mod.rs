//! What the subcommands and the console do with the fleet.

mod view;

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{Instant, timeout};

pub(super) use self::view::view;
use crate::{
    BrokerError,
    fleet::{Change, Fleet, Known, Report, SILENT_AFTER, Setting, Value},
};

/// How long a replica gets to answer.
const ANSWER_WAIT: Duration = Duration::from_secs(5);

/// How long a silent replica counts as trouble. One that was killed never answers again.
const TROUBLE_FOR: Duration = Duration::from_mins(5);

/// What an operator asks of one subscription in every replica.
pub(super) enum Order {
    Pause,
    Resume,
    Tune(Vec<Value>),
    /// With no settings, all of them.
    Lift(Vec<Setting>),
}

pub(super) enum OrderError {
    /// No replica has the subscription.
    Unknown(String),
    Broker(BrokerError),
}

/// The latest reports of the replicas that were heard at `since` or later.
fn reports(known: &Known, since: Instant) -> impl Iterator<Item = &Report> {
    let answering = known.roster.peers().filter(move |it| it.heard >= since);
    answering.filter_map(|it| it.report.as_ref())
}

/// Since when a replica that runs must have been heard.
pub(super) fn lately(known: &Known) -> Instant {
    (known.in_touch.checked_sub(SILENT_AFTER)).unwrap_or(known.joined)
}

/// Waits until each replica that may run has answered the roll call, or has had its time.
#[cfg(feature = "macros")]
pub(super) async fn await_answers(fleet: &Fleet) {
    /// For those that seem long gone, or unknown: a broker may lose what was said, and stamp the
    /// rest with its senders' clocks.
    const SHORT_WAIT: Duration = Duration::from_millis(1500);

    let mut known = fleet.known.subscribe();
    let reporting = |it: &Known| it.roster.peers().filter(|it| it.report.is_some()).count();
    let answered = |it: &Known| reports(it, it.joined).count();
    let knows_any = reporting(&known.borrow()) > 0;
    let all = known.wait_for(|it| knows_any && reporting(it) == answered(it));
    let _ = timeout(SHORT_WAIT, all).await;
    let recent = known.wait_for(|it| reports(it, lately(it)).count() == answered(it));
    let _ = timeout(ANSWER_WAIT - SHORT_WAIT, recent).await;
}

/// Stores `order`, unless `deadline` passes first, and waits for the replicas that were heard `since`
/// then. Returns the [`view`], with the replicas that may run and have not confirmed it.
///
/// `mounted` are this process's subscriptions, and whether each starts paused.
pub(super) async fn carry_out(
    fleet: &Fleet,
    (name, order): (&str, Order),
    mut mounted: Vec<(String, bool)>,
    since: Instant,
    deadline: Instant,
) -> Result<serde_json::Value, OrderError> {
    let mut is_incomplete = false;
    {
        let known = fleet.known.borrow();
        for report in known.roster.peers().filter_map(|it| it.report.as_ref()) {
            let subscriptions = report.subscriptions.iter();
            mounted.extend(subscriptions.map(|it| (it.name.clone(), it.starts_paused)));
            is_incomplete |= report.omitted > 0;
        }
        let overridden = known.overrides.overrides.iter();
        mounted.extend(overridden.map(|it| (it.subscription.clone(), false)));
    }
    if !is_incomplete && !mounted.iter().any(|it| it.0 == name) {
        let names = BTreeSet::from_iter(mounted.iter().map(|it| &it.0));
        let names = Vec::from_iter(names);
        let text = format!("no replica has a subscription {name:?}; there are {names:?}");
        return Err(OrderError::Unknown(text));
    }
    let starts_paused = mounted.iter().any(|it| it.0 == name && it.1);
    let changes = match order {
        Order::Pause => vec![Change::Set(Value::Paused(true))],
        // Only where it has to stay, or it would undo a `paused` that a later release brings.
        Order::Resume if starts_paused => vec![Change::Set(Value::Paused(false))],
        Order::Resume => vec![Change::Unpause],
        Order::Tune(values) => values.into_iter().map(Change::Set).collect(),
        Order::Lift(settings) if settings.is_empty() => Setting::ALL.map(Change::Lift).into(),
        Order::Lift(settings) => settings.into_iter().map(Change::Lift).collect(),
    };
    let revision = fleet.change(name, &changes, deadline).await;
    let revision = revision.map_err(OrderError::Broker)?;
    let mut known = fleet.known.subscribe();
    let all = known.wait_for(|it| reports(it, since).all(|it| it.revision >= revision));
    let _ = timeout(ANSWER_WAIT, all).await;
    let known = known.borrow();
    let unconfirmed = known.roster.peers().filter(|it| {
        let has_it = it.report.as_ref().is_some_and(|it| it.revision >= revision);
        !has_it && it.heard.elapsed() < TROUBLE_FOR
    });
    let mut answer = view(&known, since);
    answer["unconfirmed"] = unconfirmed.map(|it| &*it.replica.id).collect();
    Ok(answer)
}
