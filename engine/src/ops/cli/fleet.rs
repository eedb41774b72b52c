//! The commands with `--all`. This process joins the fleet's channel, and subscribes to nothing.

use std::{collections::BTreeMap, io, time::Duration};

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Exit, Failure,
    output::{Output, cell, items},
    runner::start,
    steer::Command,
};
use crate::{
    Engine,
    app::boot::Purpose,
    fleet::home,
    ops::fleet::{OrderError, await_answers, carry_out, view},
};

/// How long the broker, and other operators' changes, may hold a change up.
const DEADLINE: Duration = Duration::from_secs(20);

const REPLICAS: [(&str, &str); 6] = [
    ("REPLICA", "/id"),
    ("HOST", "/host"),
    ("PID", "/pid"),
    ("VERSION", "/version"),
    ("STATUS", "/status"),
    ("STARTED", "/since"),
];
const TOTALS: [(&str, &str); 11] = [
    ("SUBSCRIPTION", "/name"),
    ("STATUS", "/status"),
    ("REPLICAS", "/replicas"),
    ("PAUSED", "/paused"),
    ("WORKERS", "/workers"),
    ("RUNNING", "/running"),
    ("QUEUED", "/queued"),
    ("BACKLOG", "/backlog"),
    ("ACKED", "/counts/acked"),
    ("RETRIED", "/counts/retried"),
    ("DEAD", "/counts/dead_lettered"),
];

pub(super) async fn run<S: Send + Sync + 'static>(
    command: Command,
    mut engine: Engine<S>,
    output: Output,
) -> Result<Exit, Failure> {
    if !engine.blueprint.has_fleet {
        let text = "the app has no fleet; call `Engine::fleet`, or reach one replica with --admin";
        return Err(Failure::Usage(text.into()));
    }
    let order = command.into_order().map_err(Failure::Usage)?;
    let name = order.as_ref().map(|it| it.0.clone());
    let mounted = strip(&mut engine);
    let app = start(engine, Purpose::Fleet).await?;
    let answer = app.view().remote.ask(async move |registry| {
        let fleet = registry.fleet.get().expect("it was started to join");
        await_answers(fleet).await;
        let since = fleet.known.borrow().joined;
        let Some((name, order)) = order else {
            return Ok(view(&fleet.known.borrow(), since));
        };
        let deadline = Instant::now() + DEADLINE;
        carry_out(fleet, (&name, order), mounted, since, deadline).await
    });
    let answer = answer.await;
    app.shutdown().await?;
    let answer = match answer.ok_or("the app has stopped".to_owned())? {
        Ok(answer) => answer,
        Err(OrderError::Unknown(text)) => return Err(Failure::Usage(text)),
        Err(OrderError::Broker(error)) => return Err(error.to_string().into()),
    };
    match output.is_json {
        true => output.json(&answer)?,
        false => show(&answer, name.as_deref(), output)?,
    }
    Ok(Exit::fine_if(match name {
        Some(_) => items(&answer["unconfirmed"]).is_empty(),
        None => answer["healthy"] == true,
    }))
}

/// Leaves the app only the fleet's broker, so that the trouble that is to be looked at cannot stop
/// the command. Returns its subscriptions, and whether each starts paused.
fn strip<S>(engine: &mut Engine<S>) -> Vec<(String, bool)> {
    let (brokers, mut mounted) = (&mut engine.blueprint.brokers, Vec::new());
    for (_, list) in brokers.iter_mut() {
        list.binds.clear();
        let plans = list.mounts.drain(..).map(|it| it.plan);
        mounted.extend(plans.map(|it| (it.name.to_string(), it.settings.starts_paused)));
    }
    brokers.drain(..home(brokers));
    brokers.truncate(1);
    mounted
}

