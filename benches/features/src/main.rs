//! Times the features that no other contestant has, through the calls that a user makes, and prints
//! the figures as Markdown.
//!
//! Each case runs once, in a process of its own, with a new nats-server of one node. CPU is the
//! app's process's, and includes the code that calls it.

mod entities;
mod idle;
mod meter;
mod time;

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use callboard::prelude::*;
use callboard::{Publish, SubscriptionHealth};
use clap::{Parser, ValueEnum};
use test_brokers::Nats;
use tokio::time::{Instant, sleep};

/// A case that waits longer for its messages has lost some.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Parser)]
struct Options {
    /// Multiplies each count
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Runs only this, and prints its rows without their titles
    case: Option<Case>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    Ask,
    Import,
    Reminders,
    BehindRetry,
    Delays,
    Mount,
    IdleSubscriptions,
    IdleFleet,
    IdleSchedules,
}

/// What a case runs on.
struct Rig {
    nats: Nats,
    scale: f64,
}

fn main() -> Result<()> {
    let Options { scale, case } = Options::parse();
    if let Some(case) = case {
        let nats = Nats::start();
        return run(case, &Rig { nats, scale });
    }
    println!("{}", meter::WORK_TITLES);
    for case in Case::value_variants() {
        if *case == Case::IdleSubscriptions {
            println!("\n{}", meter::IDLE_TITLES);
        }
        let name = case.to_possible_value().expect("no case is hidden");
        let mut command = Command::new(env::current_exe()?);
        let status = command.args([&format!("--scale={scale}"), name.get_name()]);
        ensure!(status.status()?.success(), "{} failed", name.get_name());
    }
    Ok(())
}

#[tokio::main]
async fn run(case: Case, rig: &Rig) -> Result<()> {
    match case {
        Case::Ask => entities::ask(rig).await,
        Case::Import => entities::import(rig).await,
        Case::Reminders => entities::reminders(rig).await,
        Case::BehindRetry => time::behind_retry(rig).await,
        Case::Delays => time::delays(rig).await,
        Case::Mount => idle::mount(rig).await,
        Case::IdleSubscriptions => idle::subscriptions(rig, false).await,
        Case::IdleFleet => idle::subscriptions(rig, true).await,
        Case::IdleSchedules => idle::schedules(rig).await,
    }
}

impl Rig {
    fn count(&self, count: usize) -> usize {
        (count as f64 * self.scale).ceil() as usize
    }

    fn app(&self, mount: impl FnOnce(&mut Mounts)) -> Engine {
        let broker = NatsBroker::new(self.nats.url());
        Engine::new(AppInfo::new("bench", "0")).with_broker(broker, mount)
    }
}

fn source() -> JetStreamSubject {
    let source = JetStreamSubject::new("orders.*", "ORDERS");
    source.durable("bench").create_stream()
}

fn to(key: usize) -> Destination {
    Destination::stream(format!("orders.{key}"))
}

/// Publishes a message for each number, a thousand at a time.
async fn publish_all(count: usize, message: impl Fn(usize) -> Publish) -> Result<()> {
    for first in (0..count).step_by(1000) {
        for receipt in Publish::all((first..count.min(first + 1000)).map(&message)).await {
            receipt?;
        }
    }
    Ok(())
}

/// Waits until the app's only subscription has acknowledged that many.
async fn handled(app: &RunningApp, count: usize) -> Result<()> {
    let (deadline, acked) = (Instant::now() + PATIENCE, |it: &SubscriptionHealth| {
        it.counts.acked as usize
    });
    while acked(&app.health().subscriptions[0]) < count {
        ensure!(Instant::now() < deadline, "messages are missing");
        sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}
