//! The routes for health, metrics and controls.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::Path,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::{get, post},
};
use serde_json::Value;

use super::{Admin, App, Refusal, report};
use crate::{
    TuneError, Tuner,
    ops::{metrics, requests::Tuning},
};

pub(super) fn probes() -> Router<Arc<Admin>> {
    let answer = |is_so, word| match is_so {
        true => (StatusCode::OK, format!("{word}\n")),
        false => (StatusCode::SERVICE_UNAVAILABLE, format!("not {word}\n")),
    };
    Router::new()
        .route(
            "/health/live",
            get(async move |it: App| answer(it.app.control.health().is_live(), "live")),
        )
        .route(
            "/health/ready",
            get(async move |it: App| answer(it.app.control.health().is_ready(), "ready")),
        )
}

pub(super) fn routes() -> Router<Arc<Admin>> {
    let switch = |change: fn(&Tuner)| {
        post(async move |admin: App, Path(name): Path<String>| {
            let tuner = admin.app.control.tuner(&name)?;
            change(&tuner);
            Ok::<_, Refusal>(Json(report::subscription(&tuner.snapshot())))
        })
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/status", get(async |admin: App| Json(report::app(&admin))))
        .route("/subscriptions/{name}/pause", switch(Tuner::pause))
        .route("/subscriptions/{name}/resume", switch(Tuner::resume))
        .route("/subscriptions/{name}/tune", post(tune))
}

async fn metrics(admin: App) -> impl IntoResponse {
    let format = [(
        header::CONTENT_TYPE,
        "text/plain; version=0.0.4; charset=utf-8",
    )];
    (format, metrics::render(&admin.app.control.health()))
}

async fn tune(
    admin: App,
    Path(name): Path<String>,
    Json(tuning): Json<Tuning>,
) -> Result<Json<Value>, Refusal> {
    let tuner = admin.app.control.tuner(&name)?;
    for value in tuning.values().map_err(TuneError::Value)? {
        value.set(&tuner)?;
    }
    Ok(Json(report::subscription(&tuner.snapshot())))
}

impl From<TuneError> for Refusal {
    fn from(error: TuneError) -> Self {
        let status = match error {
            TuneError::Unknown { .. } => StatusCode::NOT_FOUND,
            _ => StatusCode::BAD_REQUEST,
        };
        Self(status, error.to_string())
    }
}
