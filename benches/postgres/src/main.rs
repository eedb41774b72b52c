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

const INBOX_ROWS: u64 = 10_000_000;

#[derive(Parser)]
struct Options {
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Multiplies the number of messages and of inbox rows
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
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
    let scaled = |count: u64| (count as f64 * options.scale).ceil() as u64;
    let full = format!("16 workers, {} inbox rows", scaled(INBOX_ROWS));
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
        (&full, 16, 10_000, Duration::ZERO, INBOX_ROWS),
    ];
    println!(
        "| Messages a second | Callboard | ruststream-sqlx | sqlx loop | Against the better |"
    );
    println!("|---|--:|--:|--:|--:|");
    for (name, workers, messages, delay, inbox_rows) in workloads {
        let messages = scaled(messages);
        rig.fill_inbox(scaled(inbox_rows)).await?;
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
