//! The routes that change a subscription in every replica.

use std::{sync::Arc, time::Duration};

use axum::{Json, Router, extract::Path, http::StatusCode, routing::post};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{Admin, Answer, App, Refusal};
use crate::{
    TuneError,
    fleet::Setting,
    ops::{
        fleet::{self, Order, OrderError, carry_out, lately},
        requests::Tuning,
    },
};

/// How long the broker gets before a change is given up.
const DEADLINE: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Lift {
    #[serde(default)]
    settings: Vec<Setting>,
}

pub(super) fn routes() -> Router<Arc<Admin>> {
    let pause = async |admin: App, Path(name)| order(&admin, name, Order::Pause).await;
    let resume = async |admin: App, Path(name)| order(&admin, name, Order::Resume).await;
    let tune = async |admin: App, Path(name), Json(tuning): Json<Tuning>| {
        let values = tuning.values().map_err(TuneError::Value)?;
        order(&admin, name, Order::Tune(values)).await
    };
    let lift = async |admin: App, Path(name), Json(lift): Json<Lift>| {
        order(&admin, name, Order::Lift(lift.settings)).await
    };
    Router::new()
        .route("/fleet/subscriptions/{name}/pause", post(pause))
        .route("/fleet/subscriptions/{name}/resume", post(resume))
        .route("/fleet/subscriptions/{name}/tune", post(tune))
        .route("/fleet/subscriptions/{name}/lift", post(lift))
}

pub(super) fn view(admin: &Admin) -> Option<Value> {
    let known = admin.app.fleet.as_ref()?.borrow();
    Some(fleet::view(&known, lately(&known)))
}

async fn order(admin: &Admin, name: String, order: Order) -> Answer {
    let deadline = Instant::now() + DEADLINE;
    let done = admin.app.remote.ask(async move |registry| {
        let fleet = registry.fleet.get().ok_or_else(|| {
            let text = "the app has no fleet; call `Engine::fleet`";
            Refusal(StatusCode::NOT_FOUND, text.into())
        })?;
        let entries = registry.entries.lock().clone();
        let mounts = entries.iter().map(|it| &it.placed.mount);
        let mounted = mounts.map(|it| (it.name.to_string(), it.settings.starts_paused));
        let since = lately(&fleet.known.borrow());
        let done = carry_out(fleet, (&name, order), mounted.collect(), since, deadline).await;
        done.map_err(|error| match error {
            OrderError::Unknown(text) => Refusal(StatusCode::NOT_FOUND, text),
            OrderError::Broker(it) => Refusal(StatusCode::SERVICE_UNAVAILABLE, it.to_string()),
        })
    });
    let stopped = || {
        Refusal(
            StatusCode::SERVICE_UNAVAILABLE,
            "the app has stopped".into(),
        )
    };
    done.await.ok_or_else(stopped)?.map(Json)
}
