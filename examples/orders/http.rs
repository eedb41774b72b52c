//! The routes. They need only the database, so orders are taken while the broker is away.

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::put,
};
use callboard::{Destination, postgres::sqlx, prelude::Database};
use serde::Deserialize;
use tokio::net::TcpListener;

use crate::checkout::Placed;

#[derive(Deserialize)]
pub struct NewOrder {
    pub item: String,
    pub cents: u32,
}

/// Serves until the process ends. A request that this cuts off can be repeated.
pub async fn start(address: String, database: Database) -> std::io::Result<()> {
    let routes = Router::new().route("/orders/{id}", put(place).get(status));
    let listener = TcpListener::bind(address).await?;
    tracing::info!("listening on {}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, routes.with_state(database)).into_future());
    Ok(())
}

/// The row and its message commit together. The client names the order, so a repeat adds nothing.
pub async fn place(
    State(database): State<Database>,
    Path(id): Path<u32>,
    Json(NewOrder { item, cents }): Json<NewOrder>,
) -> Result<StatusCode, StatusCode> {
    let mut tx = database
        .pool()
        .map_err(failed)?
        .begin()
        .await
        .map_err(failed)?;
    let insert = sqlx::query(
        "INSERT INTO orders (id, item, cents) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
    );
    let insert = insert.bind(i64::from(id)).bind(item).bind(i64::from(cents));
    if insert
        .execute(&mut *tx)
        .await
        .map_err(failed)?
        .rows_affected()
        == 0
    {
        return Ok(StatusCode::OK);
    }
    let to = Destination::stream(format!("orders.{id}.placed"));
    (database.publish(&mut tx, to, &Placed { cents }).await).map_err(failed)?;
    tx.commit().await.map_err(failed)?;
    Ok(StatusCode::CREATED)
}

pub async fn status(
    State(database): State<Database>,
    Path(id): Path<u32>,
) -> Result<String, StatusCode> {
    let select = sqlx::query_scalar("SELECT status FROM orders WHERE id = $1").bind(i64::from(id));
    let found = select
        .fetch_optional(&database.pool().map_err(failed)?)
        .await;
    found.map_err(failed)?.ok_or(StatusCode::NOT_FOUND)
}

fn failed(error: impl std::fmt::Display) -> StatusCode {
    tracing::error!("a request failed: {error}");
    StatusCode::INTERNAL_SERVER_ERROR
}
