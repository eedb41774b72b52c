//! The routes for dead letters.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::Query,
    http::StatusCode,
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Admin, Answer, App, Refusal, groups, pages, replay};
use crate::{LetterError, Selection, StoredLetter, ops::requests::Filter};

const PAGE: u64 = 100;
const MAX_PAGE: u64 = 1000;
/// A page ends early once its letters take this much.
const MAX_PAGE_BYTES: usize = 8 << 20;

pub(super) fn routes() -> Router<Arc<Admin>> {
    let list =
        |form: fn(&StoredLetter) -> Value| get(move |admin, filter| list(admin, filter, form));
    Router::new()
        .route("/dead", list(StoredLetter::outline))
        .route("/dead/export", list(|letter| json!(letter)))
        .route("/dead/counts", get(count))
        .route("/dead/groups", get(groups::count))
        .route("/dead/pages/{name}", get(pages::read))
        .route("/dead/letter", get(show))
        .route("/dead/purge", post(purge))
        .route(
            "/dead/replay",
            get(replay::progress)
                .post(replay::start)
                .delete(replay::stop),
        )
}

pub(super) fn page_size(limit: Option<u64>) -> usize {
    limit.unwrap_or(PAGE).min(MAX_PAGE) as usize
}

async fn list(
    admin: App,
    Query(filter): Query<Filter>,
    form: fn(&StoredLetter) -> Value,
) -> Answer {
    let mut selection = Selection::try_from(filter)?;
    let size = page_size(selection.limit);
    selection.limit = Some(size as u64 + 1);
    let mut letters = admin.app.letters.list(selection);
    let (mut page, mut bytes, mut has_more) = (Vec::new(), 0, false);
    // Read to its end if it can be, which leaves the store free for the next page.
    while let Some(letter) = letters.recv().await? {
        has_more = page.len() == size || bytes >= MAX_PAGE_BYTES;
        if !has_more {
            let letter = form(&letter);
            bytes += letter.to_string().len();
            page.push(letter);
        } else if page.len() < size {
            break;
        }
    }
    let next = page.last().filter(|_| has_more).map(|it| &it["id"]);
    Ok(Json(json!({ "letters": page, "next": next })))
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