/// With a `name`, a change to that subscription has been stored.
fn show(fleet: &Value, name: Option<&str>, output: Output) -> io::Result<()> {
    let replicas = items(&fleet["replicas"]);
    let subscriptions = items(&fleet["subscriptions"]).iter();
    let subscriptions = subscriptions.filter(|it| name.is_none_or(|name| it["name"] == name));
    if !replicas.is_empty() {
        output.columns(REPLICAS, replicas)?;
        output.line("")?;
    }
    if subscriptions.clone().next().is_some() {
        output.columns(TOTALS, subscriptions.clone())?;
    }
    for it in subscriptions {
        let name = cell(&it["name"]);
        for cause in items(&it["causes"]) {
            let ids = Vec::from_iter(items(&cause["replicas"]).iter().map(cell)).join(", ");
            output.line(&format!("{name}: on {ids}: {}", cell(&cause["cause"])))?;
            output.line(&format!("{name}: to do: {}", cell(&cause["advice"])))?;
        }
        show_partitions(it, output)?;
        let waiting = replicas
            .iter()
            .filter(|it| it["partitions"][&name] == json!([]));
        let waiting = Vec::from_iter(waiting.map(|it| cell(&it["id"]))).join(", ");
        if !waiting.is_empty() {
            output.line(&format!("{name}: standing by: {waiting}"))?;
        }
        show_overrides(it, output)?;
    }
    for it in replicas {
        let (id, omitted) = (cell(&it["id"]), &it["omitted_subscriptions"]);
        if it["status"] == "silent" {
            let seconds = &it["heard_seconds_ago"];
            output.line(&format!(
                "{id} has not answered for {seconds} s: it is killed, frozen or cut off, and follows the overrides only once it is back"
            ))?;
        } else if it["lacks_overrides"] == true {
            output.line(&format!("{id} does not have the latest overrides yet"))?;
        }
        for task in items(&it["troubled_tasks"]).iter().map(cell) {
            output.line(&format!(
                "{task}: on {id}: this task is in trouble; that replica's log says why"
            ))?;
        }
        if omitted != 0 {
            output.line(&format!(
                "{id} has {omitted} more subscriptions than its report can hold"
            ))?;
        }
    }
    if let Some(error) = fleet["error"].as_str() {
        output.line(error)?;
    }
    let answering = replicas
        .iter()
        .filter(|it| it["status"] != "silent")
        .count();
    let all = replicas
        .iter()
        .filter(|it| it["status"] != "silent" || it["trouble"] == true)
        .count();
    let confirmed = all.saturating_sub(items(&fleet["unconfirmed"]).len());
    match (name, answering) {
        (None, 0) => output.line("No replica answers."),
        (None, _) => Ok(()),
        (Some(_), 0) => output.line("Stored. No replica answers."),
        (Some(_), _) => output.line(&format!(
            "Stored, and confirmed by {confirmed} of {all} replicas."
        )),
    }
}

/// Those of one of the fleet's subscriptions.
pub(super) fn show_overrides(subscription: &Value, output: Output) -> io::Result<()> {
    items(&subscription["overrides"]).iter().try_for_each(|it| {
        let [name, text, since] = [&subscription["name"], &it["text"], &it["since"]].map(cell);
        output.line(&format!(
            "{name}: overridden for all replicas since {since}: {text}"
        ))
    })
}

/// A line for each owner.
pub(super) fn show_partitions(subscription: &Value, output: Output) -> io::Result<()> {
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    for it in items(&subscription["partitions"]) {
        owners.entry(it["owner"].as_str()).or_default().push(it);
    }
    owners.into_iter().try_for_each(|(owner, held)| {
        let name = cell(&subscription["name"]);
        let numbers = Vec::from_iter(held.iter().map(|it| cell(&it["partition"]))).join(", ");
        let word = if held.len() == 1 {
            "partition"
        } else {
            "partitions"
        };
        let lags = held.iter().filter_map(|it| it["lag"].as_u64());
        let lag = lags.fold(0, u64::saturating_add);
        output.line(&match owner {
            Some(owner) => format!("{name}: {owner} owns {word} {numbers}, with a lag of {lag}"),
            None => format!("{name}: no replica that answers owns {word} {numbers}"),
        })
    })
}
