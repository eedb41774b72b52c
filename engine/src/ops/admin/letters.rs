//! The routes for dead letters.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::Query,
    http::StatusCode,
    routing::{get, post},
};
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Admin, App, Refusal};
use crate::{
    LetterError, Replay, Selection,
    ops::requests::{Filter, Pace},
};

const PAGE: u64 = 100;
const MAX_PAGE: u64 = 1000;

type Answer = Result<Json<Value>, Refusal>;

pub(super) fn routes() -> Router<Arc<Admin>> {
    Router::new()
        .route("/dead", get(list))
        .route("/dead/counts", get(count))
        .route("/dead/letter", get(show))
        .route("/dead/purge", post(purge))
        .route("/dead/replay", get(progress).post(replay).delete(stop))
}

async fn list(admin: App, Query(filter): Query<Filter>) -> Answer {
    let mut selection = Selection::try_from(filter)?;
    let size = selection.limit.unwrap_or(PAGE).min(MAX_PAGE) as usize;
    selection.limit = Some(size as u64 + 1);
    let letters = admin.app.letters.list(selection).map_ok(|it| it.outline());
    let mut letters: Vec<_> = letters.try_collect().await?;
    let has_more = letters.len() > size;
    letters.truncate(size);
    let next = letters.last().filter(|_| has_more).map(|it| &it["id"]);
    Ok(Json(json!({ "letters": letters, "next": next })))
}

async fn count(admin: App, Query(filter): Query<Filter>) -> Answer {
    Ok(Json(json!(
        admin.app.letters.count(filter.try_into()?).await?
    )))
}

#[derive(Deserialize)]
struct Show {
    id: String,
}

async fn show(admin: App, Query(Show { id }): Query<Show>) -> Answer {
    let missing = || Refusal(StatusCode::NOT_FOUND, format!("there is no letter {id:?}"));
    Ok(Json(json!(
        admin.app.letters.get(&id).await?.ok_or_else(missing)?
    )))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Purge {
    /// Has no default, so that an empty request deletes nothing.
    select: Filter,
}

async fn purge(admin: App, Json(request): Json<Purge>) -> Answer {
    let purged = admin.app.letters.purge(request.select.try_into()?).await?;
    Ok(Json(json!({ "purged": purged })))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Start {
    select: Filter,
    options: Pace,
}

async fn replay(admin: App, Json(request): Json<Start>) -> Answer {
    let selection = request.select.try_into()?;
    let mut latest = admin.replay.lock();
    if latest.as_ref().is_some_and(|it| !it.report().is_done) {
        return Err(
            LetterError::Busy("a replay is running; wait for it, or stop it".into()).into(),
        );
    }
    let replay = latest.insert(admin.app.letters.replay(selection, request.options.into()));
    Ok(Json(json!(replay.report())))
}

async fn progress(admin: App) -> Json<Value> {
    Json(json!(admin.replay.lock().as_ref().map(Replay::report)))
}

async fn stop(admin: App) -> Json<Value> {
    admin.replay.lock().iter().for_each(Replay::stop);
    progress(admin).await
}

impl From<LetterError> for Refusal {
    fn from(error: LetterError) -> Self {
        let status = match error {
            LetterError::Request(_) => StatusCode::BAD_REQUEST,
            LetterError::Busy(_) => StatusCode::CONFLICT,
            LetterError::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}
