//! The `main` that `#[callboard::app]` writes.

use std::{fmt::Display, process::ExitCode};

use clap::Parser;

use super::{
    cli::{Cli, Exit, Failure},
    logs::{self, LogFormat},
};
use crate::App;

/// What the function under `#[callboard::app]` may return.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an app",
    note = "return `impl App`, or `Result<impl App, E>` with an `E` that implements `Display`"
)]
pub trait AppOrError {
    /// The app.
    type App: App;

    /// The app, or why there is none.
    fn into_app(self) -> Result<Self::App, String>;
}

impl<A: App> AppOrError for A {
    type App = A;

    fn into_app(self) -> Result<A, String> {
        Ok(self)
    }
}

impl<A: App, E: Display> AppOrError for Result<A, E> {
    type App = A;

    fn into_app(self) -> Result<A, String> {
        // The alternate form of some errors has their causes.
        self.map_err(|error| format!("the app cannot start: {error:#}"))
    }
}

/// Sets up logging, and runs the app or the subcommand on its command line.
pub fn main<A: AppOrError>(app: impl AsyncFnOnce() -> A) -> ExitCode {
    let preset = LogFormat::from_environment();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && preset == Ok(LogFormat::Json) => {
            return Failure::Usage(error.to_string()).report(LogFormat::Json);
        }
        Err(error) => error.exit(),
    };
    match cli.log_format.map_or(preset, Ok) {
        Ok(format) => run(cli, format, app).map_or_else(|it| it.report(format), Into::into),
        Err(mistake) => Failure::Usage(mistake).report(LogFormat::Text),
    }
}

fn run<A: AppOrError>(
    cli: Cli,
    format: LogFormat,
    app: impl AsyncFnOnce() -> A,
) -> Result<Exit, Failure> {
    format.report_panics();
    let filter = logs::filter(cli.is_service())?;
    let runtime = tokio::runtime::Runtime::new()?;
    let engine = async || {
        let engine = app().await.into_app()?.into_engine();
        // After `app`, so that the app can install a subscriber of its own.
        format.install(filter);
        Ok(engine)
    };
    let result = runtime.block_on(cli.run(engine));
    // A blocking task that never ends must not keep the process alive.
    runtime.shutdown_background();
    result
}
