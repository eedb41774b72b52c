//! Callboard, at its defaults.

use callboard::prelude::*;

use crate::{Job, Order, book};

#[subscriber(JetStreamSubject::new("orders", "ORDERS").durable("workers"))]
async fn place(order: &Order, mut tx: Tx) -> sqlx::Result<Reply<Order>> {
    book(&mut tx, order).await?;
    Ok(Reply(order.clone()))
}

pub async fn serve(job: Job) -> anyhow::Result<()> {
    let app = Engine::new(AppInfo::new("bench", "0"))
        .with_database(Database::new(&job.database))
        .with_broker(NatsBroker::new(&job.nats), |b| {
            b.include(place).workers(job.workers).reply_to("events");
        });
    Ok(app.start().await?.stopped().await?)
}
