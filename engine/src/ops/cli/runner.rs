//! Starts as much of the app as a subcommand needs, and stops it afterwards.

use clap::Args;

use super::{Exit, Failure, output::Output};
use crate::{Engine, Error, RunningApp, app::boot::Purpose, error::list};

#[derive(Args)]
pub(super) struct Start {
    /// Run on_startup and after_start first, to reach the subscriptions that those mount
    #[arg(long, global = true)]
    run_hooks: bool,
}

pub(super) struct Runner<S> {
    engine: Engine<S>,
    start: Start,
    output: Output,
}

impl Start {
    pub(super) fn runner<S>(self, engine: Engine<S>, output: Output) -> Runner<S> {
        Runner {
            engine,
            start: self,
            output,
        }
    }
}

impl<S: Send + Sync + 'static> Runner<S> {
    pub(super) async fn run<T>(
        self,
        purpose: Purpose,
        request: T,
        work: impl AsyncFnOnce(&RunningApp, T, Output) -> Result<Exit, Failure>,
    ) -> Result<Exit, Failure> {
        let Start { run_hooks } = self.start;
        let may_miss_mounts = self.engine.blueprint.may_mount_later && !run_hooks;
        let purpose = if run_hooks { Purpose::Hooks } else { purpose };
        let app = start(self.engine, purpose).await?;
        if may_miss_mounts {
            tracing::warn!(
                "what `after_start_with_app` mounts is left out; to reach it, add --run-hooks"
            );
        }
        let exit = work(&app, request, self.output).await;
        let stopped = app.shutdown().await;
        let exit = exit?;
        stopped?;
        Ok(exit)
    }
}

pub(super) async fn start<S: Send + Sync + 'static>(
    engine: Engine<S>,
    purpose: Purpose,
) -> Result<RunningApp, Failure> {
    engine
        .start_for(purpose)
        .await
        .map_err(|error| match error {
            // Its own text would say that the app cannot start, which may be running well.
            Error::Startup(problems) => {
                format!("the command cannot run:{}", list(&problems)).into()
            }
            error => error.into(),
        })
}
