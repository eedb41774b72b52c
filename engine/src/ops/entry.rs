//! The `main` that `#[callboard::app]` writes.

use std::{env, io, process::ExitCode};

use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::cli::{Cli, Ending, Failure};
use crate::{App, mount::trace};

/// Sets up logging, and runs the app or the subcommand on its command line.
pub fn main<A: App>(app: impl FnOnce() -> A) -> ExitCode {
    run(app).map_or_else(Failure::report, Into::into)
}

fn run<A: App>(app: impl FnOnce() -> A) -> Result<Ending, Failure> {
    let cli: Cli = clap::Parser::parse();
    let filter = match env::var("RUST_LOG") {
        Ok(filter) => filter
            .parse()
            .map_err(|error| format!("RUST_LOG={filter:?} is no filter: {error}"))?,
        Err(_) => default_filter(cli.is_service()),
    };
    let runtime = tokio::runtime::Runtime::new()?;
    let engine = || {
        let engine = app().into_engine();
        // After `app`, and allowed to fail, so that the app can install a subscriber of its own.
        let _ = tracing_subscriber::registry()
            .with(fmt::layer().with_writer(io::stderr))
            .with(filter)
            .try_init();
        engine
    };
    let result = runtime.block_on(cli.run(engine));
    // A blocking task that never ends must not keep the process alive.
    runtime.shutdown_background();
    result
}

fn default_filter(is_service: bool) -> Targets {
    let filter = Targets::new()
        .with_default(Level::INFO)
        .with_target(trace::TARGET, LevelFilter::OFF)
        // The client logs each reconnection attempt; the engine reports the outage once.
        .with_target("async_nats", Level::WARN);
    match is_service {
        true => filter,
        // A command reports for itself.
        false => filter
            .with_target("callboard", Level::WARN)
            .with_target("callboard_actors", LevelFilter::OFF),
    }
}
