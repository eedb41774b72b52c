//! The engine inside an axum app: a route publishes an order, a handler ships it, and another
//! route reads the state that both share.
//!
//!     cargo run --example axum
//!     curl -X POST localhost:3000/orders/lamp
//!     curl localhost:3000/shipped

use std::{
    convert::Infallible,
    env,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    extract::{self, Path},
    http::StatusCode,
    routing::{get, post},
};
use callboard::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

#[derive(Serialize, Deserialize)]
struct Order {
    item: String,
}

#[derive(Clone)]
struct Shop {
    publisher: Publisher,
    shipped: Arc<Mutex<Vec<String>>>,
}

#[subscriber("orders")]
async fn ship(order: &Order, State(shop): State<Shop>) {
    shop.shipped.lock().unwrap().push(order.item.clone());
}

async fn place(extract::State(shop): extract::State<Shop>, Path(item): Path<String>) -> StatusCode {
    match shop.publisher.publish("orders", &Order { item }).await {
        Ok(_) => StatusCode::ACCEPTED,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn shipped(extract::State(shop): extract::State<Shop>) -> Json<Vec<String>> {
    Json(shop.shipped.lock().unwrap().clone())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::new(AppInfo::new("shop", "0.1.0"));
    let shop = Shop {
        publisher: engine.publisher(),
        shipped: Arc::default(),
    };
    let routes = Router::new()
        .route("/orders/{item}", post(place))
        .route("/shipped", get(shipped))
        .with_state(shop.clone());
    let app = engine
        .on_startup(async |()| Ok::<_, Infallible>(shop))
        .with_broker(MemoryBroker::new(), |b| {
            b.include(ship);
        })
        .start()
        .await?;

    let address = env::var("ADDRESS").unwrap_or_else(|_| "127.0.0.1:3000".into());
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    // The server stops first, so that its last requests can still publish.
    axum::serve(listener, routes)
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    Ok(app.shutdown().await?)
}
