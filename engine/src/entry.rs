//! The `main` that `#[callboard::app]` writes.

use std::{env, io, process::ExitCode};

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::App;

/// Sets up logging, and runs the app until a signal.
pub fn main<A: App>(app: impl FnOnce() -> A) -> ExitCode {
    match run(app) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run<A: App>(app: impl FnOnce() -> A) -> Result<(), Box<dyn std::error::Error>> {
    let filter = match env::var("RUST_LOG") {
        Ok(filter) => filter
            .parse()
            .map_err(|error| format!("RUST_LOG={filter:?} is no filter: {error}"))?,
        // The client logs each reconnection attempt; the engine reports the outage once.
        Err(_) => Targets::new()
            .with_default(Level::INFO)
            .with_target("async_nats", Level::WARN),
    };
    let runtime = tokio::runtime::Runtime::new()?;
    let app = {
        let _entered = runtime.enter();
        app()
    };
    // After `app`, and allowed to fail, so that the app can install a subscriber of its own.
    let _ = tracing_subscriber::registry()
        .with(fmt::layer().with_writer(io::stderr))
        .with(filter)
        .try_init();
    let result = runtime.block_on(app.run());
    // A blocking task that never ends must not keep the process alive.
    runtime.shutdown_background();
    Ok(result?)
}
