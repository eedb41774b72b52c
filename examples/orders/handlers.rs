//! The service's messages and handlers. Any message may come twice, so each effect is keyed by the
//! order's id.

use std::time::Duration;

use callboard::prelude::*;
use serde::{Deserialize, Serialize};

use crate::shop::{Archive, Bank, BankError, price};

#[derive(Serialize, Deserialize)]
pub struct Basket {
    pub item: String,
    pub quantity: u16,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub id: u64,
    pub card: String,
    pub basket: Basket,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Payment {
    pub order: u64,
    pub cents: u64,
}

/// The form that the archive's other readers expect.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub order: u64,
    pub amount: String,
}

/// Answers with the price in cents, or with `null` for what is not sold.
#[subscriber(CoreSubject::new("prices.quote").queue_group("quotes"))]
pub async fn quote(basket: &Basket) -> Reply<Option<u64>> {
    Reply(price(&basket.item, basket.quantity))
}

#[subscriber(JetStreamSubject::new("orders.placed", "ORDERS").durable("charge").create_stream())]
pub async fn charge(
    order: &Order,
    State(bank): State<Bank>,
) -> Result<Reply<Payment>, HandlerOutcome> {
    let cents = price(&order.basket.item, order.basket.quantity)
        .ok_or_else(|| HandlerOutcome::reject("the item is not sold"))?;
    match bank.charge(order.id, &order.card, cents).await {
        Ok(()) => Ok(Reply(Payment {
            order: order.id,
            cents,
        })),
        Err(BankError::Declined) => Err(HandlerOutcome::reject("the card was declined")),
        Err(BankError::Closed) => Err(HandlerOutcome::retry_after(Duration::from_secs(600))),
    }
}

#[subscriber(JetStreamSubject::new("orders.paid", "PAYMENTS").durable("export").create_stream())]
pub async fn export(payment: &Payment) -> Reply<Row> {
    Reply(Row {
        order: payment.order,
        amount: format!("{}.{:02}", payment.cents / 100, payment.cents % 100),
    })
}

#[subscriber(PulsarSubscription::new("order-exports", "archive").ack_timeout(Duration::from_secs(60)))]
pub async fn archive(rows: &[Row], State(archive): State<Archive>) {
    archive.store(rows.iter().map(|row| (row.order, row.amount.clone())));
    tracing::info!(rows = rows.len(), "archived");
}
