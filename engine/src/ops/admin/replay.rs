//! The routes for a replay. The endpoint runs one at a time, and remembers the latest.

use std::time::SystemTime;

use axum::{Json, extract::Query, http::StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Admin, Answer, App, Refusal};
use crate::{
    Replay, Selection,
    ops::requests::{Filter, Pace},
    words::timestamp,
};

pub(super) struct Latest {
    id: String,
    started: SystemTime,
    selection: Selection,
    replay: Replay,
}

impl Admin {
    /// The latest replay's report, with at most this many of its failures.
    pub(super) fn replay_report(&self, failures: usize) -> Value {
        let Some(latest) = &*self.replay.lock() else {
            return Value::Null;
        };
        let mut report = latest.replay.report();
        report.failures.truncate(failures);
        let mut report = json!(report);
        report["id"] = json!(latest.id);
        report["started"] = json!(timestamp(latest.started));
        report["select"] = json!(Filter::from(latest.selection.clone()));
        report
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Start {
    select: Filter,
    options: Pace,
}

pub(super) async fn start(admin: App, Json(request): Json<Start>) -> Answer {
    let selection = Selection::try_from(request.select)?;
    let mut latest = admin.replay.lock();
    if latest
        .as_ref()
        .is_some_and(|it| !it.replay.report().is_done)
    {
        let text = "a replay is running; wait for it, or stop it";
        return Err(Refusal(StatusCode::CONFLICT, text.into()));
    }
    *latest = Some(Latest {
        id: format!("{:08x}", fastrand::u32(..)),
        started: SystemTime::now(),
        replay: admin
            .app
            .letters
            .replay(selection.clone(), request.options.into()),
        selection,
    });
    drop(latest);
    Ok(Json(admin.replay_report(usize::MAX)))
}

pub(super) async fn progress(admin: App) -> Json<Value> {
    Json(admin.replay_report(usize::MAX))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Stop {
    /// Without it, whichever is running.
    id: Option<String>,
}

pub(super) async fn stop(admin: App, Query(Stop { id }): Query<Stop>) -> Answer {
    if let Some(latest) = &*admin.replay.lock() {
        if id.is_some_and(|id| id != latest.id) {
            let text = "that replay has ended, and another has begun";
            return Err(Refusal(StatusCode::CONFLICT, text.into()));
        }
        latest.replay.stop();
    }
    Ok(progress(admin).await)
}
