//! One entity for each order, which waits for its payment. It needs no database: its state, its
//! deadline and what it publishes commit together at the broker.

use std::{mem::take, time::Duration};

use callboard::prelude::*;
use serde::{Deserialize, Serialize};

pub const TIME_TO_PAY: Duration = Duration::from_secs(15 * 60);

#[derive(Serialize, Deserialize)]
pub struct Placed {
    pub cents: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Payment {
    pub cents: u32,
}

#[derive(Serialize, Deserialize)]
struct Deadline;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Paid,
    Expired,
}

/// Only an order or a payment that waits for the other has a state.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Checkout {
    due_cents: Option<u32>,
    /// An order comes through the outbox, so its payment can overtake it.
    early: Vec<Payment>,
}

pub fn mount(b: &mut Mounts) {
    let orders = JetStreamSubject::new("orders.{id}.*", "ORDERS").durable("checkout");
    b.include_kinds("checkout", orders.create_stream(), |kinds| {
        kinds.on_subject("orders.*.placed", placed);
        kinds.on_subject("orders.*.paid", paid);
        kinds.on_reminder(overdue);
    })
    .by_token(1)
    .partitions(8);
}

#[subscriber]
async fn placed(order: &Placed, Path(id): Path<String>, mut checkout: Entity<Checkout>) {
    checkout.due_cents = Some(order.cents);
    checkout.remind("deadline", TIME_TO_PAY, &Deadline);
    for payment in take(&mut checkout.early) {
        apply(&payment, &id, &mut checkout);
    }
}

#[subscriber]
async fn paid(payment: &Payment, Path(id): Path<String>, mut checkout: Entity<Checkout>) {
    if checkout.due_cents.is_some() {
        apply(payment, &id, &mut checkout);
    } else {
        checkout.early.push(payment.clone());
        checkout.remind("deadline", TIME_TO_PAY, &Deadline);
    }
}

#[subscriber]
async fn overdue(_: &Deadline, Path(id): Path<String>, mut checkout: Entity<Checkout>) {
    for payment in take(&mut checkout.early) {
        apply(&payment, &id, &mut checkout);
    }
    if checkout.due_cents.is_some() {
        checkout.publish(
            Destination::stream("outcomes").token(&id),
            &Outcome::Expired,
        );
    }
    checkout.delete();
}

/// A payment that is late, repeated or of another amount goes back.
fn apply(payment: &Payment, id: &str, checkout: &mut Entity<Checkout>) {
    if checkout.due_cents == Some(payment.cents) {
        checkout.delete();
        checkout.publish(Destination::stream("outcomes").token(id), &Outcome::Paid);
    } else {
        checkout.publish(Destination::stream("refunds").token(id), payment);
    }
}
