//! Changes a running subscription's workers and mailbox, and prints what each change does.
//!
//! The handler waits 5 ms for a database that has 16 connections. Up to 16 workers raise
//! throughput; more only make each call slower. A larger mailbox makes messages wait here instead
//! of at the broker, where another replica could have taken them.
//!
//!     cargo run --release --example tuning

use std::{convert::Infallible, time::Duration};

use callboard::{Histogram, prelude::*};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

const ROUND: Duration = Duration::from_millis(500);

struct Database {
    connections: Semaphore,
}

#[subscriber("rows")]
async fn insert(_row: &u32, ctx: &mut Context<'_, (), Database>) {
    let _connection = ctx.state().connections.acquire().await;
    sleep(Duration::from_millis(5)).await;
}

/// The mean, in milliseconds, of what was recorded between two readings.
fn mean(before: &Histogram, after: &Histogram) -> f64 {
    let count = (after.count() - before.count()).max(1);
    (after.sum - before.sum).as_secs_f64() * 1000.0 / count as f64
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = MemoryBroker::new();
    let connections = Semaphore::new(16);
    let app = Engine::new(AppInfo::new("loader", "0.1.0"))
        .on_startup(async |()| Ok::<_, Infallible>(Database { connections }))
        .with_broker(broker.clone(), |b| {
            b.include(insert).mailbox(8);
        })
        .start()
        .await?;
    for row in 0..50_000 {
        broker.publish("rows", row.to_string())?;
    }

    let rows = app.subscription("insert")?;
    println!("workers  mailbox  messages/s  ms in mailbox  ms in handler");
    for (workers, mailbox) in [(1, 8), (4, 8), (16, 8), (64, 8), (16, 64), (16, 512)] {
        rows.set_workers(workers)?;
        rows.set_mailbox(mailbox)?;
        // Lets the last round's messages leave.
        sleep(ROUND).await;
        let (before, start) = (rows.snapshot(), Instant::now());
        sleep(ROUND).await;
        let after = rows.snapshot();
        let handled = after.counts.acked - before.counts.acked;
        println!(
            "{workers:>7}  {mailbox:>7}  {:>10.0}  {:>13.1}  {:>13.1}",
            handled as f64 / start.elapsed().as_secs_f64(),
            mean(&before.queue_time, &after.queue_time),
            mean(&before.handler_time, &after.handler_time),
        );
    }
    Ok(app.shutdown().await?)
}
