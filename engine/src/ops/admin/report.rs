//! The app's state as JSON, for `status` and the console.

use std::time::SystemTime;

use futures_util::FutureExt;
use serde_json::{Map, Value, json};

use super::Admin;
use crate::{
    Cause, EventKind, Histogram, ReplayOptions, SubscriptionHealth,
    words::{self, outcomes, timestamp},
};

const CRASHES: usize = 20;
const REPLAY_FAILURES: usize = 5;

pub(super) fn app(admin: &Admin) -> Value {
    let app = &admin.app;
    let (health, mut events) = (app.control.health(), app.control.events());
    // Those that have happened are ready at once.
    let events: Vec<_> = std::iter::from_fn(|| events.recv().now_or_never()?).collect();
    let crashes = events.into_iter().rev().filter_map(|event| {
        let (cause, message) = match event.kind {
            EventKind::Crashed { cause, message } => (cause, Some(message)),
            EventKind::Restarted { actor } => {
                (format!("the {actor} actor died, and was replaced"), None)
            }
            _ => return None,
        };
        Some(json!({
            "time": timestamp(event.time),
            "subscription": &*event.subscription,
            "cause": cause,
            "message": message,
        }))
    });
    json!({
        "app": app.info.name,
        "version": app.info.version,
        "time": timestamp(SystemTime::now()),
        "replica": app.replica,
        "fleet": super::fleet::view(admin),
        "live": health.is_live(),
        "ready": health.is_ready(),
        "healthy": health.is_healthy(),
        "subscriptions": health.subscriptions.iter().map(subscription).collect::<Vec<_>>(),
        "tasks": Vec::from_iter(health.tasks.iter().map(|it| json!({
            "name": it.name,
            "ready": it.is_ready,
            "causes": it.causes,
            "metrics": Map::from_iter(it.metrics.iter().map(|it| (it.name.into(), it.value.into()))),
        }))),
        "with_entities": super::entities::names(admin),
        "crashes": crashes.take(CRASHES).collect::<Vec<_>>(),
        "replay": admin.replay_report(REPLAY_FAILURES),
        "letter_causes": Vec::from_iter(Cause::ALL.iter().map(Cause::to_string)),
        "default_max_failures": ReplayOptions::default().max_failures,
    })
}

pub(super) fn subscription(it: &SubscriptionHealth) -> Value {
    let more = [
        ("received", it.counts.received),
        ("failures", it.counts.failures),
        ("crashes", it.counts.crashes),
        ("restarts", it.counts.restarts),
    ];
    let counts = outcomes(&it.counts).into_iter().chain(more);
    let time = |it: &Histogram| json!({ "count": it.count(), "seconds": it.sum.as_secs_f64() });
    json!({
        "name": it.name,
        "source": it.source,
        "status": it.status.to_string(),
        "causes": it.causes,
        "advice": it.advice,
        "news": it.news,
        "paused": it.is_paused,
        "live": it.is_live,
        "ready": it.is_ready,
        "workers": it.workers,
        "mailbox": it.mailbox,
        "rate": it.rate_limit.map(words::rate),
        "backlog": it.backlog,
        "falling_behind_per_second": it.falling_behind,
        "catch_up_seconds": it.catches_up_in.map(|time| time.as_secs()),
        "partitions": it.partitions,
        "queued": it.queued,
        "parked": it.parked,
        "running": it.running,
        "unsettled": it.unsettled,
        "pending_retries": it.pending_retries,
        "pending_letters": it.pending_letters,
        "oldest_call_seconds": it.oldest_running.map(|time| time.as_secs_f64()),
        "oldest_call_message": it.oldest_message,
        "counts": counts.map(|(name, count)| (name.into(), count.into())).collect::<Map<_, _>>(),
        "disconnects": it.disconnects,
        "handler_time": time(&it.handler_time),
        "queue_time": time(&it.queue_time),
    })
}
