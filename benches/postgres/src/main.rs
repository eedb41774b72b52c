//! Times three services that turn each JetStream message into one row and one event, exactly once.

mod delay;
mod ours;
mod peer;
mod plain;
mod rig;

use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use self::rig::Rig;

#[derive(Parser)]
struct Options {
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// The inbox rows of the last workload; 0 leaves it out
    #[arg(long, default_value_t = 10_000_000)]
    inbox_rows: u64,
    /// Be one contestant, with the job in JSON
    #[arg(long, hide = true)]
    serve: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
enum Contestant {
    Callboard,
    RustStream,
    Plain,
}

#[derive(Serialize, Deserialize)]
struct Job {
    contestant: Contestant,
    nats: String,
    database: String,
    workers: usize,
}

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    id: i64,
    customer: String,
    cents: i64,
}

/// The handler's own work.
async fn book(connection: &mut PgConnection, order: &Order) -> sqlx::Result<()> {
    let insert = sqlx::query("INSERT INTO orders VALUES ($1, $2, $3)").bind(order.id);
    let insert = insert.bind(&order.customer).bind(order.cents);
    insert.execute(connection).await.map(drop)
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(job) = &options.serve {
        let job: Job = serde_json::from_str(job)?;
        return match job.contestant {
            Contestant::Callboard => ours::serve(job).await,
            Contestant::RustStream => peer::serve(job).await,
            Contestant::Plain => plain::serve(job).await,
        };
    }
    let mut rig = Rig::start().await?;
    let full = format!("16 workers, {} inbox rows", options.inbox_rows);
    let workloads = [
        ("1 worker", 1, 2000, Duration::ZERO, 0),
        ("16 workers", 16, 10_000, Duration::ZERO, 0),
        (
            "16 workers, distant database",
            16,
            3000,
            Duration::from_millis(1),
            0,
        ),
        (&full, 16, 10_000, Duration::ZERO, options.inbox_rows),
    ];
    println!(
        "| Messages a second | Callboard | ruststream-sqlx | sqlx loop | Against the better |"
    );
    println!("|---|--:|--:|--:|--:|");
    let count = workloads.len() - usize::from(options.inbox_rows == 0);
    for (name, workers, messages, delay, inbox_rows) in workloads.into_iter().take(count) {
        rig.fill_inbox(inbox_rows).await?;
        let database = rig.database_behind(delay).await?;
        let mut rates = [const { Vec::new() }; 3];
        for _ in 0..options.runs.max(1) {
            for (contestant, rates) in Contestant::value_variants().iter().zip(&mut rates) {
                rates.push(rig.run(*contestant, &database, workers, messages).await?);
            }
        }
        eprintln!("{name}: {rates:.0?}");
        let [ours, peer, plain] = rates.map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            rates[rates.len() / 2]
        });
        let ratio = ours / peer.max(plain);
        println!("| {name} | {ours:.0} | {peer:.0} | {plain:.0} | {ratio:.2}x |");
    }
    Ok(())
}
