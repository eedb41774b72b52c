//! Looking an entity up.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Query},
    http::StatusCode,
    routing::get,
};
use serde::Deserialize;
use serde_json::json;

use super::{Admin, Answer, App, Refusal};
use crate::{Entities, ops::entities::Line};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Lookup {
    key: String,
}

pub(super) fn routes() -> Router<Arc<Admin>> {
    Router::new().route("/subscriptions/{name}/entity", get(entity))
}

/// The subscriptions that have entities.
pub(super) fn names(admin: &Admin) -> Vec<String> {
    let entries = admin.app.entries.lock();
    let mounts = entries.iter().map(|it| &it.placed.mount);
    Vec::from_iter(
        mounts
            .filter(|it| it.has_entities())
            .map(|it| it.name.to_string()),
    )
}

async fn entity(
    admin: App,
    Path(name): Path<String>,
    Query(Lookup { key }): Query<Lookup>,
) -> Answer {
    let missing = |text| Refusal(StatusCode::NOT_FOUND, text);
    if !names(&admin).contains(&name) {
        return Err(missing(format!(
            "the app has no subscription {name:?} with entities"
        )));
    }
    let found = Entities::new(admin.app.remote.clone(), &name)
        .get(key.clone())
        .await;
    let found = found.map_err(|it| Refusal(StatusCode::SERVICE_UNAVAILABLE, it.to_string()))?;
    let line = Line::from(
        &found.ok_or_else(|| missing(format!("there is no entity with the key {key:?}")))?,
    );
    let mut answer = json!(line);
    // JavaScript would round a large number.
    answer["state_text"] = line.state_text(true).into();
    Ok(Json(answer))
}
