//! The subcommands of a `#[callboard::app]` service.

mod dead;
mod entity;
mod fleet;
mod output;
mod progress;
#[cfg(feature = "admin")]
mod remote;
mod runner;
mod steer;

use std::{io, path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};
use serde_json::json;

use self::{
    output::{Output, escape},
    runner::Start,
};
use super::logs::LogFormat;
use crate::{
    App, CheckReport, Engine, Error, LetterError, Problem,
    environment::{text_of, variable},
    error::list,
};

#[derive(Parser)]
#[command(
    next_help_heading = "General options",
    about = "Runs this service, or works on it.",
    after_help = "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 done, but found trouble or stopped early."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// A TOML file of brokers' and subscriptions' settings [env: CALLBOARD_SETTINGS]
    #[arg(long, global = true, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// The admin endpoint: where `run` opens it, and where `status`, `pause`, `resume` and `tune`
    /// without --all find it. Its token is CALLBOARD_ADMIN_TOKEN [env: CALLBOARD_ADMIN]
    #[arg(long, global = true, value_name = "ADDRESS")]
    #[arg(hide = cfg!(not(feature = "admin")))]
    admin: Option<String>,
    /// How logs and errors are written to standard error [env: CALLBOARD_LOG_FORMAT]
    #[arg(long, global = true, value_name = "FORMAT", ignore_case = true)]
    pub(crate) log_format: Option<LogFormat>,
    /// Print JSON, one value a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Handle messages until SIGINT or SIGTERM (the default)
    Run,
    /// Check the configuration against the brokers, and change nothing
    Check,
    /// List, show, replay, purge or export dead letters
    Dead {
        #[command(subcommand)]
        command: dead::Command,
        #[command(flatten)]
        start: Start,
    },
    /// Show, list, export or import entities
    Entity {
        #[command(subcommand)]
        command: entity::Command,
        #[command(flatten)]
        start: Start,
    },
    /// Print the AsyncAPI 3 document
    #[cfg(feature = "asyncapi")]
    Asyncapi,
    #[command(flatten)]
    Steer(steer::Command),
}

/// How a command that did its work ended.
pub(crate) enum Exit {
    Fine,
    NeedsAttention,
}

impl Exit {
    fn fine_if(is_fine: bool) -> Self {
        if is_fine {
            Self::Fine
        } else {
            Self::NeedsAttention
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        match exit {
            Exit::Fine => Self::SUCCESS,
            Exit::NeedsAttention => Self::from(3),
        }
    }
}

/// Why a command did not do its work.
pub(crate) enum Failure {
    Usage(String),
    Other(String),
    /// Its reader has had enough, as `head` does.
    BrokenPipe,
}

impl Failure {
    pub(crate) fn report(self, format: LogFormat) -> ExitCode {
        let (text, code) = match self {
            Self::Usage(text) => (text, 2),
            Self::Other(text) => (text, 1),
            Self::BrokenPipe => return ExitCode::FAILURE,
        };
        format.error(&text.lines().map(escape).collect::<Vec<_>>().join("\n"));
        code.into()
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        Self::Other(text)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error.to_string())
    }
}

impl From<LetterError> for Failure {
    fn from(error: LetterError) -> Self {
        match error {
            LetterError::Request(text) => Self::Usage(text),
            error => Self::Other(error.to_string()),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::BrokenPipe,
            _ => Self::Other(error.to_string()),
        }
    }
}

impl Cli {
    pub(crate) fn is_service(&self) -> bool {
        matches!(self.command, None | Some(Command::Run))
    }

    /// `build` is not called for a command that only talks to a running service.
    pub(crate) async fn run<S: Send + Sync + 'static>(
        mut self,
        build: impl AsyncFnOnce() -> Result<Engine<S>, Failure>,
    ) -> Result<Exit, Failure> {
        let output = Output { is_json: self.json };
        // Not left to clap, which takes a blank variable for a value.
        self.settings = self
            .settings
            .or_else(|| variable("CALLBOARD_SETTINGS").map(Into::into));
        self.admin = self.admin.or_else(|| text_of("CALLBOARD_ADMIN"));
        match self.command.take().unwrap_or(Command::Run) {
            Command::Run => self.configure(build().await?)?.run().await?,
            Command::Check => return check(self.configure(build().await?), output).await,
            Command::Dead { command, start } => {
                return command
                    .run(start.runner(self.configure(build().await?)?, output))
                    .await;
            }
            Command::Entity { command, start } => {
                return command
                    .run(start.runner(self.configure(build().await?)?, output))
                    .await;
            }
            #[cfg(feature = "asyncapi")]
            Command::Asyncapi => output.document(&self.configure(build().await?)?.asyncapi())?,
            Command::Steer(command) if command.is_for_all() => {
                return fleet::run(command, self.configure(build().await?)?, output).await;
            }
            #[cfg(feature = "admin")]
            Command::Steer(command) => {
                return remote::run(command, self.admin, token(), output).await;
            }
            #[cfg(not(feature = "admin"))]
            Command::Steer(_) => {
                let text = "add --all; to reach one replica, Callboard needs its `admin` feature";
                return Err(Failure::Usage(text.into()));
            }
        }
        Ok(Exit::Fine)
    }

    fn configure<S>(self, engine: Engine<S>) -> Result<Engine<S>, Error> {
        #[cfg(feature = "admin")]
        let engine = token().into_iter().fold(engine, Engine::admin_token);
        let engine = match self.admin {
            #[cfg(feature = "admin")]
            Some(address) => engine.admin(address),
            #[cfg(not(feature = "admin"))]
            Some(_) => Err(crate::Problem::general(
                "an admin address needs Callboard's `admin` feature",
            ))?,
            None => engine,
        };
        engine.load_settings(self.settings.as_deref())
    }
}

/// Not an option, since other users can read a command line.
#[cfg(feature = "admin")]
fn token() -> Option<String> {
    text_of("CALLBOARD_ADMIN_TOKEN")
}

async fn check<S: Send + Sync + 'static>(
    engine: Result<Engine<S>, Error>,
    output: Output,
) -> Result<Exit, Failure> {
    let report = match engine {
        Ok(engine) => engine.check().await,
        Err(Error::Startup(problems)) => {
            let mut report = CheckReport::default();
            report.problems = problems;
            report
        }
        Err(error) => return Err(error.into()),
    };
    let is_ok = report.problems.is_empty();
    if output.is_json {
        let json = |notes: &[Problem]| {
            let note = |it: &Problem| json!({ "subscription": it.subscription, "text": it.text });
            Vec::from_iter(notes.iter().map(note))
        };
        let (problems, unchecked) = (json(&report.problems), json(&report.unchecked));
        output.json(&json!({ "ok": is_ok, "problems": problems, "unchecked": unchecked }))?;
    } else {
        if is_ok {
            output.line("The configuration is valid, and the brokers agree.")?;
        }
        for note in &report.unchecked {
            output.line(&format!("Not checked: {note}"))?;
        }
    }
    match is_ok {
        true => Ok(Exit::Fine),
        false => Err(format!("the check found problems:{}", list(&report.problems)).into()),
    }
}
