//! Calls to other systems belong in plain handlers, which read what an entity or a `Tx` has committed.
//! These only log. Call your payment provider and your mail server here.

use callboard::prelude::*;

use crate::{checkout::Payment, records::Sales};

pub fn mount(b: &mut Mounts) {
    b.include(refund);
    b.include(mail);
}

/// A message can come twice, so give the provider its id as an idempotency key.
#[subscriber(JetStreamSubject::new("refunds.{id}", "REFUNDS").durable("refund").create_stream())]
async fn refund(payment: &Payment, Path(order): Path<String>, ctx: &mut Context<'_>) {
    let key = ctx.message().id();
    tracing::info!(?order, ?key, "refunding {} cents", payment.cents);
}

#[subscriber(JetStreamSubject::new("reports.*", "REPORTS").durable("mail").create_stream())]
async fn mail(sales: &Sales) {
    tracing::info!("{} orders brought {} cents", sales.orders, sales.cents);
}
