//! An order saga: it ships once it is paid and its stock is reserved, and after 15 minutes without
//! both it undoes whichever has happened.
//!
//!     cargo test --example saga
//!     cargo run --example saga      # needs nats-server -js
//!     nats pub orders.7 '"Placed"'

#[cfg(test)]
mod tests;

use std::time::Duration;

use callboard::prelude::*;
use serde::{Deserialize, Serialize};

const DEADLINE: Duration = Duration::from_secs(15 * 60);

/// What happens to an order, on `orders.<id>`.
#[derive(Serialize, Deserialize)]
enum Event {
    Placed,
    Paid,
    Reserved,
    Overdue,
}

/// What other services are asked to do, on `commands.<id>`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Command {
    Charge,
    Reserve,
    Ship,
    Refund,
    Release,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Stage {
    #[default]
    New,
    Open,
    Shipped,
    Cancelled,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Order {
    stage: Stage,
    is_paid: bool,
    is_reserved: bool,
}

#[subscriber(JetStreamSubject::new("orders.{id}", "ORDERS").durable("saga").create_stream())]
async fn saga(event: &Event, Path(id): Path<u64>, mut order: Entity<Order>) {
    let mut commands = Vec::new();
    match (event, order.stage) {
        (Event::Placed, Stage::New) => {
            order.stage = Stage::Open;
            order.remind("deadline", DEADLINE, &Event::Overdue);
            commands.extend([Command::Charge, Command::Reserve]);
        }
        (Event::Paid, stage) if !order.is_paid => {
            order.is_paid = true;
            commands.extend((stage == Stage::Cancelled).then_some(Command::Refund));
        }
        (Event::Reserved, stage) if !order.is_reserved => {
            order.is_reserved = true;
            commands.extend((stage == Stage::Cancelled).then_some(Command::Release));
        }
        (Event::Overdue, Stage::Open) => {
            order.stage = Stage::Cancelled;
            commands.extend(order.is_paid.then_some(Command::Refund));
            commands.extend(order.is_reserved.then_some(Command::Release));
        }
        // Another service has said the same thing twice.
        _ => {}
    }
    if order.stage == Stage::Open && order.is_paid && order.is_reserved {
        order.stage = Stage::Shipped;
        order.cancel("deadline");
        commands.push(Command::Ship);
    }
    for command in commands {
        order.publish(format!("commands.{id}"), &command);
    }
}

#[callboard::app]
fn app() -> impl App {
    Engine::new(AppInfo::new("saga", "0.1.0")).with_broker(
        NatsBroker::new("nats://localhost:4222"),
        |b| {
            b.include(saga).by_token(1).partitions(8).workers(32);
        },
    )
}
