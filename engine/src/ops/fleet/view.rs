//! The fleet as JSON, for `status --all` and the console.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{TROUBLE_FOR, reports};
use crate::{
    fleet::{Known, Override, Peer, SILENT_AFTER, Summary},
    words,
};

const WORST_FIRST: [&str; 6] = [
    "stalled", "degraded", "paused", "running", "idle", "stopping",
];

/// One subscription in each replica that has it, by the replica's id.
type Parts<'a> = BTreeMap<&'a str, &'a Summary>;

/// A replica that has not been heard `since` then is silent, and left out of the totals.
pub(crate) fn view(known: &Known, since: Instant) -> Value {
    let mut peers: Vec<_> = known.roster.peers().collect();
    peers.sort_by_key(|it| (it.heard < since, &it.replica.since, &it.replica.id));
    let replicas: Vec<_> = peers.iter().map(|it| replica(it, known, since)).collect();

    let mut subscriptions = BTreeMap::<&str, Parts>::new();
    for report in reports(known, since) {
        for it in &report.subscriptions {
            (subscriptions.entry(&it.name).or_default()).insert(&report.replica.id, it);
        }
    }
    for it in known.overrides.in_force() {
        subscriptions.entry(&it.subscription).or_default();
    }
    let subscriptions = subscriptions
        .iter()
        .map(|(name, parts)| totals(name, parts, known));

    let age = known.in_touch.elapsed();
    let is_stale = age > SILENT_AFTER && since < known.in_touch;
    let error = (known.send_error.clone()).or(known.read_error.clone());
    let error = error.or(is_stale.then(|| "this replica does not hear the fleet".to_owned()));
    let is_fine = replicas.iter().all(|it| it["trouble"] == false);
    json!({
        "healthy": is_fine && error.is_none() && reports(known, since).next().is_some(),
        "stale": is_stale,
        "age_seconds": age.as_secs(),
        "error": error,
        "replicas": replicas,
        "subscriptions": Vec::from_iter(subscriptions),
    })
}

fn replica(peer: &Peer, known: &Known, since: Instant) -> Value {
    let report = peer.report.as_ref().filter(|_| peer.heard >= since);
    let (status, silence) = (
        report.map_or("silent", |it| &it.status),
        peer.heard.elapsed(),
    );
    let mut json = json!(peer.replica);
    json["status"] = status.into();
    let lacks_overrides = report.is_some_and(|it| it.revision < known.overrides.revision);
    let is_fine = matches!(status, "healthy" | "stopping") && !lacks_overrides;
    json["trouble"] = json!(!is_fine && silence < TROUBLE_FOR);
    json["heard_seconds_ago"] = silence.as_secs().into();
    json["lacks_overrides"] = lacks_overrides.into();
    let subscriptions = report.into_iter().flat_map(|it| &it.subscriptions);
    let shared = subscriptions.filter(|it| !it.partitions.is_empty());
    json["partitions"] = json!(BTreeMap::from_iter(shared.map(|it| (&it.name, it.held()))));
    json["troubled_tasks"] = json!(report.map_or(&[][..], |it| &it.troubled_tasks));
    json["omitted_subscriptions"] = report.map_or(0, |it| it.omitted).into();
    json
}

fn totals(name: &str, parts: &Parts, known: &Known) -> Value {
    let sum =
        |of: &dyn Fn(&Summary) -> u64| parts.values().fold(0, |sum, it| of(it).saturating_add(sum));
    let counts = words::outcomes(&Default::default()).map(|(outcome, _)| {
        (
            outcome,
            sum(&|it| it.counts.get(outcome).copied().unwrap_or(0)),
        )
    });
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for (id, it) in parts {
        (it.causes.iter()).for_each(|cause| causes.entry(cause).or_default().push(id));
    }
    let causes = causes.into_iter().map(
        |((cause, advice), replicas)| json!({ "cause": cause, "advice": advice, "replicas": replicas }),
    );
    let each = parts.iter().map(|(id, it)| {
        json!({
            "id": id,
            "status": it.status,
            "paused": it.paused,
            "workers": it.workers,
            "mailbox": it.mailbox,
            "rate": it.rate,
        })
    });
    let mut overrides = Vec::from_iter(
        known
            .overrides
            .in_force()
            .filter(|it| it.subscription == name),
    );
    overrides.sort_by_key(|it| it.value.setting() as u8);
    let count = parts.values().map(|it| it.partitions.len()).max();
    let owners = Vec::from_iter((0..count.unwrap_or(0)).map(|number| {
        (parts.iter()).find_map(|(id, it)| Some((id, (*it.partitions.get(number)?)?)))
    }));
    let lag = (owners.iter().flatten().map(|it| it.1)).reduce(u64::saturating_add);
    let partitions = owners.iter().enumerate().map(|(number, it)| {
        let (owner, lag) = it.unzip();
        json!({ "partition": number, "owner": owner, "lag": lag })
    });
    let is_there = |status: &&str| parts.values().any(|it| it.status == *status);
    json!({
        "name": name,
        "status": WORST_FIRST.into_iter().find(is_there).unwrap_or("absent"),
        "paused": sum(&|it| it.paused.into()),
        "workers": sum(&|it| it.workers),
        "running": sum(&|it| it.running),
        "queued": sum(&|it| it.queued),
        // Replicas that share a durable or a subscription report the same one.
        "backlog": parts.values().filter_map(|it| it.backlog).max().max(lag),
        "partitions": Vec::from_iter(partitions),
        "counts": BTreeMap::from(counts),
        "causes": Vec::from_iter(causes),
        "replicas": Vec::from_iter(each),
        "overrides": Vec::from_iter(overrides.into_iter().map(overridden)),
    })
}

fn overridden(it: &Override) -> Value {
    json!({ "setting": it.value.setting(), "text": it.value.to_string(), "since": it.since })
}
