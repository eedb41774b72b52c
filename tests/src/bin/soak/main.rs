//! The soak command.

mod bank;
mod books;
mod broker;
mod cluster;
mod core_retries;
mod faults;
mod jetstream;
mod journal;
mod lateness;
mod order;
mod postgres;
mod publisher;
mod replica;
mod service;
mod storm;
mod traffic;

use std::{error::Error, process::ExitCode, time::Duration};

use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use self::broker::Broker;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Sends numbered messages to three replicas of a service, through faults of the handler, the
/// service, the broker and the network, and fails if one is lost or stuck.
#[derive(Parser)]
struct Options {
    #[arg(value_enum, default_values = ["jetstream", "cluster", "pulsar"])]
    modes: Vec<Mode>,
    /// How many messages to send to JetStream or Pulsar, and more if the faults outlast them
    #[arg(long, default_value_t = 1_000_000)]
    messages: u64,
    /// How often a replica of the service gets kill -9
    #[arg(long, default_value_t = 20)]
    kills: usize,
    /// How often a replica on Pulsar, or with a bank, gets SIGTERM, and is started again
    #[arg(long, default_value_t = 6)]
    deploys: usize,
    /// How often Pulsar unloads the service's topics
    #[arg(long, default_value_t = 4)]
    unloads: usize,
    /// How often the broker, or a node of the cluster, gets kill -9
    #[arg(long, default_value_t = 3)]
    restarts: usize,
    /// How often a replica's connections are closed
    #[arg(long, default_value_t = 5)]
    cuts: usize,
    /// How often a replica's connections fall silent
    #[arg(long, default_value_t = 3)]
    silences: usize,
    /// How often each of the cluster's stream, consumer and meta leaders steps down
    #[arg(long, default_value_t = 3)]
    step_downs: usize,
    /// How often a leader gets kill -9, and stays down until another is elected
    #[arg(long, default_value_t = 3)]
    leader_kills: usize,
    /// How often a leader leaves in lame duck mode
    #[arg(long, default_value_t = 3)]
    lame_ducks: usize,
    /// How often both followers of a leader are frozen
    #[arg(long, default_value_t = 3)]
    freezes: usize,
    /// Keeps keys in order, and fails if a key's messages are first handled out of order
    #[arg(long)]
    keyed: bool,
    /// Also makes a transfer between entities for each message, and fails unless each applies once
    #[arg(long)]
    bank: bool,
    /// How often a replica with a bank is stopped for longer than its leases last
    #[arg(long, default_value_t = 3)]
    stops: usize,
    /// With --keyed, shares the keys over the replicas in this many parts. Not for Pulsar
    #[arg(long, requires = "keyed")]
    partitions: Option<u32>,
    /// Picks the faults and their places
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// When to give up on each mode
    #[arg(long, default_value_t = 1800)]
    seconds: u64,
}

#[derive(Clone, Copy, Debug, ValueEnum, Serialize, Deserialize)]
enum Mode {
    /// Every message must be handled or dead-lettered
    #[value(name = "jetstream")]
    JetStream,
    /// The same on three nodes with a replicated stream
    Cluster,
    /// The same on Pulsar
    Pulsar,
    /// Each JetStream message must give one row in PostgreSQL, and one event by id
    Postgres,
    /// The oldest pending retry that kill -9 loses must be under 200 ms old
    Core,
    /// On one replica, a JetStream retry must come under 250 ms late
    Lateness,
}

#[tokio::main]
async fn main() -> ExitCode {
    let result = match service::Orders::received() {
        Some(orders) => service::serve(orders).await,
        None => run(Options::parse()).await,
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: Options) -> Result<()> {
    let limit = Duration::from_secs(options.seconds);
    for mode in &options.modes {
        println!("{mode:?}, seed {}", options.seed);
        let run = async {
            match mode {
                Mode::JetStream => storm::run(Broker::jetstream().await, &options).await,
                Mode::Cluster => storm::run(Broker::cluster().await, &options).await,
                Mode::Pulsar if options.partitions.is_some() => {
                    Err("--partitions needs `jetstream` or `cluster`".into())
                }
                Mode::Pulsar => storm::run(Broker::pulsar(), &options).await,
                Mode::Postgres => postgres::run(&options).await,
                Mode::Lateness => lateness::measure().await,
                Mode::Core => core_retries::measure(&options).await,
            }
        };
        let result = tokio::time::timeout(limit, run).await;
        result.map_err(|_| format!("not finished after {limit:?}"))??;
    }
    Ok(())
}
